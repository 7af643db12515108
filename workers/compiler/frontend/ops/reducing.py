"""Reductions over whole dimensions and over windows."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.flow import Values, choose, fold
from workers.compiler.frontend.graph.nodes import Node, Stored, identity, leaves_of
from workers.compiler.frontend.graph.reduction import Reduction, is_split, reduce
from workers.compiler.frontend.graph.shapes import type_of
from workers.compiler.frontend.graph.tensors import MAX_INLINED_WEIGHT, Tensors
from workers.compiler.frontend.ops.movement import dilated_size, one_shape, undilated
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.frontend.ops.reducers import Combine, Reducer, reducer_of
from workers.compiler.fusion.row_reductions import Folded, RowFold, StoredFold
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Index, Int, all_of, flatten, product, replaced, unflatten

# Up to this length, a running total is one kernel in which each element sums all before it.
_SHORT_SCAN = 256


def reduced(
    t: Tensors, nodes: Sequence[Node], dimensions: Collection[int], initial: Sequence[Node], reducer: Reducer
) -> list[Node]:
    """Neighbouring dimensions that are both kept or both reduced count as one."""
    sources = [t.inlined(node, 2 * MAX_INLINED_WEIGHT // len(nodes)) for node in nodes]
    sizes = t.sizes(nodes[0])
    gone, kept = ([size for at, size in enumerate(sizes) if (at in dimensions) == side] for side in (True, False))
    last = max((at for at, size in enumerate(sizes) if not size.is_exactly(1)), default=0)
    is_along_rows = last in dimensions
    # Down columns, the lanes take neighbouring results, so the longer their loop the better.
    merged = len(sizes) - 1 - max(dimensions, default=-1)
    is_merged = merged > 1 and all(map(functools.partial(_is_read_in_order, t), sources))
    loops = [*kept[:-merged], product(kept[-merged:])] if is_merged else kept

    def term(index: Index, number: Int) -> Values:
        outer = iter([*index[:-1], *unflatten(index[-1], kept[-merged:])] if is_merged else index)
        inner = iter(unflatten(number, gone))
        return t.read_all(sources, [next(inner if at in dimensions else outer) for at in range(len(sizes))])

    frame = [node.element for node in nodes], loops, product(gone), term, lambda _: [t.read(each) for each in initial]
    reduction = Reduction(*frame, reducer.combine, reducer.commutes, is_along_rows, is_down_columns=not is_along_rows)
    if is_merged:
        return [t.viewed(node, kept) for node in reduce(t, reduction)]
    is_of_rows = set(dimensions) == {last} and last == len(sizes) - 1
    if not (is_of_rows and reducer.commutes) or is_split(t, reduction).truth is True:
        return reduce(t, reduction)

    def emit() -> list[Value]:
        return [t.store(node).buffer for node in reduce(t, reduction)]

    row_fold, shape = RowFold(sources, initial, reducer.combine), t.shape(kept)
    t.row_folds.append(stored := StoredFold.of(row_fold, shape, emit))
    return [
        Folded(node.element, shape, buffer, fold=row_fold, number=number)
        for number, (node, buffer) in enumerate(zip(nodes, stored.buffers, strict=True))
    ]


def _is_read_in_order(t: Tensors, node: Node) -> bool:
    shape = t.shapes.normal(node.shape)
    return all(
        leaf.shape == ()
        or (isinstance(leaf, Stored) and (t.shapes.normal(leaf.shape), dims) == (shape, identity(shape)))
        for leaf, dims in leaves_of(node)
    )


def _operands(op: TensorOp) -> tuple[list[Node], list[Node], Reducer]:
    """The inputs in the types of the body, which may be wider; their initial values; and the body."""
    t, count = op.t, len(op.results)
    typed = list(map(t.converted, op.operands[: 2 * count], op.elements, op.argument_elements()))
    one_shape(op, typed[:count])
    return typed[:count], [t.inlined(each, 2) for each in typed[count:]], reducer_of(op, typed[:count], typed[count:])


def _reduce(op: TensorOp) -> list[Node]:
    nodes, initial, reducer = _operands(op)
    return reduced(op.t, nodes, op.integers("dimensions"), initial, reducer)


@dataclass(frozen=True)
class Axis:
    """How a window moves along one dimension."""

    size: Int
    window: Int
    stride: Int
    low: Int
    high: Int
    base_dilation: Int
    window_dilation: Int

    @property
    def positions(self) -> Int:
        padded = dilated_size(self.size, self.base_dilation) + self.low + self.high
        room = padded - dilated_size(self.window, self.window_dilation)
        return ((room >= 0) & (padded > 0)).select(room // self.stride.at_least(1) + 1, 0)

    @property
    def is_always_inside(self) -> bool:
        """Whether it is known that no window covers padding, or a hole between dilated elements."""
        return all(each.is_known and each.size <= 0 for each in (self.low, self.high, self.base_dilation - 1))

    def source(self, position: Int, offset: Int) -> tuple[Bit, Int]:
        """Whether that part of that window lies on an element, and on which."""
        place = position * self.stride + offset * self.window_dilation - self.low
        return (Bit(True), place) if self.is_always_inside else undilated(place, self.size, self.base_dilation)


def axes_of(op: TensorOp, sizes: Index, window: Index, padding: Index, *names: str) -> list[Axis]:
    """`names` are the attributes for the strides and the two dilations."""
    strides, *dilations = (map(Int, op.integers(name, [1] * len(sizes))) for name in names)
    padding = padding or list(map(Int, op.integers("padding", [0] * 2 * len(sizes))))
    return list(map(Axis, sizes, window, strides, padding[::2], padding[1::2], *dilations))


def located(axes: Sequence[Axis], positions: Index, offsets: Index) -> tuple[Bit, list[Int]]:
    found = list(map(Axis.source, axes, positions, offsets))
    return all_of(is_inside for is_inside, _ in found), [place for _, place in found]


def _window_axes(op: TensorOp, sizes: Index) -> list[Axis]:
    if op.has("window_dimensions") or not sizes:
        window = list(map(Int, op.integers("window_dimensions")))
        return axes_of(op, sizes, window, [], "window_strides", "base_dilations", "window_dilations")
    # JAX's form for symbolic shapes.
    window, strides, *dilations = map(op.t.integers, op.operands[-5:-1])
    lows, highs = (
        [Int(op.t.host_values.size(op.operands[-1], (at, side))) for at in range(len(sizes))] for side in (0, 1)
    )
    are_positive = [each > 0 for group in (strides, *dilations) for each in group]
    op.t.check("a window of shape %s has a stride or a dilation under 1", are_positive, window)
    return list(map(Axis, sizes, window, strides, lows, highs, *dilations))


def _reduce_window(op: TensorOp) -> list[Node]:
    t, (nodes, starts, reducer) = op.t, _operands(op)
    axes, elements = _window_axes(op, t.sizes(nodes[0])), [node.element for node in nodes]
    sizes, window = [axis.positions for axis in axes], [axis.window for axis in axes]
    sources = list(map(t.reread, nodes))

    def initial() -> Values:
        return [t.read(each) for each in starts]

    def term(index: Index, number: Int) -> Values:
        is_inside, inner = located(axes, index, unflatten(number, window))
        return [is_inside.value, *choose(is_inside, elements, lambda: t.read_all(sources, inner), initial)]

    def directly() -> list[Node]:
        if reducer.absorbs_initial or all(axis.is_always_inside for axis in axes):
            padded = elements, sizes, product(window), lambda *at: term(*at)[1:], lambda _: initial()
            return reduce(t, Reduction(*padded, reducer.combine, reducer.commutes))
        flagged = ["i1", *elements], sizes, product(window), term, lambda _: [Bit(True).value, *initial()]
        return reduce(t, Reduction(*flagged, _skipping_padding(reducer.combine), reducer.commutes))[1:]

    wide = [at for at, axis in enumerate(axes) if not axis.window.is_exactly(1)]
    if len(wide) != 1:
        return directly()
    is_scan, is_backward = _is_long_scan(axes, wide[0])
    types = [type_of(t.shape(sizes), element) for element in elements]
    results = host_flow.branch(
        t, is_scan, types, lambda: _scan(t, sources, wide[0], is_backward, initial, reducer.combine), directly
    )
    return host_flow.with_sizes(t, results, sizes)


def _skipping_padding(combine: Combine) -> Combine:
    """Leave padding out, as XLA does. Each side starts with a flag that tells whether it holds any element."""

    def combine_flagged(left: Values, right: Values) -> Values:
        has_left, has_right = Bit(left[0]), Bit(right[0])
        unless_right_is_empty = map(has_left.pick, combine(left[1:], right[1:]), right[1:])
        return [(has_left | has_right).value, *map(has_right.pick, unless_right_is_empty, left[1:])]

    return combine_flagged


def _is_long_scan(axes: Sequence[Axis], dimension: int) -> tuple[Bit, Bit]:
    """JAX writes a running total as a window as long as its dimension. Also tells whether it runs from the end."""
    axis = axes[dimension]
    is_plain = all_of(
        step.equals(1) for each in axes for step in (each.stride, each.base_dilation, each.window_dilation)
    )
    is_unpadded = all_of(side.equals(0) for each in axes if each is not axis for side in (each.low, each.high))
    spans = axis.window.equals(axis.size) & (axis.low + axis.high).equals(axis.size - 1) & (axis.size > _SHORT_SCAN)
    return is_plain & is_unpadded & spans & (axis.low.equals(0) | axis.high.equals(0)), axis.low.equals(0)


def _scan(
    t: Tensors, nodes: Sequence[Node], dimension: int, is_backward: Bit, initial: Callable[[], Values], combine: Combine
) -> list[Node]:
    """Each pass doubles how far back every element has summed."""
    sizes, elements = t.sizes(nodes[0]), [node.element for node in nodes]

    def double(distance: Int, state: Sequence[Node]) -> list[Node]:
        def at(index: Index) -> Values:
            own, place = t.read_all(state, index), index[dimension] + is_backward.select(distance, 0 - distance)

            def extended() -> Values:
                other = t.read_all(state, replaced(index, dimension, place))
                return combine(list(map(is_backward.pick, own, other)), list(map(is_backward.pick, other, own)))

            return choose(place.is_within(sizes[dimension]), elements, extended, lambda: own)

        return t.compute(elements, sizes, at)

    totals = host_flow.passes(t, nodes, (1, sizes[dimension], lambda distance: distance * 2), double)
    return t.compute(elements, sizes, lambda index: combine(initial(), t.read_all(totals, index)))


def _select_and_scatter(op: TensorOp) -> list[Node]:
    """Each window notes the element that it selects. Each element then takes from the windows that chose it."""
    t, select, scatter, element = op.t, op.function(0), op.function(1), op.argument_elements(1)[0]
    node = t.reread(op.operands[0])
    source, initial = (t.inlined(t.converted(op.operands[at], op.elements[at], element)) for at in (1, 2))
    sizes, counts = t.sizes(node), t.sizes(source)
    window = list(map(Int, op.integers("window_dimensions")))
    axes = axes_of(op, sizes, window, [], "window_strides", "", "")
    for axis, count in zip(axes, counts, strict=True):
        t.same(axis.positions, count)
    t.check(f"{op.name}: a source of shape %s does not have one element for each window of %s", [], counts, sizes)

    def selected(position: Index) -> Values:
        def consider(number: Int, best: Values) -> Values:
            def compared() -> Values:
                value = t.read(node, inner)
                stays = (Int(best[0]) >= 0) & Bit(select(best[1], value)[0])
                return list(map(stays.pick, best, [number.value, value]))

            is_inside, inner = located(axes, position, unflatten(number, window))
            return choose(is_inside, ["index", node.element], compared, lambda: best)

        return fold(0, product(window), 1, [Int(-1).value, t.number(0, op.elements[0])], consider)[:1]

    (choices,) = t.compute(["index"], counts, selected)

    def gathered(index: Index) -> Values:
        def add(step: Int, total: Values) -> Values:
            def if_chosen() -> Values:
                is_chosen = Int(t.read(choices, position)).equals(flatten(offsets, window))
                return [is_chosen.pick(scatter(total[0], t.read(source, position))[0], total[0])]

            offsets = unflatten(product(window) - 1 - step, window)
            found = [
                undilated(place + axis.low - offset, count, axis.stride)
                for place, axis, offset, count in zip(index, axes, offsets, counts, strict=True)
            ]
            position = [place for _, place in found]
            return choose(all_of(is_there for is_there, _ in found), [source.element], if_chosen, lambda: total)

        return fold(0, product(window), 1, [t.read(initial)], add)

    return t.compute([source.element], sizes, gathered)


LOWERINGS: dict[str, Lowering] = {
    "dynamic_reduce_window": _reduce_window,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
}
