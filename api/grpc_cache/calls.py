"""`Call`, through which a method receives its requests, sends its responses and reserves memory."""

import asyncio
import contextlib
import time
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from api.grpc_cache.call_limits import CallLimiter, Channel
from farm.serving.tokens import Caller

# This is gRPC's usual limit, which clients keep to unless a message cannot be split.
USUAL_MESSAGE_BYTES = 4 * 2**20
# Requests that trickle in more slowly than this count as a stall.
_PROGRESS_BYTES = 4096
_Request = TypeVar("_Request", bound=Message)


class Refusal(Exception):
    """Ends a call, or one item of a batch, with a status other than OK."""

    def __init__(self, status: StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Stopped(Refusal):
    """The client has stopped sending before the end of its stream."""


def invalid(reason: str) -> Refusal:
    return Refusal(StatusCode.INVALID_ARGUMENT, reason)


class Call:
    # This is set once the call has been admitted, which is before its method runs.
    caller: Caller

    def __init__(
        self, context: "grpc.aio.ServicerContext[bytes, bytes]", channel: Channel, limiter: CallLimiter
    ) -> None:
        self._context = context
        self._channel = channel
        self._limiter = limiter
        self.request_bytes = 0
        self._is_sending = False
        self._waiting_since: float | None = None
        # These count from the last time that the client made progress.
        self._waited_seconds = 0.0
        self._received_bytes = 0
        self._giving_up: asyncio.Task[None] | None = None

    async def request(self, kind: type[_Request], max_bytes: int = USUAL_MESSAGE_BYTES) -> _Request:
        """Receive the call's first request, which for most methods is the only one."""
        if (request := await self.next_request(kind, max_bytes)) is None:
            raise invalid("the call has no request")
        return request

    async def next_request(self, kind: type[_Request], max_bytes: int) -> _Request | None:
        """Receive a request, or None once the client has stopped sending, for whatever reason."""
        data: object = None
        self._waiting_since = since = time.monotonic()
        self._channel.begin_receiving(self)
        try:
            # This is raised if `give_up` has ended the call meanwhile.
            with contextlib.suppress(grpc.aio.AbortError):
                data = await self._context.read()
        finally:
            self._channel.end_receiving(self, len(data) if isinstance(data, bytes) else 0)
            self._waited_seconds += time.monotonic() - since
            self._waiting_since = None
        if self._giving_up:
            raise _stalled()
        if not isinstance(data, bytes):
            return None
        self.request_bytes = max(self.request_bytes, len(data))
        self._received_bytes += len(data)
        if self._received_bytes >= _PROGRESS_BYTES:
            self._waited_seconds = self._received_bytes = 0
        if len(data) > max_bytes:
            raise invalid(f"a {kind.__name__} has at most {max_bytes:,} bytes")
        try:
            return kind.FromString(data)
        except DecodeError:
            raise invalid(f"the request is not a protobuf of the type {kind.__name__}") from None

    async def send(self, response: Message | bytes) -> None:
        """Send a response, and wait until the connection has taken it."""
        data = response if isinstance(response, bytes) else response.SerializeToString()
        del response
        self._is_sending, self._waiting_since, self._waited_seconds = True, time.monotonic(), 0
        try:
            await self._context.write(data)
        except grpc.aio.BaseError:
            # The client has gone, and grpcio is about to cancel this task.
            raise asyncio.CancelledError from None
        finally:
            self._is_sending, self._waiting_since = False, None

    async def reserve(self, size: int, *, with_file: bool = False) -> None:
        """Wait until the call may use this much memory in all, and perhaps keep a file open, until it ends."""
        await self._limiter.reserve(self, size)
        if with_file and not self._limiter.connections.reserve_file(self):
            raise Refusal(StatusCode.UNAVAILABLE, "the server has as many transfers as it has room for: try again")

    async def refuse(self, refusal: Refusal) -> None:
        """End the call with a refusal's status, unless it has ended already."""
        # grpcio raises an error in either case.
        with contextlib.suppress(grpc.aio.BaseError):
            await self._context.abort(refusal.status, str(refusal)[:500])

    def stalled_seconds(self) -> float | None:
        return None if self._waiting_since is None else self._waited_seconds + time.monotonic() - self._waiting_since

    def give_up(self) -> None:
        if self._is_sending:
            # A status would queue behind the response that the client is not reading, and free nothing.
            self._channel.drop()
        elif not self._giving_up:
            self._giving_up = asyncio.create_task(self.refuse(_stalled()))


def _stalled() -> Refusal:
    return Stopped(StatusCode.DEADLINE_EXCEEDED, "the client has stopped sending")
