"""Starts the fork server early when a build's cache is empty, so that its imports overlap with the command's.

This runs before the flags are parsed, so it guesses from `sys.argv`. A wrong guess costs only a little time.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from workers.sandbox.fork_client import ForkServer

_preloaded: list[ForkServer] = []


@contextlib.contextmanager
def preload_compiler() -> Iterator[None]:
    """Start a fork server if the command looks sure to need one, and close it at the end if nobody took it."""
    if _will_miss(sys.argv[1:]):
        _preloaded.append(ForkServer())
        _preloaded[0].start()
    try:
        yield
    finally:
        if unused := take_preloaded():
            unused.close()


def take_preloaded() -> ForkServer | None:
    """Hand over the fork server that was started early, if any. The caller must close it."""
    return _preloaded.pop() if _preloaded else None


def _will_miss(arguments: list[str]) -> bool:
    """Return whether this is a build on the default local cache, and that cache has no index yet."""
    names_other_cache = any(
        os.environ.get(f"FARM_{name.upper()}") or any(each.startswith(f"--{name}") for each in arguments)
        for name in ("server", "store", "db")
    )
    if arguments[:1] not in (["build"], ["compile"]) or names_other_cache:
        return False
    home = Path(os.environ.get("FARM_HOME") or platformdirs.user_cache_path("kernel-farm"))
    return not os.access(home.expanduser() / "index.sqlite", os.F_OK)
