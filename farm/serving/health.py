"""Whether each part of the farm works."""

import threading
import time
from collections.abc import Callable
from typing import Literal

from cache.entries import Cache
from cache.errors import CacheError
from cache.facts import recall_fact
from workers.ray_pool.pool import RayPool

Part = Literal["index", "store", "workers"]
_PROBE = "health-probe"
# Anybody may ask, so asking often must cost the store nothing more.
_FRESH_SECONDS = 1


class _Check:
    def __init__(self, probe: Callable[[], object]) -> None:
        self._probe = probe
        self._checking = threading.Lock()
        self._problem: str | None = None
        self._checked_at = -float(_FRESH_SECONDS)

    def problem(self) -> str | None:
        # While a slow probe runs, others get the last answer, not a thread each to wait in.
        if time.monotonic() - self._checked_at > _FRESH_SECONDS and self._checking.acquire(blocking=False):
            try:
                self._probe()
                self._problem = None
            except CacheError as error:
                self._problem = str(error)
            finally:
                self._checked_at = time.monotonic()
                self._checking.release()
        return self._problem


class Health:
    def __init__(self, cache: Cache, pool: RayPool) -> None:
        def read_index() -> None:
            with cache.database.reading() as connection:
                recall_fact(connection, "store")

        self._checks: dict[Part, Callable[[], str | None]] = {
            "index": _Check(read_index).problem,
            # A write, since a full disk still reads.
            "store": _Check(lambda: cache.store.put({_PROBE: str(time.time()).encode()})).problem,
            "workers": lambda: pool.problem,
        }

    def problem(self, part: Part) -> str | None:
        return self._checks[part]()
