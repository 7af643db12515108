"""Keeps track of a process's descendants, so that none outlives it, not even as a zombie."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wake_without_parent() -> None:
    """For a process that cleans up and ends when its parent has gone, which it cannot do while it is stopped."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Descendants whose parent ends become this process's children, not init's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def status_field(process: int | str, name: str) -> int:
    """A number from the kernel's status of a process, or 0 if it is gone."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process}/status").read_text(errors="replace").partition(f"\n{name}:")[2].split()[0])
    return 0


def end_descendants() -> None:
    """After `adopt_orphans`, killing children until there are none reaches every generation."""
    while children := [
        int(each.name) for each in Path("/proc").glob("[0-9]*") if status_field(each.name, "PPid") == os.getpid()
    ]:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
