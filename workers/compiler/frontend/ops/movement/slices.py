"""Lowers transposes, slices, reversals and pads. Each maps an index of its result back to one of its operand."""

import itertools
import math
import operator
from collections.abc import Sequence

from workers.compiler.frontend.graph.builder import MAX_FUSED_WEIGHT, GraphBuilder
from workers.compiler.frontend.graph.flow import if_else
from workers.compiler.frontend.graph.nodes import Indexed, Node, total_weight_of
from workers.compiler.frontend.graph.shapes import is_static
from workers.compiler.frontend.graph.updates import overwritten
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Index, Int, all_of
from workers.compiler.ir.marks import MAX_ARGUMENTS

# Every element reads a dynamic slice's starts again. So a start stays lazy only if it takes at most this many loads and
# kernel arguments, as `i + j` does.
_MAX_START_WEIGHT = 2
# Computing this many elements again costs less than launching a kernel to overwrite some of them.
_MAX_FUSED_UPDATE = 256


def transpose(op: TensorOp) -> list[Node]:
    return [transposed(op.graph, op.operands[0], op.integers("permutation"))]


def transposed(graph: GraphBuilder, node: Node, permutation: Sequence[int]) -> Node:
    """Describe a tensor whose dimension `i` is the node's dimension `permutation[i]`."""
    sizes = graph.sizes(node)
    inverse = list(map(permutation.index, range(len(sizes))))
    return graph.rearranged(node, [sizes[dim] for dim in permutation], inverse)


def reverse(op: TensorOp) -> list[Node]:
    """Read the operand at `size - 1 - i` along each reversed dimension."""
    (node,), flipped = op.operands, op.integers("dimensions")
    sizes = op.graph.sizes(node)

    def source_index(index: Index) -> Index:
        return [sizes[dim] - 1 - coordinate if dim in flipped else coordinate for dim, coordinate in enumerate(index)]

    # If the map of indices is known at compile time, the host can evaluate the result too, as it must for a shape.
    is_known = all(size.is_known for size in sizes)
    return [op.graph.reindexed(node, sizes, source_index, is_static=is_known, is_affine=True)]


def slice_(op: TensorOp) -> list[Node]:
    """Check the bounds on the host, and read at `start + i * stride`.

    This lowers both `slice`, whose bounds are attributes, and `real_dynamic_slice`, whose bounds are operands.
    """
    graph, (node, *bounds) = op.graph, op.operands
    from_attributes = [op.sizes(name) for name in ("start_indices", "limit_indices", "strides")]
    starts, limits, strides = list(map(graph.host_integers, bounds)) or from_attributes
    sizes = graph.sizes(node)
    in_bounds = [
        (start >= 0) & (start <= limit) & (limit <= size) & (stride > 0)
        for start, limit, size, stride in zip(starts, limits, sizes, strides, strict=True)
    ]
    graph.check(f"{op.name}: the slice from %s to %s is not within the shape %s", in_bounds, starts, limits, sizes)
    # The host goes on after a failed check, so it must not divide by a stride of 0.
    lengths = [
        (limit - start).divided_up(step.at_least(1)) for start, limit, step in zip(starts, limits, strides, strict=True)
    ]
    return [sliced(graph, node, starts, lengths, strides)]


def sliced(graph: GraphBuilder, node: Node, starts: Index, sizes: Index, strides: Index | None = None) -> Node:
    """Describe a slice with these sizes. The caller must have checked its bounds."""
    steps = strides or [Int(1)] * len(sizes)

    def source_index(index: Index) -> Index:
        return [coordinate * step + start for coordinate, step, start in zip(index, steps, starts, strict=True)]

    # Only the map of indices must be static for the host to evaluate the result. The sizes play no part in it.
    is_known = all(each.is_known for each in (*starts, *steps))
    return graph.reindexed(node, sizes, source_index, is_static=is_known, is_affine=True)


def dynamic_slice(op: TensorOp) -> list[Node]:
    """Read the operand at an offset. The kernel loads and clamps the starts, so the host never waits for them."""
    graph = op.graph
    node, starts = (
        graph.fusible(op.operands[0]),
        [graph.fusible(each, max_weight=_MAX_START_WEIGHT) for each in op.operands[1:]],
    )
    sizes, window = graph.sizes(node), op.sizes("slice_sizes")
    check_slice_fits(op, window, sizes)

    def element_at(index: Index) -> Value:
        return graph.read(node, list(map(operator.add, index, _clamped_starts(op, starts, sizes, window))))

    return [Indexed(node.element, graph.shape(window), element_at, [node, *starts], is_affine=True)]


