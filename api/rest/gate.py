"""What is refused before any route sees it: foreign web pages, and bodies past their limit."""

import contextlib
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.rest.problems import problem
from farm.client import is_loopback
from farm.kernels import MAX_SOURCE_BYTES

_MAX_JOB_BYTES = 256 * 2**20


class Gate:
    """Plain ASGI: Starlette's own middleware classes cost most of a small request's time."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        limit, what = (MAX_SOURCE_BYTES, "a source") if scope["method"] == "PUT" else (_MAX_JOB_BYTES, "a request")
        too_large = f"the body is larger than the limit of {limit // 2**20} MiB for {what}"
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)
            return message

        if not _is_local(headers):
            await problem(403, "this server answers only for localhost, and to no other site's pages")(
                scope, receive, send
            )
        elif int(headers.get("content-length", 0)) > limit:
            await problem(413, too_large)(scope, receive, send)
        else:
            await self._app(scope, counting, send)


def _is_local(headers: Headers) -> bool:
    """A browser lets any page send requests to loopback, directly or under a name that resolves to it."""
    host = headers.get("host", "localhost")
    with contextlib.suppress(ValueError):
        is_own_page = urlsplit(headers.get("origin", f"//{host}")).netloc == host
        return is_own_page and is_loopback(urlsplit(f"//{host}").hostname or "")
    return False
