"""Keeps a server's results in this machine's cache, so that they are fetched once and a local build finds them."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.index.bulk import batches
from cache.indexing import Provenance
from cache.keys import key_of
from cache.records import Entry
from cache.streams import open_verified
from farm.cache_access.connections import BUILD_PATIENCE_SECONDS, connect_cache
from farm.cache_access.program_entries import program_entry
from farm.coordination.keying.parts import parts_in
from farm.runtime.artifact_folder import code_among, weights_among
from farm.spec.locations import Locations
from farm.spec.status import LookupResult, ShardResult

_log = logging.getLogger(__name__)
_CONNECTIONS = 8
_SHARDS_AT_ONCE = 256
# `farm cache stats` shows downloads under this worker, and `purge --worker download` removes them.
_DOWNLOADED = Provenance(worker="download:0")


class Downloads:
    """`fetch` fills the local cache, and `blob` and `open_blob` read from it.

    A blob that is not there is downloaded again. After its first error, the local cache is not used again.
    """

    def __init__(
        self, local: Locations, download: Callable[[str], bytes], download_file: Callable[[str, str | None], BinaryIO]
    ) -> None:
        """Open the local cache. Both functions fetch a blob by its digest, and check it.

        `download_file` streams it into a temporary file, in the folder that it is given.
        """
        self._download_file = download_file
        self._download = download
        self._cache: Cache | None = None
        # This is taken once and never released, so that only the first thread to meet an error warns.
        self._giving_up = threading.Lock()
        try:
            self._cache = connect_cache(local, patience=BUILD_PATIENCE_SECONDS)
        except CacheError as error:
            _log.warning("Downloads are not kept: %s", error)

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """Download, in parallel, whatever of these results the local cache lacks, and add them to it."""
        connections = ThreadPoolExecutor(_CONNECTIONS, "kernel-farm-download")
        try:
            for batch in batches(results, _SHARDS_AT_ONCE):
                if cache := self._cache:
                    with self._while_usable(cache):
                        self._download_into(cache, batch, connections)
        finally:
            # An interrupt or an error must not wait for a download of gigabytes. Closing the client ends those.
            connections.shutdown(wait=False, cancel_futures=True)

    def blob(self, digest: str) -> bytes:
        if cache := self._cache:
            with self._while_usable(cache), contextlib.suppress(MissingBlob):
                return cache.read(digest)
        return self._download(digest)

    def open_blob(self, digest: str) -> BinaryIO:
        if cache := self._cache:
            with self._while_usable(cache):
                with contextlib.suppress(MissingBlob):
                    return open_verified(cache, digest)
                with contextlib.suppress(MissingBlob):
                    self._store_weight(cache, digest)
                    return open_verified(cache, digest)
        return self._download_file(digest, None)

    def close(self) -> None:
        if self._cache:
            self._cache.database.close()

    def _download_into(
        self, cache: Cache, results: Sequence[ShardResult | LookupResult], pool: ThreadPoolExecutor
    ) -> None:
        local_entries = cache.find({result.key for result in results if result.key})
        lacking = [result for result in results if local_entries.get(result.key or "") != result.artifacts]
        digests = {digest for result in lacking for digest in code_among(result.artifacts).values()}
        weights = {digest for result in lacking for digest in weights_among(result.artifacts).values()}
        local_blobs = cache.blob_sizes(digests | weights)
        # Each weight is kept as it arrives, so that a build which is cut off need not fetch it again.
        new_weights = weights - local_blobs.keys()
        sizes = dict(zip(new_weights, pool.map(functools.partial(self._store_weight, cache), new_weights), strict=True))
        fetched = pool.map(lambda each: self.blob(each) if each in local_blobs else self._download(each), digests)
        contents = dict(zip(digests, fetched, strict=True))
        sizes |= local_blobs | {digest: len(data) for digest, data in contents.items()}
        # What was built here stays, even if the server has other bytes under its key.
        entries = (_entry_of(result, sizes) for result in lacking)
        new = {entry.key: entry for entry in entries if entry and entry.key not in local_entries}
        programs = {each.key: each for each in map(program_entry, new.values()) if each}
        new |= {key: programs[key] for key in programs.keys() - cache.find(programs).keys()} if programs else {}
        cache.add_entries(list(new.values()), contents, lambda entry: _DOWNLOADED)
        # The blobs of a result that got no entry are stored too, since `blob` is about to be asked for them.
        without_entry = digests.difference(*(entry.sizes for entry in new.values()))
        cache.add_blobs(contents[digest] for digest in without_entry)

    def _store_weight(self, cache: Cache, digest: str) -> int:
        """Stream a blob from the server into the local cache, and return its size."""
        # It waits on the store's disk, since that is the one that was sized for blobs.
        with self._download_file(digest, None if cache.store.is_remote else cache.store.url) as file:
            size = os.fstat(file.fileno()).st_size
            cache.add_digested({digest: (file, size)})
        return size

    @contextlib.contextmanager
    def _while_usable(self, cache: Cache) -> Iterator[None]:
        """If the block meets a `CacheError`, warn once and stop using the local cache."""
        try:
            yield
        except CacheError as error:
            if self._giving_up.acquire(blocking=False):
                _log.warning("Downloads are not kept: %s", error)
                self._cache = None
                cache.database.close()


def _entry_of(result: ShardResult | LookupResult, sizes: Mapping[str, int]) -> Entry | None:
    """Rebuild a result's entry from its metadata. Return None if it has none, or if that gives another key."""
    if not result.metadata or key_of(parts := parts_in(result.metadata, result.artifacts)) != result.key:
        return None
    own_sizes = {digest: sizes[digest] for digest in result.artifacts.values()}
    return Entry(key_of(parts), parts, result.artifacts, own_sizes, result.metadata)
