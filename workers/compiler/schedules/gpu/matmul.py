"""The GPU schedule of a matmul that no matrix instruction takes, as an f32 one on NVIDIA. It uses scalar multiply-adds.

Its tiles reach shared memory as those of `MatrixMatmul` do. Then each thread keeps up to 8 by 8 sums in registers:

    for each chunk of K in the slab:             // A chunk is 16 bytes.
        load that chunk of each of the thread's rows and columns
        for each k in the chunk:  sums += outer product of the rows' and the columns' elements

A matmul with complex numbers, or whose K loop was removed, is left to `ColumnGroups`.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.choices import buffers_for, slab_length, tiles_for
from workers.compiler.schedules.gpu.tiles.contraction import Epilogue, copies_of, for_each_tile
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures
from workers.compiler.schedules.gpu.tiles.pipeline import pipelined
from workers.compiler.schedules.gpu.tiles.shared import Point, TileCursor, spread
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.vectorize.loops import Carried, loop
from workers.compiler.schedules.vectorize.nest import Nest
from workers.spec.matrix_instructions import Layout, MatrixInstruction

# Groups of 32 threads lie 4 by 8 over the results. Their loads then hit different banks or the same address.
_GROUP, _SUMS = 32, Layout.parse("| n0 n1 n2 m0 m1")
# A thread's sums take at most this many bytes.
_MOST_BYTES = 256


def _sum_tile(element: str, rows: int, columns: int, groups_down: int, groups_across: int) -> SumTile:
    """Describe the sums as those of a matrix instruction in which each lane computes one result by itself."""
    instruction = MatrixInstruction("scalar", element, element, _SUMS, _SUMS, _SUMS)
    return SumTile(instruction, rows, columns, groups_down, groups_across)


def _accumulator(kernel: Contraction) -> str:
    return str(kernel.body.reductions[0].totals[0].type)


@dataclass(frozen=True)
class TiledMatmul(GpuSchedule[Contraction]):
    kernel_types = (Contraction,)

    # A block computes `rows` by `columns` results, and stages `k_tile` of K at a time, in each of `stages` buffers.
    rows: int
    columns: int
    k_tile: int
    groups_down: int
    groups_across: int
    stages: int
    copies_async: bool

    @classmethod
    def candidates(cls, kernel: Contraction, target: GpuTarget) -> Iterator[Self]:
        if not kernel.body.reductions or kernel.body.is_complex:
            return
        size = ELEMENTS[_accumulator(kernel)].bytes
        for rows, columns in tiles_for(kernel):
            # Even a small tile needs a few warps to hide latency, though each thread then has only 2 by 2 sums.
            groups = 8 if rows * columns >= 64 * 64 else min(rows * columns // (4 * _GROUP), 4)
            threads, k_tile = groups * _GROUP, slab_length(kernel, rows, columns, size)
            if rows * columns * size > threads * _MOST_BYTES or threads > target.device.max_threads_per_block:
                continue
            # A thread loads the least if it has as many rows as columns.
            downs = [each for each in (1, 2, 4, 8) if each <= groups]
            down = min(downs, key=lambda each: rows // (4 * each) + columns * each // (8 * groups))
            if stages := buffers_for(kernel, target, (rows + columns) * k_tile * size, k_tile):
                yield cls(rows, columns, k_tile, down, groups // down, stages, "cp.async" in target.features)

    def _sums(self, kernel: Contraction) -> SumTile:
        return _sum_tile(_accumulator(kernel), self.rows, self.columns, self.groups_down, self.groups_across)

    def _shared_bytes(self, kernel: Contraction) -> int:
        return self.stages * (self.rows + self.columns) * self.k_tile * ELEMENTS[_accumulator(kernel)].bytes

    def launch(self, kernel: Contraction, target: GpuTarget) -> Launch:
        threads = self.groups_down * self.groups_across * _GROUP
        return Launch(threads, 1, self._shared_bytes(kernel), Grid((1, self.rows, self.columns), threads))

    def emit(self, kernel: Contraction, block: ThreadBlock) -> None:
        nest = Nest(kernel, block.parameters)
        for_each_tile(block, nest, self.rows, self.columns, functools.partial(self._tile, kernel, block, nest))

    def _tile(self, kernel: Contraction, block: ThreadBlock, nest: Nest, corner: list[Unsigned]) -> None:
        sums, features = self._sums(kernel), CopyFeatures(self.copies_async, reads_transposed=False)
        copies, slabs = copies_of(kernel, block, nest, sums, corner, self.k_tile, features)
        element, thread = sums.instruction.accumulator, gpu_index("thread_id", "i32")
        width = CHUNK_BYTES // ELEMENTS[element].bytes
        shares = (self.rows // self.groups_down, self.columns // self.groups_across)
        cursors = [
            TileCursor(block, copy.tile, Point.of(group * share + spread(thread, _SUMS.lane_bits, axis)))
            for copy, group, share, axis in zip(copies, sums.warp(), shares, "mn", strict=True)
        ]

        def chunks(side: int, buffer: Unsigned, number: Unsigned) -> list[list[Value]]:
            """Load one chunk of each of the thread's rows, or of its columns."""
            lines = range(0, shares[side], _SUMS.extent("mn"[side]))
            pointers = [cursors[side].pointer_along_line(buffer, Point.of(line), number) for line in lines]
            type_ = vectors.vector_of(element, width)
            return [vectors.split(back.value("llvm.load", [each], type_, alignment=CHUNK_BYTES)) for each in pointers]

        def multiply(_: Unsigned, buffer: Unsigned, totals: Carried) -> Carried:
            def step(number: Unsigned, totals: Carried) -> Carried:
                lhs, rhs = (chunks(side, buffer, Unsigned(number.typed("i32"))) for side in (0, 1))
                for k in range(width):
                    row = vectors.join([each[k] for each in rhs])
                    factors = (vectors.splat(each[k], len(rhs)) for each in lhs)
                    totals = [vectors.multiply_add(left, row, each) for left, each in zip(factors, totals, strict=True)]
                return totals

            return loop(0, self.k_tile // width, 1, step, totals)

        zeros = [vectors.zeros(element, sums.fragments_across)] * sums.fragments_down
        totals = [
            each for row in pipelined(block, copies, slabs, self.stages, multiply, zeros) for each in vectors.split(row)
        ]
        epilogue = Epilogue(kernel, nest, corner, self.rows, self.columns)
        sums.finish(block, totals, self._shared_bytes(kernel), epilogue.width, epilogue)
