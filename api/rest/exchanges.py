"""`Exchange`, one request for a blob path and the means to answer it, and `Reply`, which is what a handler returns.

These take the place of ASGI's scope and messages, which would cost several times what serving a small blob does.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

from starlette.exceptions import HTTPException
from starlette.responses import Response

from api.rest.problems import RETRY_AFTER
from farm.serving.tokens import Caller
from farm.spec.settings import format_size

NO_ROOM = "the server has as many transfers as it has room for"
# The connection stops reading while this much of a body is unread. Each piece counts with the overhead of its object.
_MAX_UNREAD_BYTES, _PIECE_OVERHEAD = 2**19, 64


class Reply(NamedTuple):
    status: int
    # This holds the headers, the empty line and any small body. The connection adds the status line and the date.
    message: bytes
    # This yields a large body, and has not been started.
    pieces: AsyncGenerator[bytes] | None = None

    @classmethod
    def of(cls, response: Response) -> "Reply":
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        return cls(response.status_code, b"%s\r\n%s" % (headers, response.body))


class Route(NamedTuple):
    """The handlers of all paths with one prefix, by method. Metrics and logs name a request by the `pattern`."""

    pattern: str
    handlers: Mapping[str, Callable[["Exchange"], Awaitable[Reply]]]


class Head:
    """A request's headers, which a connection keeps for as long as its client repeats them."""

    __slots__ = ("caller", "headers", "may_read_until")

    def __init__(self, headers: Mapping[bytes, bytes]) -> None:
        self.headers = headers
        # Until this time, the headers are known to admit the caller to read.
        self.may_read_until = 0.0
        self.caller: Caller | None = None


class Wire(Protocol):
    """What an exchange needs from its connection. `api.rest.connection` implements it."""

    def write(self, data: bytes) -> None: ...

    def write_response(self, status: int, message: bytes, keep_alive: bool) -> None: ...

    async def until_writable(self) -> bool:
        """Wait until the client has taken what was written. Return False if it has gone."""

    def set_reading(self, is_reading: bool) -> None: ...

    def is_closing(self) -> bool: ...

    def reserve_file(self) -> bool:
        """Count a second descriptor for this connection until its response ends, or return False if there is none."""


class Exchange:
    # uvicorn takes an exchange for its own record of a request, and uses the attributes of these names.
    response_started = response_complete = waiting_for_100_continue = more_body = False
    keep_alive = True

    has_file = has_skipped_body = False
    max_body_bytes = 0
    _unread: deque[bytes] | None = None
    _unread_bytes = _read_bytes = 0
    _arrival: asyncio.Future[None] | None = None

    def __init__(self, wire: Wire, route: Route, method: str, target: bytes, path: str, head: Head) -> None:
        self.wire = wire
        self.route = route
        self.method = method
        # The target is as the client sent it. The path is decoded, and has no query.
        self.target = target
        self.path = path
        self.head = head
        self.headers = head.headers

    @property
    def declared_size(self) -> int | None:
        return int(length) if (length := self.headers.get(b"content-length")) else None

    def limit_body(self, max_bytes: int, what: str = "a blob") -> None:
        """Have `read` raise a 413 past this size. A declared length past it raises at once."""
        self.max_body_bytes, self._what = max_bytes, what
        self._check_size(self.declared_size or 0)

    async def read(self) -> bytes:
        """Return the next piece of the body, or no bytes at its end."""
        while not self._unread:
            if not self.more_body:
                return b""
            if self.wire.is_closing():
                raise HTTPException(400, "the upload was cut short")
            if self.waiting_for_100_continue:
                self.waiting_for_100_continue = False
                self.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.wire.set_reading(True)
            self._arrival = asyncio.Future()
            await self._arrival
        piece = self._unread.popleft()
        self._unread_bytes -= len(piece) + _PIECE_OVERHEAD
        self._read_bytes += len(piece)
        self._check_size(self._read_bytes)
        return piece

    def reserve_file(self) -> None:
        """Count the file that this request may keep open for as long as its client takes, or raise a 503."""
        self.has_file = self.wire.reserve_file()
        if not self.has_file:
            self.keep_alive = False
            raise HTTPException(503, f"{NO_ROOM}: try again", RETRY_AFTER)

    def respond(self, status: int, message: bytes) -> None:
        self.response_started, self._unread = True, None
        # A client that was never told to continue may or may not send its body, so no next request could be found.
        self.keep_alive = self.keep_alive and not (self.waiting_for_100_continue and self.more_body)
        if self.method == "HEAD":
            message = message[: message.index(b"\r\n\r\n") + 4]
        self.wire.write_response(status, message, self.keep_alive)

    def add_to_body(self, piece: bytes) -> None:
        if self.response_started or not piece:
            return
        self.waiting_for_100_continue = False
        self._unread = self._unread or deque()
        self._unread.append(piece)
        self._unread_bytes += len(piece) + _PIECE_OVERHEAD
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.wire.set_reading(False)
        self.wake()

    def wake(self) -> None:
        """Have `read` look again, because the body has grown or ended, or the client has gone."""
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise too_large(self.max_body_bytes, self._what)


def too_large(limit: int, what: str) -> HTTPException:
    return HTTPException(413, f"the body is larger than the limit of {format_size(limit)} for {what}")
