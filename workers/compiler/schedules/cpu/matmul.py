"""The CPU schedule of a matmul: cache blocking around the register-blocked loop of `tools/microkernels/`.

    for each tile: some rows of one panel of columns                  // Threads share these.
        for k0 in range(0, K, 256):
            pack rhs[k0 : k0 + 256, the panel], unless it can be read where it lies
            sums += lhs[the rows, k0 : k0 + 256] @ that block         // The microkernel.
        store epilogue(sums)                                          // The sums are still in the cache.

Packing runs the right operand's prologue, so whatever has fused in front of it is computed there. The left operand is
never packed: the front end leaves it in memory, and two tables give the microkernel the offset of each row and each k.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, defining_op, producer_of
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.ir.marks import RhsLayout
from workers.compiler.kernels.body import Subgraph
from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, call_microkernel, clear, stack_array
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import CpuVectorizer, cpu_lanes, strip_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.lanes import Address, Ramp, as_integer
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, Carried, StripMining, for_each, when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import SUMMATION_BLOCK
from workers.compiler.tools.microkernels.multiply import ARITHMETIC, MAX_BAND_ROWS, Multiply, panel_vectors
from workers.compiler.tools.microkernels.transpose import Transpose

# K is taken in blocks of the same length as any other sum's, which bounds the rounding error alike.
_K_BLOCK = SUMMATION_BLOCK
# Rows are cut finely enough to give the threads this many tiles, as long as a tile keeps its least number of rows.
_MIN_TILES = 16
# These are the least and the most rows of a tile. One that packs its own panel needs more, to pay for that.
_TILE_ROWS, _PACKING_TILE_ROWS = (48, 192), (128, 384)
# A tile of at most this many rows reads its panel too few times for packing to pay.
_MAX_UNPACKED_ROWS = 12
# With a K of up to this, the time goes to writing the result, so tiles are low and follow one another along its rows.
_MAX_SHALLOW_DEPTH = 16
# With fewer rows than this, the time goes to reading the right operand, and does not shrink any further.
_MEMORY_BOUND_ROWS = 8
_OFFSET_LANES = 8
# The tuner tries these. The largest tile of the widest panel still fits the stack that the manual asks for.
_OTHER_TILE_ROWS, _OTHER_K_BLOCKS, _OTHER_PANEL_VECTORS = (
    (12, 24, 48, 96, 192, 384, 768),
    (128, 64, 32),
    (1, 2, 3, 4, 6, 8),
)


@dataclass(frozen=True)
class BlockedMatmul(CpuSchedule[Contraction]):
    """`vector_width` is that of the packing and of the epilogue. The next three fields choose the microkernel."""

    kernel_types = (Contraction,)

    vector_bytes: int
    panel_vectors: int
    band_rows: int
    # A tile has about this many rows at most. With 0, that depends on the right operand's layout and on K.
    tile_rows: int = 0
    # A shorter block keeps the panel in a nearer cache. A longer one would raise the bound on the rounding error.
    k_block: int = _K_BLOCK
    # This says whether a right operand that could be read where it lies is packed: "auto", "always" or "never".
    packs: str = "auto"
    # Consecutive tiles go along the result's "rows" or down its "columns". With "auto", the operands' sizes decide.
    order: str = "auto"
    # The epilogue takes up to this many vectors of a row at once, which hides the latency of a long chain of ops.
    epilogue_vectors: int = 1

    @classmethod
    def candidates(cls, kernel: Contraction, target: CpuTarget) -> Iterator[Self]:
        if not kernel.body.reductions or not (operands := kernel.cpu_operands):
            return
        cpu, columns = target.cpu, kernel.extents[-1]
        lanes = cpu.vector_bytes // ARITHMETIC[operands.arithmetic].bytes
        # The front end makes the same choice for the panels that it packs.
        vectors = panel_vectors(cpu, lanes, columns if isinstance(columns, int) else None)
        rows = Multiply.on(cpu, operands.arithmetic, vectors).rows
        if not kernel.body.is_complex and not kernel.has_complex_access:
            yield cls(lanes, cpu.vector_bytes, vectors, rows)
        yield cls(1, cpu.vector_bytes, vectors, rows)

    def vector_knobs(self, kernel: Contraction, target: CpuTarget) -> list[Knob]:
        assert kernel.cpu_operands
        layout, depth = kernel.cpu_operands.rhs_layout, kernel.body.reductions[0].static_length or math.inf
        rows, columns = (size if isinstance(size, int) else math.inf for size in kernel.extents[1:])
        lanes = self.vector_bytes // ARITHMETIC[kernel.cpu_operands.arithmetic].bytes
        # The front end has fixed the width of the panels that it packs.
        widths = [self.panel_vectors] if layout is RhsLayout.PANELS else _OTHER_PANEL_VECTORS
        microkernels = []
        for vectors in (each for each in widths if (each - 1) * lanes < columns):
            # Beside the sums, the registers hold a row of the panel and an element of the left operand.
            most = min((target.cpu.vector_registers - 1) // vectors - 1, MAX_BAND_ROWS)
            heights = {most, 4, self.band_rows - 1} if vectors == self.panel_vectors else {most}
            fitting = sorted({int(min(each, rows)) for each in heights if 1 <= each <= most})
            microkernels += [{"panel_vectors": vectors, "band_rows": each} for each in fitting if each]
        has_tiles = rows > _MAX_UNPACKED_ROWS
        return [
            microkernels,
            knob("tile_rows", [each for each in _OTHER_TILE_ROWS if has_tiles and each < 2 * rows]),
            knob("k_block", [each for each in _OTHER_K_BLOCKS if each < depth]),
            knob("packs", () if layout in (RhsLayout.PANELS, RhsLayout.COLUMNS) else ("never", "always")),
            knob("order", ("rows", "columns") if has_tiles and columns > lanes else ()),
            knob("epilogue_vectors", [each for each in (4, 2) if each <= self.panel_vectors]),
        ]

    def work(self, kernel: Contraction, nest: Nest) -> Unsigned:
        batches, rows, columns = nest.extents
        per_result = nest.reduction_length(cpu_lanes(), ZERO) + len(kernel.body.ops)
        return batches * rows.at_least(_MEMORY_BOUND_ROWS) * columns * per_result

    def emit(self, kernel: Contraction, nest: Nest) -> Tiles:
        return _Emitter(self, kernel, nest).tiles


@dataclass(frozen=True)
class _Block:
    """Where a block of a panel lies, and the distance between its rows."""

    pointer: Value
    stride: Unsigned

    def rows_on(self, count: Unsigned, type_: str) -> "_Block":
        return _Block(back.offset(self.pointer, (self.stride * count).typed("i64"), type_), self.stride)


class _Emitter:
    def __init__(self, config: BlockedMatmul, kernel: Contraction, nest: Nest) -> None:
        operands = kernel.cpu_operands
        assert operands
        self._nest, self._kernel, self._layout = nest, kernel, operands.rhs_layout
        self._lhs, self._rhs = kernel.operands
        self._config, self._k_block = config, config.k_block
        self._multiply = Multiply(operands.arithmetic, config.vector_bytes, config.panel_vectors, config.band_rows)
        self._word, self._bytes = str(self._rhs.values[0].type), ARITHMETIC[operands.arithmetic].bytes
        self._total = kernel.body.reductions[0].totals[0]
        self._width, self._panel_width = config.vector_width, self._multiply.lanes * config.panel_vectors
        batches, self._rows, self._columns = nest.extents

        self._panels = self._columns.divided_up(self._panel_width)
        least, most = _TILE_ROWS if self._layout is RhsLayout.PANELS else _PACKING_TILE_ROWS
        self._is_shallow = (kernel.body.reductions[0].static_length or _K_BLOCK) <= _MAX_SHALLOW_DEPTH
        if self._is_shallow and self._layout is not RhsLayout.COLUMNS:
            least = most = _MAX_UNPACKED_ROWS
        if config.tile_rows:
            least = most = config.tile_rows
        for_threads = Unsigned(_MIN_TILES).divided_up(batches * self._panels).at_most(self._rows // least)
        bands = self._rows.divided_up(self._rows.divided_up(most).at_least(for_threads) * config.band_rows)
        self._tile_rows = bands * config.band_rows
        self._max_rows = (self._tile_rows.known or most + config.band_rows) + MAX_BAND_ROWS
        self._tiles_down = self._rows.divided_up(self._tile_rows)
        self.tiles = Tiles([batches, self._tiles_down * self._panels], self._tile, self._prepare)

    def _prepare(self) -> None:
        self._sums = stack_array(str(self._total.type), self._max_rows * self._panel_width)
        self._row_offsets, self._k_offsets = stack_array("i64", self._max_rows), stack_array("i64", self._k_block)
        self._packed = stack_array(self._word, self._k_block * self._panel_width)
        self._staged = stack_array(self._word, self._k_block * self._multiply.lanes)
        self._depth = self._nest.reduction_length(cpu_lanes(), ZERO)

    def _tile(self, counters: Sequence[Unsigned]) -> None:
        batch, number = counters
        # Consecutive tiles share their part of the larger operand, so that it is read once, and by one thread.
        is_by_rows = Bit(self._is_shallow) | (self._rows > self._columns * 2)
        if self._config.order != "auto":
            is_by_rows = Bit(self._config.order == "rows")
        down = Unsigned.of(is_by_rows.select(number // self._panels, number % self._tiles_down))
        across = Unsigned.of(is_by_rows.select(number % self._panels, number // self._tiles_down))
        top, left = down * self._tile_rows, across * self._panel_width
        rows = (self._rows - top).at_most(self._tile_rows)
        is_whole = self._columns.is_multiple_of(self._panel_width)
        columns = Unsigned(self._panel_width) if is_whole else (self._columns - left).at_most(self._panel_width)

        def k_block(first_k: Unsigned) -> None:
            is_full = self._depth.is_multiple_of(self._k_block)
            depth = Unsigned(self._k_block) if is_full else (self._depth - first_k).at_most(self._k_block)
            lhs = self._list_k_offsets(batch, first_k, depth)
            block, ahead = self._rhs_block([batch, ZERO, left], rows, columns, first_k, depth)
            operands = (lhs, self._row_offsets, self._k_offsets, block.pointer, block.stride)
            sums = (self._sums, Unsigned(self._panel_width), first_k)
            call_microkernel(self._multiply, [rows, depth, *operands, *sums, ahead.pointer, ahead.stride])

        def multiply() -> None:
            self._list_row_offsets(batch, top, rows)
            for_each(0, self._depth, self._k_block, k_block)

        when(self._depth > 0, multiply, lambda: clear(self._sums, rows * (self._panel_width * self._bytes)))
        self._finish([batch, top, left], rows, columns)

    def _address(
        self, operand: Subgraph, lanes: CpuVectorizer, at: Sequence[Unsigned], k: Unsigned, along: int | None
    ) -> Address:
        """Emit the address of an operand that is a plain load. `along` is as in `Nest.matmul_operand`."""
        self._nest.bind_matmul(lanes, at, k, along)
        (address,) = lanes.evaluate(Subgraph([producer_of(operand.values[0]).operands[0]], operand.blocks))
        assert isinstance(address, Address)
        return address

    def _list_row_offsets(self, batch: Unsigned, top: Unsigned, rows: Unsigned) -> None:
        """Fill the table of rows. A band that reaches past the tile repeats its last row."""

        def position(row: Unsigned) -> Unsigned:
            return as_integer(self._address(self._lhs, cpu_lanes(), [batch, row, ZERO], ZERO, -1).position)

        def store(row: Unsigned) -> None:
            offset = position(top + row.at_most(rows - 1)) - first
            back.op("llvm.store", [offset.typed("i64"), back.offset(self._row_offsets, row.typed("i64"))])

        first = position(ZERO)
        for_each(0, rows + (self._multiply.rows - 1), 1, store)

    def _list_k_offsets(self, batch: Unsigned, first_k: Unsigned, depth: Unsigned) -> Value:
        """Fill the table with the positions in the first row, and return the buffer that they are in."""
        full = cpu_lanes(_OFFSET_LANES)

        def store(k: Unsigned) -> None:
            lanes = strip_lanes(_OFFSET_LANES)
            address = self._address(self._lhs, lanes, [batch, ZERO, ZERO], first_k + k, None)
            positions = lanes.vector(address.position, "i64")
            full.store(Address(self._k_offsets, full.ramp(k, ONE), 8), positions)

        for_each(0, depth, _OFFSET_LANES, store)
        return self._nest.table_of(producer_of(self._lhs.values[0]))

    def _rhs_block(
        self, corner: Sequence[Unsigned], rows: Unsigned, columns: Unsigned, first_k: Unsigned, depth: Unsigned
    ) -> tuple[_Block, _Block]:
        """Return the block for the microkernel to read, after packing it if need be, and the one to prefetch."""
        packed = _Block(self._packed, Unsigned(self._panel_width))
        if self._layout is RhsLayout.COLUMNS:
            self._pack_transposed(corner, columns, first_k, depth)
            return packed, packed
        if not (in_place := self._rhs_in_place(corner, first_k)):
            self._pack(corner, columns, first_k, depth)
            return packed, packed
        following = in_place.rows_on(depth, self._word)
        if self._layout is RhsLayout.PANELS:
            return in_place, following
        # The microkernel reads a panel's whole width, so the last panel of a matrix may have to be packed.
        is_cheap = (rows <= _MAX_UNPACKED_ROWS) | (in_place.stride <= self._panel_width)
        if self._config.packs != "auto":
            is_cheap = Bit(self._config.packs == "never")
        stays = is_cheap & columns.equals(self._panel_width)
        when(~stays, lambda: self._pack(corner, columns, first_k, depth))
        # After a panel's last block, the next to be read is the first of the next panel.
        first = in_place.rows_on(ZERO - first_k, self._word)
        next_panel = _Block(back.offset(first.pointer, self._panel_width, self._word), first.stride)
        return _either(stays, in_place, packed), _either(first_k + depth < self._depth, following, next_panel)

    def _rhs_in_place(self, corner: Sequence[Unsigned], first_k: Unsigned) -> _Block | None:
        """Return the block where it lies, if the operand is a plain load of contiguous, evenly spaced rows."""
        if (load := defining_op(self._rhs.values[0])) is None or load.name != "llvm.load":
            return None
        if self._layout is RhsLayout.PANELS:
            address = self._address(self._rhs, cpu_lanes(), corner, first_k, None)
            return _Block(address.pointer(as_integer(address.position), self._word), Unsigned(self._panel_width))
        across, down = (self._address(self._rhs, cpu_lanes(2), corner, first_k, along) for along in (-1, None))
        if not isinstance(across.position, Ramp) or across.position.step.known != 1:
            return None
        if not isinstance(down.position, Ramp):
            return None
        return _Block(down.pointer(down.position.first, self._word), down.position.step)

    def _pack(self, corner: Sequence[Unsigned], columns: Unsigned, first_k: Unsigned, depth: Unsigned) -> None:
        """Compute a block of the right operand row by row. The columns past the matrix's edge get zeros."""
        batch, _, left = corner
        width, full = self._width, cpu_lanes(self._width)

        def pack_row(k: Unsigned) -> None:
            def pack(column: Unsigned, active: Unsigned | None, _: Carried) -> None:
                at = [batch, ZERO, left + column]
                values = self._nest.matmul_operand(strip_lanes(width, active), self._rhs, at, first_k + k, along=-1)
                full.store(Address(self._packed, full.ramp(k * self._panel_width + column, ONE), self._bytes), values)

            StripMining(width, annotation=None).run(ZERO, columns, pack, is_exact=self._columns.is_multiple_of(width))

        self._clear_if_narrow(columns, depth)
        for_each(0, depth, 1, pack_row)

    def _pack_transposed(
        self, corner: Sequence[Unsigned], columns: Unsigned, first_k: Unsigned, depth: Unsigned
    ) -> None:
        """Compute a block of the right operand along its columns, and transpose one group of those at a time."""
        batch, _, left = corner
        width, full, lanes = self._width, cpu_lanes(self._width), self._multiply.lanes

        def pack_group(first: Unsigned) -> None:
            def stage_column(column: Unsigned) -> None:
                at = [batch, ZERO, left + (first + column).at_most(columns - 1)]

                def stage(k: Unsigned, active: Unsigned | None, _: Carried) -> None:
                    values = self._nest.matmul_operand(strip_lanes(width, active), self._rhs, at, first_k + k, None)
                    full.store(Address(self._staged, full.ramp(column * self._k_block + k, ONE), self._bytes), values)

                StripMining(width).run(ZERO, depth, stage, is_exact=self._depth.is_multiple_of(width))

            for_each(0, lanes, 1, stage_column)
            destination = back.offset(self._packed, first.typed("i64"), self._word)
            transpose = Transpose("f64" if self._bytes == 8 else "f32", self._multiply.vector_bytes)
            call_microkernel(
                transpose, [depth, self._staged, Unsigned(self._k_block), destination, Unsigned(self._panel_width)]
            )

        self._clear_if_narrow(columns, depth)
        for_each(0, columns, lanes, pack_group)

    def _clear_if_narrow(self, columns: Unsigned, depth: Unsigned) -> None:
        """Zero the block if packing will not fill it. What the stack held there could be subnormal, and so be slow."""
        is_narrow = columns + self._multiply.lanes <= self._panel_width
        when(is_narrow, lambda: clear(self._packed, depth * (self._panel_width * self._bytes)))

    def _finish(self, corner: Sequence[Unsigned], rows: Unsigned, columns: Unsigned) -> None:
        """Run the epilogue down each vector's worth of columns, so that LLVM can hoist what depends only on those."""
        batch, top, left = corner
        width = math.gcd(self._width * self._config.epilogue_vectors, self._panel_width)
        full = cpu_lanes(width)

        def finish_columns(column: Unsigned, active: Unsigned | None, _: Carried) -> None:
            def finish_row(row: Unsigned) -> None:
                lanes, slot = strip_lanes(width, active), full.ramp(row * self._panel_width + column, ONE)
                # With its total already bound, the vectorizer does not emit the reduction loop.
                lanes.values[self._total] = full.load(Address(self._sums, slot, self._bytes), str(self._total.type))
                self._nest.run(lanes, [batch, top + row, left + column])

            for_each(0, rows, 1, finish_row)

        StripMining(width).run(ZERO, columns, finish_columns, is_exact=self._columns.is_multiple_of(width))


def _either(condition: Bit, then: _Block, otherwise: _Block) -> _Block:
    stride = Unsigned.of(condition.select(then.stride, otherwise.stride))
    return _Block(condition.pick(then.pointer, otherwise.pointer), stride)
