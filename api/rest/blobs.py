"""The blob routes."""

from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Path, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.keys import DIGEST_PATTERN, digest_of
from cache.store import blob_name

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]
_BINARY = "application/octet-stream"


def _headers(digest: str) -> dict[str, str]:
    return {"ETag": f'"{digest}"', "Cache-Control": "max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}


def router(cache: Cache) -> APIRouter:
    routes = APIRouter(prefix="/v1/blobs")

    @routes.put("/{sha256}", status_code=201, response_class=Response)
    async def upload(sha256: Sha256, request: Request) -> None:
        """Send a source ahead of the jobs that name it by `source_digest`."""
        try:
            body = await request.body()
        except ClientDisconnect:
            raise HTTPException(400, "the upload was cut short") from None
        if (actual := await run_in_threadpool(digest_of, body)) != sha256:
            raise HTTPException(400, f"the body's SHA-256 is {actual}, not {sha256}")
        if await run_in_threadpool(cache.add_digested, {sha256: (body, len(body))}):
            await run_in_threadpool(cache.store.flush, [blob_name(sha256)])

    @routes.get("/{sha256}", response_class=Response)
    def download(sha256: Sha256, if_none_match: Annotated[str, Header()] = "") -> Response:
        """An artifact or a source. It is checked against its digest before it is sent."""
        try:
            data = cache.read(sha256)
        except MissingBlob as error:
            raise HTTPException(404, str(error)) from None
        if f'"{sha256}"' in if_none_match:
            return Response(status_code=304, headers=_headers(sha256))
        return Response(data, media_type=_BINARY, headers=_headers(sha256))

    @routes.head("/{sha256}", response_class=Response)
    def probe(sha256: Sha256) -> Response:
        """Whether a blob is there, and its size."""
        if (size := cache.blob_sizes([sha256]).get(sha256)) is None:
            raise HTTPException(404, f"the blob {sha256} is not in the store")
        return Response(media_type=_BINARY, headers={**_headers(sha256), "Content-Length": str(size)})

    return routes
