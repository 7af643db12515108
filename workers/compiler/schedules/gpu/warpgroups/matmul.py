"""The GPU schedule of a large matmul on a target with warpgroup instructions.

    each block takes a tile of the result, and each of its warpgroups 64 rows of that
        for each slab of K, with the next ones on their way to shared memory:
            sums += the warpgroup's rows of the left slab @ the right slab       // No thread loads an operand.
        run the epilogue on the sums

If the instruction `has_short_sums`, each slab starts from zero, and the threads *promote* its product: they add it to
f32 sums of their own.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.choices import tiles_for
from workers.compiler.schedules.gpu.tiles.contraction import Epilogue, copies_of, for_each_tile
from workers.compiler.schedules.gpu.tiles.shared import BANK_ROW_BYTES
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.gpu.warpgroups.pipeline import (
    COPY_FEATURES,
    SHARED_OVERHEAD,
    WORKSPACE_BYTES,
    Pipeline,
    aligned_for_tiles,
)
from workers.compiler.schedules.gpu.warpgroups.primitives import (
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    MultiplyTiles,
    Product,
    TakeSums,
    WaitForMultiplies,
)
from workers.compiler.schedules.gpu.warpgroups.tensor_maps import is_load
from workers.compiler.schedules.vectorize.loops import Carried
from workers.compiler.schedules.vectorize.nest import Nest
from workers.spec.matrix_instructions import WARPGROUP_INSTRUCTIONS

# With less of K than two slabs, nothing overlaps, and building tensor maps costs more than it saves.
_LEAST_SLABS = 2
_LEAST_STAGES, _MOST_STAGES = 3, 4
# Two blocks of 256 threads fit on a core if each thread has 128 registers, of which the sums may take this many.
_SUMS_BESIDE_ANOTHER_BLOCK = 64


@dataclass(frozen=True)
class WarpgroupMatmul(GpuSchedule[Contraction]):
    kernel_types = (Contraction,)

    # This is a key of `WARPGROUP_INSTRUCTIONS`.
    instruction: str
    # A block computes `rows` by `columns` results. Each of `stages` buffers holds a slab, which is 128 bytes of K.
    rows: int
    columns: int
    stages: int
    resident_blocks: int
    # An operand may turn out to suit TMA, so the launch needs room for tensor maps.
    has_workspace: bool

    @classmethod
    def candidates(cls, kernel: Contraction, target: GpuTarget) -> Iterator[Self]:
        if not kernel.body.reductions or kernel.body.is_complex:
            return
        if (instruction := target.warpgroup_instruction_for(kernel.gpu_operands.operand_types)) is None:
            return
        depth, tiles = kernel.body.reductions[0].static_length, tiles_for(kernel)
        is_shallow = depth is not None and depth * instruction.operand_bytes < _LEAST_SLABS * BANK_ROW_BYTES
        # A matmul that is best cut into smaller tiles than a warpgroup's has few rows, or would not fill the GPU.
        if is_shallow or min(tiles[0]) < WARPGROUP_ROWS:
            return
        operands = zip(kernel.narrow_operands, kernel.gpu_operands.elements, strict=True)
        are_loads = [is_load(prologue) and element == instruction.operand for prologue, element in operands]
        for rows, columns in tiles:
            registers = Product(instruction, columns).registers * (2 if instruction.has_short_sums else 1)
            threads = rows // WARPGROUP_ROWS * WARPGROUP_THREADS
            if min(rows, columns) < WARPGROUP_ROWS or rows > 2 * WARPGROUP_ROWS or registers > 128:
                continue
            # A second block computes while the first fills its pipeline or runs its epilogue.
            is_light = threads == WARPGROUP_THREADS or (registers <= _SUMS_BESIDE_ANOTHER_BLOCK and all(are_loads))
            for blocks in (2, 1) if is_light else (1,):
                room = (target.max_shared_bytes // blocks - SHARED_OVERHEAD) // ((rows + columns) * BANK_ROW_BYTES)
                if room >= _LEAST_STAGES and threads <= target.device.max_threads_per_block:
                    yield cls(instruction.name, rows, columns, min(room, _MOST_STAGES), blocks, any(are_loads))
                    break

    @property
    def sums(self) -> SumTile:
        row = WARPGROUP_INSTRUCTIONS[self.instruction]
        return SumTile(row, self.rows, self.columns, self.rows // row.m, 1)

    @property
    def tile_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * BANK_ROW_BYTES

    def launch(self, kernel: Contraction, target: GpuTarget) -> Launch:
        threads = self.rows // WARPGROUP_ROWS * WARPGROUP_THREADS
        grid = Grid((1, self.rows, self.columns), threads, WORKSPACE_BYTES // threads if self.has_workspace else 0)
        return Launch(threads, 1, self.tile_bytes + SHARED_OVERHEAD, grid, self.resident_blocks)

    def emit(self, kernel: Contraction, block: ThreadBlock) -> None:
        nest, block = Nest(kernel, block.parameters), aligned_for_tiles(block)
        for_each_tile(block, nest, self.rows, self.columns, functools.partial(self._tile, kernel, block, nest))

    def _tile(self, kernel: Contraction, block: ThreadBlock, nest: Nest, corner: list[Unsigned]) -> None:
        sums = self.sums
        product, promotes = Product(sums.instruction, self.columns), sums.instruction.has_short_sums
        k_tile = BANK_ROW_BYTES // sums.instruction.operand_bytes
        copies, slabs = copies_of(kernel, block, nest, sums, corner, k_tile, COPY_FEATURES)
        pipeline = Pipeline(block, copies, slabs, self.stages)
        lhs, rhs = (each.tile for each in copies)
        own_rows = pipeline.own_rows(lhs)

        def multiply(buffer: Unsigned, *before: Value) -> list[Value]:
            tiles = block.shared_element(buffer + own_rows, "i8"), block.shared_element(buffer, "i8", rhs.start)
            return block.run(MultiplyTiles(product, lhs, rhs, adds=not promotes), *tiles, *before)

        def accumulate(_: Unsigned, buffer: Unsigned, totals: Carried) -> Carried:
            totals = multiply(buffer, *totals)
            block.run(WaitForMultiplies(1))
            return totals

        def promote(_: Unsigned, __: Unsigned, carried: Carried) -> Carried:
            pairs = zip(carried[1:], block.run(TakeSums(product), carried[0]), strict=True)
            return [back.value("arith.addf", pair) for pair in pairs]

        pipeline.fill()
        if promotes:
            totals = pipeline.run(lambda _, buffer, totals: [*multiply(buffer), *totals], promote, sums.zeros())
        else:
            in_flight = pipeline.run(accumulate, lambda *step: step[2], [product.zeros()])
            totals = block.run(TakeSums(product), *in_flight)
        pipeline.close()
        epilogue = Epilogue(kernel, nest, corner, self.rows, self.columns)
        sums.finish(block, totals, self.tile_bytes, epilogue.width, epilogue)
