"""Keeps a server's results in this machine's cache, so that they are fetched once and a local build finds them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from cache.entries import Cache, Provenance
from cache.errors import CacheError, MissingBlob
from cache.index.bulk import batches
from cache.keys import key_of
from cache.records import Entry
from farm.cache_access.connections import BUILD_PATIENCE_SECONDS, connect_cache
from farm.coordination.keying.parts import parts_in
from farm.spec.locations import Locations
from farm.spec.status import LookupResult, ShardResult

_log = logging.getLogger(__name__)
_CONNECTIONS = 8
_SHARDS_AT_ONCE = 256
# `farm cache stats` shows downloads under this worker, and `purge --worker download` removes them.
_DOWNLOADED = Provenance(worker="download:0")


class Downloads:
    """`fetch` fills the local cache, and `blob` reads from it. A blob that is not there is downloaded and not kept.

    After its first error, the local cache is not used again.
    """

    def __init__(self, local: Locations, download: Callable[[str], bytes]) -> None:
        """Open the local cache. `download` fetches a blob by its digest, and checks it."""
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
        with ThreadPoolExecutor(_CONNECTIONS, "kernel-farm-download") as connections:
            for batch in batches(results, _SHARDS_AT_ONCE):
                if cache := self._cache:
                    with self._while_usable(cache):
                        self._download_into(cache, batch, connections)

    def blob(self, digest: str) -> bytes:
        if cache := self._cache:
            with self._while_usable(cache), contextlib.suppress(MissingBlob):
                return cache.read(digest)
        return self._download(digest)

    def close(self) -> None:
        if self._cache:
            self._cache.database.close()

    def _download_into(
        self, cache: Cache, results: Sequence[ShardResult | LookupResult], pool: ThreadPoolExecutor
    ) -> None:
        local_entries = cache.find({result.key for result in results if result.key})
        lacking = [result for result in results if local_entries.get(result.key or "") != result.artifacts]
        digests = {digest for result in lacking for digest in result.artifacts.values()}
        local_blobs = cache.blob_sizes(digests)
        fetched = pool.map(lambda each: self.blob(each) if each in local_blobs else self._download(each), digests)
        contents = dict(zip(digests, fetched, strict=True))
        # What was built here stays, even if the server has other bytes under its key.
        entries = (_entry_of(result, contents) for result in lacking)
        new = {entry.key: entry for entry in entries if entry and entry.key not in local_entries}
        cache.add_entries(list(new.values()), contents, lambda entry: _DOWNLOADED)
        # The blobs of a result that got no entry are stored too, since `blob` is about to be asked for them.
        without_entry = digests.difference(*(entry.sizes for entry in new.values()))
        cache.add_blobs(contents[digest] for digest in without_entry)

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


def _entry_of(result: ShardResult | LookupResult, contents: dict[str, bytes]) -> Entry | None:
    """Rebuild a result's entry from its metadata. Return None if it has none, or if that gives another key."""
    if not result.metadata or key_of(parts := parts_in(result.metadata, result.artifacts)) != result.key:
        return None
    return Entry.of(parts, {name: contents[digest] for name, digest in result.artifacts.items()}, result.metadata)
