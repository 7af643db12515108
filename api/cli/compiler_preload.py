"""A build on an empty cache can only miss, so its compiler loads on one core while the command loads on another.

This runs before the flags are parsed. A wrong guess costs a little time, and changes nothing else.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from workers.sandbox.fork_client import ForkServer

_started: list[ForkServer] = []


@contextlib.contextmanager
def preload_compiler() -> Iterator[None]:
    if _will_miss(sys.argv[1:]):
        _started.append(ForkServer())
        _started[0].start()
    try:
        yield
    finally:
        if unused := take_preloaded():
            unused.close()


def take_preloaded() -> ForkServer | None:
    return _started.pop() if _started else None


def _will_miss(arguments: list[str]) -> bool:
    is_elsewhere = any(
        os.environ.get(f"FARM_{name.upper()}") or any(each.startswith(f"--{name}") for each in arguments)
        for name in ("server", "store", "db")
    )
    if arguments[:1] not in (["build"], ["compile"]) or is_elsewhere:
        return False
    home = Path(os.environ.get("FARM_HOME") or platformdirs.user_cache_path("kernel-farm"))
    return not os.access(home.expanduser() / "index.sqlite", os.F_OK)
