"""Gives each new connection to the protocol for HTTP/1 or to the one for HTTP/2, by the first bytes that it sends."""

import asyncio
from collections.abc import Callable
from typing import cast

from api.rest.connection_limits import ConnectionLimiter

# This is how HTTP/2's preface starts. No method of HTTP/1 has the name PRI.
_PREFACE = b"PRI "
_Factory = Callable[[], asyncio.Protocol]


class ProtocolChooser(asyncio.Protocol):
    """A connection that has yet to show which protocol it speaks. To the limiter, it is a silent client."""

    _transport: asyncio.Transport

    def __init__(self, limiter: ConnectionLimiter, http1: _Factory, http2: _Factory) -> None:
        self._limiter = limiter
        self._http1 = http1
        self._http2 = http2
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._limiter.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove(self)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) < len(_PREFACE) and _PREFACE.startswith(self._received):
            return
        self._limiter.remove(self)
        protocol = self._http2() if self._received.startswith(_PREFACE) else self._http1()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(self._received)

    def waiting(self) -> None:
        return None

    def drop(self) -> None:
        self._transport.abort()
