"""TensorFlow's ops that make, reshape, slice and gather tensors."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.flow import choose
from workers.compiler.frontend.graph.nodes import Counter, HostSize, Node, Splat
from workers.compiler.frontend.ops.movement import joined, one_shape, sliced, transposed
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.frontend.ops.tensorflow.checks import axis_within, checked, constants, expect, one_axis
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, all_of, product


def shape_operand(op: TensorOp, position: int) -> list[Int]:
    sizes = op.t.integers(op.operands[position])
    op.t.check(f"{op.name}: the shape %s has a negative size", [size >= 0 for size in sizes], sizes)
    return sizes


def _transpose(op: TensorOp) -> list[Node]:
    rank = len(op.t.sizes(op.operands[0]))
    permutation = [axis_within(op, axis, rank) for axis in constants(op, 1, "permutation")]
    expect(op, sorted(permutation) == list(range(rank)), "takes each dimension once")
    return [transposed(op.t, op.operands[0], permutation)]


def _expanded(op: TensorOp, node: Node, axis: int) -> Node:
    sizes = op.t.sizes(node)
    return op.t.rearranged(
        node, [*sizes[:axis], Int(1), *sizes[axis:]], [at + (at >= axis) for at in range(len(sizes))]
    )


def _expand_dims(op: TensorOp) -> list[Node]:
    return [_expanded(op, op.operands[0], one_axis(op, 1, len(op.t.sizes(op.operands[0])) + 1))]


def _squeeze(op: TensorOp) -> list[Node]:
    t, sizes = op.t, op.t.sizes(op.operands[0])
    axes = {axis_within(op, axis, len(sizes)) for axis in op.integers("squeeze_dims")}
    if not axes and not all(size.is_known for size in sizes):
        raise op.error("has a result whose rank depends on its dynamic sizes", "Give `squeeze_dims`.")
    for axis in axes:
        t.same(sizes[axis], Int(1))
    t.check(f"{op.name}: a size of %s that is to go is not 1", [], sizes)
    kept = [size for at, size in enumerate(sizes) if (at not in axes if axes else size.size != 1)]
    return [t.reshaped(op.operands[0], kept)]


def _reshape(op: TensorOp) -> list[Node]:
    """One size may be -1, for whatever is left."""
    t, node = op.t, op.operands[0]
    asked, count = t.integers(op.operands[1]), Int(t.shapes.count(node.shape))
    are_open = [t.host_values.is_negative(size) for size in asked]
    rest = product(is_open.select(1, size) for is_open, size in zip(are_open, asked, strict=True))
    has_one = sum((is_open.select(1, 0) for is_open in are_open), Int(0)) <= 1
    t.check(
        f"{op.name}: the shape %s has a negative size other than one -1",
        [has_one, *(size >= -1 for size in asked)],
        asked,
    )
    return [
        t.reshaped(
            node,
            [is_open.select(count // rest.at_least(1), size) for is_open, size in zip(are_open, asked, strict=True)],
        )
    ]


def _shape(op: TensorOp) -> list[Node]:
    t, element = op.t, ELEMENTS[op.results[0].element].signless
    parts = [
        t.rearranged(HostSize(element, (), t.host_values.length(size)), [Int(1)], [])
        for size in t.sizes(op.operands[0])
    ]
    return [joined(t, parts, 0, op.name) if parts else Splat(element, (0,), "0")]


def _fill(op: TensorOp) -> list[Node]:
    expect(op, op.operands[1].shape == (), "fills with a scalar")
    return [op.t.rearranged(op.operands[1], shape_operand(op, 0), [])]


def _concat(op: TensorOp) -> list[Node]:
    return [joined(op.t, op.operands[:-1], one_axis(op, -1, len(op.t.sizes(op.operands[0]))), op.name)]


def _pack(op: TensorOp) -> list[Node]:
    axis = axis_within(op, op.value("axis", 0), len(one_shape(op, op.operands)) + 1)
    return [joined(op.t, [_expanded(op, node, axis) for node in op.operands], axis, op.name)]


def _one_hot(op: TensorOp) -> list[Node]:
    t, (indices, on, off) = op.t, (op.t.inlined(op.operands[at], 8) for at in (0, 2, 3))
    expect(op, all(node.shape == () for node in op.operands[1:]), "takes a scalar depth and scalar values")
    sizes, (depth,) = t.sizes(indices), shape_operand(op, 1)
    axis = axis_within(op, op.value("axis", -1), len(sizes) + 1)

    def at(index: Index) -> Value:
        is_hot = t.read_index(indices, op.elements[0], [*index[:axis], *index[axis + 1 :]]).equals(index[axis])
        return is_hot.pick(t.read(on), t.read(off))

    return [t.indexed(on.element, [*sizes[:axis], depth, *sizes[axis:]], [indices, on, off], at)]


def _range(op: TensorOp) -> list[Node]:
    t, element = op.t, op.elements[0]
    expect(op, all(node.shape == () for node in op.operands), "takes scalars")
    if ELEMENTS[element].kind == "i":
        start, limit, delta = (t.integers(node)[0] for node in op.operands)
        distance = (delta < 0).select(start - limit, limit - start)
        count = (~delta.equals(0) & (distance >= 0)).select(
            distance.divided_up(delta.at_least(0 - delta).at_least(1)), -1
        )
        if count.is_known and 0 <= count.size <= 64 and start.is_known and delta.is_known:
            parts = [Splat(element, (1,), str(start.size + step * delta.size)) for step in range(count.size)]
            return [joined(t, parts, 0, op.name) if parts else Splat(element, (0,), "0")]
    else:

        def length(start: Scalar, limit: Scalar, delta: Scalar) -> Scalar:
            steps = (limit.widened() - start.widened()) / delta.widened()
            return ((steps >= 0) & delta.differs(0)).select(steps.apply("ceil").convert("i64"), -1)

        (count,) = t.integers(t.mapped("range's length", length, [element] * 3, *op.operands))
    t.check(f"{op.name}: its delta is 0, or leads away from its limit", [count >= 0])
    steps = t.narrowed(Counter("index", t.shape([count]), 0), "i64")
    first, _, step = op.operands
    return [
        t.mapped("range", lambda at, x, by: x + at.convert(element) * by, ["i64", element, element], steps, first, step)
    ]


def _slice(op: TensorOp) -> list[Node]:
    t, sizes = op.t, op.t.sizes(op.operands[0])
    starts, asked = map(t.integers, op.operands[1:])
    expect(op, len(starts) == len(asked) == len(sizes), "takes a start and a size for each dimension")
    lengths = [
        want.equals(-1).select(size - start, want) for start, want, size in zip(starts, asked, sizes, strict=True)
    ]
    fits = [
        (start >= 0) & (length >= 0) & (length <= size - start)
        for start, length, size in zip(starts, lengths, sizes, strict=True)
    ]
    t.check(f"{op.name}: a slice of %s from %s is not within the shape %s", fits, asked, starts, sizes)
    return [sliced(t, op.operands[0], starts, lengths)]


def _strided_slice(op: TensorOp) -> list[Node]:
    """As Python's subscripts, which its masks spell."""
    t, sizes, strides = op.t, op.t.sizes(op.operands[0]), constants(op, 3, "strides")
    begins, ends = map(t.integers, op.operands[1:3])

    def has(mask: str, entry: int) -> bool:
        return bool(op.value(f"{mask}_mask", 0) >> entry & 1)

    ellipses = [entry for entry in range(len(strides)) if has("ellipsis", entry)]
    named = [entry for entry in range(len(strides)) if entry not in ellipses and not has("new_axis", entry)]
    expect(
        op,
        len(begins) == len(ends) == len(strides) and len(ellipses) <= 1,
        "takes vectors of one length, and one ellipsis",
    )
    expect(
        op,
        len(named) <= len(sizes) and all(strides[entry] for entry in named),
        "takes a stride other than 0 for a dimension",
    )
    ranges: list[tuple[Int, Int, Int]] = []
    result: list[Int] = []
    for entry in (*range(len(strides)), *([] if ellipses else [None])):
        if entry is None or entry in ellipses:
            whole = sizes[len(ranges) : len(ranges) + len(sizes) - len(named)]
            ranges, result = ranges + [(Int(0), size, Int(1)) for size in whole], result + whole
        elif entry not in named:
            result.append(Int(1))
        elif has("shrink_axis", entry):
            size, place = sizes[len(ranges)], Int(0) if has("begin", entry) else begins[entry]
            place = (place < 0).select(place + size, place)
            t.check(f"{op.name}: an index among %s is not within the shape %s", [place.is_within(size)], begins, sizes)
            ranges.append((place, Int(1), Int(1)))
        else:
            bounds = [None if has(mask, entry) else given[entry] for mask, given in (("begin", begins), ("end", ends))]
            ranges.append(_python_range(sizes[len(ranges)], bounds, strides[entry]))
            result.append(ranges[-1][1])
    starts, lengths, steps = ([each[part] for each in ranges] for part in range(3))
    return [t.reshaped(sliced(t, op.operands[0], starts, lengths, steps), result)]


