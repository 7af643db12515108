"""A plain HTTP key-value cache: GET, HEAD, PUT and DELETE of bytes under a name. Most tools need no more."""

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from api.protocols.names import Name
from api.rest.blob_transfer import receive_upload, send_blob
from cache.namespaces import Namespace
from farm.client.transport import CHECKSUM_HEADER
from farm.coordination.observer import Observer

ANY_NAME = "/{name:path}"
# A PUT may change what a name holds, so no proxy may cache the response.
MUTABLE = {"Cache-Control": "no-store"}


def miss(namespace: Namespace) -> HTTPException:
    return HTTPException(404, f"{namespace.name}'s cache has nothing under that name")


def count_lookup(observer: Observer, namespace: Namespace, request: Request, *, is_hit: bool) -> None:
    """Count a GET as a hit or a miss. A HEAD is left out, since tools send one before each write."""
    if request.method == "GET":
        hits, misses = (1, 0) if is_hit else (0, 1)
        observer.looked_up(namespace.name, hits, misses)


def router(namespace: Namespace, observer: Observer) -> APIRouter:
    routes = APIRouter(prefix=f"/{namespace.name}", include_in_schema=False)

    @routes.api_route(ANY_NAME, methods=["GET", "HEAD"])
    def download(name: Name, request: Request) -> Response:
        blob = namespace.get(name)
        count_lookup(observer, namespace, request, is_hit=bool(blob))
        if not blob:
            raise miss(namespace)
        return send_blob(namespace.cache, request, blob, MUTABLE | {CHECKSUM_HEADER: blob.digest})

    @routes.put(ANY_NAME)
    async def upload(name: Name, request: Request) -> Response:
        if not name:
            raise HTTPException(400, f"give a name after /{namespace.name}/")
        async with receive_upload(namespace.cache, request, request.headers.get(CHECKSUM_HEADER)) as body:
            await run_in_threadpool(namespace.put, name, body)
        return Response()

    @routes.delete(ANY_NAME)
    def delete(name: Name) -> Response:
        if not namespace.delete(name):
            raise miss(namespace)
        return Response()

    return routes
