"""`EmbeddedFarm`, which builds inside one command or program, with a local pool of compile processes and no server."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from cache.entries import Cache
from cache.errors import CacheError, Locked, MissingBlob, Unwritable
from cache.index.uses import set_hold
from cache.keys import digest_of
from cache.streams import open_verified
from farm.build.overlay_cache import Overlay
from farm.build.weight_storing import store_weights
from farm.cache_access.connections import BUILD_PATIENCE_SECONDS, connect_cache, public_errors
from farm.coordination.coordinator import Coordinator
from farm.coordination.jobs import Submission
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.lookup import look_up
from farm.inspection.miss_causes import explain
from farm.spec.kernels import Kernel
from farm.spec.locations import Locations
from farm.spec.projects import NO_PROJECT
from farm.spec.shards import ShardSpec, link_specs, specs_of
from farm.spec.status import BlobCheck, Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.pools.local import LocalPool
from workers.spec.links import Interface

Answer = TypeVar("Answer")
_log = logging.getLogger(__name__)
# A long-running program tries its cache again after this, since a full disk or a held lock may have passed.
_RETRY_SECONDS = 30


class EmbeddedFarm:
    """A `Farm` that runs the coordinator in the caller's thread.

    While a cache with a SQLite index cannot be written, the work is done in a temporary `Overlay`, which still serves
    the cache's hits. What is compiled there is usually lost at `close`. With PostgreSQL, the error is raised instead.
    The caller owns `pool`, and `close` leaves it running.
    """

    def __init__(
        self, locations: Locations, pool: LocalPool, project: str = NO_PROJECT, with_metadata: bool = True
    ) -> None:
        """A caller that reads no metadata from a build's results clears `with_metadata`, which makes hits quicker."""
        self._with_metadata = with_metadata
        self._locations = locations
        self._project = project
        self.pool = pool
        self._cache: Cache | None = None
        self._overlay: Overlay | None = None
        self._opening = threading.Lock()
        # This is why the cache could not be written at the last attempt.
        self._write_error: Unwritable | None = None
        self._retry_at = 0.0
        self._has_warned = False
        # The cache is opened now, so that a wrong location is reported before any work starts.
        with public_errors():
            self._try_cache(lambda cache: None)

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        return self._run(kernels, specs_of(kernels), on_progress)

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        return self._run(kernels, link_specs(specs_of(kernels), interface), on_progress)

    def look_up(
        self, kernels: Sequence[Kernel], with_metadata: bool = False, check_blobs: BlobCheck = "never"
    ) -> Lookup:
        specs = specs_of(kernels)

        def ask(cache: Cache) -> Lookup:
            with contextlib.closing(CanonicalForms(cache, self.pool)) as forms:
                return look_up(cache, forms, specs, _sources_of(kernels), with_metadata, check_blobs)

        with public_errors():
            return self._try_cache(ask) or ask(self._overlay_for(kernels, specs))

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation:
        specs = specs_of(kernels)

        def ask(cache: Cache) -> Explanation:
            with contextlib.closing(CanonicalForms(cache, self.pool)) as forms:
                return explain(cache, forms, self.pool, specs, _sources_of(kernels), self._project)

        with public_errors():
            return self._try_cache(ask) or ask(self._overlay_for(kernels, specs))

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """Do nothing, since the blobs are in this farm's own cache already."""

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        with contextlib.suppress(CacheError):
            self._try_cache(lambda cache: set_hold(cache.database, hold, keys, cache.clock()))

    def blob(self, digest: str) -> bytes:
        return self._read(digest, Cache.read)

    def open_blob(self, digest: str) -> BinaryIO:
        return self._read(digest, open_verified)

    def _read(self, digest: str, read: Callable[[Cache, str], Answer]) -> Answer:
        with public_errors():
            try:
                # An overlay reads through to the real store, so once there is one it serves every blob.
                cache = self._overlay.cache if self._overlay else self._cache
                assert cache
                return read(cache, digest)
            except MissingBlob:
                # The read dropped the blob's entries only from the overlay's index.
                if self._overlay:
                    self._try_cache(lambda cache: cache.forget([digest]))
                raise

    def close(self) -> None:
        if self._cache:
            self._cache.database.close()
        if self._overlay:
            self._overlay.close()

    def _run(
        self, kernels: Sequence[Kernel], specs: Sequence[ShardSpec], on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        submission = Submission(specs, project=self._project)

        def run(cache: Cache) -> JobStatus:
            store_weights(cache, kernels)
            cache.add_blobs(_sources_of(kernels).values())
            return Coordinator(cache, self.pool, self.pool).run(submission, on_progress, self._with_metadata)

        with public_errors():
            if not (status := self._try_cache(run)):
                status = run(overlay := self._overlay_for(kernels, specs))
                if compiled := {each.key for each in status.results if each.key and each.state == "compiled"}:
                    self._copy_to_real_cache(overlay, compiled)
            return status

    def _try_cache(self, work: Callable[[Cache], Answer]) -> Answer | None:
        """Run `work` on the real cache. Return None if that cannot be written, or could not within `_RETRY_SECONDS`."""
        if time.monotonic() < self._retry_at:
            return None
        try:
            with self._opening:
                self._cache = self._cache or connect_cache(self._locations, patience=BUILD_PATIENCE_SECONDS)
            return work(self._cache)
        except Unwritable as error:
            # An index that is not a path is in PostgreSQL, which an overlay cannot stand in for.
            if not isinstance(self._locations.index, Path):
                raise
            # A new exception is kept, since the traceback of this one would keep the whole job in memory.
            self._write_error, self._retry_at = type(error)(str(error)), time.monotonic() + _RETRY_SECONDS
            return None

    def _overlay_for(self, kernels: Sequence[Kernel], specs: Sequence[ShardSpec]) -> Cache:
        """Return the temporary cache, made ready to serve the real cache's hits for these shards."""
        with self._opening:
            try:
                self._overlay = self._overlay or Overlay(self._locations.store, Path(self._locations.index), self.pool)
            except CacheError as error:
                raise CacheError(f"{self._write_error}, and no temporary cache can be made: {error}") from None
        self._overlay.prepare(specs, _sources_of(kernels))
        return self._overlay.cache

    def _copy_to_real_cache(self, overlay: Cache, keys: set[str]) -> None:
        """Copy new results into the real cache if its lock has come free meanwhile, or else warn that they are lost."""
        if isinstance(self._write_error, Locked) and self._cache:
            with contextlib.suppress(CacheError, MissingBlob):
                for entry in overlay.entries(keys):
                    # One blob at a time is open, since a model may have thousands.
                    for digest, size in entry.sizes.items():
                        with open_verified(overlay, digest) as file:
                            self._cache.add_digested({digest: (file, size)})
                    self._cache.add_entries([entry], {})
                self._retry_at = 0
                return
        if not self._has_warned:
            self._has_warned = True
            _log.warning("New results are not kept: %s", self._write_error)


def _sources_of(kernels: Sequence[Kernel]) -> dict[str, bytes]:
    """Return the kernels' sources, and the files that those include, by digest."""
    files = {digest: data for kernel in kernels for digest, data in kernel.files.items()}
    return files | {digest_of(source): source for source in dict.fromkeys(kernel.source for kernel in kernels)}
