"""Keeps alive what a GPU's queued work still uses, and gives back to the driver what Python has dropped.

A finalizer can run in the middle of a graph capture, on any thread, and no call tells whether one is going on. So
finalizers never call the driver. They leave their handles here, for a later call whose stream is not being captured.
"""

import functools
import threading
import weakref
from collections import deque
from ctypes import byref, c_void_p
from typing import NamedTuple

from farm.runtime.devices.drivers import Driver


class Event:
    """The point in a stream at which a call's work is done. Make it with the device current."""

    def __init__(self, driver: Driver, stream: int) -> None:
        self.stream = stream
        self.handle = c_void_p()
        driver.call("new_event", byref(self.handle), driver.EVENT_WITHOUT_TIMING)
        weakref.finalize(self, lifetimes_of(driver).dropped_events.append, self.handle)
        driver.call("record", self.handle, stream)


class Allocation:
    """Owns device memory, which is freed some time after nothing refers to it."""

    def __init__(self, driver: Driver, address: int) -> None:
        self.address = address
        lifetimes_of(driver).release_after(self, "free", c_void_p(address))


class _Queued(NamedTuple):
    """A call whose work may still be running, and the objects that the work uses."""

    done: Event
    uses: object


class _Dropped(NamedTuple):
    """A handle whose owner is gone, with the role of the driver's function that frees it."""

    role: str
    handle: c_void_p
    uses: object


class Lifetimes:
    """What is kept alive, or waits to be freed, on one device. `poll` and `reclaim` need that device to be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        # Each stream has its own queue, in the order in which its calls will finish.
        self._queued: dict[int, deque[_Queued]] = {}
        # These are keyed by `id`, so that an object that many graphs use is kept once.
        self._in_graphs: dict[int, object] = {}
        # Finalizers append to these two without the lock, which their own thread may be holding.
        self.dropped_events: deque[c_void_p] = deque()
        self._dropped: deque[_Dropped] = deque()

    def release_after(self, owner: object, role: str, handle: c_void_p, uses: object = None) -> None:
        """Once `owner` is gone, `reclaim` passes the handle to the driver's function `role`. `uses` lives till then."""
        weakref.finalize(owner, self._dropped.append, _Dropped(role, handle, uses))

    def keep_until(self, done: Event, uses: object) -> None:
        """Keep `uses` alive until the event has happened."""
        with self._lock:
            self._queued.setdefault(done.stream, deque()).append(_Queued(done, uses))

    def keep_for_graph(self, *uses: object) -> None:
        """Keep these alive until the process ends, since a captured graph may be replayed at any time."""
        self._in_graphs.update((id(each), each) for each in uses)

    def poll(self) -> None:
        """Let go of what finished work was using, without waiting for anything."""
        if not self._queued and not self.dropped_events:
            return
        with self._driver.relaxed_capture_mode():
            # Dropping the returned list runs other libraries' deleters. By then the lock has been released.
            self._take_finished()
            with self._lock:
                while self.dropped_events:
                    self._driver.release("destroy_event", self.dropped_events.popleft())

    def reclaim(self) -> None:
        """Poll, and free dropped memory and modules. Freeing waits for the device, and so for whoever reads them."""
        self.poll()
        if self._dropped:
            with self._driver.relaxed_capture_mode(), self._lock:
                while self._dropped:
                    dropped = self._dropped.popleft()
                    self._driver.release(dropped.role, dropped.handle)

    def _take_finished(self) -> list[_Queued]:
        finished = []
        with self._lock:
            for stream, queue in list(self._queued.items()):
                while queue and self._driver.is_event_complete(queue[0].done.handle):
                    finished.append(queue.popleft())
                if not queue:
                    del self._queued[stream]
        return finished


_creating = threading.Lock()
_lifetimes = functools.cache(Lifetimes)


def lifetimes_of(driver: Driver) -> Lifetimes:
    with _creating:
        return _lifetimes(driver)
