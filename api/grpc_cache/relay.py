"""Copies the bytes of one HTTP/2 connection to and from grpcio's Unix socket.

grpcio cannot adopt a connection that somebody else has accepted. Nor does it let a handler close a connection, see its
Host, or see how much it has buffered, so the relay does those things too. It also widens the windows of
uploads, through `flow_control`.
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import cast

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from h2.exceptions import H2Error

from api.grpc_cache.call_limits import CallLimiter, Channel
from api.grpc_cache.flow_control import Overrun, WindowLender
from api.rest.connection_limits import ConnectionLimiter, Wait

# grpcio closes an idle connection gracefully before this, and `call_limits` ends a stalled call before it.
_WAIT_SECONDS = 75
_PROGRESS_BYTES = 4096
_MAX_BYTES_BEFORE_REQUEST = 64 * 2**10


class Relay(asyncio.Protocol):
    """The client's side of a connection. `socket_path` returns where grpcio listens."""

    _client: asyncio.Transport

    def __init__(
        self,
        limiter: ConnectionLimiter,
        calls: CallLimiter,
        socket_path: Callable[[], Awaitable[str]],
        *,
        needs_host: bool,
    ) -> None:
        self._limiter = limiter
        self._calls = calls
        self._socket_path = socket_path
        self._host_finder = _HostFinder() if needs_host else None
        # This end of the Unix socket gets a name, which is how a handler finds the connection that its call came on.
        self._name = f"kernel-farm-{secrets.token_hex(12)}"
        self._channel = Channel(f"unix-abstract:{self._name}", self.drop, lambda: limiter.note_first_request(self))
        # These stand for the descriptors of the Unix socket's two ends.
        self._ends = (object(), object())
        self._grpc: asyncio.Transport | None = None
        self._early_data = b""
        self._windows = WindowLender(calls.loans)
        self._is_grpc_full = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        if not all(map(self._limiter.reserve_file, self._ends)):
            self.drop()
            return
        self._limiter.add(self)
        self._calls.add_channel(self._channel)
        self._client.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove(self)
        self._calls.remove_channel(self._channel)
        self._windows.close()
        for end in self._ends:
            self._limiter.release_file(end)
        if self._grpc:
            self._grpc.abort()

    def data_received(self, data: bytes) -> None:
        if self._host_finder and (host := self._host_finder.feed(data)) is not None:
            self._channel.host, self._host_finder = host, None
        if self._grpc:
            self._pass_on(data)
        else:
            self._early_data += data

    def pause_writing(self) -> None:
        if self._grpc and not self._grpc.is_closing():
            self._grpc.pause_reading()

    def resume_writing(self) -> None:
        if self._grpc and not self._grpc.is_closing():
            self._grpc.resume_reading()

    def waiting(self) -> Wait | None:
        """Say whether the client has yet to read what was sent, to start a call, or to go on with any of its calls."""
        if unsent := self._client.get_write_buffer_size():
            return Wait(("reading", self._channel.sent, unsent), _WAIT_SECONDS)
        if self._channel.is_waiting_for_client:
            return Wait(("calls", self._channel.calls_begun, self._channel.moved // _PROGRESS_BYTES), _WAIT_SECONDS)
        return None

    def drop(self) -> None:
        self._client.abort()

    async def _connect(self) -> None:
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
            on_failure.callback(self.drop)
            path = await self._socket_path()
            end = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            end.setblocking(False)
            end.bind(f"\0{self._name}")
            end.connect(path)
            side = _GrpcSide(self._client, self._send, self._set_grpc_full)
            self._grpc, _ = await asyncio.get_running_loop().create_unix_connection(lambda: side, sock=end)
            on_failure.pop_all()
            if self._client.is_closing():
                self._grpc.abort()
                return
            early_data, self._early_data = self._early_data, b""
            self._pass_on(early_data)

    def _send(self, data: bytes) -> None:
        if not self._client.is_closing():
            self._channel.sent += len(data)
            self._client.write(self._windows.for_client(data))
            self._pass_on(b"")

    def _pass_on(self, data: bytes) -> None:
        """Give grpcio as much of the client's bytes, new or held, as it has room for."""
        if not self._grpc or self._grpc.is_closing():
            return
        try:
            ready = self._windows.for_server(data)
        except Overrun:
            self.drop()
            return
        if ready:
            self._grpc.write(ready)
            self._calls.note_received(self._channel, len(ready))
        self._update_reading()

    def _set_grpc_full(self, is_full: bool) -> None:
        self._is_grpc_full = is_full
        self._update_reading()

    def _update_reading(self) -> None:
        if self._client.is_closing():
            return
        if self._is_grpc_full or self._windows.is_blocked:
            self._client.pause_reading()
        else:
            self._client.resume_reading()


class _GrpcSide(asyncio.Protocol):
    def __init__(
        self, client: asyncio.Transport, send: Callable[[bytes], None], set_full: Callable[[bool], None]
    ) -> None:
        self._client = client
        self._send = send
        self._set_full = set_full

    def data_received(self, data: bytes) -> None:
        self._send(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._client.close()

    def pause_writing(self) -> None:
        self._set_full(True)

    def resume_writing(self) -> None:
        self._set_full(False)


class _HostFinder:
    """Reads along until a connection's first request has said which host it is meant for."""

    def __init__(self) -> None:
        self._parser = H2Connection(H2Configuration(client_side=False, validate_inbound_headers=False))
        self._parser.initiate_connection()
        self._received = 0

    def feed(self, data: bytes) -> bytes | None:
        """Return the host, or None while that is not known. It is empty if the connection makes no sense."""
        # The parser has not seen grpcio's settings, and may object to what follows, so it is fed a little at a time.
        for start in range(0, len(data), 64):
            if self._received + start > _MAX_BYTES_BEFORE_REQUEST:
                return b""
            try:
                events = self._parser.receive_data(data[start : start + 64])
            except H2Error:
                return b""
            for event in events:
                if isinstance(event, RequestReceived):
                    headers = dict(event.headers)
                    return headers.get(b":authority") or headers.get(b"host") or b""
        self._received += len(data)
        return None
