"""One HTTP connection. It tells the crowd what it waits for, and answers for a hot blob itself.

An ASGI task costs more than all else in a request for a hot blob. This reaches into uvicorn's protocol class, which is
why pyproject.toml holds uvicorn to one minor version.
"""

from asyncio import Transport
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from api.rest.access import TOOL_PATHS
from api.rest.connection_limits import ConnectionLimiter, Wait
from api.rest.middleware import AccessMiddleware
from api.rest.problems import busy

# A request with any of these has a body, or wants another answer than the plain one.
_UNUSUAL = frozenset((b"content-length", b"transfer-encoding", b"upgrade", b"if-none-match"))
# A request on one of these may keep a file open for as long as its client takes.
_TRANSFER_PATHS = (*TOOL_PATHS, "/v1/blobs/", "/files/", "/submit")
_MAX_HEAD_BYTES = 64 * 2**10
_STALL_SECONDS = 60
# A body that trickles in more slowly than this in `_STALL_SECONDS` counts as stalled.
_PROGRESS_BYTES = 4096


def connection_class(gate: AccessMiddleware, crowd: ConnectionLimiter) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        _hot: bytes | None = None
        _start: tuple[Any, bytes] = (None, b"")
        _requests = _drains = _head_bytes = _body_bytes = 0

        def waiting(self) -> Wait | None:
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
            crowd.join(self)

        def connection_lost(self, exc: Exception | None) -> None:
            crowd.leave(self)
            super().connection_lost(exc)

        def resume_writing(self) -> None:
            self._drains += 1
            super().resume_writing()

        def data_received(self, data: bytes) -> None:
            # The parser would keep a request line, headers or trailers of any length.
            self._head_bytes += len(data)
            HttpToolsProtocol.data_received(self, data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"A request's line and headers have at most {_MAX_HEAD_BYTES >> 10} KiB.")

        def on_headers_complete(self) -> None:
            if not self._requests:
                crowd.note_first_request(self)
            self._requests += 1
            self._hot, self._head_bytes = None, 0
            is_next_to_answer = self.cycle is None or self.cycle.response_complete
            is_plain = self.parser.get_method() == b"GET" and self.parser.get_http_version() == "1.1"
            if is_plain and is_next_to_answer and not self.flow.write_paused and self.parser.should_keep_alive():
                headers = dict(self.headers)
                self._hot = gate.hot_answer(self.url, headers) if _UNUSUAL.isdisjoint(headers) else None
            if self._hot is None:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            self._body_bytes += len(body)
            super().on_body(body)

        def on_message_complete(self) -> None:
            if self._hot is None:
                super().on_message_complete()
                return
            # uvicorn replaces this list each second, for the date in it.
            if (common := self.server_state.default_headers) is not self._start[0]:
                self._start = common, b"HTTP/1.1 200 OK\r\n" + b"".join(b"%s: %s\r\n" % each for each in common)
            self.transport.write(self._start[1] + self._hot)

        def on_response_complete(self) -> None:
            crowd.return_file(self)
            super().on_response_complete()
            # uvicorn's timer for idle connections would close this one only once its client had read everything.
            self._unset_keepalive_if_required()

        def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
            if cycle.scope["path"].startswith(_TRANSFER_PATHS) and not crowd.take_file(self):
                app, cycle.keep_alive = busy("the server has as many transfers as it has room for"), False
            super()._start_asgi_task(cycle, app)

    return Connection
