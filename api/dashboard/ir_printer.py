"""Runs the compiler for a page, to print a binary source as text or to show a build's IR after each stage.

Stages are not stored with a build, so they are compiled again on demand, in the server's own compile processes.
"""

from collections.abc import Callable
from typing import TypeVar

import anyio
from fastapi import HTTPException
from starlette.concurrency import run_in_threadpool

from cache.entries import Cache
from farm.inspection.sources import binary_form, source_text
from farm.inspection.stages import StageDumpCache, Stages
from workers.pools.local import LocalPool
from workers.spec.options import Options

_MAX_WAITING = 8
_Result = TypeVar("_Result")


class IrPrinter:
    def __init__(self, pool: LocalPool, cache: Cache) -> None:
        self._pool = pool
        self._dumps = StageDumpCache(pool, cache)
        # This returns a build's stages if they are still in memory, and otherwise None. It compiles nothing.
        self.recall = self._dumps.recall
        # The server has two compile processes of its own, and one must stay free to compute keys.
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def stages(self, target: str, options: Options, digest: str, source: bytes) -> Stages:
        """Return the IR after each stage, from memory if it was made recently."""
        known = self.recall(digest, target, options)
        return known or await self._run_one_at_a_time(lambda: self._dumps.make(digest, target, options, source))

    async def source(self, source: bytes) -> str | None:
        """Return a source as text, or None for a binary one that does not parse."""
        run = self._run_one_at_a_time if binary_form(source) else run_in_threadpool
        return await run(lambda: source_text(self._pool, source))

    async def _run_one_at_a_time(self, work: Callable[[], _Result]) -> _Result:
        if self._one_at_a_time.statistics().tasks_waiting >= _MAX_WAITING:
            raise HTTPException(503, "the server is making the IR of several other kernels")
        return await anyio.to_thread.run_sync(work, limiter=self._one_at_a_time)
