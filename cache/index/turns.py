"""A first-come, first-served lock for the writers of one process.

An ordinary lock, or a pool of one connection, goes back to a thread that asks again at once. Maintenance, which runs
one transaction after another, would then keep a build waiting until it had finished.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from cache.errors import Locked


class Turns:
    def __init__(self, name: str, seconds: float) -> None:
        """A writer waits for at most `seconds`. `name` is the index's, for the error."""
        self._name = name
        self._seconds = seconds
        self._changed = threading.Condition()
        self._line: deque[object] = deque()
        self._dismissals = 0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for those who asked earlier. Raise `Locked` if that takes too long, or if `dismiss` is called."""
        ticket = object()
        try:
            with self._changed:
                self._line.append(ticket)
                dismissals = self._dismissals
                is_first = self._changed.wait_for(lambda: self._line[0] is ticket, self._seconds)
                if not is_first or dismissals != self._dismissals:
                    raise Locked(f"cannot use the index {self._name}: database is locked")
            yield
        finally:
            # Ctrl-C may have come before the ticket was in the line.
            with self._changed, contextlib.suppress(ValueError):
                self._line.remove(ticket)
                self._changed.notify_all()

    def dismiss(self) -> None:
        """Fail all who are waiting. The first in line has found another process stalled, and each would wait anew."""
        with self._changed:
            self._dismissals += 1
