"""Skips the blocks of keys at either end that a mask hides from a whole tile, where that changes no result.

    guess which blocks are hidden
    attend to the others
    unless the guess is proved:  attend to all blocks

The guess is proved if every skipped score is so far below its row's maximum that its exponential is 0, and if V is
finite there, since 0 times an infinity is NaN. So a row that a finite mask hides completely still averages all of V.
The scores are bounded without their products, as `Masking` describes.
"""

import functools
import math
from collections.abc import Callable, Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.attention_marks import Masking
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned, all_of
from workers.compiler.schedules.gpu.attention.magnitudes import (
    Gap,
    larger_word,
    largest_in_block,
    largest_magnitudes,
    scan_magnitudes,
)
from workers.compiler.schedules.gpu.attention.operands import Tile
from workers.compiler.schedules.gpu.attention.pinning import pinned
from workers.compiler.schedules.gpu.attention.results import Results
from workers.compiler.schedules.gpu.attention.scores import Scores
from workers.compiler.schedules.gpu.attention.softmax import multiply, number
from workers.compiler.schedules.gpu.attention.spans import Spans
from workers.compiler.schedules.gpu.block import gpu_index
from workers.compiler.schedules.gpu.tiles.shared import OUTER, K
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, active_lanes, delinearize, loop, when

# The exponential of anything below the first rounds to 0 in f32. A score below the second is taken for a masked one.
_UNDERFLOW, _MASKED = -105.0, -9000.0
# A thread tests this many scores at once.
_RUN = 8
# Bounding the products reads K, which is all that this many rows would save. A loaded mask costs them as much.
_FEW_ROWS = 16
# This is the predicate `olt` of `arith.cmpf`, which is false for a NaN.
_LESS = 4


