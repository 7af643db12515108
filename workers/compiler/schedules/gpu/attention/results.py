"""Takes a tile's totals from the registers to the epilogue, through shared memory, as `tiles/sums.py` does.

    store each row's maximum and sum
    for each band of columns that fits in shared memory:
        each lane stores its totals of the band; barrier
        for each vector of the band:  epilogue(row, column, vector)
        barrier

Warps that shared out the keys have each computed a *part* of every row. The parts are brought to their common maximum
and added, in a fixed order. Shared memory holds the words of `magnitudes.py`, the maxima, the sums and a band.
"""

import functools
from dataclasses import replace

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.schedules.gpu.attention.operands import Tile
from workers.compiler.schedules.gpu.attention.softmax import Softmax, State, add, larger, multiply, number
from workers.compiler.schedules.gpu.block import barrier, gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.schedule import INSTRUCTION_BUDGET
from workers.compiler.schedules.gpu.tiles.shared import Point, SharedTile, spread
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, active_lanes, for_each, loop, when

# `largest_in_block` uses the start of shared memory while the maxima are still needed.
RESERVED_BYTES = 256
_MAXIMA, _SUMS = 0, 1
_LEAST_BAND = 16


def shared_bytes_for(totals: SumTile, band_columns: int = _LEAST_BAND) -> int:
    return RESERVED_BYTES + 4 * totals.rows * totals.warps_across * (2 + band_columns)


class Results:
    def __init__(self, tile: Tile, softmax: Softmax, shared_bytes: int) -> None:
        self._tile, self._block, self._softmax, self._totals = tile, tile.block, softmax, softmax.rows.tile
        self._parts = range(self._totals.warps_across)
        # Several parts lie side by side in a band, which the swizzle allows only if their size is a power of two.
        self._band_columns = max(
            each
            for each in range(_LEAST_BAND, tile.width + 1, _LEAST_BAND)
            if tile.width % each == 0 and (len(self._parts) == 1 or each.bit_count() == 1)
            if shared_bytes_for(self._totals, each) <= shared_bytes
        )

    def _slot(self, array: int, part: Unsigned | int, row: Unsigned) -> Value:
        position = row + (Unsigned.of(part) + array * len(self._parts)) * self._totals.rows
        return self._block.shared_element(position, "f32", RESERVED_BYTES)

    def _load(self, array: int, row: Unsigned) -> list[Value]:
        return [back.value("llvm.load", [self._slot(array, part, row)], "f32") for part in self._parts]

    def maximum_of(self, row: Unsigned) -> Value:
        """Load the maximum of a row of the tile, after `finish`."""
        return functools.reduce(larger, self._load(_MAXIMA, row))

    def finish(self, state: State) -> None:
        tile, block, totals, columns = self._tile, self._block, self._totals, self._band_columns
        self._store_rows(state)
        band_tile = replace(totals, columns=columns * len(self._parts))
        band = SharedTile(totals.rows, band_tile.columns, 4, shared_bytes_for(totals, 0))
        narrowest = min(each.element.bytes for each in tile.kernel.outputs)
        most = min(CHUNK_BYTES // narrowest, 8 if tile.kernel.body.instructions <= INSTRUCTION_BUDGET else 4)
        width = tile.vector_width(
            most, lambda width: self._epilogue(ZERO, ZERO, vectors.zeros("f32", width), number(1), number(0))
        )
        count, across = band_tile.fragments_across, totals.fragments_across

        def finish_band(at: Unsigned, fragments: Carried) -> Carried:
            """Registers cannot be indexed, so each iteration takes the first band, and moves the others up."""
            rows = [list(fragments[first : first + across]) for first in range(0, len(fragments), across)]
            band_tile.store_band(block, band, [each for row in rows for each in row[:count]])
            barrier()
            finish = functools.partial(self._finish_vector, band, at * columns, width)
            for_each(gpu_index("thread_id"), totals.rows * columns // width, block.size, finish)
            barrier()
            return [each for row in rows for each in row[count:] + row[-count:]]

        loop(0, tile.width // columns, 1, finish_band, state.totals)

    def _store_rows(self, state: State) -> None:
        rows = self._softmax.rows
        sums = [rows.across_lanes(self._block, each, add) for each in state.sums]

        def store() -> None:
            first, part = rows.first(), self._totals.warp()[1]
            for array, values in ((_MAXIMA, state.maxima), (_SUMS, sums)):
                for offset, value in zip(rows.offsets, values, strict=True):
                    back.op("llvm.store", [value, self._slot(array, part, first + offset)])

        column = spread(gpu_index("thread_id", "i32"), self._totals.instruction.sums.lane_bits, "n")
        when(column.equals(0), store)

    def _finish_vector(self, band: SharedTile, first_column: Unsigned, width: int, at: Unsigned) -> None:
        at, per_row, per_load = Unsigned(at.typed("i32")), self._band_columns // width, min(width, CHUNK_BYTES // 4)
        row, column = at // per_row, at % per_row * width

        def load(first: Unsigned) -> list[Value]:
            pointer = self._block.shared_element(band.offset(Point(row, first)), "i8", band.start)
            loaded = back.value("llvm.load", [pointer], vectors.vector_of("f32", per_load), alignment=4 * per_load)
            return vectors.split(loaded)

        def part(first: Unsigned) -> Value:
            return vectors.join([each for start in range(0, width, per_load) for each in load(first + start)])

        totals = [part(column + each * self._band_columns) for each in self._parts]
        maxima, sums = self._load(_MAXIMA, row), self._load(_SUMS, row)
        maximum = functools.reduce(larger, maxima)
        if len(self._parts) > 1:
            factors = [self._softmax.weight(self._softmax.power(each, maximum)) for each in maxima]
            totals = list(map(multiply, totals, (vectors.splat(each, width) for each in factors)))
            sums = list(map(multiply, sums, factors))
        place, total = Point(row, column).widened(), functools.reduce(add, totals)
        self._epilogue(place.outer, first_column + place.k, total, functools.reduce(add, sums), maximum)

    def _epilogue(self, row: Unsigned, column: Unsigned, totals: Value, sum_: Value, maximum: Value) -> None:
        tile, parts, width = self._tile, self._tile.parts, vectors.width_of(totals)
        row, column, is_inside = tile.first_row + row, tile.first_column + column, Bit(True)
        for counter, extent, size in ((row, tile.rows, tile.height), (column, tile.columns, tile.width)):
            if not extent.is_multiple_of(size):
                is_inside &= counter < extent

        def run() -> None:
            lanes = gpu_lanes(width, active_lanes(column, tile.columns, width))
            lanes.takes_whole_strips = True
            lanes.values[parts.total], lanes.values[parts.sum_of_powers] = lanes.varying(totals), sum_
            lanes.values[parts.maximum] = multiply(maximum, number(self._softmax.unit))
            tile.nest.run(lanes, tile.counters(row, column))

        when(is_inside, run)
