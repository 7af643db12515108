"""uvicorn's protocol for one HTTP connection, extended in three ways:

- It reports to `connection_limits` what it is waiting for, so that an idle client can be dropped.
- It gives requests for blobs to `blob_server` as exchanges, in turn with the requests that go to the ASGI application.
- Clients send the same headers with each GET. A GET that repeats the last one's, byte for byte, is not parsed again.

All use internals of uvicorn's protocol class, which is why pyproject.toml holds uvicorn to one minor version.
"""

import asyncio
import re
from typing import Any
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from api.rest.blob_server import BlobServer
from api.rest.connection_limits import ConnectionLimiter, Wait
from api.rest.exchanges import NO_ROOM, Exchange, Head
from api.rest.problems import busy

# A request with any of these headers has a body, or wants another response than the whole blob.
_NOT_PLAIN_HEADERS = frozenset((b"content-length", b"transfer-encoding", b"upgrade", b"if-none-match", b"expect"))
# Such a target is its own path: it has no host, no query and no escapes.
_PLAIN_TARGET = re.compile(rb"/[\w./-]{1,2000}")
# One of the application's requests on these paths may keep a file open for as long as its client takes.
_TRANSFER_PATHS = ("/files/", "/submit")
_MAX_HEAD_BYTES = 64 * 2**10
_STALL_SECONDS = 60
# A body that trickles in more slowly than this in `_STALL_SECONDS` counts as stalled.
_PROGRESS_BYTES = 4096


