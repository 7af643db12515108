"""Ops that move elements: slices, pads, joins and gathers. Each is computed where it is read."""

import bisect
import functools
import itertools
from collections.abc import Sequence

from workers.compiler.frontend.graph.flow import choose
from workers.compiler.frontend.graph.host_values import Place
from workers.compiler.frontend.graph.nodes import Node, weight_of
from workers.compiler.frontend.graph.tensors import MAX_INLINED_WEIGHT, Tensors
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, all_of, product, replaced


def transposed(t: Tensors, node: Node, permutation: Sequence[int]) -> Node:
    sizes = t.sizes(node)
    return t.rearranged(node, [sizes[each] for each in permutation], list(map(permutation.index, range(len(sizes)))))


def sliced(t: Tensors, node: Node, starts: Index, sizes: Index, strides: Index | None = None) -> Node:
    """The caller has checked the bounds."""
    steps = strides or [Int(1)] * len(sizes)

    def index_in(index: Index) -> Index:
        return [place * step + start for place, step, start in zip(index, steps, starts, strict=True)]

    return t.moved(node, sizes, index_in, is_static=all(each.is_known for each in (*starts, *steps)))


def _slice(op: TensorOp) -> list[Node]:
    t, (node, *bounds) = op.t, op.operands
    given = [list(map(Int, op.integers(name))) for name in ("start_indices", "limit_indices", "strides")]
    (starts, limits, strides), sizes = [t.integers(each) for each in bounds] or given, t.sizes(node)
    fits = [
        (start >= 0) & (start <= limit) & (limit <= size) & (stride > 0)
        for start, limit, size, stride in zip(starts, limits, sizes, strides, strict=True)
    ]
    t.check(f"{op.name}: the slice from %s to %s is not within the shape %s", fits, starts, limits, sizes)
    lengths = [
        (limit - start).divided_up(step.at_least(1)) for start, limit, step in zip(starts, limits, strides, strict=True)
    ]
    return [sliced(t, node, starts, lengths, strides)]


def _clamped_starts(op: TensorOp, starts: Sequence[Node], sizes: Index, window: Index) -> list[Int]:
    return [
        op.t.read_index(start, op.elements[-1]).clamped(0, size - length)
        for start, size, length in zip(starts, sizes, window, strict=True)
    ]


def _check_window(op: TensorOp, window: Index, sizes: Index) -> None:
    fits = [(length >= 0) & (length <= size) for length, size in zip(window, sizes, strict=True)]
    op.t.check(f"{op.name}: a slice of shape %s does not fit in %s", fits, window, sizes)


def _dynamic_slice(op: TensorOp) -> list[Node]:
    t, node, starts = op.t, op.t.inlined(op.operands[0]), [op.t.inlined(each, 2) for each in op.operands[1:]]
    sizes, window = t.sizes(node), list(map(Int, op.integers("slice_sizes")))
    _check_window(op, window, sizes)

    def at(index: Index) -> Value:
        return t.read(node, list(map(Int.__add__, index, _clamped_starts(op, starts, sizes, window))))

    return [t.indexed(node.element, window, [node, *starts], at)]


def _dynamic_update_slice(op: TensorOp) -> list[Node]:
    t, (node, update), starts = (
        op.t,
        map(op.t.inlined, op.operands[:2]),
        [op.t.inlined(each, 2) for each in op.operands[2:]],
    )
    sizes, window = t.sizes(node), t.sizes(update)
    _check_window(op, window, sizes)

    def at(index: Index) -> Value:
        inner = list(map(Int.__sub__, index, _clamped_starts(op, starts, sizes, window)))
        is_inside = all_of(map(Int.is_within, inner, window))
        return choose(is_inside, [node.element], lambda: [t.read(update, inner)], lambda: [t.read(node, index)])[0]

    return [t.indexed(node.element, sizes, [node, update, *starts], at)]


def _reverse(op: TensorOp) -> list[Node]:
    sizes, flipped = op.t.sizes(op.operands[0]), op.integers("dimensions")

    def index_in(index: Index) -> Index:
        return [sizes[at] - 1 - place if at in flipped else place for at, place in enumerate(index)]

    return [op.t.moved(op.operands[0], sizes, index_in, is_static=all(size.is_known for size in sizes))]


def dilated_size(size: Int, step: Int) -> Int:
    return size if step.is_exactly(1) else ((size - 1) * step + 1).at_least(0)


def undilated(place: Int, size: Int, step: Int) -> tuple[Bit, Int]:
    """Whether a place, among elements that lie `step` apart, has an element, and which."""
    return place.is_within(dilated_size(size, step)) & (place % step).equals(0), place // step


