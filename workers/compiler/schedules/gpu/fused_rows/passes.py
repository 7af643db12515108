"""Emits one thread's share of the passes over a row, for `FusedRowGroups`.

The row is cut into strips of one vector each, which are dealt out to the group's threads in turn. In each pass:

    for each batch of the thread's strips:
        for strip in batch:  load from the row, and read what earlier passes have kept
        for strip in batch:  compute, keep what later passes need, and accumulate or store
    total = all-reduce of the accumulators

A batch is unrolled, so that all of its loads are in flight together. With registers, one batch has all the strips. A
strip that shared memory has no room for is computed from the row again.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.core import Value, captured_by, type_text
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.body import ReductionLoop, Subgraph
from workers.compiler.kernels.body_builder import from_stored
from workers.compiler.schedules.gpu.fused_rows.kept_values import Pass
from workers.compiler.schedules.gpu.fused_rows.storage import Storage
from workers.compiler.schedules.gpu.thread_group import GpuThreadGroup
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer, gpu_lanes
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, Carried, loop, when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import SUMMATION_BLOCK, Accumulator

# With only one load in flight for each thread, the threads that fit on a core would not cover the memory's latency.
_LOADS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Row:
    # These are the counters of the outer loops.
    counters: Sequence[Unsigned]
    # A group that is past the last row still meets its block's barriers, but it accesses no strip.
    exists: Bit
    # The first strip is this much shorter than a vector, so that the others are aligned in memory.
    shift: Unsigned


@dataclass(frozen=True)
class _Strip:
    # This counts the thread's own strips from 0.
    number: Unsigned
    column: Unsigned
    # The number of its columns, or None if it is known to fill a vector.
    active: Unsigned | None
    exists: Bit


# This takes a strip, lanes that have fetched its values, and the carried values, and returns the new ones.
_StripBody = Callable[[_Strip, GpuVectorizer, Carried], Carried]


class RowPasses:
    def __init__(
        self, nest: Nest, row: Row, group: GpuThreadGroup, storage: Storage, width: int, unrolled_strips: int
    ) -> None:
        """`unrolled_strips` is the most strips that any thread has, or 0 to emit loops over them."""
        self._nest, self._row, self._group, self._storage = nest, row, group, storage
        self._width, self._unrolled_strips, self._length = width, unrolled_strips, nest.extents[-1]
        # Positions count from where the first strip would start if it were not short.
        self._start, self._step, self._end = group.rank * width, group.size * width, self._length + row.shift
        self._count = Unsigned.of(row.exists.select((self._end - self._start + self._step - 1) // self._step, 0))
        self._lanes = gpu_lanes()
        self._lanes.loops_over_lanes = True
        nest.bind_counters(self._lanes, row.counters, None)

    def emit(self, passes: Sequence[Pass]) -> None:
        for step, reduction in zip(passes, [*self._nest.kernel.body.reductions, None], strict=True):
            if reduction:
                self._lanes.evaluate(Subgraph(captured_by(reduction.op), [self._nest.kernel.body.block]))
            self._lanes.evaluate(Subgraph(step.invariants, step.ops.blocks))
            if reduction:
                self._lanes.values.update(zip(reduction.totals, self._reduce(step, reduction), strict=True))
            else:
                self._over_strips(step, None, self._store, (), ZERO, self._count)

    def _store(self, strip: _Strip, lanes: GpuVectorizer, _: Carried) -> Carried:
        when(strip.exists, lambda: self._nest.run(lanes, [*self._row.counters, strip.column]))
        return ()

    def _reduce(self, step: Pass, reduction: ReductionLoop) -> Carried:
        initial = self._lanes.vectors(Subgraph(reduction.initial, [self._nest.kernel.body.block]))
        accumulator = Accumulator(self._lanes, reduction, self._width)
        empty = accumulator.empty(initial)

        def total_of(first: Unsigned, stop: Unsigned) -> Carried:
            def add(strip: _Strip, lanes: GpuVectorizer, sums: Carried) -> Carried:
                terms = lanes.vectors(step.ops)
                kept = lanes.vectors(Subgraph(list(step.writes), step.ops.blocks))
                self._storage.write(strip.number, dict(zip(step.writes.values(), kept, strict=True)), strip.exists)
                added = accumulator.add(sums, terms, strip.active, lambda: strip.number.equals(first))
                return [strip.exists.pick(*pair) for pair in zip(added, sums, strict=True)]

            return self._over_strips(step, reduction, add, empty, first, stop)

        def add_block(first: Unsigned, sums: Carried) -> Carried:
            block = total_of(first, (first + SUMMATION_BLOCK).at_most(self._count))
            # Without an identity, a lane that had no term in the block holds only a placeholder.
            active = None if accumulator.has_identity else self._strip(first, Bit(True)).active
            return accumulator.add(sums, block, active, lambda: first.equals(0))

        if accumulator.needs_blocks(self._length, self._step):
            total = loop(0, self._count, SUMMATION_BLOCK, add_block, empty)
        else:
            total = total_of(ZERO, self._count)
        return accumulator.with_initial(initial, accumulator.all_reduce(total, self._group, self._length), self._length)

    def _over_strips(
        self,
        step: Pass,
        reduction: ReductionLoop | None,
        body: _StripBody,
        initial: Carried,
        first: Unsigned,
        stop: Unsigned,
    ) -> Carried:
        def run_batch(strips: Sequence[_Strip], carried: Carried) -> Carried:
            for strip, lanes in [(strip, self._fetch(step, reduction, strip)) for strip in strips]:
                carried = body(strip, lanes, carried)
            return carried

        if self._unrolled_strips:
            return run_batch(list(map(self._unrolled_strip, range(self._unrolled_strips))), initial)
        # A pass that reads kept values waits little for memory, and unrolling a costly one would slow the compiler.
        is_unrolled = step.loads and not step.reads and not step.has_costly_ops
        size = _LOADS_IN_FLIGHT >> min((len(step.loads) - 1).bit_length(), 2) if is_unrolled else 1

        def iteration(number: Unsigned, carried: Carried) -> Carried:
            strips = [self._strip(number + at, number + at < stop if at else Bit(True)) for at in range(size)]
            return run_batch(strips, carried)

        return loop(first, stop, size, iteration, initial)

    def _unrolled_strip(self, number: int) -> _Strip:
        before = self._step * number
        is_in_every_thread = before + self._step <= self._end
        is_in_row = is_in_every_thread if is_in_every_thread.truth else self._start + before < self._end
        return self._strip(Unsigned(number), self._row.exists & is_in_row)

    def _strip(self, number: Unsigned, exists: Bit) -> _Strip:
        position, shift = self._start + number * self._step, self._row.shift
        if self._length.is_multiple_of(self._width):
            return _Strip(number, position, None, exists)
        clamped = position if shift.is_exactly(0) else position.at_least(shift)
        return _Strip(number, clamped - shift, (position + self._width).at_most(self._end) - clamped, exists)

    def _fetch(self, step: Pass, reduction: ReductionLoop | None, strip: _Strip) -> GpuVectorizer:
        """Return lanes that have all that a strip reads from memory. For a strip that does not exist, that is zeros."""
        lanes = self._lanes.scope(self._width, strip.active)
        if reduction:
            lanes.values[reduction.counter] = lanes.ramp(strip.column, ONE)
        else:
            self._nest.bind_counters(lanes, [*self._row.counters, strip.column])

        def bind(values: Sequence[Value], if_: Bit, then: Callable[[], Carried], else_: Callable[[], Carried]) -> None:
            if values:
                fetched = when(if_, then, else_, list(map(self._vector_type, values)))
                lanes.values.update(zip(values, map(lanes.varying, fetched), strict=True))

        def computed(values: Sequence[Value]) -> Carried:
            return lanes.scope().vectors(Subgraph(values, step.ops.blocks))

        def zeros(values: Sequence[Value]) -> Carried:
            return [_zeros(type_text(value.type), self._width) for value in values]

        def read() -> Carried:
            storage = self._storage
            return [storage.read(strip.number, kept, self._vector_type(value)) for value, kept in step.reads.items()]

        # In a loop, a pass that reads has batches of one strip, which exists. So this needs no guard.
        reads = list(step.reads)
        bind(reads, self._storage.has_room(strip.number), read, functools.partial(computed, reads))
        bind(step.loads, strip.exists, functools.partial(computed, step.loads), functools.partial(zeros, step.loads))
        return lanes

    def _vector_type(self, value: Value) -> str:
        return vectors.vector_of(value.type, self._width)


def _zeros(type_: str, width: int) -> Value:
    if type_.startswith("complex"):
        element = ELEMENTS[type_]
        return from_stored([vectors.zeros(element.stored_as, 1)] * element.parts, element)
    return vectors.zeros(type_, width)
