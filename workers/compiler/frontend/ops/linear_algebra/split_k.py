"""Splits the K of a GPU's matmul whose result has too few tiles to fill the device.

    parts[part, batch, m, n] = sum(lhs[batch, m, k] * rhs[batch, k, n] for k in the part's range of K)
    out[batch, m, n] = parts[0, batch, m, n] + parts[1, batch, m, n] + ...

The parts are more batches of one matmul. They are added in order and with no atomics, so results repeat to the bit. A
few are added by whichever kernel reads the result, so they cost no launch.
"""

import functools
import math
from collections.abc import Callable

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.loop_nest import reduction_loop
from workers.compiler.frontend.graph.nodes import Node, PartialSums
from workers.compiler.frontend.ops.linear_algebra.sums import summed
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product, unflatten
from workers.compiler.ir.marks import NestKind

# A matmul is split until it has about this many tiles.
_ENOUGH_TILES = 128
# For each size of tile, these are the fewest terms in a part. Large tiles load less, but their parts cost more to add.
_SHORTEST_PARTS = {(64, 32): 512, (128, 128): 4096}
# A part starts at a multiple of this, which every slab's length divides.
_ALIGNMENT = 256
# A dynamic K is taken to be this long.
_TYPICAL_DEPTH = 8192
_MOST_FUSED_PARTS = 8
# One row times a matrix is a reduction down columns. With this many columns, it fills a device without being split.
_ENOUGH_COLUMNS = 8192
# Otherwise `_MOST_FUSED_PARTS` parts serve it well enough, if its K is at most this many times its number of columns.
_MOST_TERMS_PER_COLUMN = 16


def count_parts(sizes: Index, depth: Int) -> int:
    """Return the number of parts for a matmul's batches, rows and columns. It is 1 if any of those is dynamic."""
    known = [size.known or 0 for size in sizes]
    terms, parts = _TYPICAL_DEPTH if depth.known is None else depth.known, 1
    for tile, shortest in _SHORTEST_PARTS.items():
        if tiles := math.prod(math.ceil(size / unit) for size, unit in zip(known, (1, *tile), strict=True)):
            parts = max(parts, min(_ENOUGH_TILES // tiles, terms // shortest))
    return parts if parts > 2 else 1


def count_column_parts(graph: GraphBuilder, sizes: Index, depth: Int) -> int | None:
    """Return the parts for a row times a wide matrix, or None if it should be split, or not, as any reduction is."""
    columns, rule = product(sizes).known, graph.settings.columns
    if columns is None or depth.known is None:
        return None
    if not rule.length_above < depth.known <= _MOST_TERMS_PER_COLUMN * columns:
        return None
    return 1 if columns >= _ENOUGH_COLUMNS else _MOST_FUSED_PARTS


def summed_in_parts(
    graph: GraphBuilder,
    element: str,
    sizes: Index,
    depth: Int,
    term: Callable[[Index, Int], Value],
    parts: int,
    shape: Index,
    kind: NestKind = NestKind.MATMUL,
) -> Node:
    """Do what `summed` does for a matmul, in up to so many parts, and reshape the result to `shape`."""
    length = depth.divided_up(parts * _ALIGNMENT) * _ALIGNMENT
    parts = depth.divided_up(length).known or parts
    are_equal, signless = depth.is_known and depth.known == (length * parts).known, ELEMENTS[element].signless
    batches, *matrix = sizes

    def add(left: Value, right: Value) -> Value:
        return graph.scalar("add", lambda x, y: x + y, [element] * 2, left, right)

    def one_part(index: Index) -> Values:
        part, batch = unflatten(index[0], [Int(parts), batches])
        start = part * length
        return reduction_loop(
            length if are_equal else (depth.at_least(start) - start).at_most(length),
            [graph.constant(0, element)],
            lambda k: [term([batch, *index[1:]], start + k)],
            lambda left, right: [add(*left, *right)],
        )

    (flat,) = graph.compute([signless], [batches * parts, *matrix], one_part, kind)
    if parts == 1:
        return graph.viewed(flat, shape)
    stored = graph.viewed(flat, [Int(parts), *shape])
    if parts > _MOST_FUSED_PARTS:
        return summed(graph, element, shape, Int(parts), lambda index, part: graph.read(stored, [part, *index]))

    def total(index: Index) -> Value:
        return functools.reduce(add, (graph.read(stored, [Int(part), *index]) for part in range(parts)))

    return PartialSums(signless, graph.shape(shape), total, [stored])
