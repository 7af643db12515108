"""Makes a fork wait for lazy imports in other threads, which the child would inherit half done and could not finish."""

# These two modules register fork handlers of their own. They are imported now, so that those handlers do not first
# appear while a fork is waiting here.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# This lock is held around the imports that happen on first use.
IMPORTING = threading.RLock()


def hold_across_forks(find_lock: Callable[[], Any]) -> None:
    """Make each fork take the lock that `find_lock` returns, if any. Both processes release it afterwards.

    A fork takes the locks in the reverse order of their registration.
    """
    held: dict[int, Any] = {}

    def acquire() -> None:
        if lock := find_lock():
            lock.acquire()
            held[threading.get_ident()] = lock

    def release() -> None:
        # A fork that was under way when these handlers were registered has taken nothing.
        if lock := held.pop(threading.get_ident(), None):
            lock.release()

    os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)


# Pydantic builds a model's validator on first use, under this lock in the releases that have one.
hold_across_forks(lambda: getattr(sys.modules.get("pydantic.main"), "_rebuild_lock", None))
hold_across_forks(lambda: IMPORTING)
