"""Sends blobs that are too large to hand over whole. A client that stops reading holds one piece, and no thread."""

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

# A blob up to this size is checked in memory, while all such fit the total. Any other is read twice.
_IN_MEMORY_BYTES, _TOTAL_IN_MEMORY_BYTES = 4 * 2**20, 32 * 2**20
_CHECKING_THREADS, _READING_THREADS = 8, 16
_SHARE_CHECK_SECONDS = 60

# Gives the next piece of a body, or nothing at its end.
_Reader = Callable[[], Awaitable[bytes]]


@dataclass
class _Check:
    outcome: asyncio.Future[None]
    started_at: float
    downloads: int = 0


class Downloads:
    """It has threads of its own, so that a crowd of downloads cannot take those that answer other requests."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._checking = anyio.CapacityLimiter(_CHECKING_THREADS)
        self._reading = anyio.CapacityLimiter(_READING_THREADS)
        self._checks: dict[str, _Check] = {}
        self._in_memory = 0

    async def open(self, blob: Blob, opened: contextlib.ExitStack) -> _Reader:
        """Checks the whole blob first: once an answer has started it cannot become a miss."""
        pieces = opened.enter_context(contextlib.closing(verified_pieces(self._cache, *blob)))
        read: Callable[[], bytes] = functools.partial(next, pieces, b"")
        if blob.size <= _IN_MEMORY_BYTES and self._in_memory + blob.size <= _TOTAL_IN_MEMORY_BYTES:
            self._count_in_memory(blob.size)
            opened.callback(self._count_in_memory, -blob.size)
            read = functools.partial(b"".join, pieces)
        else:
            await self._check(blob.digest, opened)
        return functools.partial(anyio.to_thread.run_sync, read, limiter=self._reading)

    def _count_in_memory(self, size: int) -> None:
        self._in_memory += size

    async def _check(self, digest: str, opened: contextlib.ExitStack) -> None:
        """Downloads of one blob that overlap share a check. Each still hashes what it sends."""
        now, check = asyncio.get_running_loop().time(), self._checks.get(digest)
        if check is None or now - check.started_at > _SHARE_CHECK_SECONDS:
            checking = anyio.to_thread.run_sync(self._cache.check, digest, limiter=self._checking)
            check = self._checks[digest] = _Check(asyncio.ensure_future(checking), now)
        check.downloads += 1

        @opened.callback
        def leave() -> None:
            check.downloads -= 1
            if not check.downloads and self._checks.get(digest) is check:
                del self._checks[digest]

        await asyncio.shield(check.outcome)


class Download(Response):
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
                    # A send first waits for the client to take the one before, so this keeps the next piece unread.
                    await send({"type": "http.response.body", "body": b"", "more_body": sent < self._blob.size})
                    piece = await read() if sent < self._blob.size else b""


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
