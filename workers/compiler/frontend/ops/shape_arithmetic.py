"""The `shape` dialect and its kin, which the host program runs, on shapes of known or unknown rank."""

import functools
from collections.abc import Sequence

from workers.compiler.frontend.graph import shape_records
from workers.compiler.frontend.graph.nodes import HostSize, Node, Stored
from workers.compiler.frontend.graph.shape_vectors import as_vector, is_open, shape_in
from workers.compiler.frontend.graph.shapes import Shape, Unranked
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Bit, Int, all_of

# Each has a bit in one word.
_MOST_MERGED = 62


def _shapes(op: TensorOp) -> list[Shape]:
    return [shape_in(op.t, operand) for operand in op.operands]


def _vectors(op: TensorOp, *shapes: Shape) -> list[Node]:
    """A result whose type gives its length becomes an ordinary vector."""
    vectors = []
    for shape, type_ in zip(shapes, op.results, strict=True):
        (length,) = type_.sizes or (None,)
        if length is not None and length > MAX_RANK:
            raise op.error(f"gives a shape of rank {length}", f"Use at most rank {MAX_RANK}.")
        if length is not None and isinstance(shape, Unranked):
            shape = op.t.shapes.ranked(shape, [None] * length, f"the shape %s does not have rank {length}")
        vectors.append(as_vector(shape))
    return vectors


def _scalar(op: TensorOp, number: Int) -> list[Node]:
    return [HostSize(op.results[0].element, (), number.size)]


def _broadcast_of(op: TensorOp, shapes: Sequence[Shape]) -> Shape:
    known, message = op.t.shapes, f"{op.value('origin', op.name)}: the shapes %s and %s do not broadcast"

    def of_two(left: Shape, right: Shape) -> Shape:
        if isinstance(left, Unranked) or isinstance(right, Unranked):
            return known.broadcast_unranked(left, right, message, exact=False)
        padded = [(1,) * (max(len(left), len(right)) - len(each)) + each for each in (left, right)]
        sizes = tuple(map(known.broadcast, *padded))
        known.settle(message, left, right)
        return sizes

    return functools.reduce(of_two, shapes) if shapes else ()


def _cast(op: TensorOp) -> list[Node]:
    return _vectors(op, *_shapes(op)) if is_open(op.operands[0]) else list(op.operands)


def _rank(op: TensorOp) -> list[Node]:
    return _scalar(op, op.t.sizes(op.operands[0])[0])


def _count(op: TensorOp) -> list[Node]:
    return _scalar(op, Int(op.t.shapes.count(*_shapes(op))))


def _extent(op: TensorOp) -> list[Node]:
    t, (dimension,) = op.t, op.t.integers(op.operands[1])
    shape = shape_in(t, op.operands[0])
    if isinstance(shape, tuple) and dimension.is_known and 0 <= dimension.size < len(shape):
        return _scalar(op, Int(shape[dimension.size]))
    record = t.shapes.record(shape)
    exists = dimension.is_within(shape_records.rank_in(record))
    t.host.check(exists.value, "the shape %s has no dimension %d", record, dimension.size)
    return _scalar(op, shape_records.size_in(record, dimension))


def _are_equal(op: TensorOp) -> list[Node]:
    records = list(map(op.t.shapes.record, _shapes(op)))
    return _scalar(
        op, all_of(shape_records.are_equal(op.t.host, records[0], each) for each in records[1:]).select(1, 0)
    )


def _are_broadcastable(op: TensorOp) -> list[Node]:
    whole, fits = op.t.shapes.record(()), Bit(True)
    for shape in _shapes(op):
        before, whole = whole, front.stack_words(1 + MAX_RANK)
        verdict = op.t.host.pure("broadcast_shapes", before, op.t.shapes.record(shape), whole)
        fits &= Bit(front.compare("ne", verdict, 0))
    return _scalar(op, fits.select(1, 0))


def _require_equal(op: TensorOp) -> list[Node]:
    records = list(map(op.t.shapes.record, _shapes(op)))
    for other in records[1:]:
        holds = shape_records.are_equal(op.t.host, records[0], other)
        op.t.host.check(holds.value, f"{op.name}: the shapes %s and %s do not match", records[0], other)
    return []


def _require_broadcastable(op: TensorOp) -> list[Node]:
    _broadcast_of(op, _shapes(op))
    return []


def _minimum_shapes(op: TensorOp) -> list[Node]:
    shapes, record = _shapes(op), op.t.shapes.record
    if len(shapes) > _MOST_MERGED:
        raise op.error(f"has {len(shapes)} operands", f"Give it at most {_MOST_MERGED}.")
    records = shape_records.merged(op.t.host, list(map(record, shapes)), record(_broadcast_of(op, shapes)))
    return _vectors(op, *map(Unranked.at, records))


def _reshape(op: TensorOp) -> list[Node]:
    t, (node, vector) = op.t, op.operands
    shape = shape_in(t, vector)
    if isinstance(shape, tuple):
        sizes = list(map(Int, shape))
        t.check("the shape %s has a negative size", [size >= 0 for size in sizes], sizes)
        return [t.reshaped(node, sizes)]
    before = t.shapes.normal(node.shape)
    t.shapes.equal(t.shapes.count(before), t.shapes.count(shape))
    t.shapes.settle("the shape %s cannot be reshaped to %s", before, shape)
    return [Stored(node.element, shape, t.store(node).buffer)]


LOWERINGS: dict[str, Lowering] = {
    "mhlo.minimum_broadcast_shapes": _minimum_shapes,
    "shape.broadcast": lambda op: _vectors(op, _broadcast_of(op, _shapes(op))),
    "shape.cstr_broadcastable": _require_broadcastable,
    "shape.cstr_eq": _require_equal,
    "shape.get_extent": _extent,
    "shape.is_broadcastable": _are_broadcastable,
    "shape.num_elements": _count,
    "shape.rank": _rank,
    "shape.shape_eq": _are_equal,
    "shape.shape_of": lambda op: _vectors(op, op.t.shapes.normal(op.operands[0].shape)),
    "shape.to_extent_tensor": _cast,
    "tensor.reshape": _reshape,
}
