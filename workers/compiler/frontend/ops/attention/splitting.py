"""Splits a long cache of keys among a GPU's blocks, where a few rows would leave most of its cores idle.

The attention kernel gets one more batch loop, over *parts* of the keys, and stores each part's total, sum and maximum.
A map then brings the parts to their common maximum, and adds them in order:

    maximum = max(maxima[part]);  factor = exp(maxima[part] - maximum)
    result = sum(totals[part] * factor) / sum(sums[part] * factor)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values, for_loop
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int

# Up to this many rows share one block, and this many blocks fill a GPU.
_FEW_ROWS, _ENOUGH_BLOCKS = 16, 256
# A part is long enough to be worth the second launch, and is a whole number of any schedule's blocks of keys.
_LEAST_LENGTH, _LENGTH_UNIT = 512, 128


@dataclass(frozen=True)
class KeyParts:
    count: Int
    length: Int
    keys: Int

    def length_of(self, part: Int) -> Int:
        if self.length.known and self.keys.is_multiple_of(self.length.known):
            return self.length
        return (self.keys - part * self.length).at_most(self.length)


def key_parts(batches: Int, rows: Int, keys: Int) -> KeyParts | None:
    """Return None unless the rows are known to be few, and the other sizes may call for several parts."""
    if (rows <= _FEW_ROWS).truth is not True:
        return None
    if (batches.known or 0) > _ENOUGH_BLOCKS // 2 or (keys.known is not None and keys.known <= 2 * _LEAST_LENGTH):
        return None
    wanted = Int(_ENOUGH_BLOCKS).divided_up(batches.at_least(1))
    length = keys.divided_up(wanted).at_least(_LEAST_LENGTH).divided_up(_LENGTH_UNIT) * _LENGTH_UNIT
    return KeyParts(keys.divided_up(length).at_least(1), length, keys)


def merged(
    graph: GraphBuilder, parts: KeyParts, stored: Sequence[Node], index: Index, weight: Callable[[Value], Value]
) -> Values:
    """Emit one result's total and sum, from those of the parts and their maxima. `weight` takes a shifted score."""

    def larger(part: Int, so_far: Values) -> Values:
        maximum = graph.read(stored[2], [part, *index])
        return [graph.scalar("maximum", lambda x, y: x.apply("maximum", y), ["f32"] * 2, so_far[0], maximum)]

    (maximum,) = for_loop(1, parts.count, 1, [graph.read(stored[2], [Int(0), *index])], larger)

    def add(part: Int, so_far: Values) -> Values:
        *terms, own = graph.read_all(stored, [part, *index])
        factor = weight(graph.scalar("subtract", lambda x, y: x - y, ["f32"] * 2, own, maximum))
        return [
            graph.scalar("add a product", lambda x, y, z: x + y * z, ["f32"] * 3, total, term, factor)
            for total, term in zip(so_far, terms, strict=True)
        ]

    return for_loop(0, parts.count, 1, [graph.constant(0, "f32")] * 2, add)