def _python_range(size: Int, bounds: Sequence[Int | None], step: int) -> tuple[Int, Int, Int]:
    """Its start, length and step."""
    low, high = (Int(0), size) if step > 0 else (Int(-1), size - 1)
    start, stop = (
        default if bound is None else (bound < 0).select(bound + size, bound).clamped(low, high)
        for bound, default in zip(bounds, (low, high) if step > 0 else (high, low), strict=True)
    )
    if all(bound is None for bound in bounds) and abs(step) == 1:
        return start, size, Int(step)
    return start, (stop - start if step > 0 else start - stop).at_least(0).divided_up(abs(step)), Int(step)


def _zero_unless(op: TensorOp, is_inside: Bit, node: Node, index: Index) -> Value:
    """As on TensorFlow's GPU, where its CPU would raise an error."""
    return choose(
        is_inside, [node.element], lambda: [op.t.read(node, index)], lambda: [op.t.number(0, op.elements[0])]
    )[0]


def _gather(op: TensorOp) -> list[Node]:
    t, (node, indices) = op.t, map(op.t.inlined, op.operands[:2])
    sizes, points = t.sizes(node), t.sizes(indices)
    axis, batch = (
        one_axis(op, 2, len(sizes)) if op.operands[2:] else axis_within(op, 0, len(sizes)),
        op.value("batch_dims", 0),
    )
    batch += len(points) * (batch < 0)
    expect(op, 0 <= batch <= min(axis, len(points)), "takes `batch_dims` up to its axis")
    for pair in zip(sizes[:batch], points, strict=False):
        t.same(*pair)
    t.check(f"{op.name}: the shapes %s and %s differ in their batch dimensions", [], sizes, points)
    end = axis + len(points) - batch

    def at(index: Index) -> Value:
        place = t.read_index(indices, op.elements[1], [*index[:batch], *index[axis:end]])
        return _zero_unless(op, place.is_within(sizes[axis]), node, [*index[:axis], place, *index[end:]])

    return [t.indexed(node.element, [*sizes[:axis], *points[batch:], *sizes[axis + 1 :]], [node, indices], at)]