def dynamic_update_slice(op: TensorOp) -> list[Node]:
    """Overwrite the window, in place if the operand is dead by then. A small tensor stays lazy instead."""
    graph = op.graph
    starts = [graph.fusible(each, max_weight=_MAX_START_WEIGHT) for each in op.operands[2:]]
    node = graph.fusible(op.operands[0])
    # Besides the new elements, the kernel takes its count, its buffer, the starts, and two sizes for each dimension.
    room = MAX_ARGUMENTS - 2 - sum(map(total_weight_of, starts)) - 2 * len(starts)
    update = graph.fusible(
        op.operands[1], max(room, MAX_FUSED_WEIGHT) if graph.settings.saves_launches else MAX_FUSED_WEIGHT
    )
    sizes, window = graph.sizes(node), graph.sizes(update)
    check_slice_fits(op, window, sizes)

    def update_at(index: Index) -> tuple[Index, Value]:
        return list(map(operator.add, index, _clamped_starts(op, starts, sizes, window))), graph.read(update, index)

    if not is_static(shape := graph.shape(sizes)) or math.prod(shape) > _MAX_FUSED_UPDATE:
        return [overwritten(graph, node, window, update_at)]
    update = graph.fusible(update)

    def element_at(index: Index) -> Value:
        inner = list(map(operator.sub, index, _clamped_starts(op, starts, sizes, window)))
        is_inside = all_of(map(Int.is_within, inner, window))
        return if_else(
            is_inside, [node.element], lambda: [graph.read(update, inner)], lambda: [graph.read(node, index)]
        )[0]

    return [graph.indexed(node.element, sizes, [node, update, *starts], element_at)]


def check_slice_fits(op: TensorOp, window: Index, sizes: Index) -> None:
    fits = [(length >= 0) & (length <= size) for length, size in zip(window, sizes, strict=True)]
    op.graph.check(f"{op.name}: a slice of shape %s does not fit in %s", fits, window, sizes)


def _clamped_starts(op: TensorOp, starts: Sequence[Node], sizes: Index, window: Index) -> list[Int]:
    """Read the starts, and move them so that the window fits."""
    # `op.elements` lists the operands' element types. The starts are the last operands, and all have one type.
    start_type = op.elements[-1]
    return [
        op.graph.read_index(start, start_type).clamped(0, size - length)
        for start, size, length in zip(starts, sizes, window, strict=True)
    ]


def pad(op: TensorOp) -> list[Node]:
    """Read the operand where the index falls on one of its elements, and the padding value elsewhere.

    This lowers both `pad`, whose amounts are attributes, and `dynamic_pad`, whose amounts are operands.
    """
    graph = op.graph
    node, padding_value = map(graph.fusible, op.operands[:2])
    from_attributes = [op.sizes(name) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")]
    lows, highs, gaps = list(map(graph.host_integers, op.operands[2:])) or from_attributes
    result = padded(graph, node, padding_value, lows, highs, gaps)
    sizes = graph.sizes(result)
    graph.check(f"{op.name}: padding %s gives %s", [each >= 0 for each in (*sizes, *gaps)], graph.sizes(node), sizes)
    return [result]


def padded(graph: GraphBuilder, node: Node, padding_value: Node, lows: Index, highs: Index, gaps: Index) -> Node:
    """Describe a padded tensor, unchecked."""
    sizes, steps = graph.sizes(node), [gap + 1 for gap in gaps]
    totals = [
        dilated_size(size, step) + low + high for size, step, low, high in zip(sizes, steps, lows, highs, strict=True)
    ]
    # Only a dimension that gains elements needs a test, so the lanes along any other never diverge.
    grows = [
        not all(each.known is not None and each.known <= 0 for each in row)
        for row in zip(lows, highs, gaps, strict=True)
    ]

    def element_at(index: Index) -> Value:
        by_dimension = list(map(undilated, map(operator.sub, index, lows), sizes, steps))
        inner = [coordinate for _, coordinate in by_dimension]
        is_inside = all_of(exists for exists, _ in itertools.compress(by_dimension, grows))
        return if_else(
            is_inside, [node.element], lambda: [graph.read(node, inner)], lambda: [graph.read(padding_value)]
        )[0]

    return graph.indexed(node.element, totals, [node, padding_value], element_at)


def dilated_size(size: Int, step: Int) -> Int:
    """Return the length that `size` elements span when they lie `step` apart."""
    return size if step.is_exactly(1) else ((size - 1) * step + 1).at_least(0)


def undilated(coordinate: Int, size: Int, step: Int) -> tuple[Bit, Int]:
    """Return whether a coordinate falls on one of `size` elements that lie `step` apart, and on which."""
    return coordinate.is_within(dilated_size(size, step)) & (coordinate % step).equals(0), coordinate // step
