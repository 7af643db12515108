"""The GPU schedule of a matmul whose operands have a matrix instruction. `tiles/` has its parts.

    each block takes a tile of the result, in an order that keeps its operands in the L2 cache
        for each slab of K, with the next ones on their way to shared memory:
            each warp reads its fragments of both operands, and multiplies every pair of them
        run the epilogue on the sums

The prologues run as the operands are copied, so a convolution's windows and a dequantized weight never lie in memory.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.contraction import Epilogue, for_each_tile, matmul_operand
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures, TileCopy
from workers.compiler.schedules.gpu.tiles.fragments import MatrixLoads, PlainLoads, suits_matrix_loads
from workers.compiler.schedules.gpu.tiles.pipeline import pipelined
from workers.compiler.schedules.gpu.tiles.shared import K, Point, SharedTile
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.vectorize.loops import ZERO, Carried
from workers.compiler.schedules.vectorize.nest import Nest
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS, MatrixInstruction

# A larger tile loads less for each multiplication, but it is worth having only if there are this many to fill a GPU.
_ENOUGH_BLOCKS = 100
# Dynamic sizes are taken to be about this large.
_TYPICAL_SIZE, _TYPICAL_BATCHES = 2048, 16
# The rows and the columns of a block's tile, largest first.
_TILES = (
    *((256, 256), (128, 256), (128, 128), (64, 128), (128, 64), (64, 64)),
    *((32, 64), (64, 32), (32, 32), (16, 64), (64, 16), (16, 32), (16, 16)),
)


@dataclass(frozen=True)
class MatrixMatmul(GpuSchedule[Contraction]):
    kernel_types = (Contraction,)

    # This is a key of `MATRIX_INSTRUCTIONS`.
    instruction: str
    # A block computes `rows` by `columns` results, and stages `k_tile` of K at a time, in each of `stages` buffers.
    rows: int
    columns: int
    k_tile: int
    warps_down: int
    warps_across: int
    stages: int
    copies_async: bool
    loads_matrices: bool

    @classmethod
    def candidates(cls, kernel: Contraction, target: GpuTarget) -> Iterator[Self]:
        if not kernel.body.reductions or kernel.body.is_complex:
            return
        instruction = target.instruction_for(kernel.gpu_operands.operand_types)
        if instruction is None or instruction.lanes != target.warp_size:
            return
        batches, rows, columns = (each if isinstance(each, int) else None for each in kernel.extents)

        def cost(tile: tuple[int, int]) -> float:
            """Estimate the time from what one block loads, and the number of rounds in which the blocks run."""
            down, across = (
                -(-(extent or _TYPICAL_SIZE) // size) for extent, size in zip((rows, columns), tile, strict=True)
            )
            blocks = (batches or _TYPICAL_BATCHES) * down * across
            return max(blocks / _ENOUGH_BLOCKS, 1) * (math.prod(tile) / 64 + sum(tile))

        for tile in sorted(_TILES, key=cost):
            if config := cls._fitted(instruction, *tile, kernel.body.reductions[0].static_length, target):
                yield config

    @classmethod
    def _fitted(
        cls, instruction: MatrixInstruction, rows: int, columns: int, depth: int | None, target: GpuTarget
    ) -> Self | None:
        """Choose the warps and the pipeline for a tile, unless the tile is too large for the target."""
        loads_matrices = "ldmatrix" in target.features and suits_matrix_loads(instruction)
        is_async = "cp.async" in target.features
        # Without asynchronous copies the next slab waits in registers, which leaves fewer for the sums.
        registers = 128 if is_async or (instruction.lanes == 64 and rows == 256) else 64
        words = rows * columns * ELEMENTS[instruction.accumulator].bytes // 4
        warps = max(words // (registers * instruction.lanes), min(4, rows * columns // 256))
        if warps > 8 or warps * instruction.lanes > target.device.max_threads_per_block:
            return None
        # A warp whose rectangle is nearly square reads the least from shared memory.
        downs = [each for each in (1, 2, 4, 8) if each <= min(warps, rows // 16) and warps // each <= columns // 16]
        down = min(downs, key=lambda each: rows // each + columns * each // warps)
        # A slab of 128 bytes has no bank conflicts even when it is transposed. Small tiles afford deeper ones.
        slab_bytes = 256 if rows + columns <= 96 else 128
        while depth is not None and slab_bytes > 64 and slab_bytes >= 2 * depth * instruction.operand_bytes:
            slab_bytes //= 2
        k_tile = slab_bytes // instruction.operand_bytes
        slabs = math.inf if depth is None else -(-depth // k_tile)
        for stages in (4, 3, 2) if is_async else (2, 1):
            config = cls(instruction.name, rows, columns, k_tile, down, warps // down, stages, is_async, loads_matrices)
            # More than the fewest stages that hide the latency must leave room for a second block on the core.
            limit = target.max_shared_bytes // (2 if stages == (4 if is_async else 2) else 1)
            if config.shared_bytes <= limit and (stages <= max(slabs, 2)):
                return config
        return None

    @property
    def sums(self) -> SumTile:
        return SumTile(
            MATRIX_INSTRUCTIONS[self.instruction], self.rows, self.columns, self.warps_down, self.warps_across
        )

    @property
    def shared_bytes(self) -> int:
        slabs = self.stages * (self.rows + self.columns) * self.k_tile * self.sums.instruction.operand_bytes
        return max(slabs, self.sums.least_shared_bytes)

    def launch(self, kernel: Contraction, target: GpuTarget) -> Launch:
        warps = self.warps_down * self.warps_across
        threads = warps * self.sums.instruction.lanes
        resident_blocks = 2 if warps <= 4 and 2 * self.shared_bytes <= target.max_shared_bytes else 1
        return Launch(threads, 1, self.shared_bytes, Grid((1, self.rows, self.columns), threads), resident_blocks)

    def emit(self, kernel: Contraction, block: ThreadBlock) -> None:
        nest = Nest(kernel, block.parameters)
        for_each_tile(block, nest, self.rows, self.columns, functools.partial(self._tile, kernel, block, nest))

    def _tile(self, kernel: Contraction, block: ThreadBlock, nest: Nest, corner: list[Unsigned]) -> None:
        sums, (batch, *firsts) = self.sums, corner
        instruction, features = sums.instruction, CopyFeatures(self.copies_async, self.loads_matrices)
        operands = [matmul_operand(kernel, nest, instruction, side, batch) for side in (0, 1)]
        lhs_tile = SharedTile(self.rows, self.k_tile, instruction.operand_bytes)
        tiles = [lhs_tile, SharedTile(self.columns, self.k_tile, instruction.operand_bytes, lhs_tile.bytes)]
        copies = [
            TileCopy(block, operand, tile, Point(first, ZERO), K, features)
            for operand, tile, first in zip(operands, tiles, firsts, strict=True)
        ]
        reader, (warp_row, warp_column) = MatrixLoads if self.loads_matrices else PlainLoads, sums.warp()
        top, left = warp_row * (self.rows // self.warps_down), warp_column * (self.columns // self.warps_across)
        lhs = reader(block, copies[0].tile, instruction.lhs, top, sums.fragments_down)
        rhs = reader(block, copies[1].tile, instruction.rhs, left, sums.fragments_across)

        def multiply(_: Unsigned, buffer: Unsigned, totals: Carried) -> Carried:
            for k in range(0, self.k_tile, lhs.k):
                for column, row in zip(lhs.read(buffer, k), rhs.read(buffer, k), strict=True):
                    totals = sums.accumulate(block, column, row, totals)
            return totals

        slabs = operands[0].extents.k.divided_up(self.k_tile)
        totals = pipelined(block, copies, slabs, self.stages, multiply, sums.zeros())
        epilogue = Epilogue(kernel, nest, corner, self.rows, self.columns)
        sums.finish(block, totals, self.shared_bytes, epilogue.width, epilogue)