def index_depth(op: TensorOp, indices: Node, rank: int) -> int:
    sizes = op.t.sizes(indices)
    is_usable = bool(sizes) and sizes[-1].is_known and sizes[-1].size <= rank
    expect(op, is_usable, "takes indices whose last size is static, and at most the tensor's rank")
    return int(sizes[-1].size)


def _gather_nd(op: TensorOp) -> list[Node]:
    t, (node, indices) = op.t, (op.t.inlined(each, 8) for each in op.operands)
    sizes, points = t.sizes(node), t.sizes(indices)[:-1]
    depth = index_depth(op, indices, len(sizes))

    def at(index: Index) -> Value:
        places = [
            t.read_index(indices, op.elements[1], [*index[: len(points)], Int(number)]) for number in range(depth)
        ]
        return _zero_unless(op, all_of(map(Int.is_within, places, sizes)), node, [*places, *index[len(points) :]])

    return [t.indexed(node.element, [*points, *sizes[depth:]], [node, indices], at)]


LOWERINGS: dict[str, Lowering] = {
    "BroadcastTo": checked(lambda op: [op.t.broadcast(op.operands[0], shape_operand(op, 1))], "TI:T"),
    "ConcatV2": checked(_concat, "T*I:T"),
    "ExpandDims": checked(_expand_dims, "TI:T"),
    "Fill": checked(_fill, "IT:T"),
    "Gather": checked(_gather, "TI:T"),
    "GatherNd": checked(_gather_nd, "TI:T"),
    "GatherV2": checked(_gather, "TII:T"),
    "OneHot": checked(_one_hot, "IITT:T"),
    "Pack": checked(_pack, "T*:T"),
    "Range": checked(_range, "TTT:T", "if"),
    "Reshape": checked(_reshape, "TI:T"),
    "Shape": checked(_shape, "T:I"),
    "Slice": checked(_slice, "TII:T"),
    "Squeeze": checked(_squeeze, "T:T"),
    "StridedSlice": checked(_strided_slice, "TIII:T"),
    "Transpose": checked(_transpose, "TI:T"),
}
