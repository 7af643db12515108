"""Turns products into scores, by the program's own ops. Two of those are treated apart, if they come last:

    score = select(condition, inner * unit, fill)

A constant scale becomes the *unit* in which the scores count, and costs nothing, since the softmax has to multiply by
log2(e) anyway. A *mask* whose condition `spans.py` understands is applied only in the blocks that its edge crosses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, defining_op, producer_of
from workers.compiler.ir.integers import Bit, Int, Unsigned
from workers.compiler.kernels.body import Subgraph
from workers.compiler.schedules.gpu.attention.operands import Tile
from workers.compiler.schedules.gpu.attention.softmax import LARGEST, Rows, number
from workers.compiler.schedules.gpu.attention.spans import Spans
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, when

# A larger unit could hide that a score overflows, and a smaller one that it underflows.
_LEAST_UNIT, _MOST_UNIT = 2.0**-20, 1.0
_MAX_RUN = 4


@dataclass(frozen=True)
class Mask:
    condition: Value
    # The condition has this value where the score is kept.
    keeps_if: bool
    fill: Value


def _producer(value: Value, *names: str) -> Op | None:
    op = defining_op(value)
    return op if op is not None and op.name.removeprefix("arith.") in names else None


def _constant_of(value: Value) -> float | None:
    """Return a float constant, as it is before any conversion."""
    if op := _producer(value, "extf", "truncf"):
        return _constant_of(op.operands[0])
    return float(op.attributes["value"].value) if (op := _producer(value, "constant")) else None


def _f32_constant_of(value: Value) -> float | None:
    """Return an f32 constant, unless it has been rounded to a narrower type."""
    op = _producer(value, "truncf")
    if str(value.type) != "f32" or not _producer(op.operands[0] if op else value, "constant"):
        return None
    constant = _constant_of(value)
    return constant * math.inf if constant and abs(constant) > LARGEST * (1 + 2**-25) else constant


def _widened(vector: Value) -> Value:
    if vectors.scalar_type(vector) == "f32":
        return vector
    return back.value("arith.extf", [vector], vectors.vector_of("f32", vectors.width_of(vector)))


class Scores:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._parts, self.unit = tile, tile.parts, 1.0
        self._inner, self._mask = self._split_at_mask()
        if self._mask is None or _f32_constant_of(self._mask.fill) is not None:
            self._take_scales()
        spans = self._mask and Spans(tile, self._mask.condition, self._mask.keeps_if)
        self.spans = spans if spans and spans.is_understood else None

    def _split_at_mask(self) -> tuple[Value, Mask | None]:
        score = self._parts.score.values[0]
        widening = _producer(score, "extf")
        if select := _producer(widening.operands[0] if widening else score, "select"):
            condition, *sides = select.operands
            for kept, fill in (sides, sides[::-1]):
                if _constant_of(fill) is not None and condition not in self._parts.dependents_of(self._parts.product):
                    return kept, Mask(condition, kept == sides[0], fill)
        return score, None

    def _take_scales(self) -> None:
        while (op := _producer(self._inner, "mulf", "divf")) and (constant := _f32_constant_of(op.operands[1])):
            unit = self.unit * constant if op.name == "arith.mulf" else self.unit / constant
            if not _LEAST_UNIT <= unit <= _MOST_UNIT:
                return
            self._inner, self.unit = op.operands[0], unit

    def _emit(self, lanes: GpuVectorizer, value: Value) -> Value:
        return lanes.vectors(Subgraph([value], self._parts.score.blocks))[0]

    def fill(self, lanes: GpuVectorizer) -> Value:
        """Emit the score of a masked key. A finite one stays finite, since a row of those has equal weights."""
        assert self._mask
        if (fill := _f32_constant_of(self._mask.fill)) is None:
            return _widened(self._emit(lanes, self._mask.fill))
        scaled = max(-LARGEST, min(fill / self.unit, LARGEST)) if math.isfinite(fill) else fill
        return vectors.splat(number(scaled), lanes.width)

    def lanes_at(self, row: GpuVectorizer, key: Unsigned, width: int, active: Unsigned | None = None) -> GpuVectorizer:
        """Put lanes on adjacent keys of a row that `Tile.lanes_in` has bound. `key` is a multiple of `width`."""
        lanes = row.scope(width, active)
        lanes.takes_whole_strips = True
        lanes.values[self._parts.key] = lanes.counter(key)
        return lanes

    def unmasked(self, lanes: GpuVectorizer, products: Value) -> Value:
        lanes = lanes.scope()
        lanes.values[self._parts.product] = lanes.varying(products)
        return _widened(self._emit(lanes, self._inner))

    def masked(self, lanes: GpuVectorizer, scores: Value) -> Value:
        if not self._mask:
            return scores
        sides = [scores, self.fill(lanes)]
        return vectors.select(self._emit(lanes, self._mask.condition), *(sides if self._mask.keeps_if else sides[::-1]))

    def vector_width(self, width: int) -> int:
        def emit(width: int) -> None:
            lanes = self.lanes_at(self._tile.lanes_in(ZERO), ZERO, width)
            self.masked(lanes, self.unmasked(lanes, vectors.zeros("f32", width)))

        return self._tile.vector_width(width, emit)

    @property
    def loads_along_keys(self) -> bool:
        """Whether a score reads memory at a place that depends on its key, as a bias does."""
        varying, values = self._parts.dependents_of(self._parts.key), list(self._parts.score.values)
        for value in values:
            if value in varying and value not in (self._parts.product, self._parts.key):
                if (op := producer_of(value)).name == "llvm.load" or len(op.regions):
                    return True
                values += [each for each in op.operands if each not in values]
        return False

    @property
    def is_product(self) -> bool:
        """Whether an unmasked score is its product."""
        return self._inner == self._parts.product

    @property
    def masks_everywhere(self) -> bool:
        return self._mask is not None and self.spans is None


class ThreadScores:
    """Makes a thread's scores in each block of `block_keys` keys.

    Its rows are `rows` of the tile. Its keys in a block are `offsets` past `first_key`.
    """

    def __init__(
        self,
        tile: Tile,
        scores: Scores,
        rows: Sequence[Unsigned],
        first_key: Unsigned,
        offsets: Sequence[int],
        block_keys: int,
    ) -> None:
        self._tile, self._scores, self._block_keys, self._offsets = tile, scores, block_keys, offsets
        self._rows, self._first_key = list(map(tile.row, rows)), Unsigned(first_key.typed("index"))
        self._is_ragged = not tile.keys.is_multiple_of(block_keys)
        run = next((at for at, offset in enumerate(offsets) if offset != at), len(offsets))
        self._loads = scores.loads_along_keys
        self._run = scores.vector_width(math.gcd(run, _MAX_RUN, tile.keys.known or 1)) if self._loads else 1
        # The thread has nothing to mask in the blocks from the first of these to before the second.
        first, end = ZERO, tile.keys
        for span in map(scores.spans.span_of, self._rows) if scores.spans else ():
            first, end = first.at_least(span.first), end.at_most(span.is_exact.select(span.end, 0))
        blocks = first.divided_up(block_keys), end // block_keys
        self._whole_blocks = [Unsigned(each.typed(tile.block.index_type)) for each in blocks]

    def of(self, block: Unsigned, products: Rows) -> Rows:
        scores, first = self._scores, block * self._block_keys + self._first_key
        values = [each for row in products for each in row]
        if not scores.is_product:
            values = self._by_runs(first, values, is_mask=False)
        if scores.masks_everywhere:
            values = self._by_runs(first, values, is_mask=True)

        def at_an_edge() -> Carried:
            masked = self._by_runs(first, values, is_mask=True) if scores.spans else values
            if not self._is_ragged:
                return masked
            left = Int((Int(self._tile.keys.size) - first).at_most(self._block_keys).typed("i32"))
            inside, hidden = [left > each for each in self._offsets], number(-math.inf)
            return [bit.pick(each, hidden) for bit, each in zip(inside * len(self._rows), masked, strict=True)]

        is_whole = Bit(True)
        if scores.spans or self._is_ragged:
            narrow = Unsigned(block.typed(self._tile.block.index_type))
            is_whole = (narrow >= self._whole_blocks[0]) & (narrow < self._whole_blocks[1])
        results, count = when(is_whole, lambda: values, at_an_edge, ["f32"] * len(values)), len(self._offsets)
        return [results[at : at + count] for at in range(0, len(results), count)]

    def _by_runs(self, first: Unsigned, values: Carried, *, is_mask: bool) -> list[Value]:
        """Emit the mask, or else the ops before it, on each run of adjacent keys, so that a bias is read in vectors."""
        scores, run, results = self._scores, self._run, list[Value]()
        keys = [first + offset for offset in self._offsets[::run]]
        if self._is_ragged and self._loads:
            keys = [key.at_most(self._tile.keys - run) for key in keys]
        for row in map(self._tile.lanes_in, self._rows):
            for key in keys:
                lanes, vector = scores.lanes_at(row, key, run), vectors.join(values[len(results) : len(results) + run])
                results += vectors.split(scores.masked(lanes, vector) if is_mask else scores.unmasked(lanes, vector))
        return results
