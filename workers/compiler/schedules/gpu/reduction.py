"""The GPU schedules of reductions. In each, a group of threads shares the terms of a result.

They differ in what a thread's vector holds and in which threads form a group, so that a warp's loads coalesce:

                        A group computes        A vector holds      A group's threads are
    RowGroups           one result              adjacent terms      adjacent
    ColumnGroups        one vector of results   adjacent results    spread over the block

A group that is past the last result repeats that one and stores nothing, so that no thread misses a barrier.
"""

import abc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from workers.compiler.ir.core import Op, walk
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.kernel import (
    ALIGNMENT,
    ColumnReduction,
    Contraction,
    Reduction,
    RowReduction,
    Size,
)
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import INSTRUCTION_BUDGET, GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.thread_group import GpuThreadGroup, all_reduce_bytes
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer
from workers.compiler.schedules.vectorize.loops import (
    NO_UNROLL,
    StripMining,
    active_lanes,
    delinearize,
    trip_count,
    unrolled,
    when,
)
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import ReductionPlan

_MAX_GROUP_SIZE = 256
# Vector accesses to fewer terms than this in all would only cost compile time.
_MIN_VECTORIZED_TERMS = 4096
# The loop over the terms is unrolled for a body of at most this many ops, so that several loads are in flight.
_MAX_UNROLLED_OPS = 20
# Along a row, each thread should get this many terms: four loads of 16 bytes, for f32.
_ROW_TERMS_PER_THREAD = 16
_MIN_TERMS_PER_THREAD = 4
# Down columns, groups only make up for there being fewer results than it takes threads to fill a GPU.
_ENOUGH_THREADS, _ENOUGH_STREAMING_THREADS = 4096, 2**19
# A group's threads read different rows, so a larger one would leave a block under 128 adjacent bytes of each.
_MAX_STREAMING_GROUP_SIZE = 32

_ReductionT = TypeVar("_ReductionT", bound=Reduction)


