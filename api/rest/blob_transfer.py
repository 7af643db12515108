"""Receives uploads and sends blobs of any size in bounded memory, for every route that moves files."""

import contextlib
from collections.abc import AsyncIterator, Mapping

from fastapi import HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from api.rest.downloads import Download
from cache.entries import Cache
from cache.errors import MissingBlob
from cache.namespaces import Blob
from cache.stores.store import PIECE_BYTES, READ_BYTES
from cache.streams import Spool, verified_pieces

BINARY = "application/octet-stream"
NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


@contextlib.asynccontextmanager
async def receive_upload(cache: Cache, request: Request, digest: str | None = None) -> AsyncIterator[Spool]:
    """Read the whole body, into a temporary file if it is large. It must have this digest, if one is given."""
    with contextlib.closing(Spool(cache.store)) as body:
        try:
            async for piece in request.stream():
                # A spool of up to this size is in memory, so writing to it cannot block the event loop.
                if body.size + len(piece) <= PIECE_BYTES:
                    body.write(piece)
                else:
                    await run_in_threadpool(body.write, piece)
        except ClientDisconnect:
            raise HTTPException(400, "the upload was cut short") from None
        if digest and body.digest != digest:
            raise HTTPException(400, f"the body's SHA-256 is {body.digest}, not {digest}")
        yield body


def immutable_headers(digest: str) -> dict[str, str]:
    """Return the caching headers for a blob that is asked for by its digest."""
    return {"ETag": f'"{digest}"', "Cache-Control": "max-age=31536000, immutable"}


def send_blob(cache: Cache, request: Request, blob: Blob, headers: Mapping[str, str]) -> Response:
    """Answer a GET or a HEAD with a blob. A GET of one that is missing or damaged in the store gives a 404.

    A HEAD, or a GET whose If-None-Match has the ETag in `headers`, is answered without reading the store.
    """
    headers = {**headers, **NO_SNIFFING}
    if "ETag" in headers and headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    headers["Content-Length"] = str(blob.size)
    if request.method == "HEAD":
        return Response(media_type=BINARY, headers=headers)
    if blob.size > READ_BYTES:
        return Download(request.app.state.downloads, blob, BINARY, headers)
    try:
        return Response(b"".join(verified_pieces(cache, *blob)), media_type=BINARY, headers=headers)
    except MissingBlob as error:
        raise HTTPException(404, str(error)) from None
