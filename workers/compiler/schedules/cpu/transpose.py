"""The CPU schedule of a map that reads across the rows of an input. Blocks are turned in registers."""

import functools
from collections.abc import Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.core import Value
from workers.compiler.schedules.cpu.tiles import Tiler, Units, stack_array
from workers.compiler.schedules.cpu.vectorizer import CpuWidener
from workers.compiler.schedules.vectorize.loops import Carried, Num, Strips, each
from workers.compiler.schedules.vectorize.nest import replaced
from workers.compiler.schedules.vectorize.reduction import Folding
from workers.compiler.schedules.vectorize.vectorizer import Address, Wide

# A block of more lanes than this would not fit in the registers.
_WIDEST = 16
# A unit's rows and columns in the result.
_HEIGHT, _LENGTH = 64, 64


def transposed_units(tiler: Tiler, across: int, turned: Sequence[int]) -> Units:
    """`turned` are the inputs whose neighbours lie along the loop `across`."""
    nest, side = tiler.nest, min(tiler.width, _WIDEST)
    height, length = nest.extents[across], nest.extents[-1]
    lanes = CpuWidener(Folding(Strips(1)))
    full = lanes.scope(side)
    scratch: dict[int, Value] = {}

    def prepare() -> None:
        scratch.update((number, stack_array(nest.inputs[number].element.stored_as, side * side)) for number in turned)

    def slot(number: int, row: Num) -> Address:
        return Address(scratch[number], full.ramp(row * side, Num(1)), nest.inputs[number].element.bytes)

    def staged(number: int, row: Num) -> Wide:
        return full.load(slot(number, row), nest.inputs[number].element.stored_as)

    def block(corner: Sequence[Num], rows: Num | None, columns: Num | None) -> None:
        reader = lanes.scope(side, rows)
        for number in turned:
            operand, read = nest.inputs[number], []
            for column in map(Num, range(side)):
                place = replaced(corner, -1, corner[-1] + (column.at_most(columns - 1) if columns else column))
                read.append(reader.load_lanes(operand.address(reader, place, across), operand.element.stored_as))
            for row, vector in enumerate(_turned(read)):
                full.store(slot(number, Num(row)), vector)

        def finish(row: Num) -> None:
            inputs = {number: functools.partial(staged, number, row) for number in turned}
            nest.run(lanes.scope(side, columns), replaced(corner, across, corner[across] + row), inputs)

        each(0, rows or side, 1, finish)

    def run(places: Sequence[Num]) -> None:
        top, left = places[across] * _HEIGHT, places[-1] * _LENGTH

        def band(row: Num, rows: Num | None, _: Carried) -> None:
            def strip(column: Num, columns: Num | None, _: Carried) -> None:
                block(replaced(replaced(places, across, row), -1, column), rows, columns)

            Strips(side).run((left, (left + _LENGTH).at_most(length), Num(side)), length.is_multiple_of(side), strip)

        Strips(side).run((top, (top + _HEIGHT).at_most(height), Num(side)), height.is_multiple_of(side), band)

    extents = replaced(replaced(nest.extents, across, height.divided_up(_HEIGHT)), -1, length.divided_up(_LENGTH))
    return Units(extents, run, prepare)


def _turned(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal quarters of every square of one size."""
    count = len(rows)
    for bit in (1 << number for number in range(count.bit_length() - 1)):
        lower = [count + lane - bit if lane & bit else lane for lane in range(count)]
        upper = [count + lane if lane & bit else lane + bit for lane in range(count)]
        rows = [vectors.shuffle(rows[at & ~bit], rows[at | bit], upper if at & bit else lower) for at in range(count)]
    return rows
