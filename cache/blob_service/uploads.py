"""`Upload`, which takes a blob piece by piece, and stores it only if it is the blob that its sender announced."""

import asyncio
from collections.abc import Callable
from typing import Self

from cache.entries import Cache
from cache.namespaces import Blob, Namespace
from cache.stores.store import blob_name
from cache.streams import Spool


class Mismatch(ValueError):
    """An upload's bytes do not have the digest or the size that was announced. Nothing has been stored."""


class Upload:
    """One incoming blob. Close it, or use it in a `with` block: unless it was committed, that leaves nothing behind.

    It may stay open between requests, for a transport that resumes uploads.
    """

    def __init__(
        self, cache: Cache, namespace: Callable[[str], Namespace], digest: str | None, size: int | None
    ) -> None:
        self._cache, self._namespace, self._digest, self._size = cache, namespace, digest, size
        self._spool = Spool(cache.store)

    @property
    def received(self) -> int:
        return self._spool.size

    async def write(self, piece: bytes) -> None:
        """Add a piece, waiting if the disk is behind. Raise `Mismatch` at once if it goes past the announced size."""
        if self._size is not None and self.received + len(piece) > self._size:
            raise Mismatch(f"the body is larger than the {self._size:,} bytes that were announced")
        await asyncio.to_thread(self._spool.write, piece)

    async def commit(self, namespace: str | None = None, name: str = "") -> Blob:
        """Store the blob under a name in a namespace, or else bare. It is a hit as soon as this returns."""
        blob = Blob(self._spool.digest, self.received)
        if self._size not in (None, blob.size):
            raise Mismatch(f"the body has {blob.size:,} bytes, not {self._size:,}")
        if self._digest not in (None, blob.digest):
            raise Mismatch(f"the body's SHA-256 is {blob.digest}, not {self._digest}")
        if namespace:
            await asyncio.to_thread(self._namespace(namespace).put, name, self._spool)
        else:
            await asyncio.to_thread(self._store_bare, blob)
        return blob

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _store_bare(self, blob: Blob) -> None:
        if self._cache.add_digested({blob.digest: (self._spool.contents(), blob.size)}):
            self._cache.store.flush([blob_name(blob.digest)])
