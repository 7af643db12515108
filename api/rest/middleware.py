"""The ASGI middleware in front of every request but those for blobs, which `blob_server` answers.

It identifies the caller and checks their scope, limits the size of the body, passes the request to the REST application
or to the dashboard, and counts the response. The caller is left in `scope["caller"]`. If the tokens cannot be read, a
page or the health check still gets through, with the error in `scope["unread_tokens"]`.
"""

import logging

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.metrics import Metrics
from api.rest import access
from api.rest.exchanges import too_large
from api.rest.problems import problem, problem_of
from cache.errors import CacheError
from farm.serving.deliveries import DeliveryTracker
from farm.serving.health import Check
from farm.serving.tokens import Caller, Keyring
from farm.spec.kernels import MAX_SOURCE_BYTES

_log = logging.getLogger(__name__)
_MAX_JOB_BYTES = 256 * 2**20
_MAX_FORM_BYTES = 16 * 2**10
# A caller who has not been admitted must not learn where the index is.
UNREAD_TOKENS = "the index cannot be used"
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
        deliveries: DeliveryTracker,
    ) -> None:
        self._app = app
        self._dashboard = dashboard
        self._keyring = keyring
        self._tokens_for_health = Check(keyring.refresh, _HEALTH_TOKENS_SECONDS)
        self._metrics = metrics
        self._deliveries = deliveries

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        is_delivery = False

        async def send_and_count(message: Message) -> None:
            nonlocal is_delivery
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "")
                count_response(self._metrics, scope["method"], route, message["status"], scope.get("caller"))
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
            limit, what = _body_limit(scope["path"])
            limited_receive = _limit_body(limit, what, int(headers.get(b"content-length", 0)), receive)
        except HTTPException as refusal:
            await problem(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send_and_count)
        except CacheError as error:
            await problem_of(type(error)(UNREAD_TOKENS))(scope, receive, send_and_count)
        else:
            app = self._dashboard if access.is_page(scope["path"]) else self._app
            await app(scope, limited_receive, send_and_count)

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


def count_response(metrics: Metrics, method: str, route: str, status: int, caller: Caller | None) -> None:
    """Count and log a response. Labels use the route, since a caller could invent any number of paths."""
    metrics.answered(method if method in _METHODS else "other", route, status)
    level = logging.INFO if status in (401, 403, 429) or status >= 500 else logging.DEBUG
    if _log.isEnabledFor(level):
        fields = {"method": method, "route": route, "status": status, "caller": caller.name if caller else None}
        _log.log(level, "a request was answered", extra=fields)


def _body_limit(path: str) -> tuple[int, str]:
    """Return the most bytes that a request's body may have, and what to call the body in a refusal."""
    if access.is_page(path):
        return (MAX_SOURCE_BYTES + 2**20, "an upload") if path == "/submit" else (_MAX_FORM_BYTES, "a form")
    return _MAX_JOB_BYTES, "a request"


def _limit_body(limit: int, what: str, declared: int, receive: Receive) -> Receive:
    """Wrap `receive` so that it raises a 413 past the limit. A declared length past it raises at once."""
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise too_large(limit, what)

    async def receive_and_check() -> Message:
        nonlocal received
        message = await receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(declared)
    return receive_and_check
