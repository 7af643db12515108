"""Linux's process controls that make sure no descendant outlives a process, not even as a zombie."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wake_without_parent() -> None:
    """Have the kernel resume this process when its parent ends.

    This is for a process that cleans up and exits once its parent has gone, which it cannot do while it is stopped.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Make this process, and not init, the new parent of any descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def status_field(process: int | str, name: str) -> int:
    """Read a numeric field, such as `VmRSS`, from /proc/PID/status. Return 0 if the process or field is gone."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process}/status").read_text(errors="replace").partition(f"\n{name}:")[2].split()[0])
    return 0


def _children() -> list[int]:
    try:
        # This reaps nothing. It spares a process without children from reading the status of all the machine's others.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return [int(each.name) for each in Path("/proc").glob("[0-9]*") if status_field(each.name, "PPid") == os.getpid()]


def end_descendants() -> None:
    """Kill and reap every descendant.

    This relies on `adopt_orphans`: grandchildren become children as their parents die, and the next round finds them.
    """
    while children := _children():
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
