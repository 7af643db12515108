"""The CPU schedule of softmax, the norms and other reductions that are fused into the ops along their rows.

    for each tile: a few rows, which fit in the first-level cache
        for each reduction:
            for row in the tile:  totals[reduction, row] = reduce(prologue(row, :))
        for row in the tile:  out[row, :] = epilogue(row, :)

Within a row, each pass must wait for the total of the one before. Taking several rows through each pass gives the
processor other work meanwhile. A costly value, such as an exponential, is kept for the next pass: on the stack, or
in the row of the result if that is long.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.ir.vectors import shuffle, vector_of
from workers.compiler.kernels.body import ReductionLoop, Subgraph
from workers.compiler.kernels.kernel import FusedRowReduction
from workers.compiler.schedules.cpu.kept_values import Pass, plan_passes
from workers.compiler.schedules.cpu.reduction import other_row_accumulators, row_accumulators
from workers.compiler.schedules.cpu.schedule import (
    CpuSchedule,
    Tiles,
    fitted,
    peeling_knob,
    stack_array,
    strips_of,
    widths_near,
)
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import MAX_SHUFFLED_STRIDE, CpuVectorizer, cpu_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.lanes import Address
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, Carried, StripMining, for_each
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import ReductionPlan
from workers.compiler.schedules.vectorize.vectorizer import Vectorizer

# A tile has at most this many rows, and this many elements unless it is one row.
_MAX_TILE_ROWS, _TILE_ELEMENTS = 32, 2048
# The stack has room for the kept values of a row up to this static length.
_MAX_STACKED_LENGTH = 2**16
# A pass of this many ops hides its combiner's latency without several vectors of accumulators.
_LONG_PASS_COST = 12


@dataclass(frozen=True)
class RowPasses(CpuSchedule[FusedRowReduction]):
    kernel_types = (FusedRowReduction,)

    # The numbers of terms that one iteration of a short pass and of a long one take. The epilogue has `vector_width`.
    accumulators: int = 1
    long_pass_accumulators: int = 1
    is_peeled: bool = False

    @classmethod
    def candidates(cls, kernel: FusedRowReduction, target: CpuTarget) -> Iterator[Self]:
        if target.may_vectorize(kernel):
            width, accumulators = target.vector_width(kernel), row_accumulators(kernel, target)
            in_long_pass = accumulators if target.options.reduction_1d_tile_size else min(width, accumulators)
            yield cls(width, accumulators, in_long_pass, target.peels(kernel))
        yield cls(1)

    def vector_knobs(self, kernel: FusedRowReduction, target: CpuTarget) -> list[Knob]:
        # A kept row is padded to the short pass's width, so the long pass may not be wider than that.
        others = other_row_accumulators(kernel, target, self.accumulators)
        pairs = [(each, min(each, self.long_pass_accumulators)) for each in others]
        pairs += [
            (self.accumulators, each) for each in (*others, self.accumulators) if others and each <= self.accumulators
        ]
        return [
            [{"accumulators": short, "long_pass_accumulators": long} for short, long in dict.fromkeys(pairs)],
            knob("vector_width", [] if target.options.vector_size else widths_near(self.vector_width, 2)),
            peeling_knob(target, kernel.extents[-1], self.vector_width),
        ]

    def emit(self, kernel: FusedRowReduction, nest: Nest) -> Tiles:
        return _Emitter(self, kernel, nest).tiles


@dataclass(frozen=True)
class RowsInLanes(CpuSchedule[FusedRowReduction]):
    """For rows of a few elements, each lane takes a row. Shuffles take the rows apart, and put the results together."""

    kernel_types = (FusedRowReduction,)

    @classmethod
    def candidates(cls, kernel: FusedRowReduction, target: CpuTarget) -> Iterator[Self]:
        rows, length = (1, *kernel.extents)[-2:]
        is_short = isinstance(length, int) and 1 < length <= MAX_SHUFFLED_STRIDE
        width = target.vector_width(kernel)
        if is_short and width > 1 and not (isinstance(rows, int) and rows < width):
            yield cls(width)

    def emit(self, kernel: FusedRowReduction, nest: Nest) -> Tiles:
        *outer, rows, length = nest.extents
        block = kernel.body.block
        width, count = self.vector_width, length.known or 0
        # For each output, this has a scratch array with one vector for each column.
        columns: list[Value] = []

        def prepare() -> None:
            columns.extend(stack_array("i64", count * width) for _ in nest.outputs)

        def emit_rows(row: Sequence[Unsigned], active: Unsigned | None) -> None:
            lanes, whole = cpu_lanes(width, active), cpu_lanes(width)
            nest.bind_counters(lanes, row, -2)
            lanes.evaluate(Subgraph([total for loop in kernel.body.reductions for total in loop.totals], [block]))

            def finish_column(column: Unsigned) -> None:
                nest.bind_counters(inner := lanes.scope(), [*row, column], -2)
                for array, output, result in zip(
                    columns, nest.outputs, inner.vectors(kernel.body.outputs), strict=True
                ):
                    whole.store(Address(array, whole.ramp(column * width, ONE), output.element.bytes), result)

            for_each(0, length, 1, finish_column)
            wide = cpu_lanes(count * width, active and active * count)
            for array, output in zip(columns, nest.outputs, strict=True):
                results = back.value(
                    "llvm.load", [array], vector_of(output.element.stored_as, wide.width), alignment=64
                )
                in_rows = shuffle(results, results, [at % count * width + at // count for at in range(wide.width)])
                wide.store(output.address(wide, [*row, ZERO]), in_rows)

        def emit_tile(counters: Sequence[Unsigned]) -> None:
            top = counters[-1] * _TILE_ELEMENTS
            StripMining(width, is_peeled=True).run(
                top,
                (top + _TILE_ELEMENTS).at_most(rows),
                lambda first, active, _: emit_rows([*counters[:-1], first], active),
                is_exact=rows.is_multiple_of(width),
            )

        return Tiles([*outer, rows.divided_up(_TILE_ELEMENTS)], emit_tile, prepare)


@dataclass(frozen=True)
class _Row:
    # These are the counters of the outer loops.
    counters: Sequence[Unsigned]
    # This counts from the start of the tile.
    number: Unsigned


class _Emitter:
    def __init__(self, config: RowPasses, kernel: FusedRowReduction, nest: Nest) -> None:
        self._config, self._kernel, self._nest = config, kernel, nest
        *self._outer, self._length = nest.extents
        self._totals = [total for loop in kernel.body.reductions for total in loop.totals]
        self._rows = self._outer[-1] if self._outer else ONE
        # LLVM's loads and stores do not take complex numbers, so such totals stay in registers.
        most = 1 if kernel.body.is_complex else _MAX_TILE_ROWS
        self._tile_rows = (Unsigned(_TILE_ELEMENTS) // self._length).clamped(1, most) if most > 1 else ONE
        self.tiles = Tiles([*self._outer[:-1], self._rows.divided_up(self._tile_rows)], self._tile, self._prepare)

    def _prepare(self) -> None:
        output, length = self._nest.outputs[0].element, self._length.known
        # If the kernel works in place, a later pass may still read the row of the result.
        is_free = output.parts == 1 and self._kernel.outputs[0].buffer not in self._kernel.tables
        in_output = output.stored_as if is_free else None
        has_room = length is not None and length <= _MAX_STACKED_LENGTH
        self._passes = plan_passes(self._kernel, lambda type_: type_ == in_output or (has_room and type_ == "f32"))
        # A load must wait for any masked store nearby, so short rows go on the stack, each padded to whole vectors.
        is_short = length is not None and length <= _TILE_ELEMENTS
        self._stacks_f32 = has_room and (is_short or in_output != "f32")
        widest = max(self._config.accumulators, fitted(self._config.vector_width, self._length))
        self._stride = -(-(length or 0) // widest) * widest
        self._stacked = stack_array("f32", (self._tile_rows.known or 0) * self._stride * self._stacks_f32)
        self._spilled = stack_array("i64", _MAX_TILE_ROWS * max(len(self._totals), 1))

    def _tile(self, counters: Sequence[Unsigned]) -> None:
        top, is_single = counters[-1] * self._tile_rows, self._tile_rows.is_exactly(1)
        rows = ONE if is_single else (self._rows - top).at_most(self._tile_rows)
        known: dict[Value, Value] = {}

        def spilled(total: Value, row: Unsigned) -> Value:
            return back.offset(self._spilled, (row + self._totals.index(total) * _MAX_TILE_ROWS).typed("i64"))

        def run_pass(step: Pass, loop: ReductionLoop | None, row: Unsigned) -> None:
            at = _Row([*counters[:-1], top + row] if self._outer else [], row)
            lanes = CpuVectorizer(self._plan(step, at))
            self._nest.bind_counters(lanes, at.counters, None)
            for total, value in known.items():
                lanes.values[total] = value if is_single else back.value("llvm.load", [spilled(total, row)], total.type)
            if loop is None:
                self._finish_row(lanes, step, at)
                return
            totals = lanes.vectors(Subgraph(loop.totals, [self._kernel.body.block]))
            for total, value in zip(loop.totals, totals, strict=True):
                known[total] = value
                if not is_single:
                    back.op("llvm.store", [value, spilled(total, row)])

        for step, loop in zip(self._passes, [*self._kernel.body.reductions, None], strict=True):
            for_each(0, rows, 1, functools.partial(run_pass, step, loop))

    def _plan(self, step: Pass, row: _Row) -> ReductionPlan:
        def emit_terms(lanes: Vectorizer, column: Unsigned, prologue: Subgraph) -> Carried:
            self._load_kept(lanes, step, row, column)
            terms = lanes.vectors(prologue)
            if step.stores is not None:
                (kept,) = lanes.vectors(Subgraph([step.stores], prologue.blocks))
                accessing, address = self._place(lanes, step.stores, row, column)
                accessing.store(address, kept)
            return terms

        config = self._config
        width = config.long_pass_accumulators if step.cost >= _LONG_PASS_COST else config.accumulators
        return ReductionPlan(strips_of(width, config.is_peeled), emit_terms=emit_terms)

    def _finish_row(self, outer: CpuVectorizer, step: Pass, row: _Row) -> None:
        strips = strips_of(fitted(self._config.vector_width, self._length), self._config.is_peeled)

        def strip(column: Unsigned, active: Unsigned | None, _: Carried) -> None:
            lanes = outer.scope(strips.width, active)
            lanes.takes_whole_strips = True
            self._load_kept(lanes, step, row, column)
            self._nest.run(lanes, [*row.counters, column])

        strips.run(ZERO, self._length, strip, is_exact=self._length.is_multiple_of(strips.width))

    def _load_kept(self, lanes: Vectorizer, step: Pass, row: _Row, column: Unsigned) -> None:
        for value in step.loads:
            accessing, address = self._place(lanes, value, row, column)
            lanes.values[value] = accessing.load(address, str(value.type))

    def _place(self, lanes: Vectorizer, kept: Value, row: _Row, column: Unsigned) -> tuple[Vectorizer, Address]:
        """Return where a kept value lies, and the lanes that access it. On the stack, those need no mask."""
        if self._stacks_f32 and str(kept.type) == "f32":
            return lanes.scope(lanes.width), Address(
                self._stacked, lanes.ramp(row.number * self._stride + column, ONE), 4
            )
        return lanes, self._nest.outputs[0].address(lanes, [*row.counters, column])
