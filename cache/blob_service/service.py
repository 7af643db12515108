"""`BlobService`, the asynchronous face of a cache's blobs, which knows nothing of any transport."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Collection, Mapping

from cache.blob_service.uploads import Upload
from cache.entries import Cache
from cache.errors import MissingBlob
from cache.namespaces import Blob, Namespace
from cache.streams import verified_pieces


class BlobService:
    """Finds, reads and stores blobs. A server has one, and uses it only from its event loop, which it never blocks.

    A blob is either under a name in a tool's namespace, or bare, as sources, weights and artifacts are. Any method may
    raise `CacheError`. Checking a caller's rights, and limiting the size of what it sends, is the transport's job.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._namespace = functools.cache(functools.partial(Namespace, cache))

    async def find(self, namespace: str, names: Collection[str]) -> dict[str, Blob]:
        """Return the blob of each of these names that exists, and mark it as used."""
        return await asyncio.to_thread(self._namespace(namespace).find, names)

    async def find_bare(self, digests: Collection[str]) -> dict[str, Blob]:
        """Return each of these blobs that is in the cache, by its digest, whatever refers to it."""
        sizes = await asyncio.to_thread(self.cache.blob_sizes, digests)
        return {digest: Blob(digest, size) for digest, size in sizes.items()}

    async def read(self, blobs: Collection[Blob]) -> dict[str, bytes]:
        """Return the verified bytes of these blobs by digest, less the lost and damaged ones, which become misses.

        All are held in memory at once, so the caller bounds their total size.
        """
        found = {}
        for blob in blobs:
            with contextlib.suppress(MissingBlob):
                found[blob.digest] = await asyncio.to_thread(self.cache.read, blob.digest)
        return found

    async def stream(self, blob: Blob, offset: int = 0, length: int | None = None) -> AsyncGenerator[bytes]:
        """Yield up to `length` bytes of a blob from `offset` on, in pieces of at most `READ_BYTES`, none empty.

        A lost or damaged blob raises `MissingBlob` in place of a piece, at the latest of the last one. Close the
        generator, as `contextlib.aclosing` does.
        """
        await asyncio.to_thread(self.cache.check, blob.digest)
        end, position = blob.size if length is None else min(offset + length, blob.size), 0
        with contextlib.closing(verified_pieces(self.cache, *blob)) as pieces:
            while position < end and (piece := await asyncio.to_thread(next, pieces, b"")):
                if wanted := piece[max(offset - position, 0) : end - position]:
                    yield wanted
                position += len(piece)

    def upload(self, digest: str | None = None, size: int | None = None) -> Upload:
        """Start to receive a blob, which must have this digest and this size, where they are given."""
        return Upload(self.cache, self._namespace, digest, size)

    async def put(self, namespace: str, contents: Mapping[str, bytes]) -> None:
        """Store small blobs by name, replacing what the names held. The caller checks any digest that a name holds."""
        for name, data in contents.items():
            with self.upload() as upload:
                await upload.write(data)
                await upload.commit(namespace, name)

    async def delete(self, namespace: str, name: str) -> bool:
        """Remove a name, and return whether it was there."""
        return await asyncio.to_thread(self._namespace(namespace).delete, name)
