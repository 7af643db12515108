"""The checks behind /healthz: of the index, the store and the workers. Each answers within seconds, whatever froze."""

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
# The store's probe writes the object of this name.
_PROBE_OBJECT = "health-probe"
# A result is reused for this long, since anybody may ask and asking often must not load the store.
_REUSE_SECONDS = 1
_TIMEOUT_SECONDS = 5


class Check:
    """Runs one probe at a time, and shares its result among all who ask. Use it from the event loop's thread.

    The probe gets a thread of its own, since a frozen index blocks all the threads that serve requests.
    """

    def __init__(self, probe: Callable[[], object], timeout: float = _TIMEOUT_SECONDS, reuse_for: float = 0) -> None:
        """A probe fails if it takes longer than `timeout` seconds, and its result is reused for `reuse_for` seconds.

        One that has timed out is not stopped. No other starts until it ends, and until then every caller fails at once.
        """
        self._probe = probe
        self._timeout = timeout
        self._reuse_for = reuse_for
        self._latest: asyncio.Future[CacheError | None] | None = None
        self._started_at = self._ended_at = 0.0

    async def error(self) -> CacheError | None:
        """Return why the probe failed or timed out, or None if it passed."""
        if not self._latest or (self._latest.done() and time.monotonic() - self._ended_at >= self._reuse_for):
            outcome: Future[CacheError | None] = Future()
            self._latest, self._started_at = asyncio.wrap_future(outcome), time.monotonic()
            threading.Thread(target=self._run, args=[outcome], name="probe", daemon=True).start()
        if not (latest := self._latest).done():
            await asyncio.wait([latest], timeout=max(self._started_at + self._timeout - time.monotonic(), 0))
        return latest.result() if latest.done() else CacheError(f"it has not answered for {self._timeout:g} s")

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
        # An index that is full or read-only can still be read. So the server, which writes to it every second, puts the
        # outcome of that write here.
        self.write_error: CacheError | None = None
        self._checks = {
            "index": Check(self._read_index, reuse_for=_REUSE_SECONDS),
            # This probe is a write, since a full disk can still be read.
            "store": Check(
                lambda: cache.store.put({_PROBE_OBJECT: str(time.time()).encode()}), reuse_for=_REUSE_SECONDS
            ),
        }

    async def problem(self, part: Part) -> str | None:
        """Say what is wrong with a part, or return None if it works."""
        if part == "workers":
            return self._pool.problem
        error = await self._checks[part].error()
        if not error and part == "index":
            error = self.write_error
        return str(error) if error else None

    def _read_index(self) -> None:
        with self._cache.database.reading() as connection:
            # Any small read would do, and the value is not used.
            read_fact(connection, "store")
