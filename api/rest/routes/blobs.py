"""/v1/blobs: uploads sources and weights, and downloads any blob, by their SHA-256."""

import re
from typing import Annotated

from fastapi import APIRouter, FastAPI, HTTPException, Path
from pydantic import Field

from api.rest import problems
from api.rest.blob_transfer import BlobTransfers, empty_reply
from api.rest.exchanges import Exchange, Reply, Route
from api.rest.json_bodies import BoundedRoute
from api.rest.request_models import Body, at_most
from cache.entries import Cache
from cache.keys import DIGEST_PATTERN
from farm.client.weight_uploads import MAX_ASKED_BLOBS, MissingBlobs
from farm.spec.fields import Digest

Sha256 = Annotated[str, Path(pattern=DIGEST_PATTERN)]
PREFIX = "/v1/blobs/"
_PATTERN = PREFIX + "{sha256}"
_DIGEST = re.compile(DIGEST_PATTERN)
_CREATED = empty_reply(201)


class BlobsBody(Body):
    digests: Annotated[list[Digest], Field(max_length=MAX_ASKED_BLOBS, fail_fast=True), at_most(MAX_ASKED_BLOBS)]


def router(cache: Cache, max_blob_size: int) -> APIRouter:
    routes = APIRouter(prefix="/v1/blobs", route_class=BoundedRoute)

    @routes.post("/missing")
    def missing(body: BlobsBody) -> MissingBlobs:
        """Say which of these blobs need uploading. The others count as used, so they stay for the job that follows."""
        stored = cache.keep_blobs(body.digests)
        return MissingBlobs(missing=[each for each in body.digests if each not in stored], max_blob_size=max_blob_size)

    return routes


def route(transfers: BlobTransfers) -> Route:
    async def download(exchange: Exchange) -> Reply:
        digest = _digest_in(exchange.path)
        if not (reply := await transfers.send_by_digest(exchange, None, digest, digest)):
            raise HTTPException(404, f"the blob {digest} is damaged or not in the store")
        return reply

    async def upload(exchange: Exchange) -> Reply:
        digest = _digest_in(exchange.path)
        await transfers.receive(exchange, None, digest, digest)
        return _CREATED

    return Route(_PATTERN, {"GET": download, "HEAD": download, "PUT": upload})


def document(app: FastAPI) -> None:
    """Add `route` to the OpenAPI document, since the framework does not serve it."""
    digest = {"name": "sha256", "in": "path", "required": True, "schema": {"type": "string", "pattern": DIGEST_PATTERN}}
    found = "An artifact, a weight or a source. A damaged one is a 404."
    app.openapi()["paths"][_PATTERN] = {
        method: {
            "summary": name.capitalize(),
            "description": description,
            "operationId": f"{name}_v1_blobs__sha256__{method}",
            "parameters": [digest],
            "responses": {status: {"description": "Successful Response"}, **problems.DOCUMENTED},
        }
        for method, name, status, description in [
            ("put", "upload", "201", "Send a source or a weight ahead of the jobs that name it by its digest."),
            ("head", "probe", "200", found),
            ("get", "download", "200", found),
        ]
    }


def _digest_in(path: str) -> str:
    if not _DIGEST.fullmatch(digest := path.removeprefix(PREFIX)):
        raise HTTPException(422, f"sha256: {problems.NOT_A_DIGEST}")
    return digest
