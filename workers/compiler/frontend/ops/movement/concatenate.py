"""Lowers concatenation. Each element of the result finds its part through a binary tree of branches."""

import bisect
import itertools
from collections.abc import Sequence

from workers.compiler.frontend.graph.builder import MAX_FUSED_WEIGHT, GraphBuilder
from workers.compiler.frontend.graph.flow import Values, if_else
from workers.compiler.frontend.graph.nodes import Node, StaticIndex, buffer_weight_of
from workers.compiler.frontend.graph.shapes import known_numbers
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Index, Int, replaced

# All the parts of one concatenation share this much weight.
_TOTAL_WEIGHT = 2 * MAX_FUSED_WEIGHT
# Up to this many parts that the host can evaluate, such as the sizes of a shape, always stay lazy.
_MAX_HOST_PARTS = 64


def concatenate(op: TensorOp) -> list[Node]:
    return [concatenated(op.graph, op.operands, op.attribute("dimension"), op.name)]


def concatenated(graph: GraphBuilder, parts: Sequence[Node], dimension: int, op_name: str) -> Node:
    """Check and describe a concatenation. A kernel takes only so many buffers, so many parts are joined in groups."""
    sizes = graph.sizes(parts[0])
    for part in parts[1:]:
        part_sizes = graph.sizes(part)
        for dim in range(min(len(sizes), len(part_sizes))):
            if dim != dimension:
                graph.require_equal(sizes[dim], part_sizes[dim])
        message = f"{op_name}: the shapes %s and %s cannot be joined"
        graph.check(message, [Bit(len(part_sizes) == len(sizes))], sizes, part_sizes)
    if all(map(graph.host_values.is_on_host, parts)) and len(parts) <= _MAX_HOST_PARTS:
        return _describe(graph, parts, dimension)
    group_size = max(_TOTAL_WEIGHT // max(map(buffer_weight_of, parts)), 2)
    while len(parts) > group_size:
        groups = (parts[start : start + group_size] for start in range(0, len(parts), group_size))
        parts = [graph.materialize(_describe(graph, _fusible_parts(graph, group), dimension)) for group in groups]
    return _describe(graph, _fusible_parts(graph, parts), dimension)


def _fusible_parts(graph: GraphBuilder, parts: Sequence[Node]) -> list[Node]:
    return [graph.fusible(part, _TOTAL_WEIGHT // len(parts)) for part in parts]


def _describe(graph: GraphBuilder, parts: Sequence[Node], dimension: int) -> Node:
    element, lengths = parts[0].element, [graph.sizes(part)[dimension] for part in parts]

    def element_at(index: Index) -> Value:
        # The kernel adds up the lengths itself, so that the sums do not become arguments too.
        starts = list(itertools.accumulate(lengths, initial=Int(0)))

        def among(low: int, high: int) -> Values:
            if (middle := (low + high) // 2) == low:
                return [graph.read(parts[low], replaced(index, dimension, index[dimension] - starts[low]))]
            is_before = index[dimension] < starts[middle]
            return if_else(is_before, [element], lambda: among(low, middle), lambda: among(middle, high))

        return among(0, len(parts))[0]

    def origin_of(index: StaticIndex) -> tuple[Node, StaticIndex]:
        starts = list(itertools.accumulate(known_numbers(lengths), initial=0))
        # Empty parts share their start with the next part, so this takes the last one that starts in time.
        part = bisect.bisect_right(starts, index[dimension]) - 1
        return parts[part], (*index[:dimension], index[dimension] - starts[part], *index[dimension + 1 :])

    sizes = replaced(graph.sizes(parts[0]), dimension, sum(lengths[1:], lengths[0]))
    is_static = all(length.is_known for length in lengths)
    return graph.indexed(element, sizes, parts, element_at, origin_of if is_static else None)
