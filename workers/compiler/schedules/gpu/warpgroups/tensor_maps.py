"""Finds out whether TMA can copy an operand's tiles, and emits those copies.

Each block builds its own tensor maps, in the launch's workspace, so that host code needs nothing of the driver. A map
covers only the matrix of the block's batch. So the batch may lie anywhere, as a shared head or a gathered expert does,
and only this much must hold:

    position of an element = first + line * stride + place in the line
"""

from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, defining_op
from workers.compiler.ir.integers import Bit, Unsigned, all_of
from workers.compiler.kernels.body import Subgraph
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.tiles.copies import TileCopy
from workers.compiler.schedules.gpu.tiles.shared import Point, other_axis
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.gpu.warpgroups.primitives import BuildTensorMap, LoadBox
from workers.compiler.schedules.vectorize.lanes import Address, Ramp
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize

# A box's coordinates are signed 32-bit numbers, also where it ends past the edge, and a stride has 40 bits.
_MAX_EXTENT, _STRIDE_LIMIT = 2**31 - 256, 2**40


def is_load(prologue: Subgraph) -> bool:
    """Return whether a prologue only loads. That is all that can be told of `MappedCopy.of` before code is emitted."""
    return (op := defining_op(prologue.values[0])) is not None and op.name == "llvm.load"


@dataclass(frozen=True)
class MappedCopy:
    """Does the work of a `TileCopy` with TMA, wherever `applies` holds at run time."""

    copy: TileCopy
    applies: Bit
    first: Value
    stride_bytes: Unsigned

    @staticmethod
    def of(copy: TileCopy) -> "MappedCopy | None":
        operand, along = copy.operand, copy.tile.line_axis
        if not copy.is_async or not is_load(operand.prologue):
            return None
        # Every line is known to be contiguous, and aligned if `is_aligned` holds. These lanes run across the lines.
        lanes, load = gpu_lanes(2), defining_op(operand.prologue.values[0])
        assert load is not None
        try:
            operand.bind(lanes, Point.of(), along)
            (line,) = lanes.evaluate(Subgraph([load.operands[0]], operand.prologue.blocks))
            operand.bind(lanes := gpu_lanes(2), Point.of(), other_axis(along))
            (address,) = lanes.evaluate(Subgraph([load.operands[0]], operand.prologue.blocks))
        except CannotVectorize:
            return None
        # `TileCopy` is content with contiguous chunks, which a line of a convolution's windows has too.
        if not (isinstance(line, Address) and isinstance(line.position, Ramp) and line.position.step.known == 1):
            return None
        if not (isinstance(address, Address) and isinstance(address.position, Ramp)):
            return None
        length, stride = operand.extents[along], address.position.step
        extents_fit = all_of((each - 1).is_within(_MAX_EXTENT) for each in (length, operand.extents[other_axis(along)]))
        stride_fits = stride.is_within(_STRIDE_LIMIT // operand.element_bytes) & (stride >= length)
        if (applies := copy.reading.is_aligned & extents_fit & stride_fits).truth is False:
            return None
        first = address.pointer(address.position.first, operand.stored_as)
        return MappedCopy(copy, applies, first, stride * operand.element_bytes)

    def build(self, block: ThreadBlock, tensor_map: Value, draft: Value) -> None:
        tile, extents = self.copy.tile, self.copy.operand.extents
        sizes = [extents[axis].typed("i32") for axis in (tile.line_axis, other_axis(tile.line_axis))]
        block.run(BuildTensorMap(tile), tensor_map, draft, self.first, *sizes, self.stride_bytes.typed("i64"))

    def start(self, block: ThreadBlock, tensor_map: Value, number: Unsigned, buffer: Unsigned, mbarrier: Value) -> None:
        """Ask for each panel of a tile. One thread runs this."""
        tile, corner = self.copy.tile, self.copy.corner_of(number)
        along, across = tile.line_axis, other_axis(tile.line_axis)
        start = block.shared_element(buffer, "i8", tile.start)
        for first in range(0, tile.size(along), tile.panel_bytes // tile.element_bytes):
            panel = back.offset(start, first * tile.element_bytes * tile.size(across), "i8")
            coordinates = (corner[along] + first).typed("i32"), corner[across].typed("i32")
            block.run(LoadBox(), panel, tensor_map, *coordinates, mbarrier)
