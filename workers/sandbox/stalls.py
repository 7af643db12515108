"""Tells a process that has frozen from one that is only slow, for whoever waits on it."""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

# How long a process on this machine may stand still before it is replaced.
STALL_SECONDS = 5
# Waiters look at least once a second, so a much longer gap means that the waiter itself was not running.
_LONGEST_GAP_SECONDS = 2
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


class Timer:
    """Measures a wait, leaving out any time for which the waiter was suspended too."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_GAP_SECONDS)
        self._read_at = now
        return self._seconds


class StallWatch:
    """Watches a process that owes an answer. It has stalled if it neither runs, nor waits for a core or a disk."""

    def __init__(self, process: int, *, with_descendants: bool) -> None:
        self._process = process
        self._with_descendants = with_descendants
        self._ticks = -1
        self._still = Timer()
        # For how long it has stood still, as of the last look.
        self.still_seconds = 0.0

    def has_stalled(self) -> bool:
        if self._with_descendants and not _LISTS_CHILDREN and not is_stopped(self._process):
            # It may be waiting for a child that is at work.
            self._still.restart()
        stats = [_stat(each) for each in (_family(self._process) if self._with_descendants else [self._process])]
        ticks = sum(used for _, used in stats)
        if ticks != self._ticks or any(state in ("R", "D") for state, _ in stats):
            self._ticks = ticks
            self._still.restart()
        self.still_seconds = self._still.read()
        return self.still_seconds > STALL_SECONDS


def is_stopped(process: int) -> bool:
    return _stat(process)[0] in ("T", "t")


def limit_transfers(channel: socket.socket, seconds: int) -> None:
    """Make a read or a write that moves no byte for this long raise, as when the peer froze in mid-message."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def _stat(process: int) -> tuple[str, int]:
    """Its state's letter, and the clock ticks for which it has run."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        return fields[0].decode(), int(fields[11]) + int(fields[12])
    return "", 0


def _family(process: int) -> Iterator[int]:
    yield process
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            yield from _family(int(child))
