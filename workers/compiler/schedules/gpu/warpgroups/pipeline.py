"""The main loop of a kernel whose matrix instructions are asynchronous.

    build the tensor maps, and start to copy tiles 0 to stages - 2
    for each tile t:
        wait for tile t
        start to multiply tile t, and wait until tile t - 1 has been multiplied
        barrier
        start to copy tile t + stages - 1, over tile t - 1

So the matrix units have work while the threads meet and copy. TMA copies what it can, and each buffer has an mbarrier
on which the threads wait for it. They copy any other operand themselves, and the one barrier also publishes tile t + 1.

Shared memory starts with the mbarriers and the drafts of the tensor maps. The buffers follow, once they are aligned.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned, all_of
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier
from workers.compiler.schedules.gpu.primitives import CommitCopies, WaitForCopies
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures, TileCopy
from workers.compiler.schedules.gpu.tiles.shared import Point, SharedTile
from workers.compiler.schedules.gpu.warpgroups.primitives import (
    MBARRIER_BYTES,
    TENSOR_MAP_BYTES,
    TILE_ALIGNMENT,
    WARPGROUP_ROWS,
    WARPGROUP_WARPS,
    CreateMbarrier,
    DestroyMbarrier,
    ElectLane,
    ExpectBytes,
    FenceSharedWrites,
    WaitForPhase,
    WarpNumber,
)
from workers.compiler.schedules.gpu.warpgroups.tensor_maps import MappedCopy
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, for_each, loop, when

COPY_FEATURES = CopyFeatures(is_async=True, reads_transposed=True, may_rotate=False)
# A pipeline copies two operands.
WORKSPACE_BYTES = 2 * TENSOR_MAP_BYTES
# The drafts and the mbarriers lie in these bytes, just before the first buffer.
_RECORD_BYTES = WORKSPACE_BYTES + TENSOR_MAP_BYTES
# A launch needs this much shared memory besides its tiles.
SHARED_OVERHEAD = _RECORD_BYTES + TILE_ALIGNMENT

# This takes a tile's number, the start of its buffer, and the carried values.
Step: TypeAlias = Callable[[Unsigned, Unsigned, Carried], Carried]


def aligned_for_tiles(block: ThreadBlock) -> ThreadBlock:
    """Return the block with its shared memory starting at the first buffer. A launch aligns it to only 16 bytes."""
    earliest = block.shared_element(ZERO, "i8", _RECORD_BYTES)
    padding = (0 - Unsigned(back.value("llvm.ptrtoint", [earliest], "i32"))) % TILE_ALIGNMENT
    return replace(block, shared_memory=back.offset(earliest, padding.value, "i8"))


class Pipeline:
    """Brings `count` tiles of each operand through `stages` buffers. The block must be `aligned_for_tiles`."""

    def __init__(self, block: ThreadBlock, copies: Sequence[TileCopy], count: Unsigned, stages: int) -> None:
        self._block, self._count, self._stages = block, count, stages
        self._buffer_bytes = max(each.tile.start + each.tile.bytes for each in copies)
        offers = [MappedCopy.of(each) if block.workspace else None for each in copies]
        self._mapped = [each for each in offers if each]
        self._unmapped = [copy for copy, offer in zip(copies, offers, strict=True) if not offer]
        self._threads_copy = Bit(True) if self._unmapped else ~all_of(each.applies for each in self._mapped)
        self._is_async = any(each.is_async for each in self._unmapped)
        self._warp = Unsigned(*block.run(WarpNumber()))

    def own_rows(self, tile: SharedTile) -> Unsigned:
        """Emit the place in a left operand's tile where this warpgroup's rows start, in bytes."""
        return tile.offset(Point.of(self._warp // WARPGROUP_WARPS * WARPGROUP_ROWS))

    def fill(self) -> None:
        """Start the first copies. The buffers must be free, though they may have been written since the last fence."""
        if self._mapped:
            for number, each in enumerate(self._mapped):
                draft = self._block.shared_element(ZERO, "i8", number * TENSOR_MAP_BYTES - WORKSPACE_BYTES)
                build = functools.partial(each.build, self._block, self._tensor_map(number), draft)
                when(each.applies & self._warp.equals(number), build)
            self._in_one_thread(lambda: self._for_each_mbarrier(CreateMbarrier()))
            self._block.run(FenceSharedWrites())
            barrier()
        for_each(0, self._stages - 1, 1, lambda number: self._copy(number, Unsigned(number.typed("i32"))))
        when(self._threads_copy, lambda: self._publish(self._stages - 2))

    def run(self, start: Step, finish: Step, initial: Carried) -> Carried:
        """Emit the loop, and return what it carries. `finish` takes what `start` returns, after the next copy starts.

        When `start` returns, nothing of this warp's may still be reading the tile before.
        """
        stages = self._stages

        def iteration(number: Unsigned, carried: Carried) -> Carried:
            stage, parity, free = map(Unsigned, carried[:3])
            if self._mapped:
                self._block.run(WaitForPhase(), self._mbarrier(stage), parity.value)
            results = start(number, stage * self._buffer_bytes, carried[3:])
            if stages > 2:
                when(self._threads_copy, lambda: self._land(stages - 3))
            barrier()
            self._copy(number + (stages - 1), free)
            results = finish(number, stage * self._buffer_bytes, results)
            if stages == 2:
                when(self._threads_copy, lambda: self._publish(0))
            wraps = stage.equals(stages - 1)
            following = wraps.pick(ZERO.typed("i32"), (stage + 1).value)
            return [following, wraps.pick((parity ^ 1).value, parity.value), stage.value, *results]

        counters = [Unsigned(each).typed("i32") for each in (0, 0, stages - 1)]
        return loop(0, self._count, 1, iteration, [*counters, *initial])[3:]

    def close(self) -> None:
        """Free shared memory. Every multiplication must be complete."""
        barrier()
        if self._mapped:
            self._in_one_thread(lambda: self._for_each_mbarrier(DestroyMbarrier()))

    def _copy(self, number: Unsigned, stage: Unsigned) -> None:
        buffer, exists = stage * self._buffer_bytes, number < self._count

        def by_tma() -> None:
            sizes = (Unsigned.of(each.applies.select(each.copy.tile.bytes, 0)) for each in self._mapped)
            self._block.run(ExpectBytes(), mbarrier := self._mbarrier(stage), sum(sizes, ZERO).typed("i32"))
            for at, each in enumerate(self._mapped):
                tensor_map = self._tensor_map(at)
                when(each.applies, functools.partial(each.start, self._block, tensor_map, number, buffer, mbarrier))

        def by_threads() -> None:
            # The sums leave too few registers for the chunks of both operands at once.
            for copy in self._unmapped:
                copy.finish(number, buffer, copy.start(number, buffer))
            for each in self._mapped:
                when(~each.applies, functools.partial(each.copy.gather, number, buffer))

        if self._mapped:
            when(exists, lambda: self._in_one_thread(by_tma))
        when(exists & self._threads_copy, by_threads)
        if self._is_async:
            # Every tile makes a group, even one past the end, so that a wait can count them.
            self._block.run(CommitCopies())

    def _land(self, pending: int) -> None:
        """Complete this thread's copies, except those of the latest tiles, as the async proxy sees them."""
        if self._is_async:
            self._block.run(WaitForCopies(pending))
        self._block.run(FenceSharedWrites())

    def _publish(self, pending: int) -> None:
        self._land(pending)
        barrier()

    def _in_one_thread(self, action: Callable[[], None]) -> None:
        when(self._warp.equals(0), lambda: when(Bit(*self._block.run(ElectLane())), action))

    def _for_each_mbarrier(self, primitive: CreateMbarrier | DestroyMbarrier) -> None:
        for stage in range(self._stages):
            self._block.run(primitive, self._mbarrier(Unsigned(stage)))

    def _mbarrier(self, stage: Unsigned) -> Value:
        return self._block.shared_element(stage * MBARRIER_BYTES, "i8", -_RECORD_BYTES)

    def _tensor_map(self, number: int) -> Value:
        assert self._block.workspace
        return back.offset(self._block.workspace, number * TENSOR_MAP_BYTES, "i8")