class Connection(HttpToolsProtocol):
    # This is the latest request: uvicorn's own record of one, an `Exchange`, or None before the first.
    cycle: Any
    pipeline: Any
    # These counters only show whether the client has made progress, except that `_head_bytes` also has a limit.
    _requests = _drains = _head_bytes = _body_bytes = 0
    _is_between_requests = True
    # This is the response to the request that is being parsed, if that is for a hot blob.
    _hot_message: bytes | None = None
    # If the last request was a plain GET of a blob, these are its headers and all its bytes after the target.
    _head: Head | None = None
    _after_target = b""
    # One task serves all of a connection's exchanges, since a task for each would cost a tenth of a small GET.
    _next_exchange: asyncio.Future[Exchange | None] | None = None
    _exchange: Exchange | None = None
    # This caches uvicorn's default headers as bytes, along with the list that they were made from.
    _defaults = b""
    _defaults_made_from: object = None

    def __init__(self, blobs: BlobServer, limiter: ConnectionLimiter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blobs = blobs
        self._limiter = limiter

    def waiting(self) -> Wait | None:
        """Say whether the client has yet to read a response, send a request or send a body."""
        if unsent := self.transport.get_write_buffer_size():
            return Wait(("reading", self._drains, unsent), _STALL_SECONDS)
        if self.cycle is None or self.cycle.response_complete:
            return Wait(("request", self._requests), self.timeout_keep_alive)
        if self.cycle.more_body and not self.flow.read_paused and not self.cycle.waiting_for_100_continue:
            return Wait(("body", self._requests, self._body_bytes // _PROGRESS_BYTES), _STALL_SECONDS)
        return None

    def drop(self) -> None:
        self.transport.abort()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_response(self, status: int, message: bytes, keep_alive: bool) -> None:
        # uvicorn replaces this list each second, for the date in it.
        if (defaults := self.server_state.default_headers) is not self._defaults_made_from:
            self._defaults, self._defaults_made_from = b"".join(b"%s: %s\r\n" % each for each in defaults), defaults
        if not self.transport.is_closing():
            closing = b"" if keep_alive else b"connection: close\r\n"
            self.transport.write(b"".join((STATUS_LINE[status], self._defaults, closing, message)))

    async def until_writable(self) -> bool:
        if self.flow.write_paused:
            await self.flow.drain()
        return not self.transport.is_closing()

    def set_reading(self, is_reading: bool) -> None:
        if is_reading:
            self.flow.resume_reading()
        else:
            self.flow.pause_reading()

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def reserve_file(self) -> bool:
        # A connection that the limiter has already forgotten would never give its descriptor back.
        return self.transport.is_closing() or self._limiter.reserve_file(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limiter.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove(self)
        if isinstance(self.cycle, Exchange):
            self.cycle = None
        if self._exchange:
            self._exchange.wake()
        if self._next_exchange and not self._next_exchange.done():
            self._next_exchange.set_result(None)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        was_between_requests, requests = self._is_between_requests, self._requests
        if (head := self._head) and was_between_requests and self._answer_if_repeated(data, head):
            return
        # The parser would keep a request line, headers or trailers of any length. So all bytes are counted, and the
        # count is reset whenever the parser reaches the end of the headers or a piece of the body.
        self._head_bytes += len(data)
        self._head = None
        HttpToolsProtocol.data_received(self, data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's line and headers have at most {_MAX_HEAD_BYTES >> 10} KiB.")
        if self._head:
            is_one_whole_request = was_between_requests and self._is_between_requests and self._requests == requests + 1
            if is_one_whole_request and data.startswith(start := b"GET %s " % self.url):
                self._after_target = data[len(start) - 1 :]
            else:
                self._head = None

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        HttpToolsProtocol.on_message_begin(self)

    def on_headers_complete(self) -> None:
        if not self._requests:
            self._limiter.note_first_request(self)
        self._requests += 1
        self._hot_message, self._head_bytes = None, 0
        is_plain = _PLAIN_TARGET.fullmatch(target := self.url)
        path = target.decode() if is_plain else unquote(httptools.parse_url(target).path.decode("ascii"))
        if not (route := self._blobs.route_for(path)):
            super().on_headers_complete()
            return
        method = self.parser.get_method().decode()
        head = Head(dict(self.headers))
        keep_alive = self.parser.get_http_version() == "1.1" and self.parser.should_keep_alive()
        if method == "GET" and keep_alive and _NOT_PLAIN_HEADERS.isdisjoint(head.headers):
            self._head = head
            if self._is_ready_to_answer() and (message := self._blobs.hot_message(target, head)):
                self._hot_message = message
                return
        exchange = Exchange(self, route, method, target, path, head)
        exchange.keep_alive, exchange.more_body = keep_alive, True
        # The parser takes whatever follows such a request's headers for the new protocol, and reports an empty body.
        if self.parser.should_upgrade() and (exchange.declared_size or b"transfer-encoding" in head.headers):
            exchange.has_skipped_body, exchange.keep_alive = True, False
        exchange.waiting_for_100_continue = self.expect_100_continue
        earlier, self.cycle = self.cycle, exchange
        if earlier is None or earlier.response_complete:
            self._start_exchange(exchange)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((exchange, None))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        if isinstance(self.cycle, Exchange):
            self.cycle.add_to_body(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        if self._hot_message:
            self.write_response(200, self._hot_message, True)
        elif isinstance(self.cycle, Exchange):
            self.cycle.more_body = False
            self.cycle.wake()
        else:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._limiter.release_file(self)
        super().on_response_complete()
        # uvicorn has just set its own idle timer, which would close the connection only once the client had read
        # everything. The limiter's timeouts take its place.
        self._unset_keepalive_if_required()

    def _is_ready_to_answer(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused

    def _answer_if_repeated(self, data: bytes, head: Head) -> bool:
        """Take these bytes if they are the last request again, but for another blob or the same."""
        if not (data.endswith(self._after_target) and data.startswith(b"GET ") and self._is_ready_to_answer()):
            return False
        target = data[4 : -len(self._after_target)]
        if message := self._blobs.hot_message(target, head):
            self.write_response(200, message, True)
        elif _PLAIN_TARGET.fullmatch(target) and (route := self._blobs.route_for(path := target.decode())):
            self.cycle = Exchange(self, route, "GET", target, path, head)
            self._start_exchange(self.cycle)
        else:
            return False
        self._requests += 1
        return True

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        if isinstance(cycle, Exchange):
            self._start_exchange(cycle)
            return
        if cycle.scope["path"].startswith(_TRANSFER_PATHS) and not self._limiter.reserve_file(self):
            app, cycle.keep_alive = busy(NO_ROOM), False
        super()._start_asgi_task(cycle, app)

    def _start_exchange(self, exchange: Exchange) -> None:
        if self._next_exchange:
            self._next_exchange.set_result(exchange)
            return
        task = self.loop.create_task(self._serve_exchanges(exchange))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _serve_exchanges(self, exchange: Exchange | None) -> None:
        try:
            while exchange:
                self._exchange = exchange
                # A client that sends requests and reads no response makes the server hold only one.
                if self.flow.write_paused:
                    await self.flow.drain()
                await self._blobs.serve(exchange)
                exchange.response_complete = True
                if exchange.has_file:
                    self._limiter.release_file(self)
                if not exchange.keep_alive or self.transport.is_closing():
                    return
                self._next_exchange = asyncio.Future()
                if self.pipeline:
                    self._start_asgi_task(*self.pipeline.pop())
                else:
                    self.flow.resume_reading()
                exchange = await self._next_exchange
        finally:
            self.transport.close()
