"""The GPU schedule of a matmul whose operands have a matrix instruction. `tiles/` has its parts.

    each block takes a tile of the result, in an order that keeps its operands in the L2 cache
        for each slab of K, with the next ones on their way to shared memory:
            each warp reads its fragments of both operands, and multiplies every pair of them
        run the epilogue on the sums

The prologues run as the operands are copied, so a convolution's windows and a dequantized weight never lie in memory.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.contexts import back
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.choices import buffers_for, slab_length, tiles_for
from workers.compiler.schedules.gpu.tiles.contraction import Epilogue, copies_of, for_each_tile
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures
from workers.compiler.schedules.gpu.tiles.fragments import MatrixLoads, PlainLoads, suits_matrix_loads
from workers.compiler.schedules.gpu.tiles.pipeline import pipelined
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.vectorize.loops import Carried
from workers.compiler.schedules.vectorize.nest import Nest
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS, MatrixInstruction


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
        for rows, columns in tiles_for(kernel):
            if config := cls._fitted(kernel, instruction, rows, columns, target):
                yield config

    @classmethod
    def _fitted(
        cls, kernel: Contraction, instruction: MatrixInstruction, rows: int, columns: int, target: GpuTarget
    ) -> Self | None:
        """Choose the warps and the pipeline for a tile, unless the tile is too large for the target."""
        loads_matrices = "ldmatrix" in target.features and suits_matrix_loads(instruction)
        is_async = "cp.async" in target.features
        # Without asynchronous copies the next slab waits in registers, which leaves fewer for the sums.
        # Prologues with branches, as a padded convolution's, need some more.
        has_room = instruction.lanes == 64 and rows == 256 and kernel.body.is_straight_line
        # With short sums, those of the current slab need as many registers again.
        registers = 128 if (is_async or has_room) and not instruction.has_short_sums else 64
        words = rows * columns * ELEMENTS[instruction.accumulator].bytes // 4
        warps = max(words // (registers * instruction.lanes), min(4, rows * columns // 256))
        if warps > 8 or warps * instruction.lanes > target.device.max_threads_per_block:
            return None
        # A warp whose rectangle is nearly square reads the least from shared memory.
        downs = [each for each in (1, 2, 4, 8) if each <= min(warps, rows // 16) and warps // each <= columns // 16]
        down = min(downs, key=lambda each: rows // each + columns * each // warps)
        k_tile = slab_length(kernel, rows, columns, instruction.operand_bytes)
        stages = buffers_for(kernel, target, (rows + columns) * k_tile * instruction.operand_bytes, k_tile)
        config = cls(
            instruction.name, rows, columns, k_tile, down, warps // down, stages or 0, is_async, loads_matrices
        )
        return config if stages and config.shared_bytes <= target.max_shared_bytes else None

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
        resident_blocks = 2 if warps <= 4 and 2 * self.shared_bytes <= target.core_shared_bytes else 1
        return Launch(threads, 1, self.shared_bytes, Grid((1, self.rows, self.columns), threads), resident_blocks)

    def emit(self, kernel: Contraction, block: ThreadBlock) -> None:
        nest = Nest(kernel, block.parameters)
        for_each_tile(block, nest, self.rows, self.columns, functools.partial(self._tile, kernel, block, nest))

    def _tile(self, kernel: Contraction, block: ThreadBlock, nest: Nest, corner: list[Unsigned]) -> None:
        sums, features = self.sums, CopyFeatures(self.copies_async, self.loads_matrices)
        copies, slabs = copies_of(kernel, block, nest, sums, corner, self.k_tile, features)
        reader, (warp_row, warp_column) = MatrixLoads if self.loads_matrices else PlainLoads, sums.warp()
        top, left = warp_row * (self.rows // self.warps_down), warp_column * (self.columns // self.warps_across)
        lhs = reader(block, copies[0].tile, sums.instruction.lhs, top, sums.fragments_down)
        rhs = reader(block, copies[1].tile, sums.instruction.rhs, left, sums.fragments_across)

        def multiply(_: Unsigned, buffer: Unsigned, totals: Carried) -> Carried:
            for k in range(0, self.k_tile, lhs.k):
                for column, row in zip(lhs.read(buffer, k), rhs.read(buffer, k), strict=True):
                    totals = sums.accumulate(block, column, row, totals)
            return totals

        def add_slab(number: Unsigned, buffer: Unsigned, totals: Carried) -> Carried:
            pairs = zip(totals, multiply(number, buffer, sums.zeros()), strict=True)
            return [back.value("arith.addf", pair) for pair in pairs]

        step = add_slab if sums.instruction.has_short_sums else multiply
        totals = pipelined(block, copies, slabs, self.stages, step, sums.zeros())
        epilogue = Epilogue(kernel, nest, corner, self.rows, self.columns)
        sums.finish(block, totals, self.shared_bytes, epilogue.width, epilogue)
