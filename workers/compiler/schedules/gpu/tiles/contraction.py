"""What every tiled schedule of a `Contraction` needs: the order of its tiles, its operands and its epilogue."""

from collections.abc import Callable, Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Unsigned, replaced
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.schedule import INSTRUCTION_BUDGET
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures, TileCopy
from workers.compiler.schedules.gpu.tiles.operands import Operand, on_trial
from workers.compiler.schedules.gpu.tiles.shared import K, Point, SharedTile
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.loops import ZERO, active_lanes, delinearize, trip_count, when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Vectorizer
from workers.spec.matrix_instructions import MatrixInstruction

# Blocks that start together take this many rows of tiles, so that they share tiles of both operands in the L2 cache.
_GROUP_ROWS = 8


def for_each_tile(
    block: ThreadBlock, nest: Nest, rows: int, columns: int, body: Callable[[list[Unsigned]], None]
) -> None:
    """Deal the result's tiles out to the blocks. `body` takes a tile's batch, its first row and its first column."""
    batches, down, across = nest.extents[0], nest.extents[1].divided_up(rows), nest.extents[2].divided_up(columns)

    def tile(number: Unsigned) -> None:
        batch, within = delinearize(number, [batches, down * across], block.index_type)
        group, within = delinearize(within, [down, across * _GROUP_ROWS], block.index_type)
        top = group * _GROUP_ROWS
        height = Unsigned(_GROUP_ROWS) if down.is_multiple_of(_GROUP_ROWS) else (down - top).at_most(_GROUP_ROWS)
        column, row = delinearize(within, [across, down if down.known == 1 else height], block.index_type)
        body([batch, (top + row) * rows, column * columns])

    block.grid_stride(trip_count([batches, down, across]), tile)


def matmul_operand(
    kernel: Contraction, nest: Nest, instruction: MatrixInstruction, side: int, batch: Unsigned
) -> Operand:
    """Describe the left operand, which is side 0, or the right one, in the type that the instruction takes."""
    element, loop = "f32" if instruction.operand == "tf32" else instruction.operand, 1 + side
    is_narrow_already = kernel.gpu_operands.elements[side] == element

    def bind(lanes: Vectorizer, at: Point, axis: str) -> None:
        nest.bind_matmul(lanes, replaced([batch, ZERO, ZERO], loop, at.outer), at.k, None if axis == K else loop)

    prologue = (kernel.narrow_operands if is_narrow_already else kernel.operands)[side]
    extents = Point(nest.extents[loop], nest.reduction_length(gpu_lanes(), batch))
    return Operand(prologue, bind, extents, ELEMENTS[element].stored_as)


def copies_of(
    kernel: Contraction,
    block: ThreadBlock,
    nest: Nest,
    sums: SumTile,
    corner: Sequence[Unsigned],
    k_tile: int,
    features: CopyFeatures,
) -> tuple[list[TileCopy], Unsigned]:
    """Return the copies of both operands for the tile at `corner`, and the number of their slabs along K."""
    copies, start = [], 0
    for side, size in enumerate((sums.rows, sums.columns)):
        operand = matmul_operand(kernel, nest, sums.instruction, side, corner[0])
        tile = SharedTile(size, k_tile, operand.element_bytes, start)
        copies.append(TileCopy(block, operand, tile, Point(corner[1 + side], ZERO), K, features))
        start += tile.bytes
    return copies, operand.extents.k.divided_up(k_tile)


class Epilogue:
    """Runs a matmul's epilogue on vectors of `width` sums of the tile at `corner`, and stores the results."""

    def __init__(self, kernel: Contraction, nest: Nest, corner: Sequence[Unsigned], rows: int, columns: int) -> None:
        self._total, self._nest, self._corner, self._sizes = (
            kernel.body.reductions[0].totals[0],
            nest,
            corner,
            (rows, columns),
        )
        narrowest = min(each.element.bytes for each in kernel.outputs)
        self.width = min(CHUNK_BYTES // narrowest, 8 if 8 * kernel.body.instructions <= 2 * INSTRUCTION_BUDGET else 4)
        if not kernel.body.is_straight_line:
            try:
                with on_trial():
                    self(ZERO, ZERO, vectors.zeros(str(self._total.type), self.width))
            except CannotVectorize:
                self.width = 1

    def __call__(self, row: Unsigned, column: Unsigned, sums: Value) -> None:
        batch, top, left = self._corner
        counters, is_inside = [batch, top + row, left + column], Bit(True)
        for counter, extent, size in zip(counters[1:], self._nest.extents[1:], self._sizes, strict=True):
            if not extent.is_multiple_of(size):
                is_inside &= counter < extent

        def run() -> None:
            lanes = gpu_lanes(self.width, active_lanes(counters[-1], self._nest.extents[-1], self.width))
            lanes.takes_whole_strips = True
            # With its total already bound, the vectorizer does not emit the reduction loop.
            lanes.values[self._total] = lanes.varying(sums)
            self._nest.run(lanes, counters)

        when(is_inside, run)
