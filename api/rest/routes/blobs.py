"""/v1/blobs: uploads sources and weights, and downloads any blob, by their SHA-256."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from api.rest.blob_transfer import immutable_headers, receive_upload, send_blob
from api.rest.hot_blobs import HotBlobs
from api.rest.json_bodies import BoundedRoute
from api.rest.request_models import Body, at_most
from cache.entries import Cache
from cache.keys import DIGEST_PATTERN
from cache.namespaces import Blob
from cache.stores.store import blob_name
from cache.streams import Spool
from farm.client.weight_uploads import MAX_ASKED_BLOBS, MissingBlobs
from farm.spec.fields import Digest

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]


class BlobsBody(Body):
    digests: Annotated[list[Digest], Field(max_length=MAX_ASKED_BLOBS, fail_fast=True), at_most(MAX_ASKED_BLOBS)]


def router(cache: Cache, hot: HotBlobs, max_blob_size: int) -> APIRouter:
    routes = APIRouter(prefix="/v1/blobs")

    def missing(body: BlobsBody) -> MissingBlobs:
        """Say which of these blobs need uploading. The others count as used, so they stay for the job that follows."""
        stored = cache.keep_blobs(body.digests)
        return MissingBlobs(missing=[each for each in body.digests if each not in stored], max_blob_size=max_blob_size)

    routes.add_api_route("/missing", missing, methods=["POST"], route_class_override=BoundedRoute)

    def store_source(source: Spool) -> None:
        """Add a source or a weight to the cache and, if it is new there, make it survive a power cut."""
        if cache.add_digested({source.digest: (source.contents(), source.size)}):
            cache.store.flush([blob_name(source.digest)])

    @routes.put("/{sha256}", status_code=201, response_class=Response)
    async def upload(sha256: Sha256, request: Request) -> None:
        """Send a source or a weight ahead of the jobs that name it by its digest."""
        async with receive_upload(cache, request, sha256) as source:
            await run_in_threadpool(store_source, source)

    @routes.get("/{sha256}", response_class=Response)
    @routes.head("/{sha256}", response_class=Response, name="probe")
    def download(sha256: Sha256, request: Request) -> Response:
        """An artifact, a weight or a source. A damaged one is a 404."""
        if (size := cache.blob_sizes([sha256]).get(sha256)) is None:
            raise HTTPException(404, f"the blob {sha256} is not in the store")
        response = send_blob(cache, request, Blob(sha256, size), immutable_headers(sha256))
        return hot.offer(request, response, sha256, cache.blob_sizes)

    return routes
