"""Accepts connections in uvicorn's place, within a budget of file descriptors, and closes those that sit idle.

The budget leaves descriptors over for the index and the store, so that no number of clients can fail a build. A client
that is waiting for the server is never dropped, but one that stops sending its request or reading its response can be.
When the budget is spent, room is made by dropping clients that have sent no request yet, and then those that have kept
the server waiting longest. If none has been idle for long enough, new connections wait.
"""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from cache.index.bulk import batches

# Each connection costs some kilobytes, so this bounds their memory where descriptors are plentiful.
_MAX_DESCRIPTORS = 16_384
# These are kept for the index, the store, the parsers and Ray's driver.
_RESERVED_DESCRIPTORS = 256
_FIRST_REQUEST_SECONDS = 10
# Even a full server waits this long for a new connection's first request, and this long for any other client.
_FIRST_REQUEST_SECONDS_WHEN_FULL, _WAIT_SECONDS_WHEN_FULL = 0.25, 1
_SWEEP_SECONDS = 1
_RETRY_SECONDS = 0.02
# Connections are set up and closed this many at a time, and other requests are served between the batches.
_BATCH_SIZE = 32
# Clients that are dropped together often reconnect together. This pause between batches spreads them out.
_DROP_PAUSE_SECONDS = 0.005


class Wait(NamedTuple):
    """The server is waiting for a client, and gives up after `seconds` unless `progress` changes."""

    progress: Hashable
    seconds: float


class Client(Protocol):
    """What the limiter needs from a connection. `api.rest.connection` implements it."""

    def waiting(self) -> Wait | None:
        """Return what the server is waiting for, or None while the client is waiting for the server."""

    def drop(self) -> None:
        """Close at once, without sending what is left."""


def raise_descriptor_limit() -> int:
    """Raise the soft limit on descriptors, which is often only 1,024, and return how many connections may use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (usable := min(hard, _MAX_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (usable, hard))
    # Under a very low limit the reserve would leave nothing, so connections get at least a quarter.
    return max(usable - _RESERVED_DESCRIPTORS, usable // 4)


class ConnectionLimiter:
    """Counts descriptors: one for each connection, and a second while its request may hold a file open.

    Only the event loop's thread uses it.
    """

    def __init__(self, descriptors: int) -> None:
        self._descriptors = descriptors
        # Event streams are never dropped for being idle, so they must leave room for everybody else.
        self.max_streams = descriptors * 3 // 4
        self._clients: set[Client] = set()
        self._with_file: set[Hashable] = set()
        # These hold the time at which each wait began, oldest first. A silent client has not sent a request yet.
        self._silent: dict[Client, float] = {}
        self._waiting: dict[Client, tuple[Wait, float]] = {}

    def add(self, client: Client) -> None:
        self._clients.add(client)
        self._silent[client] = _now()

    def remove(self, client: Client) -> None:
        self._clients.discard(client)
        self._with_file.discard(client)
        self._silent.pop(client, None)
        self._waiting.pop(client, None)

    def note_first_request(self, client: Client) -> None:
        self._silent.pop(client, None)

    def reserve_file(self, client: Hashable) -> bool:
        """Count a second descriptor for this client, or one for anything else. Return False if there is no room."""
        # A few descriptors stay free, so that a health check can still connect.
        needed = self._descriptors // 32 + 1
        # A request cannot wait for a silent connection's time to run out, so it displaces even a new one.
        if client not in self._with_file and not self._make_room(needed, silent_seconds=_RETRY_SECONDS):
            return False
        self._with_file.add(client)
        return True

    def release_file(self, client: Hashable) -> None:
        self._with_file.discard(client)

    async def accept_forever(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Accept connections while there is room. The event loop's own server would use up every descriptor."""

        async def set_up(accepted: socket.socket) -> None:
            with contextlib.suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted)

        listener.setblocking(False)
        while True:
            batch = await self._accept_batch(listener)
            while not self._make_room(len(batch), silent_seconds=_FIRST_REQUEST_SECONDS_WHEN_FULL):
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.gather(*map(set_up, batch))

    async def time_out_forever(self) -> None:
        """Drop the clients that are overdue. One sweep a second costs far less than a timer for each request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            overdue = [client for client in self._clients if self._is_overdue(client)]
            for batch in batches(overdue, _BATCH_SIZE):
                # A client may have left or made progress during the pauses.
                for client in batch:
                    if client in self._clients and self._is_overdue(client):
                        self._drop(client)
                await asyncio.sleep(_DROP_PAUSE_SECONDS)

    async def _accept_batch(self, listener: socket.socket) -> list[socket.socket]:
        """Wait for a connection, and return it with as many of those queued behind it as there is room for.

        Even a full server accepts one, so that it drops an idle client only for a newcomer who is really there.
        """
        batch: list[socket.socket] = []
        while not batch or len(batch) < min(self._free_descriptors, _BATCH_SIZE):
            try:
                batch.append(listener.accept()[0])
            except OSError as error:
                if batch:
                    break
                if isinstance(error, BlockingIOError):
                    await _until_readable(listener)
                else:
                    # The process is short of descriptors or memory for now.
                    await asyncio.sleep(_RETRY_SECONDS)
        return batch

    @property
    def _free_descriptors(self) -> int:
        return self._descriptors - len(self._clients) - len(self._with_file)

    def _is_overdue(self, client: Client) -> bool:
        """Return whether a client's time has run out. If it has made progress since the last call, restart its time."""
        now = _now()
        if (connected_at := self._silent.get(client)) is not None:
            return now - connected_at > _FIRST_REQUEST_SECONDS
        wait = client.waiting()
        earlier, since = self._waiting.get(client, (None, now))
        if wait and wait == earlier:
            return now - since > wait.seconds
        self._waiting.pop(client, None)
        if wait:
            self._waiting[client] = wait, now
        return False

    def _make_room(self, count: int, *, silent_seconds: float) -> bool:
        """Drop idle clients until `count` descriptors are free. Return False if too few may be dropped."""
        while self._free_descriptors < count:
            if not (client := self._longest_idle(silent_seconds)):
                return False
            self._drop(client)
        return True

    def _longest_idle(self, silent_seconds: float) -> Client | None:
        """Choose the client to drop: first one that has been silent for `silent_seconds`, then one that has stalled."""
        now = _now()
        if (oldest := next(iter(self._silent), None)) and now - self._silent[oldest] > silent_seconds:
            return oldest
        while self._waiting:
            client, (wait, since) = next(iter(self._waiting.items()))
            if now - since < _WAIT_SECONDS_WHEN_FULL:
                break
            if client.waiting() == wait:
                return client
            # This one has made progress since the last sweep. The next will note any new wait.
            del self._waiting[client]
        return None

    def _drop(self, client: Client) -> None:
        self.remove(client)
        client.drop()


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _until_readable(listener: socket.socket) -> None:
    loop, is_readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), listener.fileno()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)
