"""Whether each part of the farm works. An answer takes at most a few seconds, whatever has frozen."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from cache.entries import Cache
from cache.errors import CacheError
from cache.index.facts import read_fact
from workers.pools.ray.pool import RayPool

Part = Literal["index", "store", "workers"]
_PROBE = "health-probe"
# Anybody may ask, so asking often must cost the store nothing more.
_FRESH_SECONDS = 1
_PATIENCE_SECONDS = 5


class Check:
    """Runs one probe at a time, on a thread of its own, since a frozen index leaves none of the requests' free.

    For the event loop's thread. All who ask meanwhile share the probe.
    """

    def __init__(self, probe: Callable[[], object], seconds: float = _PATIENCE_SECONDS, fresh: float = 0) -> None:
        """A probe fails if it takes longer than `seconds`. Its result stands for `fresh` seconds."""
        self._probe = probe
        self._seconds = seconds
        self._fresh = fresh
        self._latest: asyncio.Future[CacheError | None] | None = None
        self._started_at = self._ended_at = 0.0

    async def error(self) -> CacheError | None:
        if not self._latest or (self._latest.done() and time.monotonic() - self._ended_at >= self._fresh):
            outcome: Future[CacheError | None] = Future()
            self._latest, self._started_at = asyncio.wrap_future(outcome), time.monotonic()
            threading.Thread(target=self._run, args=[outcome], name="probe", daemon=True).start()
        if not (latest := self._latest).done():
            await asyncio.wait([latest], timeout=max(self._started_at + self._seconds - time.monotonic(), 0))
        return latest.result() if latest.done() else CacheError(f"it has not answered for {self._seconds:g} s")

    def _run(self, outcome: Future[CacheError | None]) -> None:
        error = None
        try:
            self._probe()
        except Exception as raised:
            error = raised if isinstance(raised, CacheError) else CacheError(repr(raised))
        self._ended_at = time.monotonic()
        outcome.set_result(error)


class Health:
    def __init__(self, cache: Cache, pool: RayPool) -> None:
        self._cache = cache
        self._pool = pool
        # An index that is full or read-only still reads. The server writes to it every second, and notes the outcome.
        self.write_error: CacheError | None = None
        self._checks = {
            "index": Check(self._read_index, fresh=_FRESH_SECONDS),
            # A write, since a full disk still reads.
            "store": Check(lambda: cache.store.put({_PROBE: str(time.time()).encode()}), fresh=_FRESH_SECONDS),
        }

    async def problem(self, part: Part) -> str | None:
        if part == "workers":
            return self._pool.problem
        error = await self._checks[part].error() or (self.write_error if part == "index" else None)
        return str(error) if error else None

    def _read_index(self) -> None:
        with self._cache.database.reading() as connection:
            read_fact(connection, "store")
