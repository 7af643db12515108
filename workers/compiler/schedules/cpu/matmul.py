"""The CPU schedule of a matrix product.

A unit is a block of the result. For each run of terms, it packs the right operand into panels that stay in the second
cache, and the left one a few rows at a time into the first. A tile of sums stays in registers meanwhile.
"""

from collections.abc import Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.schedules.cpu.tiles import Tiler, Units, fitted, stack_array
from workers.compiler.schedules.cpu.vectorizer import CpuWidener
from workers.compiler.schedules.vectorize.loops import Carried, Num, Strips, each, loop
from workers.compiler.schedules.vectorize.reduction import RUN, Folding
from workers.compiler.schedules.vectorize.vectorizer import Address

# Of a thread's stack.
_PACKED_BYTES = 256 * 1024
# Each unit packs its columns anew, so it has enough rows to pay for that.
_MOST_ROWS, _FEWEST_UNITS = 512, 8
_UNROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <count = 2 : i32>>"


class _Product:
    def __init__(self, tiler: Tiler) -> None:
        self._nest, self._lanes = tiler.nest, CpuWidener(Folding(Strips(1)))
        element = self._nest.outputs[0].element
        self._type, self._bytes = element.stored_as, element.bytes
        batch, self._rows, self._columns = self._nest.extents
        self._vector = min(tiler.settings.lanes(self._bytes), 16)
        self._height, count = tiler.settings.processor.product_tile
        self._width = fitted(self._vector * count, self._columns)
        self._unit_columns = fitted(_PACKED_BYTES // (RUN * self._bytes), self._columns)
        across = self._columns.divided_up(self._unit_columns)
        bands = self._rows.divided_up(_MOST_ROWS).at_least(Num(_FEWEST_UNITS).divided_up(batch * across))
        self._unit_rows = self._rows.divided_up(bands * self._height).at_least(10) * self._height
        self.units = Units([batch, across, self._rows.divided_up(self._unit_rows)], self._run, self._prepare)

    def _prepare(self) -> None:
        self._left = stack_array(self._type, self._height * RUN)
        self._right = stack_array(self._type, self._unit_columns * RUN)
        self._terms = self._nest.terms(self._lanes.scope())

    def _packed(self, lanes: CpuWidener, buffer: Value, position: Num) -> Address:
        return Address(buffer, lanes.ramp(position, Num(1)), self._bytes)

    def _run(self, places: Sequence[Num]) -> None:
        batch, left, top = places[0], places[1] * self._unit_columns, places[2] * self._unit_rows
        columns = (left, (left + self._unit_columns).at_most(self._columns), Num(self._width))
        is_whole = self._columns.is_multiple_of(self._width)

        def run_of_terms(first: Num) -> None:
            count = (
                Num(RUN)
                if self._terms.is_multiple_of(RUN) and self._terms.known
                else (self._terms - first).at_most(RUN)
            )

            def pack_right(term: Num) -> None:
                def strip(column: Num, active: Num | None, _: Carried) -> None:
                    lanes, full = self._lanes.scope(self._width, active), self._lanes.scope(self._width)
                    values = self._nest.factor(lanes, 1, [batch, Num(0), column], first + term, -1)
                    full.store(self._packed(full, self._right, (column - left) * RUN + term * self._width), values)

                Strips(self._width).run(columns, is_whole, strip)

            def band(row: Num) -> None:
                def tile(column: Num, active: Num | None, _: Carried) -> None:
                    self._add([batch, row, column], active, first, self._sums((column - left) * RUN, count))

                each(0, self._height, 1, lambda at: self._pack_left(batch, row, at, first, count))
                Strips(self._width).run(columns, is_whole, tile)

            each(0, count, 1, pack_right)
            each(top, (top + self._unit_rows).at_most(self._rows), self._height, band)

        # Without terms, one empty run writes the zeros.
        each(0, self._terms.at_least(1), RUN, run_of_terms)

    def _pack_left(self, batch: Num, top: Num, row: Num, first: Num, count: Num) -> None:
        """Past the last row, it repeats that one."""
        place, full = [batch, (top + row).at_most(self._rows - 1), Num(0)], self._lanes.scope(self._vector)

        def strip(term: Num, active: Num | None, _: Carried) -> None:
            values = self._nest.factor(self._lanes.scope(self._vector, active), 0, place, first + term, None)
            full.store(self._packed(full, self._left, row * RUN + term), values)

        Strips(self._vector).run((Num(0), count, Num(self._vector)), self._terms.is_multiple_of(self._vector), strip)

    def _sums(self, panel: Num, count: Num) -> Carried:
        full, one = self._lanes.scope(self._width), self._lanes

        def step(term: Num, sums: Carried) -> Carried:
            right = full.vector(full.load(self._packed(full, self._right, panel + term * self._width), self._type))
            lefts = (one.load(self._packed(one, self._left, term + row * RUN), self._type) for row in range(len(sums)))
            return [vectors.multiply_add(full.vector(left), right, own) for left, own in zip(lefts, sums, strict=True)]

        return loop(0, count, 1, step, [vectors.zeros(self._type, self._width)] * self._height, _UNROLLED)

    def _add(self, corner: Sequence[Num], active: Num | None, first: Num, sums: Carried) -> None:
        batch, top, column = corner
        lanes, zero = self._lanes.scope(self._width, active), vectors.zeros(self._type, self._width)

        def add(row: Num, own: Value) -> None:
            address = self._nest.outputs[0].address(lanes, [batch, row, column])
            earlier = lambda: [lanes.vector(lanes.load(address, self._type))]  # noqa: E731
            (before,) = back.branch(first.equals(0), lambda: [zero], earlier, [zero.type])
            lanes.store(address, back.value("arith.addi" if self._type == "i32" else "arith.addf", [before, own]))

        for number, own in enumerate(sums):
            row = top + number
            back.branch(row < self._rows, lambda row=row, own=own: add(row, own))  # type: ignore[misc]


def product_units(tiler: Tiler) -> Units:
    return _Product(tiler).units
