"""What every request passes first: access, the limit on its body, and the count of answers."""

import contextlib
import logging

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.metrics import Metrics
from api.rest import access
from api.rest.problems import problem, problem_of
from cache.errors import CacheError
from farm.kernels import MAX_SOURCE_BYTES
from farm.serving.tokens import Keyring

_log = logging.getLogger(__name__)
_MAX_JOB_BYTES = 256 * 2**20
_METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE")


class Gate:
    """Plain ASGI: Starlette's own middleware classes cost most of a small request's time."""

    def __init__(self, app: ASGIApp, keyring: Keyring, metrics: Metrics) -> None:
        self._app = app
        self._keyring = keyring
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count(scope, message["status"])
            await send(message)

        headers = dict(scope["headers"])
        try:
            if not self._keyring.is_fresh:
                await self._read_tokens(scope["path"])
            scope["caller"] = access.admit(self._keyring, scope["method"], scope["path"], headers)
            limited = _limited(scope, int(headers.get(b"content-length", 0)), receive)
        except HTTPException as refusal:
            await problem(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, counting)
        except CacheError as error:
            # Whoever this is has not been admitted, and learns nothing of where the index lies.
            await problem_of(type(error)("the index cannot be used"))(scope, receive, counting)
        else:
            await self._app(scope, limited, counting)

    async def _read_tokens(self, path: str) -> None:
        # The health check must get through to say that the index is down.
        with contextlib.suppress(CacheError) if path == access.OPEN_PATH else contextlib.nullcontext():
            await run_in_threadpool(self._keyring.refresh)

    def _count(self, scope: Scope, status: int) -> None:
        """By route, since paths and methods are the caller's to invent."""
        method, route = scope["method"], getattr(scope.get("route"), "path", "")
        self._metrics.answered(method if method in _METHODS else "other", route, status)
        level = logging.INFO if status in (401, 403, 429) or status >= 500 else logging.DEBUG
        if _log.isEnabledFor(level):
            caller = getattr(scope.get("caller"), "name", None)
            _log.log(
                level,
                "a request was answered",
                extra={"method": method, "route": route, "status": status, "caller": caller},
            )


def _limited(scope: Scope, declared: int, receive: Receive) -> Receive:
    limit, what = (MAX_SOURCE_BYTES, "a source") if scope["method"] == "PUT" else (_MAX_JOB_BYTES, "a request")
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than the limit of {limit // 2**20:,} MiB for {what}")

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(declared)
    return counting
