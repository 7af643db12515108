"""Lowers TensorFlow's ops that make a tensor out of sizes, scalars or indices.

Their results are lazy. A size that the host cannot evaluate, such as a float range's length, is computed by a kernel
and read back.
"""

from collections.abc import Sequence

from workers.compiler.frontend.graph.nodes import HostSize, Iota, Node, Splat
from workers.compiler.frontend.ops.movement.concatenate import concatenated
from workers.compiler.frontend.ops.op import TensorOp, signless
from workers.compiler.frontend.ops.tensorflow.checks import dimension_of, expect, shape_operand
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int

# A constant range up to this length is spelled out, so that the host can use it as axes or as a permutation.
_MAX_CONSTANT_RANGE = 64


def shape(op: TensorOp) -> list[Node]:
    """Concatenate the operand's sizes into a vector that the host can evaluate."""
    graph, element = op.graph, signless(op.results[0])
    parts = [
        graph.rearranged(HostSize(element, (), graph.host_values.note_tensor_size(size)), [Int(1)], [])
        for size in graph.sizes(op.operands[0])
    ]
    return [_vector_of(op, element, parts)]


def fill(op: TensorOp) -> list[Node]:
    """Broadcast a scalar."""
    expect(op, op.operands[1].shape == (), "fills with a scalar")
    return [op.graph.rearranged(op.operands[1], shape_operand(op, 0), [])]


def one_hot(op: TensorOp) -> list[Node]:
    """Select the `on` value where the coordinate along the new axis equals the index, and the `off` value elsewhere."""
    graph = op.graph
    indices, on, off = (graph.fusible(op.operands[number], max_weight=8) for number in (0, 2, 3))
    expect(op, all(node.shape == () for node in op.operands[1:]), "takes a scalar depth and scalar values")
    sizes, (depth,) = graph.sizes(indices), shape_operand(op, 1)
    axis = dimension_of(op, op.attribute("axis", -1), len(sizes) + 1)

    def element_at(index: Index) -> Value:
        is_hot = graph.read_index(indices, op.elements[0], [*index[:axis], *index[axis + 1 :]]).equals(index[axis])
        return is_hot.pick(graph.read(on), graph.read(off))

    return [graph.indexed(on.element, [*sizes[:axis], depth, *sizes[axis:]], [indices, on, off], element_at)]


def range_(op: TensorOp) -> list[Node]:
    """Compute `start + i * delta` over an iota. The host needs the length, so that of a float range is read back."""
    graph, element = op.graph, op.elements[0]
    expect(op, all(node.shape == () for node in op.operands), "takes scalars")
    # Both branches give a length of -1 to a range that is not valid.
    if ELEMENTS[element].kind == "i":
        start, limit, delta = (graph.host_integers(node)[0] for node in op.operands)
        distance = (delta < 0).select(start - limit, limit - start)
        is_valid = ~delta.equals(0) & (distance >= 0)
        # The divisor is the magnitude of `delta`, or 1 in place of 0.
        length = is_valid.select(distance.divided_up(delta.at_least(0 - delta).at_least(1)), -1)
        if length.known is not None and 0 <= length.known <= _MAX_CONSTANT_RANGE and start.is_known and delta.is_known:
            parts = [Splat(element, (1,), str((start + delta * step).known)) for step in range(length.known)]
            return [_vector_of(op, element, parts)]
    else:
        (length,) = graph.host_integers(graph.mapped("range's length", _float_length, [element] * 3, *op.operands))
    graph.check(f"{op.name}: its delta is 0, or leads away from its limit", [length >= 0])
    steps = graph.index_cast(Iota("index", graph.shape([length]), 0), "i64")

    def value(step: Scalar, start: Scalar, delta: Scalar) -> Scalar:
        return start + step.convert(element) * delta

    return [graph.mapped("range", value, ["i64", element, element], steps, op.operands[0], op.operands[2])]


def _float_length(start: Scalar, limit: Scalar, delta: Scalar) -> Scalar:
    steps = (limit.widened() - start.widened()) / delta.widened()
    return ((steps >= 0) & delta.differs(0)).select(steps.apply("ceil").convert("i64"), -1)


def _vector_of(op: TensorOp, element: str, parts: Sequence[Node]) -> Node:
    return concatenated(op.graph, parts, 0, op.name) if parts else Splat(element, (0,), "0")
