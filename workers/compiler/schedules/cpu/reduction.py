"""The CPU schedules of reductions. A short body gets several registers of accumulators, to hide the combiner's latency.

Along rows, the lanes take adjacent terms of one result, and are combined at the end. Down columns, the lanes take
adjacent results, and step through the terms together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import ColumnReduction, Contraction, Reduction, RowReduction
from workers.compiler.schedules.cpu.map import row_chunks
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, fitted, peeling_knob, strips_of, widths_near
from workers.compiler.schedules.cpu.target import SMALL_BODY_OPS, CpuTarget
from workers.compiler.schedules.cpu.vectorizer import CpuVectorizer
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import ReductionPlan
from workers.spec.cpu_options import MAX_LANES

# These are the numbers of registers of accumulators that each schedule aims for.
_ROW_REGISTERS, _COLUMN_REGISTERS = 4, 8


@dataclass(frozen=True)
class VectorRows(CpuSchedule[Reduction]):
    """Each tile is one row. `vector_width` is the number of terms in an iteration, which may fill several registers."""

    kernel_types = (RowReduction,)

    is_peeled: bool = False

    @classmethod
    def candidates(cls, kernel: Reduction, target: CpuTarget) -> Iterator[Self]:
        if target.may_vectorize(kernel):
            yield cls(row_accumulators(kernel, target), target.peels(kernel))
        yield cls(1)

    def vector_knobs(self, kernel: Reduction, target: CpuTarget) -> list[Knob]:
        widths = knob("vector_width", other_row_accumulators(kernel, target, self.vector_width))
        return [widths, peeling_knob(target, kernel.body.max_terms, self.vector_width)]

    def emit(self, kernel: Reduction, nest: Nest) -> Tiles:
        nest.collapse_loops()
        plan = ReductionPlan(strips_of(self.vector_width, self.is_peeled))
        return Tiles(nest.extents, lambda counters: nest.run(CpuVectorizer(plan), counters))


@dataclass(frozen=True)
class VectorColumns(CpuSchedule[Reduction]):
    """Each tile is `vector_width` adjacent results. It also serves a contraction that `BlockedMatmul` cannot take."""

    kernel_types = (ColumnReduction, Contraction)

    is_peeled: bool = False

    @classmethod
    def candidates(cls, kernel: Reduction, target: CpuTarget) -> Iterator[Self]:
        if target.may_vectorize(kernel):
            length = kernel.extents[-1] if kernel.extents else 1
            static_length = length if isinstance(length, int) else None
            default_lanes = _accumulator_lanes(kernel, target, _COLUMN_REGISTERS, static_length)
            # The option is rows and columns. The front end has already used the rows, to split the reduction.
            tile_sizes = target.options.reduction_2d_tile_sizes
            yield cls(tile_sizes[1] if tile_sizes else default_lanes, target.peels(kernel))
        yield cls(1)

    def vector_knobs(self, kernel: Reduction, target: CpuTarget) -> list[Knob]:
        is_fixed = target.options.reduction_2d_tile_sizes or target.options.vector_size
        widths = knob("vector_width", [] if is_fixed else widths_near(self.vector_width, 0.5, 2, 0.25, 4))
        return [widths, peeling_knob(target, (kernel.count, *kernel.extents)[-1], self.vector_width)]

    def emit(self, kernel: Reduction, nest: Nest) -> Tiles:
        nest.collapse_loops()
        width = fitted(self.vector_width, nest.extents[-1])
        return row_chunks(nest, strips_of(width, self.is_peeled), width)


def row_accumulators(kernel: Reduction, target: CpuTarget) -> int:
    """Return how many terms a reduction along rows should take at once."""
    terms = kernel.body.max_terms
    lanes = target.options.reduction_1d_tile_size or _accumulator_lanes(kernel, target, _ROW_REGISTERS, terms)
    return fitted(lanes, Unsigned(terms)) if terms else lanes


def other_row_accumulators(kernel: Reduction, target: CpuTarget, lanes: int) -> list[int]:
    """Return the other numbers of terms that are worth trying in a reduction that takes `lanes` by default."""
    if target.options.reduction_1d_tile_size or target.options.vector_size:
        return []
    return [fitted(each, Unsigned(kernel.body.max_terms or each)) for each in widths_near(lanes, 0.5, 2, 0.25)]


def _accumulator_lanes(kernel: Reduction, target: CpuTarget, registers: int, loop_length: int | None) -> int:
    """Return the lanes in up to `registers` vectors, for a vectorized loop of this length (None if it is dynamic)."""
    width, ops = target.vector_width(kernel), kernel.body.ops
    # A long or branching body has enough independent work of its own.
    if len(ops) > 4 * SMALL_BODY_OPS or any(op.name == "scf.if" for op in ops):
        return width
    is_exact = loop_length is not None and (loop_length or 1) % (width * registers) == 0
    # Without masked accesses, the last strip takes code for every lane.
    if not is_exact and not target.has_masks_for(kernel):
        return width * (2 if width <= 4 else 1)
    return min(width * (registers if is_exact else min(registers, _ROW_REGISTERS)), MAX_LANES)
