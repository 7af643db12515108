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
    """Reads blobs through the local cache. If that cannot be used, they are downloaded and not kept."""

    def __init__(self, local: Locations, download: Callable[[str], bytes]) -> None:
        """Open the local cache. `download` fetches a blob by its digest, and checks it."""
        self._download = download
        self._cache: Cache | None = None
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
                        self._keep(cache, batch, connections)

    def blob(self, digest: str) -> bytes:
        if cache := self._cache:
            with self._while_usable(cache), contextlib.suppress(MissingBlob):
                return cache.read(digest)
        return self._download(digest)

    def close(self) -> None:
        if self._cache:
            self._cache.database.close()

    def _keep(self, cache: Cache, results: Sequence[ShardResult | LookupResult], pool: ThreadPoolExecutor) -> None:
        held = cache.find({result.key for result in results if result.key})
        wanted = [result for result in results if held.get(result.key or "") != result.artifacts]
        digests = {digest for result in wanted for digest in result.artifacts.values()}
        here = cache.blob_sizes(digests)
        fetched = pool.map(lambda digest: self.blob(digest) if digest in here else self._download(digest), digests)
        contents = dict(zip(digests, fetched, strict=True))
        # What was built here stays, even if the server has other bytes under its key.
        new = {entry.key: entry for each in wanted if (entry := _entry_of(each, contents)) and entry.key not in held}
        cache.add_entries(list(new.values()), contents, lambda entry: _DOWNLOADED)
        cache.add_blobs(contents[digest] for digest in digests.difference(*(entry.sizes for entry in new.values())))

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
    """Rebuild a result's entry from its metadata. Return None if the server makes its keys from other parts."""
    if not result.metadata or key_of(parts := parts_in(result.metadata)) != result.key:
        return None
    return Entry.of(parts, {name: contents[digest] for name, digest in result.artifacts.items()}, result.metadata)
