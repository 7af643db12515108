"""The two ways in which the service runs blocking work: many requests in one call, or one transfer in many calls."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
_MAX_BATCH = 128
# A batch that is still growing waits for up to this many more turns of the event loop, which take no time when idle.
_MAX_TURNS = 4


class Batcher(Generic[Item, Outcome]):
    """Gives the items that arrive together to one call of `work`, which returns their outcomes in the same order.

    Items pile up while all `lanes` threads are busy, so batches grow with the load. After a batch, the next waits up
    to `linger_seconds` for as many new items as were just answered, so a lone client never waits. If `work` raises,
    every item of its batch gets the exception. While `is_quick()`, it runs on the event loop itself.
    """

    def __init__(
        self,
        work: Callable[[list[Item]], Sequence[Outcome]],
        lanes: int,
        is_quick: Callable[[], bool] = lambda: False,
        linger_seconds: float = 0,
    ) -> None:
        self._work = work
        self._is_quick = is_quick
        self._threads = ThreadPoolExecutor(lanes, "kernel-farm-batch")
        self._free_lanes = lanes
        self._items: list[Item] = []
        self._futures: list[asyncio.Future[Outcome]] = []
        self._is_scheduled = False
        self._linger_seconds = linger_seconds
        self._lingering: asyncio.TimerHandle | None = None
        self._expected = 0

    def submit(self, item: Item) -> asyncio.Future[Outcome]:
        """Queue an item. Cancelling the future does not withdraw it."""
        future: asyncio.Future[Outcome] = asyncio.Future()
        self._items.append(item)
        self._futures.append(future)
        if self._lingering and len(self._items) >= self._expected:
            self._stop_lingering()
        elif not self._is_scheduled:
            self._schedule()
        return future

    def _linger(self, answered: int) -> None:
        """Give the clients that were just answered a moment to come back, so that they share the next batch."""
        self._expected = answered + len(self._items)
        if self._linger_seconds and 1 < self._expected <= _MAX_BATCH:
            self._is_scheduled = True
            self._lingering = asyncio.get_running_loop().call_later(self._linger_seconds, self._stop_lingering)

    def _stop_lingering(self) -> None:
        if self._lingering:
            self._lingering.cancel()
        self._lingering, self._is_scheduled = None, False
        self._schedule()

    def _schedule(self, seen: int = 0, turns: int = 0) -> None:
        if self._items and self._free_lanes:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._start, seen, turns)

    def _start(self, seen: int, turns: int) -> None:
        self._is_scheduled = False
        if seen < len(self._items) < _MAX_BATCH and turns < _MAX_TURNS:
            self._schedule(len(self._items), turns + 1)
            return
        items, futures = self._items[:_MAX_BATCH], self._futures[:_MAX_BATCH]
        del self._items[:_MAX_BATCH], self._futures[:_MAX_BATCH]

        def finish(done: asyncio.Future[Sequence[Outcome]]) -> None:
            self._free_lanes += 1
            _settle(futures, done.result)
            if not self._is_scheduled:
                self._linger(len(items))
            if not self._is_scheduled:
                self._schedule()

        if self._is_quick():
            _settle(futures, lambda: self._work(items))
        else:
            self._free_lanes -= 1
            asyncio.get_running_loop().run_in_executor(self._threads, self._work, items).add_done_callback(finish)
        self._schedule()


def _settle(futures: list[asyncio.Future[Outcome]], outcomes_of: Callable[[], Sequence[Outcome]]) -> None:
    try:
        for future, outcome in zip(futures, outcomes_of(), strict=True):
            if not future.done():
                future.set_result(outcome)
    except Exception as error:
        for future in futures:
            if not future.done():
                future.set_exception(error)


class Transfer:
    """The calls that threads make on one open file. It is closed after them, even if whoever waited was cancelled."""

    def __init__(self, threads: Executor, close: Callable[[], object]) -> None:
        self._threads = threads
        self._close = close
        self._calls: list[asyncio.Future[Any]] = []

    def start(self, call: Callable[[], Outcome], threads: Executor | None = None) -> asyncio.Future[Outcome]:
        """Start a call. Wait for it through `asyncio.shield`, since a thread cannot be cancelled."""
        future = asyncio.get_running_loop().run_in_executor(threads or self._threads, call)
        self._calls = [*(each for each in self._calls if not each.done()), future]
        return future

    def close(self) -> None:
        """Close the file in a thread, since that takes long if it frees a large one."""
        ended = asyncio.gather(*self._calls, return_exceptions=True)
        ended.add_done_callback(lambda _: self._threads.submit(self._close))
