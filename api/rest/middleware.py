"""What every request passes first: access, the limit on its body, and the count of answers."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.metrics import Metrics
from api.rest import access
from api.rest.hot_blobs import HotBlobs
from api.rest.problems import problem, problem_of
from cache.errors import CacheError
from farm.serving.deliveries import DeliveryTracker
from farm.serving.health import Check
from farm.serving.tokens import Keyring
from farm.spec.kernels import MAX_SOURCE_BYTES
from farm.spec.settings import format_size

_log = logging.getLogger(__name__)
_MAX_JOB_BYTES = 256 * 2**20
_MAX_FORM_BYTES = 16 * 2**10
_RENEW_AFTER_SECONDS = 0.5
# How long the health check waits for the tokens, which only decide whether it gives reasons.
_HEALTH_TOKENS_SECONDS = 2
_METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE", "PROPFIND", "MKCOL")


class AccessMiddleware:
    """Plain ASGI: Starlette's own middleware classes cost most of a small request's time."""

    def __init__(
        self,
        app: ASGIApp,
        pages: ASGIApp,
        keyring: Keyring,
        metrics: Metrics,
        hot: HotBlobs,
        deliveries: DeliveryTracker,
        max_blob_size: int,
    ) -> None:
        self._app = app
        self._pages = pages
        self._keyring = keyring
        self._tokens_for_health = Check(keyring.refresh, _HEALTH_TOKENS_SECONDS)
        self._metrics = metrics
        self._hot = hot
        self._deliveries = deliveries
        self._is_renewing = False
        self._max_blob_size = max_blob_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        is_delivery = False

        async def counting(message: Message) -> None:
            nonlocal is_delivery
            if message["type"] == "http.response.start":
                self._count(scope, getattr(scope.get("route"), "path", ""), message["status"])
                is_delivery = message["status"] == 200 and access.is_delivery(scope["method"], scope["path"])
            if is_delivery:
                self._deliveries.note()
            await send(message)

        headers = dict(scope["headers"])
        try:
            if not self._keyring.is_fresh:
                await self._read_tokens(scope)
            scope["caller"] = access.admit(self._keyring, scope["method"], scope["path"], headers)
            limited = _limited(*self._limit_of(scope), int(headers.get(b"content-length", 0)), receive)
        except HTTPException as refusal:
            await problem(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, counting)
        except CacheError as error:
            # Whoever this is has not been admitted, and learns nothing of where the index lies.
            await problem_of(type(error)("the index cannot be used"))(scope, receive, counting)
        else:
            await (self._pages if access.is_page(scope["path"]) else self._app)(scope, limited, counting)

    def hot_answer(self, path: bytes, headers: Mapping[bytes, bytes]) -> bytes | None:
        """For a GET that can be admitted and answered from memory. Any other is left to `__call__`."""
        if not (hot := self._hot.answer(path)) or not self._keyring.is_fresh:
            return None
        if not self._is_renewing and max(self._hot.age, self._keyring.age) > _RENEW_AFTER_SECONDS:
            self._is_renewing = True
            asyncio.get_running_loop().run_in_executor(None, self._renew)
        try:
            caller = access.admit(self._keyring, "GET", hot.route, headers)
        except HTTPException:
            return None
        self._count({"method": "GET", "caller": caller}, hot.route, 200)
        self._deliveries.note()
        return hot.message

    def _renew(self) -> None:
        """Ahead of time, or each second every connection would take the slow way at once. That way reports errors."""
        try:
            with contextlib.suppress(CacheError):
                self._keyring.refresh(max_age=0)
                self._hot.refresh()
        finally:
            self._is_renewing = False

    async def _read_tokens(self, scope: Scope) -> None:
        try:
            if scope["path"] != access.OPEN_PATH:
                await run_in_threadpool(self._keyring.refresh)
            elif unread := await self._tokens_for_health.error():
                raise unread
        except CacheError as error:
            # The health check and the dashboard must get through to say that the index is down.
            if scope["path"] != access.OPEN_PATH and not access.is_page(scope["path"]):
                raise
            scope["unread_tokens"] = error

    def _limit_of(self, scope: Scope) -> tuple[int, str]:
        if access.is_page(scope["path"]):
            is_upload = scope["path"] == "/submit"
            return (MAX_SOURCE_BYTES + 2**20, "an upload") if is_upload else (_MAX_FORM_BYTES, "a form")
        if scope["method"] != "PUT" or scope["path"].startswith("/v1/holds/"):
            return _MAX_JOB_BYTES, "a request"
        if scope["path"].startswith(access.TOOL_PATHS) or self._max_blob_size < MAX_SOURCE_BYTES:
            return self._max_blob_size, "a blob"
        return MAX_SOURCE_BYTES, "a source"

    def _count(self, scope: Scope, route: str, status: int) -> None:
        """By route, since paths and methods are the caller's to invent."""
        method = scope["method"]
        self._metrics.answered(method if method in _METHODS else "other", route, status)
        level = logging.INFO if status in (401, 403, 429) or status >= 500 else logging.DEBUG
        if _log.isEnabledFor(level):
            caller = getattr(scope.get("caller"), "name", None)
            _log.log(
                level,
                "a request was answered",
                extra={"method": method, "route": route, "status": status, "caller": caller},
            )


def _limited(limit: int, what: str, declared: int, receive: Receive) -> Receive:
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than the limit of {format_size(limit)} for {what}")

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(declared)
    return counting
