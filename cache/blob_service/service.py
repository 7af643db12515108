"""`BlobService`, the asynchronous face of a cache's blobs, which knows nothing of any transport."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Collection, Mapping

from cache.blob_service.commits import Commits
from cache.blob_service.downloads import Downloads
from cache.blob_service.lookups import Fetched, Lookups
from cache.blob_service.uploads import Upload, Uploads
from cache.entries import Cache
from cache.keys import digest_of
from cache.namespaces import Blob, Body, Namespace
from cache.stores.store import READ_BYTES


class BlobService:
    """Finds, reads and stores blobs. A server has one, and uses it only from its event loop, which it never blocks.

    A blob is either under a name in a tool's namespace, or bare, as sources, weights and artifacts are. Any method may
    raise `CacheError`. Checking a caller's rights, and limiting the size of what it sends, is the transport's job.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._namespace = functools.cache(functools.partial(Namespace, cache))
        self._lookups = Lookups(cache, self._namespace)
        self._downloads = Downloads(cache, self._lookups)
        self._commits = Commits(cache, self._namespace)
        self._uploads = Uploads(cache.store, self._commits)

    async def find(self, namespace: str | None, names: Collection[str]) -> dict[str, Blob]:
        """Return the blob of each of these names that exists, and mark it as used.

        With no namespace, the names are digests, and any blob in the cache is found, whatever refers to it.
        """
        return await self._lookups.find(namespace, names)

    def fetch(self, namespace: str | None, name: str) -> Awaitable[Fetched | None]:
        """Find one blob and, if it is small, read it. This never waits for the write lock, as `find` may."""
        return self._lookups.fetch(namespace, name)

    async def read(self, blobs: Collection[Blob]) -> dict[str, bytes]:
        """Return the verified bytes of these blobs by digest, less the lost and damaged ones, which become misses.

        All are held in memory at once, so the caller bounds their total size.
        """
        return await self._lookups.read(blobs)

    def stream(self, blob: Blob, offset: int = 0, length: int | None = None) -> AsyncGenerator[bytes]:
        """Yield up to `length` bytes of a blob from `offset` on, in pieces of at most `READ_BYTES`, none empty.

        A lost or damaged blob raises `MissingBlob` in place of a piece, at the latest of the last one. Close the
        generator, as `contextlib.aclosing` does.
        """
        return self._downloads.stream(blob, offset, length)

    def upload(self, digest: str | None = None, size: int | None = None) -> Upload:
        """Start to receive a blob, which must have this digest and this size, where they are given."""
        return Upload(self._uploads, digest, size)

    async def put(self, namespace: str, contents: Mapping[str, bytes]) -> None:
        """Store small blobs by name, replacing what the names held. The caller checks any digest that a name holds."""

        def digested() -> dict[str, Body]:
            return {name: Body(Blob(digest_of(data), len(data)), data) for name, data in contents.items()}

        is_small = sum(map(len, contents.values())) <= READ_BYTES
        await self._commits.in_a_batch(namespace, digested() if is_small else await asyncio.to_thread(digested))

    async def delete(self, namespace: str, name: str) -> bool:
        """Remove a name, and return whether it was there."""
        # This waits for the store and for the write lock, as a commit does.
        threads = self._uploads.committing
        return await asyncio.get_running_loop().run_in_executor(threads, self._namespace(namespace).delete, name)
