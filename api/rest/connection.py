"""uvicorn's protocol for one HTTP connection, extended in two ways:

- It reports to `connection_limits` what it is waiting for, so that an idle client can be dropped.
- It answers a GET of a blob in `hot_blobs` itself, since an ASGI task would cost more than the rest of the request.

Both use internals of uvicorn's protocol class, which is why pyproject.toml holds uvicorn to one minor version.
"""

from asyncio import Transport
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from api.rest.access import TOOL_PATHS
from api.rest.connection_limits import ConnectionLimiter, Wait
from api.rest.middleware import AccessMiddleware
from api.rest.problems import busy

# A request with any of these headers has a body, or wants another response than the whole blob.
_NOT_HOT_HEADERS = frozenset((b"content-length", b"transfer-encoding", b"upgrade", b"if-none-match"))
# A request on one of these may keep a file open for as long as its client takes.
_TRANSFER_PATHS = (*TOOL_PATHS, "/v1/blobs/", "/files/", "/submit")
_MAX_HEAD_BYTES = 64 * 2**10
_STALL_SECONDS = 60
# A body that trickles in more slowly than this in `_STALL_SECONDS` counts as stalled.
_PROGRESS_BYTES = 4096


def connection_class(middleware: AccessMiddleware, limiter: ConnectionLimiter) -> type[HttpToolsProtocol]:
    """Return the protocol class to give uvicorn as its `http` setting."""

    class Connection(HttpToolsProtocol):
        # This is the response to the request that is being parsed, if that is for a hot blob.
        _hot_response: bytes | None = None
        # This caches the status line and uvicorn's default headers, along with the list that they were made from.
        _response_start = b""
        _response_start_made_from: object = None
        # These counters only show whether the client has made progress, except that `_head_bytes` also has a limit.
        _requests = _drains = _head_bytes = _body_bytes = 0

        def waiting(self) -> Wait | None:
            """Say whether the client has yet to read a response, send a request or send a body.

            `cycle` is uvicorn's state for the latest request that went to the application, or None before the first.
            """
            if unsent := self.transport.get_write_buffer_size():
                return Wait(("reading", self._drains, unsent), _STALL_SECONDS)
            if self.cycle is None or self.cycle.response_complete:
                return Wait(("request", self._requests), self.timeout_keep_alive)
            if self.cycle.more_body and not self.flow.read_paused and not self.cycle.waiting_for_100_continue:
                return Wait(("body", self._requests, self._body_bytes // _PROGRESS_BYTES), _STALL_SECONDS)
            return None

        def drop(self) -> None:
            self.transport.abort()

        def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            limiter.add(self)

        def connection_lost(self, exc: Exception | None) -> None:
            limiter.remove(self)
            super().connection_lost(exc)

        def resume_writing(self) -> None:
            self._drains += 1
            super().resume_writing()

        def data_received(self, data: bytes) -> None:
            # The parser would keep a request line, headers or trailers of any length. So all bytes are counted, and the
            # count is reset whenever the parser reaches the end of the headers or a piece of the body.
            self._head_bytes += len(data)
            HttpToolsProtocol.data_received(self, data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"A request's line and headers have at most {_MAX_HEAD_BYTES >> 10} KiB.")

        def on_headers_complete(self) -> None:
            if not self._requests:
                limiter.note_first_request(self)
            self._requests += 1
            self._hot_response, self._head_bytes = None, 0
            is_next_to_answer = self.cycle is None or self.cycle.response_complete
            is_plain = self.parser.get_method() == b"GET" and self.parser.get_http_version() == "1.1"
            if is_plain and is_next_to_answer and not self.flow.write_paused and self.parser.should_keep_alive():
                headers = dict(self.headers)
                self._hot_response = (
                    middleware.hot_response(self.url, headers) if _NOT_HOT_HEADERS.isdisjoint(headers) else None
                )
            if self._hot_response is None:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            self._body_bytes += len(body)
            super().on_body(body)

        def on_message_complete(self) -> None:
            if self._hot_response is None:
                super().on_message_complete()
                return
            # uvicorn replaces this list each second, for the date in it.
            if (defaults := self.server_state.default_headers) is not self._response_start_made_from:
                self._response_start = b"HTTP/1.1 200 OK\r\n" + b"".join(b"%s: %s\r\n" % each for each in defaults)
                self._response_start_made_from = defaults
            self.transport.write(self._response_start + self._hot_response)

        def on_response_complete(self) -> None:
            limiter.release_file(self)
            super().on_response_complete()
            # uvicorn has just set its own idle timer, which would close the connection only once the client had read
            # everything. The limiter's timeouts take its place.
            self._unset_keepalive_if_required()

        def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
            if cycle.scope["path"].startswith(_TRANSFER_PATHS) and not limiter.reserve_file(self):
                app, cycle.keep_alive = busy("the server has as many transfers as it has room for"), False
            super()._start_asgi_task(cycle, app)

    return Connection
