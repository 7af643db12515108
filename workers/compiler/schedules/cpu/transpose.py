"""The CPU schedule of a map that reads some inputs transposed.

for each tile of 64 by 64 results, which fits the L1 cache:
    for each square of vector_width by vector_width in it:
        load a vector from each of the input's rows, and transpose them in registers, by shuffles
        for each row of the square: store output = body(transposed row)
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned, replaced
from workers.compiler.kernels.kernel import Map, Transposition
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, stack_array, widths_near
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import cpu_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.lanes import Address, Lanes
from workers.compiler.schedules.vectorize.loops import ONE, Carried, StripMining, for_each
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.tools.microkernels.transpose import transposing_shuffles

# A square with more lanes than this would not fit in the registers.
_MAX_WIDTH = 16


@dataclass(frozen=True)
class RegisterTranspose(CpuSchedule[Map]):
    kernel_types = (Map,)

    # The side of a tile, which is a multiple of `vector_width`.
    tile: int = 64

    @classmethod
    def candidates(cls, kernel: Map, target: CpuTarget) -> Iterator[Self]:
        if target.options.codegen_transpose and _transposition(kernel) and (width := target.vector_width(kernel)) > 1:
            yield from (cls(min(width, _MAX_WIDTH), tile) for tile in (64, 32))

    def vector_knobs(self, kernel: Map, target: CpuTarget) -> list[Knob]:
        widths = [] if target.options.vector_size else widths_near(self.vector_width, 0.5)
        return [knob("tile", (_MAX_WIDTH, 128, 256)), knob("vector_width", widths)]

    def emit(self, kernel: Map, nest: Nest) -> Tiles:
        transposition, side = _transposition(kernel), self.vector_width
        assert transposition
        row_loop, full = transposition.loop, cpu_lanes(side)
        rows, columns = nest.extents[row_loop], nest.extents[-1]
        # Each transposed square passes through the stack, so that the body is emitted once, in a loop over its rows.
        # The key, here and as `number` below, is the input's position in `kernel.inputs`.
        scratch: dict[int, Value] = {}

        def prepare() -> None:
            for number in transposition.inputs:
                scratch[number] = stack_array(nest.inputs[number].element.stored_as, side * side)

        def slot(number: int, row: Unsigned) -> Address:
            return Address(scratch[number], full.ramp(row * side, ONE), nest.inputs[number].element.bytes)

        def staged(number: int, row: Unsigned) -> Lanes:
            return full.load(slot(number, row), nest.inputs[number].element.stored_as)

        def square(corner: Sequence[Unsigned], active_rows: Unsigned | None, active_columns: Unsigned | None) -> None:
            reader = cpu_lanes(side, active_rows)
            for number in transposition.inputs:
                buffer, loaded = nest.inputs[number], []
                for column in map(Unsigned, range(side)):
                    # Past the edge, the last column is read again.
                    offset = column.at_most(active_columns - 1) if active_columns else column
                    address = buffer.address(reader, replaced(corner, -1, corner[-1] + offset), row_loop)
                    loaded.append(reader.load_vector(address, buffer.element.stored_as))
                for row, vector in enumerate(_transposed(loaded)):
                    full.store(slot(number, Unsigned(row)), vector)

            def compute_row(row: Unsigned) -> None:
                inputs = {number: functools.partial(staged, number, row) for number in transposition.inputs}
                nest.run(cpu_lanes(side, active_columns), replaced(corner, row_loop, corner[row_loop] + row), inputs)

            for_each(0, active_rows or side, 1, compute_row)

        def emit_tile(counters: Sequence[Unsigned]) -> None:
            top, left, strips = counters[row_loop] * self.tile, counters[-1] * self.tile, StripMining(side)

            def band(row: Unsigned, active_rows: Unsigned | None, _: Carried) -> None:
                def strip(column: Unsigned, active_columns: Unsigned | None, _: Carried) -> None:
                    square(replaced(replaced(counters, row_loop, row), -1, column), active_rows, active_columns)

                strips.run(left, (left + self.tile).at_most(columns), strip, is_exact=columns.is_multiple_of(side))

            strips.run(top, (top + self.tile).at_most(rows), band, is_exact=rows.is_multiple_of(side))

        extents = replaced(nest.extents, row_loop, rows.divided_up(self.tile))
        return Tiles(replaced(extents, -1, columns.divided_up(self.tile)), emit_tile, prepare)


def _transposition(kernel: Map) -> Transposition | None:
    return kernel.transposition(min_extent=4, max_inputs=4)


def _transposed(rows: list[Value]) -> list[Value]:
    for shuffles in transposing_shuffles(len(rows)):
        rows = [vectors.shuffle(rows[left], rows[right], picked) for left, right, picked in shuffles]
    return rows
