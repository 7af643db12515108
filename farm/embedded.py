"""The farm inside one command or program: local processes, a folder and SQLite."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence

from cache.database import Database
from cache.directory_store import DirectoryStore
from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.keys import digest_of
from farm.coordinator import Coordinator
from farm.errors import ArtifactError, FarmUnavailable
from farm.jobs import ShardSpec
from farm.kernels import Kernel
from farm.locations import Locations
from farm.status import JobStatus
from workers.pool import Pool


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except CacheError as error:
        raise FarmUnavailable(str(error)) from None
    except MissingBlob as error:
        raise ArtifactError(str(error)) from None


def open_cache(locations: Locations) -> Cache:
    with _public_errors():
        return Cache(DirectoryStore(locations.store), Database(locations.index))


class EmbeddedFarm:
    def __init__(self, locations: Locations, pool: Pool) -> None:
        self.pool = pool
        self._cache = open_cache(locations)

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        digests = [digest_of(kernel.source) for kernel in kernels]
        specs = [
            ShardSpec(kernel.name, target, digest, options)
            for kernel, digest in zip(kernels, digests, strict=True)
            for target, options in kernel.shards.items()
        ]
        with _public_errors():
            self._cache.add_blobs(kernel.source for kernel in kernels)
            return Coordinator(self._cache, self.pool, self.pool, scope=uuid.uuid4().hex).run(specs, on_progress)

    def blob(self, digest: str) -> bytes:
        with _public_errors():
            return self._cache.read(digest)

    def close(self) -> None:
        self._cache.database.close()
