"""The farm inside one command or program: local processes, a folder and SQLite."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cache.database import Database, sqlite_path
from cache.directory_store import DirectoryStore
from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.keys import digest_of
from farm import settings
from farm.coordinator import Coordinator
from farm.errors import ArtifactError, FarmUnavailable, UsageError
from farm.jobs import ShardSpec
from farm.kernels import Kernel
from farm.status import JobStatus
from workers.local_pool import LocalPool


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except CacheError as error:
        raise FarmUnavailable(str(error)) from None
    except MissingBlob as error:
        raise ArtifactError(str(error)) from None


def open_cache(store: str | None, database: str | None, on_new: Callable[[], None] = lambda: None) -> Cache:
    """The index lies in the store's folder unless told otherwise. `on_new` is called before one is created."""
    if store and store.startswith("file://"):
        store = unquote(urlsplit(store).path)
    if store and "://" in store:
        raise UsageError(f"{store.partition('://')[0]}:// stores are not supported: give a folder")
    root = (Path(store).expanduser() if store else settings.home()).absolute()
    try:
        index = sqlite_path(database) if database else root / "index.sqlite"
    except CacheError as error:
        raise UsageError(str(error)) from None
    if not index.is_file():
        on_new()
    with _public_errors():
        return Cache(DirectoryStore(root), Database(index))


class EmbeddedFarm:
    def __init__(self, store: str | None = None, database: str | None = None, workers: int | None = None) -> None:
        self.pool = LocalPool(workers or settings.cores(), settings.limits())
        try:
            # An empty cache can only miss, so the compiler may load while the index is being made.
            self._cache = open_cache(store, database, on_new=self.pool.start)
        except BaseException:
            self.pool.close()
            raise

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
        self.pool.close()
        self._cache.database.close()
