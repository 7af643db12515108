"""Accepts connections for as long as file descriptors are left over for builds, and closes those that only wait.

A client that is being served is never dropped. When there is no room, whoever has kept the server waiting longest goes.
"""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

# Each connection costs some kilobytes, so this bounds their memory where descriptors are plentiful.
_MAX_DESCRIPTORS = 16_384
# These are kept for the index, the store, the parsers and Ray's driver.
_RESERVED_DESCRIPTORS = 256
_FIRST_REQUEST_SECONDS = 10
# Even a crowded server gives a new connection, and one that has spoken before, this long to go on.
_CROWDED_FIRST_REQUEST_SECONDS, _CROWDED_SECONDS = 0.25, 1
_SWEEP_SECONDS = 1
_FULL_PAUSE_SECONDS = 0.02


class Wait(NamedTuple):
    """The server is waiting for a client, and goes on for `seconds` unless `progress` changes."""

    progress: Hashable
    seconds: float


class Member(Protocol):
    def waiting(self) -> Wait | None:
        """None while it is the server's turn."""

    def drop(self) -> None:
        """Close at once, without sending what is left."""


def raise_descriptor_limit() -> int:
    """Raises the soft limit, which is often 1,024 under a far higher hard one. Gives how many connections may take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (usable := min(hard, _MAX_DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (usable, hard))
    return max(usable - _RESERVED_DESCRIPTORS, usable // 4)


class ConnectionLimiter:
    """A connection takes one descriptor, and a second while its request may hold a file open."""

    def __init__(self, descriptors: int) -> None:
        self._descriptors = descriptors
        # Event streams never end by waiting, so they must leave room for everybody else.
        self.max_streams = descriptors * 3 // 4
        self._members: set[Member] = set()
        self._with_file: set[Member] = set()
        # Each of these two is in the order in which the waits began.
        self._silent: dict[Member, float] = {}
        self._waiting: dict[Member, tuple[Wait, float]] = {}

    def join(self, member: Member) -> None:
        self._members.add(member)
        self._silent[member] = _now()

    def note_first_request(self, member: Member) -> None:
        self._silent.pop(member, None)

    def take_file(self, member: Member) -> bool:
        """False if there is no room. A few places stay free, so that a health check can still connect."""
        # A request cannot wait for a silent connection's time to run out, so it takes even a new one's place.
        if member not in self._with_file and not self._make_room(self._descriptors // 32 + 1, _FULL_PAUSE_SECONDS):
            return False
        self._with_file.add(member)
        return True

    def return_file(self, member: Member) -> None:
        self._with_file.discard(member)

    def leave(self, member: Member) -> None:
        self._members.discard(member)
        self._with_file.discard(member)
        self._silent.pop(member, None)
        self._waiting.pop(member, None)

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Runs until cancelled. The event loop's own server would accept until no descriptor is left."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = listener.accept()
            except BlockingIOError:
                await _until_readable(listener)
                continue
            except OSError:
                await asyncio.sleep(_FULL_PAUSE_SECONDS)
                continue
            while not self._make_room(1, _CROWDED_FIRST_REQUEST_SECONDS):
                await asyncio.sleep(_FULL_PAUSE_SECONDS)
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(protocol, accepted)

    async def time_out(self) -> None:
        """Runs until cancelled. One sweep a second costs far less than a timer for each request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = _now()
            for member in list(self._members):
                if (since := self._silent.get(member)) is not None:
                    is_overdue = now - since > _FIRST_REQUEST_SECONDS
                else:
                    is_overdue = self._has_waited_too_long(member, now)
                if is_overdue:
                    self._drop(member)

    def _has_waited_too_long(self, member: Member, now: float) -> bool:
        wait, (earlier, since) = member.waiting(), self._waiting.get(member, (None, now))
        if wait and wait == earlier:
            return now - since > wait.seconds
        self._waiting.pop(member, None)
        if wait:
            self._waiting[member] = wait, now
        return False

    def _make_room(self, count: int, silent_seconds: float) -> bool:
        while len(self._members) + len(self._with_file) + count > self._descriptors:
            if not (member := self._longest_waiting(silent_seconds)):
                return False
            self._drop(member)
        return True

    def _longest_waiting(self, silent_seconds: float) -> Member | None:
        now = _now()
        for member, since in self._silent.items():
            if now - since > silent_seconds:
                return member
            break
        while self._waiting:
            member, (wait, since) = next(iter(self._waiting.items()))
            if now - since < _CROWDED_SECONDS:
                break
            if member.waiting() == wait:
                return member
            del self._waiting[member]
        return None

    def _drop(self, member: Member) -> None:
        self.leave(member)
        member.drop()


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _until_readable(listener: socket.socket) -> None:
    loop, is_readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), listener.fileno()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)
