"""Bytes under names, by GET, HEAD, PUT and DELETE. ccache and Triton need no more."""

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from api.protocols.names import Name
from api.rest.transfer import received, send_blob
from cache.namespaces import Namespace

ANY_NAME = "/{name:path}"
# A PUT may change what a name holds.
MUTABLE = {"Cache-Control": "no-store"}


def miss(namespace: Namespace) -> HTTPException:
    return HTTPException(404, f"{namespace.name}'s cache has nothing under that name")


def router(namespace: Namespace) -> APIRouter:
    routes = APIRouter(prefix=f"/{namespace.name}", include_in_schema=False)

    @routes.api_route(ANY_NAME, methods=["GET", "HEAD"])
    def download(name: Name, request: Request) -> Response:
        if not (blob := namespace.get(name)):
            raise miss(namespace)
        return send_blob(namespace.cache, request, blob, MUTABLE)

    @routes.put(ANY_NAME)
    async def upload(name: Name, request: Request) -> Response:
        if not name:
            raise HTTPException(400, f"give a name after /{namespace.name}/")
        async with received(namespace.cache, request) as body:
            await run_in_threadpool(namespace.put, name, body)
        return Response()

    @routes.delete(ANY_NAME)
    def delete(name: Name) -> Response:
        if not namespace.delete(name):
            raise miss(namespace)
        return Response()

    return routes
