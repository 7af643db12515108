"""One HTTP connection. It answers for a hot blob itself: an ASGI task costs more than all else in such a request.

This reaches into uvicorn's protocol class, which is why pyproject.toml holds uvicorn to one minor version.
"""

from asyncio import TimerHandle
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.rest.gate import Gate

# A request with any of these has a body, or wants another answer than the plain one.
_UNUSUAL = frozenset((b"content-length", b"transfer-encoding", b"upgrade", b"if-none-match"))


def connection_class(gate: Gate) -> type[HttpToolsProtocol]:
    class Connection(HttpToolsProtocol):
        _hot: bytes | None = None
        _start: tuple[Any, bytes] = (None, b"")
        _idle_check: TimerHandle | None = None

        def on_headers_complete(self) -> None:
            self._hot = None
            is_next_to_answer = self.cycle is None or self.cycle.response_complete
            is_plain = self.parser.get_method() == b"GET" and self.parser.get_http_version() == "1.1"
            if is_plain and is_next_to_answer and not self.flow.write_paused and self.parser.should_keep_alive():
                headers = dict(self.headers)
                self._hot = gate.hot_answer(self.url, headers) if _UNUSUAL.isdisjoint(headers) else None
            if self._hot is None:
                super().on_headers_complete()

        def on_message_complete(self) -> None:
            if self._hot is None:
                super().on_message_complete()
                return
            # uvicorn replaces this list each second, for the date in it.
            if (common := self.server_state.default_headers) is not self._start[0]:
                self._start = common, b"HTTP/1.1 200 OK\r\n" + b"".join(b"%s: %s\r\n" % each for each in common)
            self.transport.write(self._start[1] + self._hot)
            # uvicorn's timer for idle connections, set for each answer, would take a quarter of the time.
            self._idle_check = self._idle_check or self.loop.call_later(self.timeout_keep_alive, self._check_if_idle)

        def connection_lost(self, exc: Exception | None) -> None:
            if self._idle_check:
                self._idle_check.cancel()
            super().connection_lost(exc)

        def _check_if_idle(self) -> None:
            self._idle_check = None
            if self._hot is not None:
                self.on_response_complete()

    return Connection
