"""Runs the compiler for a page: to print a binary source, or to make a build's IR again."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from fastapi import HTTPException
from starlette.concurrency import run_in_threadpool

from farm.inspection.sources import binary_form, source_text
from farm.inspection.stages import StageDumpCache, Stages
from workers.pools.local import LocalPool
from workers.spec.options import Options

_MAX_WAITING = 8
_Made = TypeVar("_Made")


class IrPrinter:
    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool
        self._maker = StageDumpCache(pool)
        self.recall = self._maker.recall
        # The server has two compile processes of its own, and one must stay free for keys.
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def stages(self, target: str, options: Options, digest: str, source: bytes) -> Stages:
        known = self.recall(digest, target, options)
        return known or await self._in_turn(lambda: self._maker.make(digest, target, options, source))

    async def source(self, source: bytes) -> str | None:
        """None for a binary one that does not parse."""
        run = self._in_turn if binary_form(source) else run_in_threadpool
        return await run(lambda: source_text(self._pool, source))

    async def _in_turn(self, work: Callable[[], _Made]) -> _Made:
        if self._one_at_a_time.statistics().tasks_waiting >= _MAX_WAITING:
            raise HTTPException(503, "the server is making the IR of several other kernels")
        return await anyio.to_thread.run_sync(work, limiter=self._one_at_a_time)
