"""The CPU schedule of a map. Loops are collapsed where they can be, and the last one runs in vectors.

for each tile: one row, or one chunk of a long row
    for first in range(start, stop, vector_width):
        store y[first : first + vector_width] = body(load x[first : first + vector_width])
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Map
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, fitted, peeling_knob, strips_of, widths_near
from workers.compiler.schedules.cpu.target import SMALL_BODY_OPS, CpuTarget
from workers.compiler.schedules.cpu.vectorizer import strip_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.loops import NO_UNROLL, Carried, StripMining, unrolled
from workers.compiler.schedules.vectorize.nest import Nest


@dataclass(frozen=True)
class StripMinedMap(CpuSchedule[Map]):
    kernel_types = (Map,)

    is_peeled: bool = False
    # If set, LLVM unrolls the vector loop twice, which pays for a very short body.
    is_unrolled: bool = False
    # A long row is cut into tiles of this many elements, so that threads can share it.
    chunk: int = 4096

    @classmethod
    def candidates(cls, kernel: Map, target: CpuTarget) -> Iterator[Self]:
        if (width := target.vector_width(kernel)) > 1:
            yield cls(width, target.peels(kernel), is_unrolled=len(kernel.body.ops) <= SMALL_BODY_OPS // 4)
        yield cls(1)

    def vector_knobs(self, kernel: Map, target: CpuTarget) -> list[Knob]:
        widths = [] if target.options.vector_size else widths_near(self.vector_width, 2, 4, 0.5)
        return [
            knob("vector_width", widths),
            knob("is_unrolled", (False, True)),
            peeling_knob(target, (kernel.count, *kernel.extents)[-1], self.vector_width),
            knob("chunk", [1024]),
        ]

    def emit(self, kernel: Map, nest: Nest) -> Tiles:
        nest.collapse_loops()
        width = fitted(self.vector_width, nest.extents[-1])
        strips = strips_of(width, self.is_peeled, unrolled(2) if self.is_unrolled else NO_UNROLL)
        return row_chunks(nest, strips, self.chunk)


def row_chunks(nest: Nest, strips: StripMining, chunk: int) -> Tiles:
    """Make a tile of each `chunk` iterations of the last loop, in which the lanes take adjacent results."""
    *outer, length = nest.extents

    def emit_tile(counters: Sequence[Unsigned]) -> None:
        start = counters[-1] * chunk
        stop = start + chunk if length.is_multiple_of(chunk) else (start + chunk).at_most(length)

        def strip(first: Unsigned, active: Unsigned | None, _: Carried) -> None:
            nest.run(strip_lanes(strips.width, active), [*counters[:-1], first])

        strips.run(start, stop, strip, is_exact=length.is_multiple_of(strips.width))

    return Tiles([*outer, length.divided_up(chunk)], emit_tile)