@dataclass(frozen=True)
class _GroupSchedule(GpuSchedule[_ReductionT]):
    # Both sizes are powers of two.
    block_size: int
    group_size: int
    vector_width: int
    # The distance between the ids of a group's threads.
    spacing: int = 1

    @classmethod
    @abc.abstractmethod
    def _preferred_group_size(cls, kernel: _ReductionT) -> int:
        """Return how many threads would best share a result, on a device with no limits."""

    @classmethod
    def _fitting(
        cls, kernel: _ReductionT, target: GpuTarget, vector_width: int, *, is_spread: bool = False
    ) -> Iterator[Self]:
        """Yield the preferred group size, and then smaller ones, down to those that need no shared memory.

        `is_spread` spaces out only the preferred group's threads. The block is rounded down to a power of two, even if
        the option `tile_sizes` chose its size.
        """
        group_size = cls._preferred_group_size(kernel)
        block_size = _floor_power_of_two(target.block_size(kernel, threads_per_result=group_size))
        # A shuffle needs a whole warp.
        size = min(group_size, block_size) if block_size >= target.warp_size else 1
        configs = [
            cls(block_size, size, vector_width, block_size // size if is_spread else 1),
            cls(block_size, min(size, target.warp_size), vector_width),
            cls(block_size, 1, vector_width),
        ]
        for config in dict.fromkeys(configs):
            if config.launch(kernel, target).shared_bytes <= target.max_static_shared_bytes:
                yield config

    def _grid(self, kernel: _ReductionT, tile: tuple[int | None, ...]) -> Grid:
        """Count the preferred threads even for a smaller group, so that targets with other limits share host code."""
        return Grid(tile, max(self.group_size, self._preferred_group_size(kernel)))

    def _shared_bytes(self, kernel: _ReductionT, target: GpuTarget, results_per_thread: int = 1) -> int:
        """Return the room for each warp's partial results, if a group spans several warps."""
        size = all_reduce_bytes(kernel.body, self.block_size, self.group_size, self.spacing, target.warp_size)
        return size * results_per_thread

    def emit(self, kernel: _ReductionT, block: ThreadBlock) -> None:
        nest, group = Nest(kernel, block.parameters), GpuThreadGroup(block, self.group_size, self.spacing)
        extents, groups_per_block = self._group_extents(nest), block.size // self.group_size
        count = trip_count(extents)

        def iteration(block_id: Unsigned) -> None:
            group_index = block_id * groups_per_block + group.index_in_block
            counters = delinearize(group_index.at_most(count - 1), extents, block.index_type)
            lanes = GpuVectorizer(ReductionPlan(self._term_strips(kernel), group))
            self._emit_group(nest, lanes, group, counters, group_index < count)

        block.grid_stride(count.divided_up(groups_per_block), iteration)

    def _loop_annotation(self, kernel: _ReductionT) -> str:
        return unrolled(4) if len(_loop_ops(kernel)) <= _MAX_UNROLLED_OPS and self.vector_width > 1 else NO_UNROLL

    @abc.abstractmethod
    def _group_extents(self, nest: Nest) -> Sequence[Unsigned]:
        """Return the extents of the loops that have one iteration for each group."""

    @abc.abstractmethod
    def _term_strips(self, kernel: _ReductionT) -> StripMining:
        """Return how one thread takes its terms."""

    @abc.abstractmethod
    def _emit_group(
        self, nest: Nest, lanes: GpuVectorizer, group: GpuThreadGroup, counters: list[Unsigned], is_in_range: Bit
    ) -> None:
        """Emit one group's work. Only a group that `is_in_range` may store."""


@dataclass(frozen=True)
class RowGroups(_GroupSchedule[RowReduction]):
    kernel_types = (RowReduction,)

    @classmethod
    def candidates(cls, kernel: RowReduction, target: GpuTarget) -> Iterator[Self]:
        terms = kernel.body.max_terms
        return cls._fitting(kernel, target, _vector_width(kernel, loop_length=terms, terms_per_iteration=terms))

    @classmethod
    def _preferred_group_size(cls, kernel: RowReduction) -> int:
        if _is_partial(kernel):
            return _MAX_GROUP_SIZE
        return _row_group_size(kernel.body.max_terms, _static(kernel.count))

    def launch(self, kernel: RowReduction, target: GpuTarget) -> Launch:
        grid = self._grid(kernel, (1,) * len(kernel.extents))
        return Launch(self.block_size, 1, self._shared_bytes(kernel, target), grid)

    def _group_extents(self, nest: Nest) -> Sequence[Unsigned]:
        return nest.extents

    def _term_strips(self, kernel: RowReduction) -> StripMining:
        return StripMining(self.vector_width, annotation=self._loop_annotation(kernel))

    def _emit_group(
        self, nest: Nest, lanes: GpuVectorizer, group: GpuThreadGroup, counters: list[Unsigned], is_in_range: Bit
    ) -> None:
        results = nest.compute(lanes, counters)
        when(group.rank.equals(0) & is_in_range, lambda: nest.store(lanes, counters, results))


@dataclass(frozen=True)
class ColumnGroups(_GroupSchedule[Reduction]):
    """A group computes `vector_width` adjacent results, and each of its threads takes one term at a time.

    A group is a single thread if the combiner does not commute, or for a contraction that `TiledMatmul` cannot take.
    """

    kernel_types = (ColumnReduction, Contraction)

    @classmethod
    def candidates(cls, kernel: Reduction, target: GpuTarget) -> Iterator[Self]:
        row_length = _static(kernel.extents[-1]) if kernel.extents else 1
        width = min(_vector_width(kernel, row_length, kernel.body.max_terms), _output_vector_width(kernel))
        return cls._fitting(kernel, target, width, is_spread=True)

    @classmethod
    def _preferred_group_size(cls, kernel: Reduction) -> int:
        return _column_group_size(kernel)

    def launch(self, kernel: Reduction, target: GpuTarget) -> Launch:
        shared_bytes = self._shared_bytes(kernel, target, self.vector_width)
        return Launch(self.block_size, self.vector_width, shared_bytes, self._grid(kernel, (1,) * len(kernel.extents)))

    def _group_extents(self, nest: Nest) -> Sequence[Unsigned]:
        return [*nest.extents[:-1], nest.extents[-1].divided_up(self.vector_width)]

    def _term_strips(self, kernel: Reduction) -> StripMining:
        return StripMining(1, annotation=self._loop_annotation(kernel))

    def _emit_group(
        self, nest: Nest, lanes: GpuVectorizer, group: GpuThreadGroup, counters: list[Unsigned], is_in_range: Bit
    ) -> None:
        counters[-1] *= self.vector_width
        lanes = lanes.scope(self.vector_width, active_lanes(counters[-1], nest.extents[-1], self.vector_width))
        results = nest.compute(lanes, counters)
        when(group.rank.equals(0) & is_in_range, lambda: nest.store(lanes, counters, results))


def _static(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def _floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _is_partial(kernel: Reduction) -> bool:
    """Return whether the kernel is the first half of a split reduction, whose parts are all long."""
    return any(reduction.is_partial for reduction in kernel.body.reductions)


def _loop_ops(kernel: Reduction) -> list[Op]:
    """Return the ops that run for each term, which leaves the epilogue out."""
    return [op for reduction in kernel.body.reductions for op in walk(reduction.op)]


def _vector_width(kernel: Reduction, loop_length: int | None, terms_per_iteration: int | None) -> int:
    """Return the widest vector that loads at most 16 bytes, and that divides the vectorized loop if that is static."""
    count = _static(kernel.count)
    if count is not None and terms_per_iteration is not None and count * terms_per_iteration < _MIN_VECTORIZED_TERMS:
        return 1
    if not kernel.body.is_straight_line or len(kernel.body.ops) > INSTRUCTION_BUDGET:
        return 1
    loaded = kernel.loaded_element_bytes
    if isinstance(kernel, RowReduction):
        # Its epilogue runs on scalars, so what that loads does not count.
        loaded = [op.results[0].type.width // 8 for op in _loop_ops(kernel) if op.name == "llvm.load"]
    widest = ALIGNMENT // max(loaded, default=ALIGNMENT)
    # Every width divides 0, so a dynamic length does not narrow the vector.
    return math.gcd(widest, loop_length or 0)


def _output_vector_width(kernel: Reduction) -> int:
    return ALIGNMENT // max(access.element.bytes for access in kernel.outputs)


def _row_group_size(terms: int | None, rows: int | None) -> int:
    """Return the threads for a row: at least 32 where it is long enough, so that their loads coalesce."""
    if terms is None:
        return _MAX_GROUP_SIZE if rows is not None and rows < _MAX_GROUP_SIZE else 32
    wanted = max(terms // _ROW_TERMS_PER_THREAD, min(terms // _MIN_TERMS_PER_THREAD, 32), 1)
    return min(_floor_power_of_two(wanted), _MAX_GROUP_SIZE)


def _column_group_size(kernel: Reduction) -> int:
    """Return the threads for a result: as many as its terms keep busy, but no more than it takes to fill the GPU."""
    if not isinstance(kernel, ColumnReduction) or not kernel.commutes:
        return 1
    if _is_partial(kernel):
        return _MAX_STREAMING_GROUP_SIZE
    terms, results = kernel.body.max_terms, _static(kernel.count)
    wanted = _MAX_GROUP_SIZE // 2 if terms is None else terms // _MIN_TERMS_PER_THREAD
    if results is None:
        wanted = min(wanted, 8)
    elif kernel.is_streaming and results >= _MAX_STREAMING_GROUP_SIZE:
        wanted = min(wanted, _ENOUGH_STREAMING_THREADS // results, _MAX_STREAMING_GROUP_SIZE)
    else:
        wanted = min(wanted, _ENOUGH_THREADS // max(results, 1))
    # A group of two or three would not pay for its all-reduce.
    return 1 if wanted < 4 else min(_floor_power_of_two(wanted), _MAX_GROUP_SIZE)