class Hiding:
    def __init__(self, tile: Tile, scores: Scores, results: Results, block_keys: int, stored_as: str) -> None:
        self._tile, self._block, self._scores, self._results = tile, tile.block, scores, results
        self._block_keys, self._blocks, self._stored_as = block_keys, tile.keys.divided_up(block_keys), stored_as
        self._masking = tile.parts.form.masking

    def run(self, attend: Callable[[Unsigned, Unsigned], None]) -> None:
        """Emit `attend`, which computes and stores the tile from the blocks in a range."""
        spans, blocks = self._scores.spans, self._blocks
        can_probe = self._masking is not Masking.NONE and self._tile.height > _FEW_ROWS
        if not (spans or can_probe) or (blocks.known is not None and blocks.known <= 2):
            attend(ZERO, blocks)
            return
        # The second attempt is a second iteration, so that the code of the main loop exists only once.
        attempts = back.op("scf.while", [each.value for each in self._guess()], ["index"] * 2, regions=2)
        body, again = (back.block(region, ["index"] * 2) for region in attempts.regions)
        first, end = map(Unsigned, body.arguments)

        def attempt() -> None:
            attend(first, end)
            (fails,) = when(end - first < blocks, lambda: self._fails(first, end), lambda: [Bit(False).value], ["i1"])
            back.op("scf.condition", [fails, ZERO.value, blocks.value])

        with back.at(body):
            pinned(self._block, end - first, attempt)
        with back.at(again):
            back.op("scf.yield", list(again.arguments))

    def _guess(self) -> list[Unsigned]:
        """Return the first block to attend to, and the one after the last. All threads agree on them."""
        tile = self._tile
        rows = [tile.row(ZERO), tile.row(Unsigned(tile.height - 1))]
        if self._scores.spans:
            top, bottom = map(self._scores.spans.span_of, rows)
            first = top.first.at_most(bottom.first) // self._block_keys
            end = top.end.at_least(bottom.end).divided_up(self._block_keys)
        else:
            first, end = self._probe(rows)
        return [first.at_most(end), end]

    def _probe(self, rows: Sequence[Unsigned]) -> tuple[Unsigned, Unsigned]:
        """Have each thread look at the corners of some blocks, and return the range of those that seem to count."""
        tile, scores, size = self._tile, self._scores, self._block_keys

        def probe(block: Unsigned, so_far: Carried) -> Carried:
            keys = block * size, (block * size + size).at_most(tile.keys) - 1
            corners = [scores.lanes_at(tile.lanes_in(row), key, 1) for row in rows for key in keys]
            values = (scores.masked(lanes, scores.unmasked(lanes, number(0))) for lanes in corners)
            is_hidden = all_of(Bit(_is_below(each, _MASKED / scores.unit)) for each in values)
            reaches = [is_hidden.select(0, each).typed("i32") for each in (self._blocks - block, block + 1)]
            return list(map(larger_word, so_far, reaches))

        reaches = loop(gpu_index("thread_id"), self._blocks, self._block.size, probe, [ZERO.typed("i32")] * 2)
        from_end, end = (Unsigned(back.resize(each, "index")) for each in largest_in_block(self._block, reaches))
        return self._blocks - from_end, end

    def _fails(self, first: Unsigned, end: Unsigned) -> Carried:
        """Return whether the blocks outside a range might have changed a result."""
        tile, spans = self._tile, self._scores.spans
        first, end = ((each * self._block_keys).at_most(tile.keys) for each in (first, end))
        skipped = Gap(tile.keys - (end - first), first, end)
        counts = self._spans_count(spans, skipped) if spans else self._scores_count(skipped)
        (word,) = largest_in_block(self._block, [back.resize(counts, "i32")])

        def is_v_not_finite() -> Carried:
            own = scan_magnitudes(self._block, tile.v(self._stored_as), K, skipped)
            (magnitude,) = largest_magnitudes(self._block, [own], self._stored_as)
            return [(~Bit(_is_below(magnitude, math.inf))).value]

        return when(Unsigned(word).equals(0), is_v_not_finite, lambda: [Bit(True).value], ["i1"])

    def _vanishes(self, scores: Value, row: Unsigned) -> Value:
        maxima = vectors.splat(self._results.maximum_of(row), vectors.width_of(scores))
        return _is_below(back.value("arith.subf", [scores, maxima]), _UNDERFLOW / self._scores.unit)

    def _any(self, count: Unsigned, test: Callable[[Unsigned], Bit]) -> Value:
        """Deal some tests out to the threads, and return whether any of this thread's holds."""

        def step(at: Unsigned, so_far: Carried) -> Carried:
            return [back.value("arith.ori", [so_far[0], test(at).value])]

        return loop(gpu_index("thread_id"), count, self._block.size, step, [Bit(False).value])[0]

    def _spans_count(self, spans: Spans, skipped: Gap) -> Value:
        """Return whether a skipped key counts, from each row's span and the score that the mask fills in."""
        tile = self._tile

        def counts(within: Unsigned) -> Bit:
            span, fill = spans.span_of(row := tile.row(within)), self._scores.fill(tile.lanes_in(row))
            is_covered = (span.first >= span.end) | ((span.first >= skipped.first) & (span.end <= skipped.end))
            return ~(span.is_exact & is_covered & Bit(self._vanishes(fill, within)))

        return self._any((tile.rows - tile.first_row).at_most(tile.height), counts)

    def _scores_count(self, skipped: Gap) -> Value:
        """Return whether a skipped key counts, by bounding every score."""
        tile, scores, width = self._tile, self._scores, self._scores.vector_width(_RUN)
        rows, runs = (tile.rows - tile.first_row).at_most(tile.height), skipped.count.divided_up(width)
        products = self._product_bounds(rows, skipped) if self._masking is Masking.ADDED else [number(math.nan)]

        def counts(at: Unsigned) -> Bit:
            row, run = delinearize(at, [rows, runs])
            key = skipped[run * width]
            lanes = scores.lanes_at(tile.lanes_in(tile.row(row)), key, width, active_lanes(key, tile.keys, width))
            bounds = (scores.masked(lanes, scores.unmasked(lanes, vectors.splat(each, width))) for each in products)
            vanish = [self._vanishes(each, row) for each in bounds]
            if (mask := lanes.mask()) is not None:
                vanish = [vectors.select(mask, each, vectors.filled("true", "i1", width)) for each in vanish]
            return ~all_of(Bit(lane) for each in vanish for lane in vectors.split(each))

        return self._any(rows * runs, counts)

    def _product_bounds(self, rows: Unsigned, skipped: Gap) -> list[Value]:
        """Emit two bounds on the skipped products. They are twice as wide as exact sums would need."""
        tile = self._tile
        q = scan_magnitudes(self._block, tile.q(self._stored_as), OUTER, Gap(rows, start=tile.first_row))
        k = scan_magnitudes(self._block, tile.k(self._stored_as), OUTER, skipped)
        magnitudes = largest_magnitudes(self._block, [q, k], self._stored_as)
        count = back.value("arith.sitofp", [(tile.features * 2).typed("i64")], "f32")
        bound = functools.reduce(multiply, magnitudes, count)
        return [bound, back.value("arith.negf", [bound])]


def _is_below(values: Value, bound: float) -> Value:
    width = vectors.width_of(values)
    operands = [values, vectors.splat(number(bound), width)]
    return back.value("arith.cmpf", operands, vectors.vector_of("i1", width), predicate=_LESS)