def _pad(op: TensorOp) -> list[Node]:
    t, (node, filler) = op.t, map(op.t.inlined, op.operands[:2])
    given = [
        list(map(Int, op.integers(name))) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
    ]
    (lows, highs, gaps), sizes = [t.integers(each) for each in op.operands[2:]] or given, t.sizes(node)
    steps = [gap + 1 for gap in gaps]
    padded = [
        dilated_size(size, step) + low + high for size, step, low, high in zip(sizes, steps, lows, highs, strict=True)
    ]
    t.check(f"{op.name}: padding %s gives %s", [each >= 0 for each in (*padded, *gaps)], sizes, padded)

    def at(index: Index) -> Value:
        found = list(map(undilated, map(Int.__sub__, index, lows), sizes, steps))
        inner, is_inside = [place for _, place in found], all_of(is_there for is_there, _ in found)
        return choose(is_inside, [node.element], lambda: [t.read(node, inner)], lambda: [t.read(filler)])[0]

    return [t.indexed(node.element, padded, [node, filler], at)]


def joined(t: Tensors, parts: Sequence[Node], dimension: int, name: str) -> Node:
    sizes = t.sizes(parts[0])
    for part in parts[1:]:
        own = t.sizes(part)
        for at in range(min(len(sizes), len(own))):
            if at != dimension:
                t.same(sizes[at], own[at])
        t.check(f"{name}: the shapes %s and %s cannot be joined", [Bit(len(own) == len(sizes))], sizes, own)
    # A kernel takes only so many buffers, so many parts are joined in groups.
    most = max(2 * MAX_INLINED_WEIGHT // max(weight_of(part, as_stored=True) for part in parts), 2)
    if all(map(t.host_values.is_on_host, parts)) and len(parts) <= 64:
        return _joined(t, parts, dimension)
    while len(parts) > most:
        groups = (parts[start : start + most] for start in range(0, len(parts), most))
        parts = [t.store(_joined(t, _shared_out(t, group), dimension)) for group in groups]
    return _joined(t, _shared_out(t, parts), dimension)


def _shared_out(t: Tensors, parts: Sequence[Node]) -> list[Node]:
    return [t.inlined(part, 2 * MAX_INLINED_WEIGHT // len(parts)) for part in parts]


def _joined(t: Tensors, parts: Sequence[Node], dimension: int) -> Node:
    lengths = [t.sizes(part)[dimension] for part in parts]

    def at(index: Index) -> Value:
        # Added up here, so that the kernel is given each length and not each sum too.
        starts = list(itertools.accumulate(lengths, initial=Int(0)))

        def among(low: int, high: int) -> Sequence[Value]:
            if (middle := (low + high) // 2) == low:
                return [t.read(parts[low], replaced(index, dimension, index[dimension] - starts[low]))]
            is_before = index[dimension] < starts[middle]
            return choose(is_before, [parts[0].element], lambda: among(low, middle), lambda: among(middle, high))

        return among(0, len(parts))[0]

    def origin_of(place: Place) -> tuple[Node, Place]:
        starts = list(itertools.accumulate((length.size for length in lengths), initial=0))
        number = bisect.bisect_right(starts, place[dimension]) - 1
        return parts[number], (*place[:dimension], place[dimension] - starts[number], *place[dimension + 1 :])

    sizes = replaced(t.sizes(parts[0]), dimension, sum(lengths[1:], lengths[0]))
    return t.indexed(parts[0].element, sizes, parts, at, origin_of if all(each.is_known for each in lengths) else None)


class Starts:
    """The indices of a gather or a scatter: a vector of starts for each point of a batch."""

    def __init__(self, t: Tensors, node: Node, element: str, vector_dimension: int) -> None:
        self._t, self._element, self._dimension = t, element, vector_dimension
        self.node = t.inlined(node, 8)
        self.sizes = sizes = t.sizes(node)
        self._has_vectors = vector_dimension < len(sizes)
        self.length = sizes[vector_dimension] if self._has_vectors else Int(1)
        self.batch = [*sizes[:vector_dimension], *sizes[vector_dimension + 1 :]]

    def place_in_batch(self, dimension: int) -> int:
        return dimension - (dimension > self._dimension)

    def read(self, point: Index, number: int) -> Int:
        index = [*point[: self._dimension], *[Int(number)] * self._has_vectors, *point[self._dimension :]]
        return self._t.read_index(self.node, self._element, index)


def _gather(op: TensorOp) -> list[Node]:
    t, numbers, node = op.t, op.numbers("Gather", "dimension_numbers"), op.t.inlined(op.operands[0])
    starts, sizes = Starts(t, op.operands[1], op.elements[1], numbers.index_vector_dim), t.sizes(node)
    window = t.integers(op.operands[2]) if op.operands[2:] else list(map(Int, op.integers("slice_sizes")))
    paired = dict(
        zip(numbers.operand_batching_dims, map(starts.place_in_batch, numbers.start_indices_batching_dims), strict=True)
    )
    for dimension, place in paired.items():
        t.same(sizes[dimension], starts.batch[place])
    t.same(starts.length, Int(len(numbers.start_index_map)))
    t.check(f"{op.name}: indices of shape %s do not suit %s", [], starts.sizes, sizes)
    _check_window(op, window, sizes)
    kept = [at for at in range(len(sizes)) if at not in (*numbers.collapsed_slice_dims, *paired)]
    offsets = dict(zip(kept, numbers.offset_dims, strict=True))
    batch, lengths = iter(starts.batch), iter(window[at] for at in kept)
    result = [next(lengths if at in numbers.offset_dims else batch) for at in range(len(kept) + len(starts.batch))]

    def fetch(index: Index) -> list[Value]:
        point = [place for at, place in enumerate(index) if at not in numbers.offset_dims]
        inner = [
            index[offsets[at]] if at in offsets else point[paired[at]] if at in paired else Int(0)
            for at in range(len(sizes))
        ]
        for number, at in enumerate(numbers.start_index_map):
            inner[at] += starts.read(point, number).clamped(0, sizes[at] - window[at].at_least(1))
        return [t.read(node, inner)]

    def at(index: Index) -> Value:
        # A collapsed dimension may be empty while the result is not.
        has_elements = product(sizes[at] for at in numbers.collapsed_slice_dims) > 0
        return choose(has_elements, [node.element], lambda: fetch(index), lambda: [t.number(0, op.elements[0])])[0]

    return [t.indexed(node.element, result, [node, starts.node], at)]


def _bitcast(op: TensorOp) -> list[Node]:
    """Between widths. The narrow elements of a wide one lie along the last dimension, lowest first."""
    t, node, element = op.t, op.t.inlined(op.operands[0], 2), ELEMENTS[op.results[0].element].signless
    have, want, sizes = ELEMENTS[node.element], ELEMENTS[element], t.sizes(node)
    if "b" in (have.kind, want.kind):
        raise op.error("changes the width of booleans", "Convert them to integers first.")
    narrow, wide = sorted((have.bits, want.bits))

    def bits_at(index: Index) -> Value:
        return front.resize(front.value("arith.bitcast", [t.read(node, index)], f"i{have.bits}"), f"i{wide}")

    def shifted(name: str, bits: Value, place: Int) -> Value:
        return front.value(name, [bits, front.resize((place * narrow).value, f"i{wide}")])

    def at(index: Index) -> Value:
        if have.bits == wide:
            bits = front.resize(shifted("arith.shrui", bits_at(index[:-1]), index[-1]), f"i{narrow}")
        else:
            bits = bits_at([*index, Int(0)])
            for place in map(Int, range(1, wide // narrow)):
                bits = front.value("arith.ori", [bits, shifted("arith.shli", bits_at([*index, place]), place)])
        return front.value("arith.bitcast", [bits], element)

    element_at = functools.partial(_complex_bitcast, t, node) if have.kind == "c" else at
    if have.bits == wide:
        return [t.indexed(element, [*sizes, Int(wide // narrow)], [node], element_at)]
    t.same(sizes[-1], Int(wide // narrow))
    t.check(f"{op.name}: the last size of %s is not {wide // narrow}", [], sizes)
    return [t.indexed(element, sizes[:-1], [node] * (wide // narrow), element_at)]


def _complex_bitcast(t: Tensors, node: Node, index: Index) -> Value:
    """An element of the other complex type. Each part of a `complex<f64>` has the bits of one `complex<f32>`."""

    def split(z: Scalar, is_real: Scalar) -> Scalar:
        bits = is_real.select(z.real, z.imag).apply("bitcast_convert", to="ui64")
        halves = bits, bits.apply("shift_right_logical", 32)
        real, imaginary = (each.convert("ui32").apply("bitcast_convert", to="f32") for each in halves)
        return real.with_imaginary(imaginary)

    def packed(z: Scalar) -> Scalar:
        low, high = (each.apply("bitcast_convert", to="ui32").convert("ui64") for each in (z.real, z.imag))
        return (low | high.apply("shift_left", 32)).apply("bitcast_convert", to="f64")

    if node.element == "complex<f64>":
        return t.scalar("split", split, [node.element, "i1"], t.read(node, index[:-1]), index[-1].equals(0).value)
    parts = [t.read(node, [*index, Int(place)]) for place in (0, 1)]
    return t.scalar("packed", lambda x, y: packed(x).with_imaginary(packed(y)), [node.element] * 2, *parts)


def _map(op: TensorOp) -> list[Node]:
    t, nodes, function = op.t, [op.t.inlined(each, 4) for each in op.operands], op.function()
    sizes = one_shape(op, nodes)
    return t.compute(
        [ELEMENTS[op.results[0].element].signless], sizes, lambda index: function(*t.read_all(nodes, index))
    )


def one_shape(op: TensorOp, nodes: Sequence[Node]) -> list[Int]:
    for node in nodes[1:]:
        sizes, own = op.t.sizes(nodes[0]), op.t.sizes(node)
        for pair in zip(sizes, own, strict=False):
            op.t.same(*pair)
        op.t.check(f"{op.name}: the shapes %s and %s do not match", [Bit(len(sizes) == len(own))], sizes, own)
    return op.t.sizes(nodes[0])


LOWERINGS: dict[str, Lowering] = {
    "bitcast_convert": _bitcast,
    "concatenate": lambda op: [joined(op.t, op.operands, op.value("dimension"), op.name)],
    "dynamic_gather": _gather,
    "dynamic_pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "map": _map,
    "pad": _pad,
    "real_dynamic_slice": _slice,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": lambda op: [transposed(op.t, op.operands[0], op.integers("permutation"))],
}
