"""Bounds the memory of all gRPC calls together, and ends those whose clients have stalled.

One connection carries many calls, so the limits on connections are not enough. Memory goes to three things:

- Each call may have one flow-control window of data that nobody has asked for yet. The number of calls bounds that.
  `flow_control` lends some uploads more, from a budget of its own.
- A call reserves what it needs for buffers and answers before it makes them, and waits its turn if that is too much.
- A request's size is not known until it has come. If requests take too much, the connection with the most is closed.
"""

import asyncio
import itertools
from collections.abc import Callable, Hashable
from typing import Protocol

from api.grpc_cache.flow_control import LoanBudget
from api.rest.connection_limits import ConnectionLimiter

MAX_CALLS = 2048
# A call that needs no more than this never waits, so that lookups go on while large transfers queue.
SMALL_BYTES = 64 * 2**10
_RESERVABLE_BYTES = 192 * 2**20
_MAX_REQUEST_BYTES = 384 * 2**20
_CHECK_EVERY_BYTES = 8 * 2**20
_STALL_SECONDS, _STALL_SECONDS_WHEN_FULL = 60, 2
_SWEEP_SECONDS = 1
# On a connection that moves this much between sweeps, a call may only be waiting behind the others for a slow network.
_BUSY_BYTES = 64 * 2**10


class LimitedCall(Hashable, Protocol):
    """What the limiter needs from a call. `calls.Call` implements it."""

    # This is the size of the largest request that the call has received, which it may still hold.
    request_bytes: int

    def stalled_seconds(self) -> float | None:
        """Return how long the client has made no progress, or None while it is waiting for the server."""

    def give_up(self) -> None:
        """End the call, because its client has stalled."""


class Channel:
    """One connection's calls. `peer` is grpcio's name for the connection."""

    def __init__(self, peer: str, drop: Callable[[], None], note_call: Callable[[], None]) -> None:
        self.peer = peer
        self.drop = drop
        self.note_call = note_call
        # This is the host that the first call named, if the relay has looked for it.
        self.host = b""
        self.calls: set[LimitedCall] = set()
        self.calls_begun = self.received = self.sent = self.moved_by_last_sweep = 0
        # This has the calls that are receiving a request, oldest first. Each has the count of received bytes that are
        # known not to be in an unfinished request of its own or of a later call: those that came before it began, and
        # those of the requests that later calls have finished.
        self._receiving: dict[LimitedCall, int] = {}

    @property
    def moved(self) -> int:
        return self.received + self.sent

    @property
    def is_waiting_for_client(self) -> bool:
        return all(call.stalled_seconds() is not None for call in self.calls)

    @property
    def request_bytes(self) -> int:
        """An upper bound on the size of this connection's requests, whether whole or still arriving."""
        unfinished = self.received - next(iter(self._receiving.values()), self.received)
        return max(unfinished, 0) + sum(call.request_bytes for call in self.calls)

    def begin_receiving(self, call: LimitedCall) -> None:
        self._receiving[call] = self.received

    def end_receiving(self, call: LimitedCall, size: int) -> None:
        for earlier in list(itertools.takewhile(lambda other: other is not call, self._receiving)):
            self._receiving[earlier] += size
        del self._receiving[call]


class CallLimiter:
    """Only the event loop's thread uses it."""

    def __init__(self, connections: ConnectionLimiter) -> None:
        self.connections = connections
        self.channels: dict[str, Channel] = {}
        self.loans = LoanBudget()
        self._reserved: dict[LimitedCall, int] = {}
        self._free_bytes = _RESERVABLE_BYTES
        # The call at the head of the queue holds this lock while it waits for memory.
        self._queue = asyncio.Lock()
        self._has_freed = asyncio.Event()
        self._unchecked_bytes = 0

    def add_channel(self, channel: Channel) -> None:
        self.channels[channel.peer] = channel

    def remove_channel(self, channel: Channel) -> None:
        self.channels.pop(channel.peer, None)

    def note_received(self, channel: Channel, size: int) -> None:
        channel.received += size
        self._unchecked_bytes += size
        if self._unchecked_bytes > _CHECK_EVERY_BYTES:
            self._unchecked_bytes = 0
            held = {each: each.request_bytes for each in self.channels.values() if each.calls}
            while sum(held.values()) > _MAX_REQUEST_BYTES:
                greediest = max(held, key=held.__getitem__)
                del held[greediest]
                greediest.drop()

    def add(self, call: LimitedCall, channel: Channel) -> bool:
        """Count a new call, or return False if there are too many."""
        if len(self._reserved) >= MAX_CALLS:
            return False
        self._reserved[call] = 0
        channel.calls.add(call)
        channel.calls_begun += 1
        channel.note_call()
        return True

    def remove(self, call: LimitedCall, channel: Channel) -> None:
        if call in self._reserved:
            self._release(call)
            del self._reserved[call]
            channel.calls.remove(call)
            self.connections.release_file(call)

    async def reserve(self, call: LimitedCall, size: int) -> None:
        """Wait until the call may use this many bytes in all."""
        if size <= self._reserved[call]:
            self._release(call, keeping=size if size > SMALL_BYTES else 0)
        elif size > SMALL_BYTES:
            # The call first gives up what it had, so that no two wait for each other.
            self._release(call)
            size = min(size, _RESERVABLE_BYTES)
            async with self._queue:
                while self._free_bytes < size:
                    self._has_freed.clear()
                    await self._has_freed.wait()
                self._free_bytes -= size
                self._reserved[call] = size

    async def end_stalled_forever(self) -> None:
        """End the stalled calls, and do so sooner if they hold what others are waiting for."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            is_crowded = len(self._reserved) > MAX_CALLS * 3 // 4
            for channel in list(self.channels.values()):
                is_quiet = channel.moved - channel.moved_by_last_sweep < _BUSY_BYTES
                channel.moved_by_last_sweep = channel.moved
                for call in list(channel.calls):
                    is_in_the_way = is_quiet and (is_crowded or (self._reserved[call] > 0 and self._queue.locked()))
                    if (call.stalled_seconds() or 0) > (_STALL_SECONDS_WHEN_FULL if is_in_the_way else _STALL_SECONDS):
                        call.give_up()

    def _release(self, call: LimitedCall, keeping: int = 0) -> None:
        if size := self._reserved[call] - keeping:
            self._free_bytes += size
            self._reserved[call] = keeping
            self._has_freed.set()
