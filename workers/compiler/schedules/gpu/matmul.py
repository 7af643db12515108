"""The GPU schedule of a matmul, with scalar multiply-adds. Each block computes a square tile of the result.

sums[4][4] = 0                                  // Each thread owns 4 by 4 results, in registers.
for k0 in range(0, K, k_tile):
    shared_lhs[k][m] = lhs prologue(m, k0 + k)  // The block stages a slab of each operand, zero past the edges.
    shared_rhs[k][n] = rhs prologue(k0 + k, n)
    barrier
    for k in range(k_tile):
        sums += outer product of shared_lhs[k][own 4 rows] and shared_rhs[k][own 4 columns]
    barrier
store epilogue(sums)

It uses no matrix instructions, whatever the target has. A matmul with complex numbers or branches, or whose K loop was
removed, is left to `ColumnGroups`.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS, Element
from workers.compiler.ir.integers import Bit, Unsigned, replaced
from workers.compiler.kernels.kernel import ALIGNMENT, Contraction
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.lanes import Address, Ramp
from workers.compiler.schedules.vectorize.loops import (
    ZERO,
    Carried,
    active_lanes,
    delinearize,
    loop,
    trip_count,
    unrolled,
    when,
)
from workers.compiler.schedules.vectorize.nest import Nest

# The side of one thread's square of results, and the width of every vector.
_THREAD_TILE = 4
# The two operands, as indices into `Contraction.operands`. The left one runs along loop 1, and the right along loop 2.
_LHS, _RHS = 0, 1


@dataclass(frozen=True)
class TiledMatmul(GpuSchedule[Contraction]):
    kernel_types = (Contraction,)

    # The side of a block's square of results.
    tile: int
    # How much of K is staged at a time. It is a multiple of `tile / 4`, so that all threads stage equally much.
    k_tile: int

    @classmethod
    def candidates(cls, kernel: Contraction, target: GpuTarget) -> Iterator[Self]:
        if not (kernel.body.reductions and kernel.body.is_straight_line):
            return
        for config in (cls(64, 16), cls(64, 32), cls(128, 64), cls(32, 8)):
            launch = config.launch(kernel, target)
            if (
                launch.block_size <= target.device.max_threads_per_block
                and launch.shared_bytes <= target.max_shared_bytes
            ):
                yield config

    @property
    def pitch(self) -> int:
        """The length of a staged row. Its padding keeps rows aligned, and a column's stores in different banks."""
        return self.tile + _THREAD_TILE

    def launch(self, kernel: Contraction, target: GpuTarget) -> Launch:
        threads = (self.tile // _THREAD_TILE) ** 2
        shared_bytes = 2 * self.k_tile * self.pitch * _accumulator(kernel).bytes
        return Launch(threads, 1, shared_bytes, Grid((1, self.tile, self.tile), threads))

    def emit(self, kernel: Contraction, block: ThreadBlock) -> None:
        _Emitter(self, kernel, block).emit()


def _accumulator(kernel: Contraction) -> Element:
    return ELEMENTS[str(kernel.body.reductions[0].totals[0].type)]


class _Emitter:
    def __init__(self, config: TiledMatmul, kernel: Contraction, block: ThreadBlock) -> None:
        self._config, self._kernel, self._block = config, kernel, block
        self._nest, self._thread_id = Nest(kernel, block.parameters), gpu_index("thread_id")
        element = _accumulator(kernel)
        self._type, self._alignment = element.stored_as, math.gcd(ALIGNMENT, element.bytes * _THREAD_TILE)
        self._k_extent = self._nest.reduction_length(gpu_lanes())
        self._zero = vectors.zeros(self._type, _THREAD_TILE)

    def emit(self) -> None:
        batches, *matrix = self._nest.extents
        tiles = [batches, *(extent.divided_up(self._config.tile) for extent in matrix)]
        self._block.grid_stride(
            trip_count(tiles), lambda at: self._tile(delinearize(at, tiles, self._block.index_type))
        )

    def _tile(self, tile: Sequence[Unsigned]) -> None:
        config, threads_per_row = self._config, self._config.tile // _THREAD_TILE
        batch, corner = tile[0], [tile[1] * config.tile, tile[2] * config.tile]
        # These are the first row and the first column of this thread's square, within the tile.
        square = [self._thread_id // threads_per_row * _THREAD_TILE, self._thread_id % threads_per_row * _THREAD_TILE]

        def outer_product(k: Unsigned, sums: Carried) -> Carried:
            lhs, rhs = (
                back.value("llvm.load", [self._slot(side, k, square[side])], self._zero.type, alignment=self._alignment)
                for side in (_LHS, _RHS)
            )
            rows = zip(vectors.split(lhs), sums, strict=True)
            return [vectors.multiply_add(vectors.splat(each, _THREAD_TILE), rhs, total) for each, total in rows]

        def slab(first_k: Unsigned, sums: Carried) -> Carried:
            for side in (_LHS, _RHS):
                self._stage(side, batch, corner[side], first_k)
            barrier()
            sums = loop(0, config.k_tile, 1, outer_product, sums, unrolled(2))
            barrier()
            return sums

        sums = loop(0, self._k_extent, config.k_tile, slab, [self._zero] * _THREAD_TILE)
        top, left = corner[_LHS] + square[_LHS], corner[_RHS] + square[_RHS]
        _, rows, columns = self._nest.extents
        is_tiled_exactly = rows.is_multiple_of(config.tile) and columns.is_multiple_of(config.tile)
        for row, row_sums in enumerate(sums):
            is_inside = Bit(True) if is_tiled_exactly else (top + row < rows) & (left < columns)
            when(is_inside, functools.partial(self._finish, [batch, top + row, left], row_sums))

    def _finish(self, counters: Sequence[Unsigned], sums: Value) -> None:
        """Run the epilogue on one row of a thread's sums, and store the results."""
        lanes = gpu_lanes(_THREAD_TILE, active_lanes(counters[-1], self._nest.extents[-1], _THREAD_TILE))
        # With its total already bound, the vectorizer does not emit the reduction loop.
        lanes.values[self._kernel.body.reductions[0].totals[0]] = lanes.varying(sums)
        self._nest.run(lanes, counters)

    def _slot(self, side: int, k: Unsigned, offset: Unsigned) -> Value:
        """Return a pointer into the staged slabs: `k_tile` rows of the left operand, and then as many of the right."""
        return self._block.shared_element((k + side * self._config.k_tile) * self._config.pitch + offset, self._type)

    def _stage(self, side: int, batch: Unsigned, corner: Unsigned, first_k: Unsigned) -> None:
        """Copy a slab of one operand to shared memory. Vectors run along the axis that seems to be contiguous."""
        config, is_along_k = self._config, self._is_contiguous_along_k(side)
        vectors_per_line = (config.k_tile if is_along_k else config.tile) // _THREAD_TILE
        for done in range(0, config.tile * config.k_tile // _THREAD_TILE, self._block.size):
            vector = self._thread_id + done
            line, start = vector // vectors_per_line, vector % vectors_per_line * _THREAD_TILE
            offset, k = (line, start) if is_along_k else (start, line)
            values = self._fetch(side, batch, corner + offset, first_k + k, is_along_k)
            if is_along_k:
                for lane, value in enumerate(vectors.split(values)):
                    back.op("llvm.store", [value, self._slot(side, k + lane, offset)])
            else:
                back.op("llvm.store", [values, self._slot(side, k, offset)], alignment=self._alignment)

    def _fetch(self, side: int, batch: Unsigned, at: Unsigned, k: Unsigned, is_along_k: bool) -> Value:
        """Emit one vector of an operand's prologue, at row or column `at`. Lanes past an edge are zero."""
        operand_loop = 1 + side
        extent, k_extent = self._nest.extents[operand_loop], self._k_extent

        def inside() -> Carried:
            first, end = (k, k_extent) if is_along_k else (at, extent)
            lanes = gpu_lanes(_THREAD_TILE, active_lanes(first, end, _THREAD_TILE))
            counters, operand = replaced([batch, ZERO, ZERO], operand_loop, at), self._kernel.operands[side]
            values = self._nest.matmul_operand(lanes, operand, counters, k, None if is_along_k else operand_loop)
            return [values if (mask := lanes.mask()) is None else vectors.select(mask, values, self._zero)]

        if extent.is_multiple_of(self._config.tile) and k_extent.is_multiple_of(self._config.k_tile):
            return inside()[0]
        return when((at < extent) & (k < k_extent), inside, lambda: [self._zero], [self._zero.type])[0]

    def _is_contiguous_along_k(self, side: int) -> bool:
        """Find out from the strides of the prologue's loads, by emitting it along K in a region that is then erased."""
        lanes = gpu_lanes(_THREAD_TILE)
        scratch = back.op("scf.execute_region", regions=1)
        with back.at(back.block(scratch.regions[0])):
            self._nest.matmul_operand(lanes, self._kernel.operands[side], [ZERO] * 3, ZERO, along=None)
        positions = [each.position for each in lanes.values.values() if isinstance(each, Address)]
        strides = [position.step.known for position in positions if isinstance(position, Ramp)]
        scratch.erase()
        # If every stride is dynamic, assume that both operands are row-major.
        return all(stride == 1 for stride in strides) if any(strides) else side == _LHS
