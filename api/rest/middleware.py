"""The ASGI middleware in front of every request.

It identifies the caller and checks their scope, limits the size of the body, passes the request to the REST application
or to the dashboard, and counts the response. The caller is left in `scope["caller"]`. If the tokens cannot be read, a
page or the health check still gets through, with the error in `scope["unread_tokens"]`.
"""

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
from farm.serving.tokens import FRESH_SECONDS, Caller, Keyring
from farm.spec.kernels import MAX_SOURCE_BYTES
from farm.spec.settings import format_size

_log = logging.getLogger(__name__)
_MAX_JOB_BYTES = 256 * 2**20
_MAX_FORM_BYTES = 16 * 2**10
_REFRESH_AFTER_SECONDS = 0.5
# The health check waits only this long for the tokens, which merely decide whether it gives reasons.
_HEALTH_TOKENS_SECONDS = 2
_METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE", "PROPFIND", "MKCOL")


class AccessMiddleware:
    """This is plain ASGI, since Starlette's middleware classes would take most of a small request's time."""

    def __init__(
        self,
        app: ASGIApp,
        dashboard: ASGIApp,
        keyring: Keyring,
        metrics: Metrics,
        hot: HotBlobs,
        deliveries: DeliveryTracker,
        max_blob_size: int,
    ) -> None:
        self._app = app
        self._dashboard = dashboard
        self._keyring = keyring
        self._tokens_for_health = Check(keyring.refresh, _HEALTH_TOKENS_SECONDS)
        self._metrics = metrics
        self._hot = hot
        self._deliveries = deliveries
        self._is_refreshing = False
        self._max_blob_size = max_blob_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        is_delivery = False

        async def send_and_count(message: Message) -> None:
            nonlocal is_delivery
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "")
                self._count(scope["method"], route, message["status"], scope.get("caller"))
                is_delivery = message["status"] == 200 and access.is_delivery(scope["method"], scope["path"])
            # Each piece of the body counts, so that eviction keeps sparing results all through a long download.
            if is_delivery:
                self._deliveries.extend_eviction_grace()
            await send(message)

        headers = dict(scope["headers"])
        try:
            if not self._keyring.is_fresh:
                await self._read_tokens(scope)
            scope["caller"] = access.admit(self._keyring, scope["method"], scope["path"], headers)
            limit, what = self._body_limit(scope)
            limited_receive = _limit_body(limit, what, int(headers.get(b"content-length", 0)), receive)
        except HTTPException as refusal:
            await problem(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send_and_count)
        except CacheError as error:
            # The caller has not been admitted, so the message must not say where the index is.
            await problem_of(type(error)("the index cannot be used"))(scope, receive, send_and_count)
        else:
            app = self._dashboard if access.is_page(scope["path"]) else self._app
            await app(scope, limited_receive, send_and_count)

    def hot_response(self, path: bytes, headers: Mapping[bytes, bytes]) -> bytes | None:
        """Return the whole response to a GET that is allowed and is in memory, or None to leave it to `__call__`.

        This runs tens of thousands of times a second on the event loop, so it never waits, and makes few calls.
        """
        if not (hot := self._hot.find(path)) or (tokens_age := self._keyring.age) >= FRESH_SECONDS:
            return None
        if not self._is_refreshing and (tokens_age > _REFRESH_AFTER_SECONDS or self._hot.age > _REFRESH_AFTER_SECONDS):
            self._is_refreshing = True
            asyncio.get_running_loop().run_in_executor(None, self._refresh_early)
        try:
            caller = access.admit(self._keyring, "GET", hot.route, headers)
        except HTTPException:
            return None
        self._count("GET", hot.route, 200, caller)
        self._deliveries.extend_eviction_grace()
        return hot.message

    def _refresh_early(self) -> None:
        """Read the tokens and check the hot blobs before either goes stale.

        Otherwise every connection would take the slow path at once, each second. Errors are left for that path to
        report.
        """
        try:
            with contextlib.suppress(CacheError):
                self._keyring.refresh(max_age=0)
                self._hot.refresh()
        finally:
            self._is_refreshing = False

    async def _read_tokens(self, scope: Scope) -> None:
        try:
            if scope["path"] != access.HEALTH_PATH:
                await run_in_threadpool(self._keyring.refresh)
            elif unread := await self._tokens_for_health.error():
                raise unread
        except CacheError as error:
            # The health check and the dashboard must get through to say that the index is down.
            if scope["path"] != access.HEALTH_PATH and not access.is_page(scope["path"]):
                raise
            scope["unread_tokens"] = error

    def _body_limit(self, scope: Scope) -> tuple[int, str]:
        """Return the most bytes that a request's body may have, and what to call the body in a refusal."""
        if access.is_page(scope["path"]):
            is_upload = scope["path"] == "/submit"
            return (MAX_SOURCE_BYTES + 2**20, "an upload") if is_upload else (_MAX_FORM_BYTES, "a form")
        if scope["method"] != "PUT" or scope["path"].startswith("/v1/holds/"):
            return _MAX_JOB_BYTES, "a request"
        # Any other PUT stores a blob. One that is too large for a source is refused when a job names it as one.
        return self._max_blob_size, "a blob"

    def _count(self, method: str, route: str, status: int, caller: Caller | None) -> None:
        """Count and log a response. Labels use the route, since a caller could invent any number of paths."""
        self._metrics.answered(method if method in _METHODS else "other", route, status)
        level = logging.INFO if status in (401, 403, 429) or status >= 500 else logging.DEBUG
        if _log.isEnabledFor(level):
            fields = {"method": method, "route": route, "status": status, "caller": caller.name if caller else None}
            _log.log(level, "a request was answered", extra=fields)


def _limit_body(limit: int, what: str, declared: int, receive: Receive) -> Receive:
    """Wrap `receive` so that it raises a 413 past the limit. A declared length past it raises at once."""
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than the limit of {format_size(limit)} for {what}")

    async def receive_and_check() -> Message:
        nonlocal received
        message = await receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(declared)
    return receive_and_check
