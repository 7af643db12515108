"""The CPU schedule of a matmul, with packed operands and a register-blocked microkernel, as in BLIS.

    for each tile of the result:                        // Threads share these.
        for k0 in range(0, K, 256):
            pack rhs[k0 : k0 + 256, the tile's columns] into panels, which stay in the L2 cache
            for each band of `register_rows` rows:
                pack lhs[the band, k0 : k0 + 256], which stays in the L1 cache
                for each panel: result += microkernel(band, panel), whose sums stay in registers

Packing runs each operand's prologue, so whatever has fused in front of the matmul is computed there. There is
no place for an epilogue, so a matmul that has one, or that must flush subnormals, is left to `VectorColumns`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, fitted, stack_array
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import CpuVectorizer, cpu_lanes
from workers.compiler.schedules.vectorize.lanes import Address
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, Carried, StripMining, for_each, loop, unrolled, when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import SUMMATION_BLOCK

# K is taken in blocks of the same length as any other sum's, which bounds the rounding error alike.
_K_BLOCK = SUMMATION_BLOCK
# Packed panels live on the stack, so this bounds how much of each thread's stack a matmul uses.
_PACKED_BYTES = 256 * 1024
# Each tile packs its columns anew, so it needs enough bands to pay for that. Threads, though, need enough tiles.
_MIN_BANDS_PER_TILE, _MAX_ROWS_PER_TILE, _MIN_TILES = 10, 512, 8
_MAX_VECTOR_WIDTH = 16


@dataclass(frozen=True)
class PackedMatmul(CpuSchedule[Contraction]):
    kernel_types = (Contraction,)

    # The microkernel keeps this many rows of sums in registers, each of this many vectors.
    register_rows: int
    register_vectors: int

    @classmethod
    def candidates(cls, kernel: Contraction, target: CpuTarget) -> Iterator[Self]:
        # The microkernel's multiply-adds would not flush subnormals, and the output holds partial sums until the end.
        if target.enable_ftz or not kernel.body.reductions or kernel.has_epilogue or not target.may_vectorize(kernel):
            return
        width = min(target.lanes(kernel.outputs[0].element.bytes), _MAX_VECTOR_WIDTH)
        # `matmul_rows` assumes that each row of sums takes an eighth of the registers.
        rows, vectors_per_row = target.cpu.matmul_rows, target.cpu.vector_registers // 8
        yield cls(width, rows, vectors_per_row)
        yield cls(width, 2 * rows, vectors_per_row // 2)

    def cost_per_term(self, kernel: Contraction) -> int:
        return 1

    def emit(self, kernel: Contraction, nest: Nest) -> Tiles:
        return _Emitter(self, kernel, nest).tiles


class _Emitter:
    def __init__(self, config: PackedMatmul, kernel: Contraction, nest: Nest) -> None:
        self._nest, (self._lhs, self._rhs) = nest, kernel.operands
        self._type, self._bytes = kernel.outputs[0].element.stored_as, kernel.outputs[0].element.bytes
        batches, self._rows, self._columns = nest.extents
        self._vector_width, self._band_rows = config.vector_width, config.register_rows
        self._panel_width = fitted(config.vector_width * config.register_vectors, self._columns)
        self._tile_columns = fitted(_PACKED_BYTES // (_K_BLOCK * self._bytes), self._columns)
        tiles_across = self._columns.divided_up(self._tile_columns)
        # The rows are cut finely enough to bound a tile's height and to give the threads `_MIN_TILES` in all. The
        # minimum of bands overrides both.
        down_for_height = self._rows.divided_up(_MAX_ROWS_PER_TILE)
        tiles_down = down_for_height.at_least(Unsigned(_MIN_TILES).divided_up(batches * tiles_across))
        bands_per_tile = self._rows.divided_up(tiles_down * self._band_rows).at_least(_MIN_BANDS_PER_TILE)
        self._tile_rows = bands_per_tile * self._band_rows
        self.tiles = Tiles([batches, tiles_across, self._rows.divided_up(self._tile_rows)], self._tile, self._prepare)

    def _prepare(self) -> None:
        self._packed_lhs = stack_array(self._type, self._band_rows * _K_BLOCK)
        self._packed_rhs = stack_array(self._type, self._tile_columns * _K_BLOCK)
        self._k_extent = self._nest.reduction_length(cpu_lanes())

    def _address(self, lanes: CpuVectorizer, packed: Value, position: Unsigned) -> Address:
        return Address(packed, lanes.ramp(position, ONE), self._bytes)

    def _tile(self, counters: Sequence[Unsigned]) -> None:
        batch, left, top = counters[0], counters[1] * self._tile_columns, counters[2] * self._tile_rows
        width, right = self._panel_width, (left + self._tile_columns).at_most(self._columns)
        for_each_panel = functools.partial(
            StripMining(width).run, left, right, is_exact=self._columns.is_multiple_of(width)
        )

        def k_block(first_k: Unsigned) -> None:
            # A K of 0 is a multiple too, but its one block is empty.
            is_full = self._k_extent.is_multiple_of(_K_BLOCK) and self._k_extent.known
            depth = Unsigned(_K_BLOCK) if is_full else (self._k_extent - first_k).at_most(_K_BLOCK)

            def pack_rhs_row(k: Unsigned) -> None:
                def pack(column: Unsigned, active: Unsigned | None, _: Carried) -> None:
                    lanes, full = cpu_lanes(width, active), cpu_lanes(width)
                    values = self._nest.matmul_operand(lanes, self._rhs, [batch, ZERO, column], first_k + k, along=-1)
                    # Panels lie one after another, each as `_K_BLOCK` rows of `width`. A short one is stored whole.
                    full.store(self._address(full, self._packed_rhs, (column - left) * _K_BLOCK + k * width), values)

                for_each_panel(pack)

            def band(row: Unsigned) -> None:
                def multiply(column: Unsigned, active: Unsigned | None, _: Carried) -> None:
                    sums = self._microkernel((column - left) * _K_BLOCK, depth)
                    self._add_to_result([batch, row, column], active, first_k, sums)

                for_each(0, self._band_rows, 1, lambda at: self._pack_lhs_row(batch, row, at, first_k, depth))
                for_each_panel(multiply)

            for_each(0, depth, 1, pack_rhs_row)
            for_each(top, (top + self._tile_rows).at_most(self._rows), self._band_rows, band)

        # If K is 0, one empty block writes the zeros.
        for_each(0, self._k_extent.at_least(1), _K_BLOCK, k_block)

    def _pack_lhs_row(self, batch: Unsigned, top: Unsigned, row: Unsigned, first_k: Unsigned, depth: Unsigned) -> None:
        """Pack one row of the band that starts at `top`. A row past the matrix's edge repeats the last one."""
        width = self._vector_width
        counters, full = [batch, (top + row).at_most(self._rows - 1), ZERO], cpu_lanes(width)

        def pack(k: Unsigned, active: Unsigned | None, _: Carried) -> None:
            values = self._nest.matmul_operand(cpu_lanes(width, active), self._lhs, counters, first_k + k, along=None)
            full.store(self._address(full, self._packed_lhs, row * _K_BLOCK + k), values)

        StripMining(width).run(ZERO, depth, pack, is_exact=self._k_extent.is_multiple_of(width))

    def _microkernel(self, panel_start: Unsigned, depth: Unsigned) -> Carried:
        """Multiply the packed band by one packed panel, and return a vector of sums for each row."""
        width = self._panel_width
        full, scalar = cpu_lanes(width), cpu_lanes()

        def rank_1_update(k: Unsigned, sums: Carried) -> Carried:
            rhs = full.vector(full.load(self._address(full, self._packed_rhs, panel_start + k * width), self._type))
            slots = (self._address(scalar, self._packed_lhs, k + row * _K_BLOCK) for row in range(len(sums)))
            return [
                vectors.multiply_add(full.vector(scalar.load(slot, self._type)), rhs, total)
                for slot, total in zip(slots, sums, strict=True)
            ]

        return loop(0, depth, 1, rank_1_update, [vectors.zeros(self._type, width)] * self._band_rows, unrolled(2))

    def _add_to_result(
        self, corner: Sequence[Unsigned], active: Unsigned | None, first_k: Unsigned, sums: Carried
    ) -> None:
        """Add the sums to the output, which the first block of K overwrites instead."""
        batch, top, column = corner
        lanes, zero = cpu_lanes(self._panel_width, active), vectors.zeros(self._type, self._panel_width)

        def add_row(row: Unsigned, row_sums: Value) -> None:
            address = self._nest.outputs[0].address(lanes, [batch, row, column])
            (earlier,) = when(
                first_k.equals(0), lambda: [zero], lambda: [lanes.vector(lanes.load(address, self._type))], [zero.type]
            )
            lanes.store(address, back.value("arith.addi" if self._type == "i32" else "arith.addf", [earlier, row_sums]))

        for row_in_band, row_sums in enumerate(sums):
            row = top + row_in_band
            when(row < self._rows, functools.partial(add_row, row, row_sums))
