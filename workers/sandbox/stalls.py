"""Tells a frozen process from one that is only slow, by its state and CPU time in /proc.

A process freezes when it is sent SIGSTOP, or deadlocks. A deadline could not tell that from a long compilation.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

# A process that makes no progress for this long is replaced.
STALL_SECONDS = 5
# A waiter reads its timer at least once a second, so a much longer gap means that the waiter itself was not running.
_LONGEST_GAP_SECONDS = 2
# Reading /proc for a process and its children is too costly to repeat at every poll, and most requests end sooner.
_SAMPLE_SECONDS = 0.25
# Some Linux kernels are built without this file.
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


class Timer:
    """Measures a wait, leaving out any time for which the waiter was suspended too.

    Read it at least once a second: a gap between two reads counts for no more than `_LONGEST_GAP_SECONDS`.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        """Return the seconds since the last restart."""
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_GAP_SECONDS)
        self._read_at = now
        return self._seconds


class StallWatch:
    """Watches a process that owes an answer. It makes progress while it runs, or waits for a core or a disk."""

    def __init__(self, process: int, *, with_descendants: bool) -> None:
        self._process = process
        self._with_descendants = with_descendants
        # This is the CPU time at the last sample. No real value equals -1, so the first sample counts as progress.
        self._ticks = -1
        self._sampled_at = time.monotonic()
        self._since_progress = Timer()
        # This is the time without progress, as of the last sample.
        self.stalled_seconds = 0.0

    def has_stalled(self) -> bool:
        """Return whether the process has made no progress for `STALL_SECONDS`. Call this at least once a second."""
        if (now := time.monotonic()) - self._sampled_at >= _SAMPLE_SECONDS:
            self._sampled_at = now
            if self._has_progressed():
                self._since_progress.restart()
            self.stalled_seconds = self._since_progress.read()
        return self.stalled_seconds > STALL_SECONDS

    def _has_progressed(self) -> bool:
        if self._with_descendants and not _LISTS_CHILDREN and not is_stopped(self._process):
            # It may be waiting for a child that is at work, and there is no way to find that child.
            return True
        processes = _process_tree(self._process) if self._with_descendants else [self._process]
        stats = [_stat(each) for each in processes]
        earlier, self._ticks = self._ticks, sum(ticks for _, ticks in stats)
        # State R is running or waiting for a core, and D is waiting for a disk.
        return self._ticks != earlier or any(state in ("R", "D") for state, _ in stats)


def is_stopped(process: int) -> bool:
    """Return whether a signal or a debugger has suspended the process."""
    return _stat(process)[0] in ("T", "t")


def limit_transfers(channel: socket.socket, seconds: int) -> None:
    """Make a read or a write that moves no byte for this long raise, as when the peer froze in mid-message."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def _stat(process: int) -> tuple[str, int]:
    """Return the letter of a process's state and the clock ticks for which it has run, or "" and 0 if it is gone."""
    with contextlib.suppress(OSError, IndexError):
        # The fields are counted from the end of the process's name, which is in parentheses and may hold spaces.
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        state, user_ticks, system_ticks = fields[0], fields[11], fields[12]
        return state.decode(), int(user_ticks) + int(system_ticks)
    return "", 0


def _process_tree(process: int) -> Iterator[int]:
    yield process
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
            yield from _process_tree(int(child))
