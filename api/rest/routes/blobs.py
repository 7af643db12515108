"""/v1/blobs: uploads sources, and downloads artifacts and sources, by their SHA-256."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response
from starlette.concurrency import run_in_threadpool

from api.rest.blob_transfer import immutable_headers, receive_upload, send_blob
from api.rest.hot_blobs import HotBlobs
from cache.entries import Cache
from cache.keys import DIGEST_PATTERN
from cache.namespaces import Blob
from cache.stores.store import blob_name
from cache.streams import Spool

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]


def router(cache: Cache, hot: HotBlobs) -> APIRouter:
    routes = APIRouter(prefix="/v1/blobs")

    def store_source(source: Spool) -> None:
        """Add a source to the cache and, if it is new there, make it survive a power cut."""
        if cache.add_digested({source.digest: (source.contents(), source.size)}):
            cache.store.flush([blob_name(source.digest)])

    @routes.put("/{sha256}", status_code=201, response_class=Response)
    async def upload(sha256: Sha256, request: Request) -> None:
        """Send a source ahead of the jobs that name it by `source_digest`."""
        async with receive_upload(cache, request, sha256) as source:
            await run_in_threadpool(store_source, source)

    @routes.get("/{sha256}", response_class=Response)
    @routes.head("/{sha256}", response_class=Response, name="probe")
    def download(sha256: Sha256, request: Request) -> Response:
        """An artifact or a source. A damaged one is a 404."""
        if (size := cache.blob_sizes([sha256]).get(sha256)) is None:
            raise HTTPException(404, f"the blob {sha256} is not in the store")
        response = send_blob(cache, request, Blob(sha256, size), immutable_headers(sha256))
        return hot.offer(request, response, sha256, cache.blob_sizes)

    return routes
