"""Makes a fork wait for the work that a child could not finish if another thread had begun it."""

# These two register fork handlers of their own, which must not first appear while a fork is waiting here.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# It is held around the imports that happen on first use.
IMPORTING = threading.RLock()


def hold_across_forks(find_lock: Callable[[], Any]) -> None:
    """A fork takes these locks newest first, and both processes then release them."""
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
