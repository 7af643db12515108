"""A block's tile of sums, which is spread over its warps' registers, and the way from there to an epilogue.

A lane's fragments are scattered over the tile, so stores from them would be narrow, and the epilogue would have to be
emitted once for each. So the sums pass through shared memory, and a loop runs the epilogue on whole vectors of a row:

    for each band of rows that fits in shared memory:
        each lane stores its sums of the band; barrier
        for each vector of the band:  epilogue(row, column, vector)
        barrier
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES, MultiplyAccumulate
from workers.compiler.schedules.gpu.tiles.shared import Point, SharedTile, TileCursor, spread
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, for_each, when
from workers.spec.matrix_instructions import CoordinateBit, MatrixInstruction


@dataclass(frozen=True)
class SumTile:
    """Each warp owns a rectangle of the tile. Its sums are a list of fragments, in row-major order."""

    instruction: MatrixInstruction
    rows: int
    columns: int
    warps_down: int
    warps_across: int

    @property
    def fragments_down(self) -> int:
        return self.rows // self.warps_down // self.instruction.m

    @property
    def fragments_across(self) -> int:
        return self.columns // self.warps_across // self.instruction.n

    @property
    def least_shared_bytes(self) -> int:
        """The size of the smallest band, which has one row of fragments from each warp."""
        return self.warps_down * self.instruction.m * self.columns * ELEMENTS[self.instruction.accumulator].bytes

    def warp(self) -> tuple[Unsigned, Unsigned]:
        """Return the row and the column of this thread's warp, as i32."""
        warp = gpu_index("thread_id", "i32") // self.instruction.lanes
        return warp // self.warps_across % self.warps_down, warp % self.warps_across

    def zeros(self) -> Carried:
        fragment = vectors.zeros(self.instruction.accumulator, self.instruction.sums.elements)
        return [fragment] * (self.fragments_down * self.fragments_across)

    def accumulate(self, block: ThreadBlock, lhs: Sequence[Value], rhs: Sequence[Value], sums: Carried) -> Carried:
        """Add the product of a column of fragments and a row of them."""
        pairs, primitive = itertools.product(lhs, rhs), MultiplyAccumulate(self.instruction)
        return [block.run(primitive, *pair, before)[0] for pair, before in zip(pairs, sums, strict=True)]

    def finish(
        self,
        block: ThreadBlock,
        sums: Carried,
        shared_bytes: int,
        width: int,
        epilogue: Callable[[Unsigned, Unsigned, Value], object],
    ) -> None:
        """Call `epilogue` with a row, a column and the `width` sums from there. It uses the start of shared memory."""
        instruction, down = self.instruction, self.fragments_down
        element, per_band = ELEMENTS[instruction.accumulator], down
        while per_band * self.least_shared_bytes > shared_bytes:
            per_band //= 2
        warp_rows = per_band * instruction.m
        band = SharedTile(self.warps_down * warp_rows, self.columns, element.bytes)
        per_load, per_row = min(width, CHUNK_BYTES // element.bytes), self.columns // width
        loaded = vectors.vector_of(element.name, per_load)

        def finish_vector(number: Unsigned, at: Unsigned) -> None:
            at = Unsigned(at.typed("i32"))
            line, column = at // per_row, at % per_row * width
            offsets = (band.offset(Point(line, column + part)) for part in range(0, width, per_load))
            pointers = [block.shared_element(each, "i8") for each in offsets]
            parts = [back.value("llvm.load", [each], loaded, alignment=per_load * element.bytes) for each in pointers]
            place = Point(line // warp_rows * (down * instruction.m) + line % warp_rows, column).widened()
            vector = vectors.join([each for part in parts for each in vectors.split(part)])
            epilogue(place.outer + number * warp_rows, place.k, vector)

        def finish_band(number: Unsigned) -> None:
            count = per_band * self.fragments_across
            for each in range(down // per_band):
                fragments = sums[each * count : (each + 1) * count]
                when(number.equals(each), functools.partial(self.store_band, block, band, fragments))
            barrier()
            for_each(gpu_index("thread_id"), band.outer * per_row, block.size, functools.partial(finish_vector, number))
            barrier()

        for_each(0, down // per_band, 1, finish_band)

    def store_band(self, block: ThreadBlock, band: SharedTile, fragments: Carried) -> None:
        """Store a lane's fragments of a band, in which the warps lie as they do in the tile."""
        instruction, layout = self.instruction, self.instruction.sums
        lane, (warp_row, warp_column) = gpu_index("thread_id", "i32"), self.warp()
        row = warp_row * (band.outer // self.warps_down) + spread(lane, layout.lane_bits, "m")
        column = warp_column * (self.columns // self.warps_across) + spread(lane, layout.lane_bits, "n")
        cursor = TileCursor(block, band, Point(row, column))
        # This many of a fragment's elements are neighbours in a row, and fit in one store.
        run = 1
        while run * band.element_bytes < CHUNK_BYTES and layout.element_bits[run.bit_length() - 1 :][:1] == (
            CoordinateBit("n", run),
        ):
            run *= 2
        for number, fragment in enumerate(fragments):
            down, across = divmod(number, self.fragments_across)
            elements = vectors.split(fragment)
            for first in range(0, layout.elements, run):
                distance = Point.of(
                    down * instruction.m + layout.coordinate("m", first),
                    across * instruction.n + layout.coordinate("n", first),
                )
                operands = [vectors.join(elements[first : first + run]), cursor.pointer(ZERO, distance)]
                back.op("llvm.store", operands, alignment=run * band.element_bytes)
