"""Streams large blobs to clients, after verifying their digests.

A client that stops reading holds no thread, and one piece of its blob in memory. A blob that is small enough to be
verified in memory is a single piece.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import anyio
from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.namespaces import Blob
from cache.streams import verified_pieces

# A blob up to the first size is verified in memory, while all such blobs fit in the second. Any other is read twice:
# once to verify it, and once to send it.
_IN_MEMORY_BYTES, _TOTAL_IN_MEMORY_BYTES = 4 * 2**20, 32 * 2**20
_VERIFYING_THREADS, _READING_THREADS = 8, 16
_SHARE_VERIFICATION_SECONDS = 60

# A reader returns the next piece of a body, or no bytes at its end.
_Reader = Callable[[], Awaitable[bytes]]


@dataclass
class _Verification:
    outcome: asyncio.Future[None]
    started_at: float
    downloads: int = 0


class Downloads:
    """The state that all downloads share. It has threads of its own, so that downloads cannot starve other requests."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._verifying = anyio.CapacityLimiter(_VERIFYING_THREADS)
        self._reading = anyio.CapacityLimiter(_READING_THREADS)
        self._verifications: dict[str, _Verification] = {}
        self._in_memory = 0

    async def open(self, blob: Blob, opened: contextlib.ExitStack) -> _Reader:
        """Return a reader of a blob. What it holds is released when `opened` closes.

        No byte is handed out before the whole blob is verified, since a response that has started cannot become a 404.
        """
        pieces = opened.enter_context(contextlib.closing(verified_pieces(self._cache, *blob)))
        read: Callable[[], bytes] = functools.partial(next, pieces, b"")
        if blob.size <= _IN_MEMORY_BYTES and self._in_memory + blob.size <= _TOTAL_IN_MEMORY_BYTES:
            self._count_in_memory(blob.size)
            opened.callback(self._count_in_memory, -blob.size)
            # The first read returns the whole blob, and `verified_pieces` raises before that if it is damaged.
            read = functools.partial(b"".join, pieces)
        else:
            await self._verify(blob.digest, opened)
        return functools.partial(anyio.to_thread.run_sync, read, limiter=self._reading)

    def _count_in_memory(self, size: int) -> None:
        self._in_memory += size

    async def _verify(self, digest: str, opened: contextlib.ExitStack) -> None:
        """Check a blob's digest. Overlapping downloads share this, and each still hashes what it sends."""
        now, check = asyncio.get_running_loop().time(), self._verifications.get(digest)
        if check is None or now - check.started_at > _SHARE_VERIFICATION_SECONDS:
            checking = anyio.to_thread.run_sync(self._cache.check, digest, limiter=self._verifying)
            check = self._verifications[digest] = _Verification(asyncio.ensure_future(checking), now)
        check.downloads += 1

        @opened.callback
        def leave() -> None:
            check.downloads -= 1
            if not check.downloads and self._verifications.get(digest) is check:
                del self._verifications[digest]

        # Other downloads may be waiting for the same check, so cancelling this one must not cancel it.
        await asyncio.shield(check.outcome)


class Download(Response):
    """The response that streams one blob."""

    def __init__(self, downloads: Downloads, blob: Blob, media_type: str, headers: Mapping[str, str]) -> None:
        super().__init__(media_type=media_type, headers=headers)
        self._downloads = downloads
        self._blob = blob

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as opened:
            try:
                read = await self._downloads.open(self._blob, opened)
                piece = await read()
            except MissingBlob as error:
                raise HTTPException(404, str(error)) from None
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            gone = asyncio.ensure_future(_until_disconnected(receive))
            opened.callback(gone.cancel)
            sent = 0
            # A blob that changes after its check ends short of its Content-Length, which closes the connection.
            with contextlib.suppress(MissingBlob, CacheError):
                while piece and not gone.done():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    sent += len(piece)
                    # A send first waits until the client has taken the one before. So this empty one keeps the next
                    # piece from being read until the client is ready for it.
                    await send({"type": "http.response.body", "body": b"", "more_body": sent < self._blob.size})
                    piece = await read() if sent < self._blob.size else b""


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
