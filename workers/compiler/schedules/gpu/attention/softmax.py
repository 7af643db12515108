"""The online softmax, on the scores that a thread holds in its registers:

    maximum' = max(maximum, the block's scores)           // Across the few lanes that share the row.
    factor = exp(maximum - maximum');  powers = exp(scores - maximum') * scale    // See `headroom.py`.
    sum = sum * factor + sum(powers);  totals *= factor    // The lanes' sums are added only after the last block.

A maximum starts at the lowest finite number, so a score of minus infinity has the weight 0 even before any other has
been seen. A maximum passes over NaNs, which reach the result through their powers.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules import headroom
from workers.compiler.schedules.gpu.attention.operands import Tile
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.primitives import Exp2
from workers.compiler.schedules.gpu.tiles.shared import spread
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.loops import Carried

LARGEST = (2 - 2**-23) * 2.0**127

# A list of scalars for each of a thread's rows.
Rows: TypeAlias = Sequence[Sequence[Value]]


def number(value: float) -> Value:
    """Emit the nearest f32 constant."""
    return back.number(f"0x{struct.pack('>f', value).hex()}", "f32")


def larger(left: Value, right: Value) -> Value:
    return back.value("llvm.intr.maxnum", [left, right])


def add(left: Value, right: Value) -> Value:
    return back.value("arith.addf", [left, right])


def multiply(left: Value, right: Value) -> Value:
    return back.value("arith.mulf", [left, right])


@dataclass(frozen=True)
class ThreadRows:
    """The rows of a tile of sums in which a thread has elements."""

    tile: SumTile

    @functools.cached_property
    def _element_rows(self) -> list[int]:
        layout = self.tile.instruction.sums
        return [layout.coordinate("m", element) for element in range(layout.elements)]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Each row's distance from `first`."""
        starts = (down * self.tile.instruction.m for down in range(self.tile.fragments_down))
        return [start + row for start in starts for row in sorted(set(self._element_rows))]

    def first(self) -> Unsigned:
        """Emit the thread's first row in the tile, as an i32."""
        lane, tile = gpu_index("thread_id", "i32"), self.tile
        return tile.warp()[0] * (tile.rows // tile.warps_down) + spread(lane, tile.instruction.sums.lane_bits, "m")

    def rows_of(self, fragment: int) -> list[int]:
        """Return which of the thread's rows each element of a fragment lies in."""
        start = fragment // self.tile.fragments_across * self.tile.instruction.m
        return [self.offsets.index(start + row) for row in self._element_rows]

    def split(self, fragments: Carried) -> Rows:
        rows: list[list[Value]] = [[] for _ in self.offsets]
        for at, fragment in enumerate(fragments):
            for row, element in zip(self.rows_of(at), vectors.split(fragment), strict=True):
                rows[row].append(element)
        return rows

    def across_lanes(self, block: ThreadBlock, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce an f32 over the lanes that share a row. All of them get the same bits, since `combine` commutes."""
        for at, bit in enumerate(self.tile.instruction.sums.lane_bits):
            if bit.axis == "n":
                word = block.shuffle_xor(vectors.reinterpreted(value, "i32"), Unsigned(1 << at))
                value = combine(value, vectors.reinterpreted(word, "f32"))
        return value


@dataclass(frozen=True)
class State:
    """What the loop over the keys carries: two numbers for each of a thread's rows, and its fragments of the totals."""

    maxima: Carried
    sums: Carried
    totals: Carried

    @property
    def carried(self) -> Carried:
        return [*self.maxima, *self.sums, *self.totals]


class Softmax:
    """Scores and maxima count in multiples of `unit`, which `scores.py` explains."""

    def __init__(self, tile: Tile, totals: SumTile, unit: float) -> None:
        self._block, self._parts, self.rows, self.unit = tile.block, tile.parts, ThreadRows(totals), unit
        # Values in f16 cannot overflow a total. Adding the scale's logarithm to the exponent takes no instruction of
        # its own, but it costs the exponent a few bits, which only weights in bf16 can spare.
        operand = totals.instruction.operand
        self._scale_logarithm = headroom.scale_logarithm(tile.all_keys) if operand == "bf16" else None
        self._scale = None if operand in ("f16", "bf16") else headroom.scale(tile.all_keys)

    def initial(self) -> State:
        count = len(self.rows.offsets)
        return State([number(-LARGEST)] * count, [number(0)] * count, self.rows.tile.zeros())

    def state_of(self, carried: Carried) -> State:
        count = len(self.rows.offsets)
        return State(carried[:count], carried[count : 2 * count], carried[2 * count :])

    def power(self, score: Value, maximum: Value, addend: Value | None = None) -> Value:
        """Emit `exp(score - maximum)`, times 2 to the power of `addend`."""
        # One multiply-add would do for both steps, but the rounding of a huge maximum could then overflow the power.
        factors = back.value("arith.subf", [score, maximum]), number(self.unit * math.log2(math.e))
        exponent = multiply(*factors) if addend is None else vectors.multiply_add(*factors, addend)
        return self._block.run(Exp2(), exponent)[0]

    def _scaled_power(self, score: Value, maximum: Value) -> Value:
        power = self.power(score, maximum, self._scale_logarithm)
        return power if self._scale is None else multiply(power, self._scale)

    def weight(self, power: Value) -> Value:
        """Return the power, or 0 in place of a NaN if the program asks for that."""
        lanes = gpu_lanes()
        lanes.values[self._parts.power.values[0]] = power
        return lanes.vectors(self._parts.weight)[0]

    def step(self, state: State, scores: Rows) -> tuple[State, Rows]:
        """Take in a block's scores. Return the state, whose totals still lack `weights @ V`, and the weights."""
        maxima, sums, factors, weights = [], [], [], []
        for row, earlier, sum_ in zip(scores, state.maxima, state.sums, strict=True):
            maximum = self.rows.across_lanes(self._block, functools.reduce(larger, row, earlier), larger)
            powers = [self._scaled_power(score, maximum) for score in row]
            maxima.append(maximum)
            factors.append(self.weight(self.power(earlier, maximum)))
            sums.append(vectors.multiply_add(sum_, factors[-1], functools.reduce(add, powers)))
            weights.append(list(map(self.weight, powers)))
        scales = functools.cache(lambda *rows: vectors.join([factors[row] for row in rows]))
        totals = [multiply(each, scales(*self.rows.rows_of(at))) for at, each in enumerate(state.totals)]
        return State(maxima, sums, totals), weights
