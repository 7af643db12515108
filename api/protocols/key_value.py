"""A plain HTTP key-value cache: GET, HEAD, PUT and DELETE of bytes under a name. Most tools need no more."""

import functools

from starlette.exceptions import HTTPException

from api.protocols.names import name_in
from api.rest.blob_transfer import BlobTransfers, empty_reply
from api.rest.exchanges import Exchange, Reply, Route
from api.rest.problems import problem
from farm.client.transport import CHECKSUM_HEADER
from farm.coordination.observer import Observer

DONE = empty_reply(200)
_CHECKSUM = CHECKSUM_HEADER.lower().encode()


def pattern_of(namespace: str) -> str:
    return f"/{namespace}/{{name:path}}"


@functools.cache
def miss(namespace: str) -> Reply:
    return Reply.of(problem(404, f"{namespace}'s cache has nothing under that name"))


def count_lookup(observer: Observer, namespace: str, exchange: Exchange, *, is_hit: bool) -> None:
    """Count a GET as a hit or a miss. A HEAD is left out, since tools send one before each write."""
    if exchange.method == "GET":
        hits, misses = (1, 0) if is_hit else (0, 1)
        observer.looked_up(namespace, hits, misses)


def route(namespace: str, transfers: BlobTransfers, observer: Observer) -> Route:
    async def download(exchange: Exchange) -> Reply:
        reply = await transfers.send_by_name(exchange, namespace, name_in(exchange.path))
        count_lookup(observer, namespace, exchange, is_hit=bool(reply))
        return reply or miss(namespace)

    async def upload(exchange: Exchange) -> Reply:
        if not (name := name_in(exchange.path)):
            raise HTTPException(400, f"give a name after /{namespace}/")
        await transfers.receive(
            exchange, namespace, name, exchange.headers.get(_CHECKSUM, b"").decode("latin1") or None
        )
        return DONE

    async def delete(exchange: Exchange) -> Reply:
        return DONE if await transfers.blobs.delete(namespace, name_in(exchange.path)) else miss(namespace)

    return Route(pattern_of(namespace), {"GET": download, "HEAD": download, "PUT": upload, "DELETE": delete})
