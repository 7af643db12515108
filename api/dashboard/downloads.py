"""`Download`, the response that sends a blob to a browser, as a file to save."""

import asyncio
import contextlib

from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from cache.blob_service.service import BlobService
from cache.errors import CacheError, MissingBlob
from cache.namespaces import Blob

_HEADERS = {"Content-Disposition": "attachment", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Download(Response):
    def __init__(self, blobs: BlobService, blob: Blob) -> None:
        super().__init__(media_type="application/octet-stream", headers={**_HEADERS, "Content-Length": str(blob.size)})
        self._blobs = blobs
        self._blob = blob

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._blobs.stream(self._blob)) as pieces:
            try:
                piece = await anext(pieces, b"")
            except MissingBlob as error:
                raise HTTPException(404, str(error)) from None
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            gone = asyncio.ensure_future(_until_disconnected(receive))
            try:
                # A blob that fails its check on the way ends short of its Content-Length, which closes the connection.
                with contextlib.suppress(MissingBlob, CacheError):
                    while piece and not gone.done():
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                        # A send first waits until the client has taken the one before. So this empty one keeps the
                        # next piece from being read until the client is ready for it.
                        await send({"type": "http.response.body", "body": b"", "more_body": True})
                        piece = await anext(pieces, b"")
                    await send({"type": "http.response.body"})
            finally:
                gone.cancel()


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
