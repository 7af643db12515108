"""Lowers TensorFlow's ops that reshape, broadcast and join tensors."""

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.movement.concatenate import concatenated
from workers.compiler.frontend.ops.movement.slices import transposed
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.ops.tensorflow.checks import (
    axis_operand,
    constant_operand,
    dimension_of,
    expect,
    shape_operand,
)
from workers.compiler.ir.integers import Int, product


def transpose(op: TensorOp) -> list[Node]:
    rank = len(op.graph.sizes(op.operands[0]))
    permutation = [dimension_of(op, axis, rank) for axis in constant_operand(op, 1, "permutation")]
    expect(op, sorted(permutation) == list(range(rank)), "takes each dimension once")
    return [transposed(op.graph, op.operands[0], permutation)]


def broadcast_to(op: TensorOp) -> list[Node]:
    return [op.graph.broadcast(op.operands[0], shape_operand(op, 1))]


def expand_dims(op: TensorOp) -> list[Node]:
    node = op.operands[0]
    return [_with_unit_dimension(op.graph, node, axis_operand(op, 1, len(op.graph.sizes(node)) + 1))]


def squeeze(op: TensorOp) -> list[Node]:
    """Reshape without the named dimensions or, if none is named, without every dimension of size 1."""
    graph, sizes = op.graph, op.graph.sizes(op.operands[0])
    axes = {dimension_of(op, axis, len(sizes)) for axis in op.integers("squeeze_dims")}
    if not axes and not all(size.is_known for size in sizes):
        raise op.error("has a result whose rank depends on its dynamic sizes", "Give `squeeze_dims`.")
    for axis in axes:
        graph.require_equal(sizes[axis], Int(1))
    graph.check(f"{op.name}: a size of %s that is to go is not 1", [], sizes)
    dropped = axes or {dim for dim, size in enumerate(sizes) if size.is_exactly(1)}
    kept = [size for dim, size in enumerate(sizes) if dim not in dropped]
    return [graph.reshaped(op.operands[0], kept)]


def reshape(op: TensorOp) -> list[Node]:
    """Reshape to the operand's sizes. One of them may be -1, which the host infers from the number of elements."""
    graph, node = op.graph, op.operands[0]
    asked, count = graph.host_integers(op.operands[1]), Int(graph.shapes.element_count(node.shape))
    flagged = [(graph.host_values.is_negative(size), size) for size in asked]
    given_count = product(is_inferred.select(1, size) for is_inferred, size in flagged)
    infers_at_most_one = sum((is_inferred.select(1, 0) for is_inferred, _ in flagged), Int(0)) <= 1
    conditions = [infers_at_most_one, *(size >= -1 for size in asked)]
    graph.check(f"{op.name}: the shape %s has a negative size other than one -1", conditions, asked)
    sizes = [is_inferred.select(count // given_count.at_least(1), size) for is_inferred, size in flagged]
    return [graph.reshaped(node, sizes)]


def concat(op: TensorOp) -> list[Node]:
    axis = axis_operand(op, -1, len(op.graph.sizes(op.operands[0])))
    return [concatenated(op.graph, op.operands[:-1], axis, op.name)]


def pack(op: TensorOp) -> list[Node]:
    """Stack tensors: give each a new dimension of size 1, and concatenate them along it."""
    graph, axis = op.graph, dimension_of(op, op.attribute("axis", 0), len(op.common_sizes(op.operands)) + 1)
    return [concatenated(graph, [_with_unit_dimension(graph, node, axis) for node in op.operands], axis, op.name)]


def _with_unit_dimension(graph: GraphBuilder, node: Node, axis: int) -> Node:
    sizes = graph.sizes(node)
    dims = [dim + (dim >= axis) for dim in range(len(sizes))]
    return graph.rearranged(node, [*sizes[:axis], Int(1), *sizes[axis:]], dims)
