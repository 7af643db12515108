"""Bodies of any size, between a connection and the cache."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Generator, Mapping

from fastapi import HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.namespaces import Blob
from cache.store import PIECE_BYTES
from cache.streams import Spool, verified_pieces

BINARY = "application/octet-stream"
# A blob up to this size is checked in memory. A larger one is read twice: once to check it, and once to send it.
_IN_MEMORY_BYTES = 4 * 2**20
NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


@contextlib.asynccontextmanager
async def received(cache: Cache, request: Request, digest: str | None = None) -> AsyncIterator[Spool]:
    """The whole body, which must have this digest if one is given."""
    with contextlib.closing(Spool(cache.store)) as body:
        try:
            async for piece in request.stream():
                if body.size + len(piece) <= PIECE_BYTES:
                    body.write(piece)
                else:
                    await run_in_threadpool(body.write, piece)
        except ClientDisconnect:
            raise HTTPException(400, "the upload was cut short") from None
        if digest and body.digest != digest:
            raise HTTPException(400, f"the body's SHA-256 is {body.digest}, not {digest}")
        yield body


def immutable(digest: str) -> dict[str, str]:
    """The headers for a blob that is asked for by its digest."""
    return {"ETag": f'"{digest}"', "Cache-Control": "max-age=31536000, immutable"}


def send_blob(cache: Cache, request: Request, blob: Blob, headers: Mapping[str, str]) -> Response:
    """For a GET or a HEAD."""
    headers = {**headers, **NO_SNIFFING}
    if headers.get("ETag", "\n") in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    headers["Content-Length"] = str(blob.size)
    if request.method == "HEAD":
        return Response(media_type=BINARY, headers=headers)
    pieces = verified_pieces(cache, *blob)
    try:
        if blob.size <= _IN_MEMORY_BYTES:
            return Response(b"".join(pieces), media_type=BINARY, headers=headers)
        # Once the answer has started it cannot become a miss, and a client may use what it has been sent so far.
        cache.check(blob.digest)
        return _Stream(next(pieces), pieces, headers)
    except MissingBlob as error:
        raise HTTPException(404, str(error)) from None


class _Stream(StreamingResponse):
    def __init__(self, first: bytes, rest: Generator[bytes], headers: Mapping[str, str]) -> None:
        super().__init__(itertools.chain([first], rest), media_type=BINARY, headers=headers)
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A blob that changes after its check ends short of its Content-Length, which closes the connection.
        with contextlib.closing(self._rest), contextlib.suppress(MissingBlob, CacheError):
            await super().__call__(scope, receive, send)
