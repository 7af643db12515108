"""The CPU schedule of attention: an online softmax between two blocked matmuls.

    for each tile: some rows of one batch                             // Threads share these.
        q = the tile's rows of Q;  totals = 0;  sums = 0;  maxima = -inf
        for each block of 128 keys:
            leave out the first rows, as far as a mask hides the block from them
            products = q @ K[block].T
            for each row:
                scores = score(products[row]);  maximum = max(maxima[row], scores)
                weights[row] = exp(scores - maximum) * scale          // See `headroom.py`.
                scale totals[row] and sums[row] by exp(maxima[row] - maximum), and add the weights to the sum
            totals += weights @ V[block]
        store epilogue(totals, sums)

All of that lives on the thread's stack, whose size does not depend on the sequence. Very large heads are taken in
blocks too: their features in a loop, and their columns as further tiles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.attention_marks import Masking
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.attention import AttentionParts
from workers.compiler.kernels.kernel import Attention
from workers.compiler.schedules import headroom
from workers.compiler.schedules.cpu.attention import hiding
from workers.compiler.schedules.cpu.attention.operands import (
    MINUS_INFINITY,
    Operands,
    Span,
    across_lanes,
    add,
    compare,
    larger,
    load,
    retyped,
    store,
    with_number,
)
from workers.compiler.schedules.cpu.attention.products import Matrix, Product, rounded_up
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, clear, stack_array
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import CpuVectorizer, cpu_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.lanes import as_integer
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, for_each, loop, trip_count, when
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.tools.microkernels.multiply import MAX_BAND_ROWS, Multiply, panel_vectors

# Keys, and a head's features or columns, come in blocks of these sizes. A static length of up to two blocks is one.
_KEY_BLOCK, _HEAD_BLOCK = 128, 256
# A tile has as many rows as fit into this much of the stack, since each tile packs K and V again.
_TILE_BYTES = 2**18
# Rows are cut finely enough to give the threads this many tiles, as long as a tile keeps its least number of rows.
_MIN_TILES, _MIN_TILE_ROWS = 8, 48
# Up to this many rows, K and V are not packed.
_MAX_STREAMED_ROWS = 4
# Reading K and V takes as long as multiplying them by this many rows, and a score costs this many multiply-adds.
_MEMORY_BOUND_ROWS, _SCORE_COST = 8, 32


@dataclass(frozen=True)
class OnlineSoftmax(CpuSchedule[Attention]):
    """`vector_width` is that of everything but the microkernels, which are those of `Q K^T` and of `P V`."""

    kernel_types = (Attention,)

    vector_bytes: int
    qk_arithmetic: str
    qk_vectors: int
    qk_rows: int
    pv_arithmetic: str
    pv_vectors: int
    pv_rows: int
    is_peeled: bool = False
    # A tile has at most this many rows.
    tile_rows: int = 256

    @classmethod
    def candidates(cls, kernel: Attention, target: CpuTarget) -> Iterator[Self]:
        cpu, parts, columns = target.cpu, kernel.parts, kernel.extents[-1]
        lanes = cpu.vector_bytes // 4

        def microkernel(is_bf16: bool, block: int) -> tuple[str, int, int]:
            arithmetic = "bf16" if is_bf16 and "bf16" in cpu.multiplies_pairs else "f32"
            count = panel_vectors(cpu, lanes, block)
            return arithmetic, count, Multiply.on(cpu, arithmetic, count).rows

        key_block = _block_size(parts.static_keys, _KEY_BLOCK)
        column_block = _block_size(columns if isinstance(columns, int) else None, _HEAD_BLOCK)
        for width in (1,) if kernel.body.is_complex or kernel.has_complex_access else (lanes, 1):
            qk = microkernel(parts.form.has_bf16_product and width > 1, key_block)
            pv = microkernel(parts.form.has_bf16_weights and width > 1, column_block)
            yield cls(width, cpu.vector_bytes, *qk, *pv, is_peeled=width > 1 and not target.has_masks_for(kernel))

    def vector_knobs(self, kernel: Attention, target: CpuTarget) -> list[Knob]:
        return [knob("tile_rows", (32, 64, 128))]

    def work(self, kernel: Attention, nest: Nest) -> Unsigned:
        return _Emitter(self, kernel.parts, nest).work()

    def emit(self, kernel: Attention, nest: Nest) -> Tiles:
        return _Emitter(self, kernel.parts, nest).tiles()


def _block_size(length: int | None, usual: int) -> int:
    return length if length and length <= 2 * usual else usual


class _Emitter:
    def __init__(self, config: OnlineSoftmax, parts: AttentionParts, nest: Nest) -> None:
        self._parts, self._nest, self._width, form = parts, nest, config.vector_width, parts.form
        nest.bind_counters(lanes := cpu_lanes(), [], None)
        *outer, columns = nest.extents
        rows = trip_count(outer[loop] for loop in form.row_loops)
        self._batches = [extent for loop, extent in enumerate(outer) if loop not in form.row_loops]
        keys, features, _ = map(as_integer, lanes.evaluate(parts.lengths))
        self._rows, self._columns, self._keys, self._features = (
            Span(ZERO, length, length, config.is_peeled) for length in (rows, columns, keys, features)
        )
        self._key_block = _block_size(parts.static_keys, _KEY_BLOCK)
        self._feature_block = _block_size(self._features.length.known, _HEAD_BLOCK)
        self._column_block = _block_size(columns.known, _HEAD_BLOCK)
        self._has_one_block = self._keys.length.known == self._key_block
        self._most_rows = config.tile_rows
        self._streams = rows <= _MAX_STREAMED_ROWS
        self._qk_kernel = Multiply(config.qk_arithmetic, config.vector_bytes, config.qk_vectors, config.qk_rows)
        self._pv_kernel = Multiply(config.pv_arithmetic, config.vector_bytes, config.pv_vectors, config.pv_rows)

    def work(self) -> Unsigned:
        rows = self._rows.length.at_least(_MEMORY_BOUND_ROWS)
        per_score = self._features.length + self._columns.length + _SCORE_COST
        return trip_count(self._batches) * rows * self._keys.length * per_score

    def tiles(self) -> Tiles:
        rows, band = self._rows.length, self._qk_kernel.rows
        most = min(_TILE_BYTES // (4 * (self._feature_block + self._key_block + self._column_block)), self._most_rows)
        for_threads = Unsigned(_MIN_TILES).divided_up(trip_count(self._batches)).at_most(rows // _MIN_TILE_ROWS)
        self._tile_rows = rows.divided_up(rows.divided_up(most).at_least(for_threads) * band) * band
        self._max_rows = (self._tile_rows.known or most + band) + MAX_BAND_ROWS
        across = self._columns.length.divided_up(self._column_block)
        return Tiles([*self._batches, across, rows.divided_up(self._tile_rows)], self._tile, self._prepare)

    def _prepare(self) -> None:
        qk, pv, rows, width, form = self._qk_kernel, self._pv_kernel, self._max_rows, self._width, self._parts.form
        is_q_paired = qk.arithmetic == "bf16"
        q_words = rounded_up(-(-self._feature_block // (1 + is_q_paired)), qk.lanes)
        self._q = Matrix.allocate(rows, q_words, is_q_paired)
        self._scores = Matrix.allocate(rows, rounded_up(self._key_block, qk.lanes * qk.vectors))
        self._weights = Matrix(self._scores.array, self._scores.stride, pv.arithmetic == "bf16")
        self._totals = Matrix.allocate(rows, rounded_up(self._column_block, pv.lanes * pv.vectors))
        self._maxima, self._sums = stack_array("f32", rows), stack_array("f32", rows)
        self._qk = Product(qk, width, self._q, self._scores, rows, is_transposed=not form.is_k_along_keys)
        self._pv = Product(pv, width, self._weights, self._totals, rows, is_transposed=form.is_v_along_keys)

    def _tile(self, counters: Sequence[Unsigned]) -> None:
        *batch, across, down = counters
        top, all_rows = down * self._tile_rows, self._rows.length
        rows = Span(top, (all_rows - top).at_most(self._tile_rows), all_rows, is_peeled=False)
        columns = self._columns.block(across * self._column_block, self._column_block)
        operands = Operands(self._nest, self._parts, batch)

        def list_offsets() -> None:
            self._qk.list_offsets(rows.length)
            self._pv.list_offsets(rows.length)

        def start_row(row: Unsigned) -> None:
            store(self._maxima, row, back.number(MINUS_INFINITY, "f32"))
            store(self._sums, row, back.number("0.0", "f32"))

        def finish_row(row: Unsigned) -> None:
            *outer, _ = operands.counters(top + row)
            sum_of_powers = load(self._sums, row)

            def finish(column: Unsigned, lanes: CpuVectorizer, _: Carried) -> None:
                lanes.values[self._parts.total] = lanes.varying(self._totals.load(row, column, self._width))
                lanes.values[self._parts.sum_of_powers] = sum_of_powers
                self._nest.run(lanes, [*outer, columns.start + column])

            columns.strips(self._width, finish)

        when(~self._streams, list_offsets)
        if not self._has_one_block:
            clear(self._totals.array, rows.length * (4 * self._totals.stride))
            for_each(0, rows.length, 1, start_row)
        self._all_blocks(operands, rows, columns)
        for_each(0, rows.length, 1, finish_row)

    def _all_blocks(self, operands: Operands, rows: Span, columns: Span) -> None:
        width, masking, all_features = self._width, self._parts.form.masking, self._features
        # Bounding the products reads K, which is all that a few rows would save.
        if self._has_one_block or (masking is Masking.ADDED and self._streams.truth is True):
            masking = Masking.NONE
        if masking is Masking.ADDED:
            q_magnitude = hiding.largest_magnitude(operands.q(rows, all_features), width)
        is_q_whole, stride = all_features.length <= self._feature_block, self._scores.stride

        def stage_q(features: Span) -> None:
            for_each(0, rows.length, 1, lambda row: self._q.fill_row(row, operands.q(rows, features), row, width))

        def hidden_rows(keys: Span) -> Unsigned:
            def count(products: Sequence[Value]) -> Unsigned:
                return hiding.hidden_rows(
                    operands, rows, keys, operands.v(keys, columns), self._maxima, products, width
                )

            def count_by_bounds() -> Carried:
                k = operands.k(keys, all_features)
                return [count(hiding.product_bounds(q_magnitude, k, all_features.length, width)).value]

            if masking is Masking.ADDED:
                return Unsigned(when(self._streams, lambda: [ZERO.value], count_by_bounds, ["index"])[0])
            return count([back.number(hiding.NAN, "f32")]) if masking is Masking.SELECTED else ZERO

        def attend(keys: Span, first_row: Unsigned) -> None:
            def multiply(first: Unsigned) -> None:
                features = all_features.block(first, self._feature_block)
                when(~is_q_whole, lambda: stage_q(features))
                self._qk.emit(first_row, rows.length, operands.k(keys, features), first > 0, self._streams)

            when(all_features.length.equals(0), lambda: clear(self._scores.array, rows.length * (4 * stride)))
            for_each(0, all_features.length, self._feature_block, multiply)
            for_each(first_row, rows.length, 1, lambda row: self._softmax(operands, rows, row, keys))
            adds = Bit(not self._has_one_block)
            self._pv.emit(first_row, rows.length, operands.v(keys, columns), adds, self._streams)

        def block(first_key: Unsigned) -> None:
            keys = self._keys.block(first_key, self._key_block)
            first_row = hidden_rows(keys)
            when(first_row < rows.length, lambda: attend(keys, first_row))

        when(is_q_whole, lambda: stage_q(all_features))
        for_each(0, self._keys.length, self._key_block, block)

    def _softmax(self, operands: Operands, rows: Span, row: Unsigned, keys: Span) -> None:
        """Turn a row's products into weights, and bring what the earlier blocks gave to the same scale."""
        width, counters = self._width, operands.counters(rows.start + row)
        minus_infinity = back.number(MINUS_INFINITY, "f32")
        scales = vectors.splat(headroom.scale(self._keys.length), width)

        def score(key: Unsigned, lanes: CpuVectorizer, maxima: Carried) -> Carried:
            scores = operands.scores(lanes, counters, keys.start + key, self._scores.load(row, key, width))
            self._scores.store(row, key, scores)
            return [larger(maxima[0], scores)]

        def weigh(key: Unsigned, sums: Carried) -> Carried:
            powers, weights = (
                back.value("arith.mulf", [each, scales])
                for each in self._exponentials(self._scores.load(row, key, width), shift)
            )
            if self._weights.is_bf16:
                # This rounds to nearest. A NaN may not survive it, but one does in the sum.
                weights = retyped("bitcast", with_number("addi", retyped("bitcast", weights, "i32"), 0x8000), "f32")
            self._weights.store(row, key, weights)
            return [add(sums[0], powers)]

        # The maximum passes over NaNs, which reach the result through their exponentials.
        earlier = minus_infinity if self._has_one_block else load(self._maxima, row)
        maximum = across_lanes(keys.strips(width, score, [vectors.splat(earlier, width)])[0], larger)
        # While every score so far is minus infinity, the weights must be 0, since a later block may have others.
        shift = vectors.select(compare(maximum, "==", minus_infinity), back.number("0.0", "f32"), maximum)
        sum_of_powers = across_lanes(loop(0, keys.length, width, weigh, [vectors.zeros("f32", width)])[0], add)
        if not self._has_one_block:
            _, factor = self._exponentials(earlier, shift)
            sum_of_powers = vectors.multiply_add(load(self._sums, row), factor, sum_of_powers)
            store(self._maxima, row, maximum)
            self._scale_totals(row, vectors.splat(factor, width))
        store(self._sums, row, sum_of_powers)

    def _exponentials(self, scores: Value, shift: Value) -> tuple[Value, Value]:
        """Emit the powers and the weights of some scores."""
        lanes, parts = cpu_lanes(vectors.width_of(scores)), self._parts
        shifted = back.value("arith.subf", [scores, vectors.splat(shift, lanes.width)])
        lanes.values[parts.shifted] = lanes.varying(shifted)
        return lanes.vectors(parts.power)[0], lanes.vectors(parts.weight)[0]

    def _scale_totals(self, row: Unsigned, factors: Value) -> None:
        def scale(column: Unsigned, _: Carried) -> None:
            totals = self._totals.load(row, column, self._width)
            self._totals.store(row, column, back.value("arith.mulf", [totals, factors]))

        loop(0, self._column_block, self._width, scale, annotation=None)
