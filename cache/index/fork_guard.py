"""Keeps SQLite's connections from crossing a fork.

SQLite keeps a file's locks in the process's memory. A child would inherit the record of locks that it does not hold,
and of transactions that none of its threads will ever end. So a fork waits for open transactions and closes every
connection, and both processes open new ones as they need them. A fork does not wait for its own thread's transactions,
and goes ahead anyway after twice `LOCK_SECONDS`.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from weakref import WeakSet

from sqlalchemy import Engine

from cache.index.database import LOCK_SECONDS


class ForkGuard:
    """A readers-writer lock, which transactions share and a fork takes alone."""

    def __init__(self) -> None:
        self._engines: WeakSet[Engine] = WeakSet()
        self._reset()
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset)

    def watch(self, engine: Engine) -> None:
        """Have this engine's connections closed before each fork."""
        with self._changed:
            self._engines.add(engine)

    @contextlib.contextmanager
    def no_fork(self) -> Iterator[None]:
        """Make a fork by another thread wait until the block ends. Blocks may nest."""
        # The list is kept here, since a child that is forked inside the block gets a new one from `_reset`.
        thread, users = threading.get_ident(), self._users
        with self._changed:
            while self._forks and thread not in users:
                self._changed.wait()
            users.append(thread)
        try:
            yield
        finally:
            with self._changed:
                users.remove(thread)
                if self._forks:
                    self._changed.notify_all()

    def _before_fork(self) -> None:
        self._changed.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: set(self._users) <= {threading.get_ident()}, 2 * LOCK_SECONDS)
        for engine in list(self._engines):
            engine.dispose()

    def _after_fork(self) -> None:
        # A fork that was under way when this module was imported has closed nothing.
        if self._forks:
            self._forks -= 1
            self._changed.notify_all()
            self._changed.release()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        # A thread appears once for each transaction that it has open.
        self._users: list[int] = []
        # This counts the forks that are waiting or under way.
        self._forks = 0


FORK_GUARD = ForkGuard()
