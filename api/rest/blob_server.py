"""Answers every request for /v1/blobs/SHA256 and for the other tools' paths, which never reach the web framework.

It does for an `Exchange` what the middleware and the exception handlers do for other requests: it admits the caller,
limits the body, runs the route's handler, turns errors into problems, and counts the response.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Mapping

from starlette.exceptions import HTTPException

from api.metrics import Metrics
from api.rest import access
from api.rest.exchanges import Exchange, Head, Reply, Route
from api.rest.hot_blobs import HotBlobs
from api.rest.middleware import UNREAD_TOKENS, count_response
from api.rest.problems import problem, problem_of
from cache.blob_service.uploads import Mismatch
from cache.errors import CacheError, MissingBlob
from farm.serving.deliveries import DeliveryTracker
from farm.serving.tokens import FRESH_SECONDS, Keyring

_log = logging.getLogger(__name__)
# The tokens are read again before they are stale, or all connections would wait for them at once, each second.
_REFRESH_AFTER_SECONDS = FRESH_SECONDS / 2


class BlobServer:
    def __init__(
        self,
        routes: Mapping[str, Route],
        keyring: Keyring,
        metrics: Metrics,
        hot: HotBlobs,
        deliveries: DeliveryTracker,
        max_blob_size: int,
    ) -> None:
        """`routes` maps `/v1/blobs/` and each tool's `/NAMESPACE/` to its route."""
        self._routes = routes
        self._keyring = keyring
        self._metrics = metrics
        self._hot = hot
        self._deliveries = deliveries
        self._max_blob_size = max_blob_size
        self._refreshing: asyncio.Future[CacheError | None] | None = None

    def route_for(self, path: str) -> Route | None:
        """Return the route of a path, or None if the path is the web framework's."""
        if path.startswith("/v1/"):
            prefix, _, last = path.rpartition("/")
            return self._routes.get(f"{prefix}/") if last not in ("", "missing") else None
        return self._routes.get(path[: path.find("/", 1) + 1])

    def hot_message(self, target: bytes, head: Head) -> bytes | None:
        """Return the response to a GET that is allowed and is in memory, or None to leave it to `serve`.

        This runs tens of thousands of times a second on the event loop, so it never waits, and makes few calls.
        """
        if not (hot := self._hot.find(target, now := time.monotonic())):
            return None
        if now >= head.may_read_until:
            if not self._has_fresh_tokens():
                return None
            try:
                self._admit(head, "GET", hot.pattern)
            except HTTPException:
                return None
        count_response(self._metrics, "GET", hot.pattern, 200, head.caller)
        self._deliveries.extend_eviction_grace()
        return hot.message

    async def serve(self, exchange: Exchange) -> None:
        pattern, caller, method, piece = "", None, exchange.method, b""
        try:
            # Only a plain GET shares its head with earlier requests.
            if time.monotonic() >= (head := exchange.head).may_read_until:
                if not self._has_fresh_tokens():
                    await self._wait_for_tokens()
                self._admit(head, method, exchange.path)
            caller = head.caller
            pattern, handlers = exchange.route
            if not (handler := handlers.get(method)):
                raise HTTPException(405, headers={"Allow": ", ".join(handlers)})
            if exchange.has_skipped_body:
                raise HTTPException(400, "a request with a body cannot ask for an Upgrade: send it as plain HTTP/1.1")
            if method == "PUT":
                exchange.limit_body(self._max_blob_size)
            status, message, pieces = await handler(exchange)
            # A response that has started cannot become a 404, and the first piece comes only after the blob's check.
            if pieces:
                piece = await anext(pieces)
        except Exception as error:
            status, message, pieces = _reply_to(error)
        count_response(self._metrics, method, pattern, status, caller)
        if status == 200 and method == "GET":
            self._deliveries.extend_eviction_grace()
        exchange.respond(status, message)
        if pieces:
            exchange.wire.write(piece)
            del piece
            await self._send_rest(exchange, pieces)

    async def _send_rest(self, exchange: Exchange, pieces: AsyncGenerator[bytes]) -> None:
        """Send each piece once the client has taken the one before."""
        async with contextlib.aclosing(pieces):
            try:
                while await exchange.wire.until_writable() and (piece := await anext(pieces, b"")):
                    # Each piece counts, so that eviction keeps sparing results all through a long download.
                    self._deliveries.extend_eviction_grace()
                    exchange.wire.write(piece)
            except (MissingBlob, CacheError):
                # The connection closes short of the Content-Length, by which the client can tell.
                exchange.keep_alive = False

    def _admit(self, head: Head, method: str, path: str) -> None:
        """Raise a 401 or a 403, or note the caller. That holds for GETs until the tokens are due to be read again."""
        until = time.monotonic() + _REFRESH_AFTER_SECONDS - self._keyring.age
        head.caller = access.admit(self._keyring, method, path, head.headers)
        head.may_read_until = until

    def _has_fresh_tokens(self) -> bool:
        """Return whether the tokens may be used, and start to read them again if it is time to."""
        if (age := self._keyring.age) >= _REFRESH_AFTER_SECONDS and (not self._refreshing or self._refreshing.done()):
            self._refreshing = asyncio.get_running_loop().run_in_executor(None, self._refresh)
        return age < FRESH_SECONDS

    async def _wait_for_tokens(self) -> None:
        """Wait until the tokens were fresh when this was called. A slow read that is under way may be too old."""
        called_at = time.monotonic()
        while not self._has_fresh_tokens() and self._keyring.age >= time.monotonic() - called_at + FRESH_SECONDS:
            if self._refreshing and (error := await asyncio.shield(self._refreshing)):
                raise type(error)(UNREAD_TOKENS)

    def _refresh(self) -> CacheError | None:
        try:
            self._keyring.refresh(_REFRESH_AFTER_SECONDS)
        except CacheError as error:
            return error
        return None


def _reply_to(error: Exception) -> Reply:
    if isinstance(error, HTTPException):
        return Reply.of(problem(error.status_code, error.detail, error.headers))
    if isinstance(error, Mismatch | MissingBlob):
        return Reply.of(problem(400 if isinstance(error, Mismatch) else 404, str(error)))
    if isinstance(error, CacheError):
        return Reply.of(problem_of(error))
    _log.error("a request for a blob failed", exc_info=error)
    return Reply.of(problem(500, "the server has a fault, which is in its log"))
