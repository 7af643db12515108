"""Lowers the `shape` dialect, and the two other ops that take shapes of unknown rank, to host code.

Each function is named for its op. A shape arrives as a vector (see `graph/shape_vectors.py`), and a size or a boolean
leaves as a `HostSize`. Kernels run only for operands: for a shape that must be read back from the device, and for a
lazy tensor that `tensor_reshape` needs in a buffer.
"""

import functools
from collections.abc import Sequence

from workers.compiler.frontend.graph.nodes import HostSize, Node, Stored
from workers.compiler.frontend.graph.shape_vectors import UnrankedVector, as_vector, shape_in
from workers.compiler.frontend.graph.shapes import Shape, Unranked
from workers.compiler.frontend.ops.host import shape_records
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Bit, Int, all_of

# `shape_records.merged` gives each shape one bit of a signed word.
_MAX_MERGED_SHAPES = 62


def shape_of(op: TensorOp) -> list[Node]:
    return _vectors(op, op.graph.shapes.canonical(op.operands[0].shape))


def to_extent_tensor(op: TensorOp) -> list[Node]:
    return _vectors(op, *_shapes(op)) if isinstance(op.operands[0], UnrankedVector) else list(op.operands)


def rank(op: TensorOp) -> list[Node]:
    """Return the length of the shape's vector."""
    return _scalar(op, op.graph.sizes(op.operands[0])[0])


def num_elements(op: TensorOp) -> list[Node]:
    return _scalar(op, Int(op.graph.shapes.element_count(*_shapes(op))))


def get_extent(op: TensorOp) -> list[Node]:
    """Return the symbolic size if the dimension is known, and otherwise load it from the record after a check."""
    graph, (dimension,) = op.graph, op.graph.host_integers(op.operands[1])
    shape = shape_in(graph, op.operands[0])
    if isinstance(shape, tuple) and dimension.known is not None and 0 <= dimension.known < len(shape):
        return _scalar(op, Int(shape[dimension.known]))
    record = graph.shapes.record(shape)
    exists = dimension.is_within(shape_records.rank_in(record))
    graph.host.check(exists.value, "the shape %s has no dimension %d", record, dimension.size)
    return _scalar(op, shape_records.size_in(record, dimension))


def broadcast(op: TensorOp) -> list[Node]:
    return _vectors(op, _checked_broadcast(op, _shapes(op)))


def shape_eq(op: TensorOp) -> list[Node]:
    records = list(map(op.graph.shapes.record, _shapes(op)))
    are_equal = all_of(shape_records.are_equal(op.graph.host, records[0], other) for other in records[1:])
    return _scalar(op, are_equal.select(1, 0))


def is_broadcastable(op: TensorOp) -> list[Node]:
    """Broadcast the shapes one after another at run time, and tell whether every step succeeded."""
    shapes = op.graph.shapes
    so_far, all_fit = shapes.record(()), Bit(True)
    for shape in _shapes(op):
        before, so_far = so_far, front.stack_words(1 + MAX_RANK)
        fits = op.graph.host.pure("broadcast_shapes", before, shapes.record(shape), so_far)
        all_fit &= Bit(front.compare("ne", fits, 0))
    return _scalar(op, all_fit.select(1, 0))


def cstr_eq(op: TensorOp) -> list[Node]:
    """Check the constraint where it stands. Its witness has no value."""
    host, records = op.graph.host, list(map(op.graph.shapes.record, _shapes(op)))
    for other in records[1:]:
        holds = shape_records.are_equal(host, records[0], other)
        host.check(holds.value, f"{op.name}: the shapes %s and %s do not match", records[0], other)
    return []


def cstr_broadcastable(op: TensorOp) -> list[Node]:
    _checked_broadcast(op, _shapes(op))
    return []


def minimum_broadcast_shapes(op: TensorOp) -> list[Node]:
    """Merge dimensions at run time, giving the shortest shapes that broadcast as the operands do."""
    shapes, record = _shapes(op), op.graph.shapes.record
    if len(shapes) > _MAX_MERGED_SHAPES:
        raise op.error(f"has {len(shapes)} operands", f"Give it at most {_MAX_MERGED_SHAPES}.")
    records = shape_records.merged(op.graph.host, list(map(record, shapes)), record(_checked_broadcast(op, shapes)))
    return _vectors(op, *map(Unranked.at, records))


def tensor_reshape(op: TensorOp) -> list[Node]:
    """Reshape as usual if the new rank is known, and otherwise give the operand's buffer an unranked shape."""
    graph, (node, vector) = op.graph, op.operands
    shape = shape_in(graph, vector)
    if isinstance(shape, tuple):
        sizes = list(map(Int, shape))
        graph.check_not_negative(sizes)
        return [graph.reshaped(node, sizes)]
    graph.shapes.check_reshape(graph.shapes.canonical(node.shape), shape)
    return [Stored(node.element, shape, graph.materialize(node).buffer)]


def _shapes(op: TensorOp) -> list[Shape]:
    return [shape_in(op.graph, operand) for operand in op.operands]


def _vectors(op: TensorOp, *shapes: Shape) -> list[Node]:
    """Return shapes as the op's results. Where a result's type has a static length, its shape becomes ranked."""
    vectors = []
    for shape, type_ in zip(shapes, op.results, strict=True):
        (length,) = type_.sizes or (None,)
        if length is not None and length > MAX_RANK:
            raise op.error(f"gives a shape of rank {length}", f"Use at most rank {MAX_RANK}.")
        if length is not None and isinstance(shape, Unranked):
            shape = op.graph.shapes.ranked(shape, [None] * length, f"the shape %s does not have rank {length}")
        vectors.append(as_vector(shape))
    return vectors


def _scalar(op: TensorOp, number: Int) -> list[Node]:
    return [HostSize(op.results[0].element, (), number.size)]


def _checked_broadcast(op: TensorOp, operands: Sequence[Shape]) -> Shape:
    shapes, message = op.graph.shapes, f"{op.attribute('origin', op.name)}: the shapes %s and %s do not broadcast"

    def of_pair(left: Shape, right: Shape) -> Shape:
        if isinstance(left, Unranked) or isinstance(right, Unranked):
            return shapes.broadcast_unranked(left, right, message, exact=False)
        padded = [(1,) * (max(len(left), len(right)) - len(each)) + each for each in (left, right)]
        sizes = tuple(map(shapes.broadcast, *padded))
        shapes.check(message, left, right)
        return sizes

    return functools.reduce(of_pair, operands) if operands else ()
