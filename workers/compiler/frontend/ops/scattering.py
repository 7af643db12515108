"""Scatters, turned around: each element of the result looks for its updates, and applies them in order.

So repeated indices need no atomics, any body and any type work, and every run on every target gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.flow import Values, choose, first_where, fold
from workers.compiler.frontend.graph.nodes import Counter, Node
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.movement import Starts, one_shape
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.frontend.ops.sorting import sorted_by
from workers.compiler.ir.integers import Bit, Index, Int, all_of, flatten, product, unflatten

# Up to this many places are searched one by one. More are sorted first.
_FEW_PLACES = 32


@dataclass(frozen=True)
class Layout:
    """As StableHLO's dimension numbers have it."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scattered_dims_to_operand_dims: Sequence[int]
    input_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


def scattered(
    op: TensorOp,
    inputs: Sequence[Node],
    starts: Starts,
    updates: Sequence[Node],
    layout: Layout,
    combine: Callable[[Values, Values], Values],
) -> list[Node]:
    t, elements = op.t, [node.element for node in inputs]
    sizes, update_sizes = one_shape(op, inputs), one_shape(op, updates)
    inputs, updates = ([t.inlined(node, 16 // len(inputs)) for node in nodes] for nodes in (inputs, updates))
    paired = dict(
        zip(layout.input_batching_dims, map(starts.place_in_batch, layout.scatter_indices_batching_dims), strict=True)
    )
    # From a dimension of the inputs to the one of the updates that runs along it.
    spanned = [at for at in range(len(sizes)) if at not in (*layout.inserted_window_dims, *paired)]
    along = dict(zip(spanned, layout.update_window_dims, strict=True))
    points = [at for at in range(len(update_sizes)) if at not in layout.update_window_dims]
    for at, size in zip(points, starts.batch, strict=True):
        t.same(update_sizes[at], size)
    for at, place in paired.items():
        t.same(sizes[at], starts.batch[place])
    t.same(starts.length, Int(len(layout.scattered_dims_to_operand_dims)))
    fits = [update_sizes[own] <= sizes[at] for at, own in along.items()]
    message = f"{op.name}: updates of shape %s and indices of shape %s do not suit %s"
    t.check(message, fits, update_sizes, starts.sizes, sizes)

    # The indices decide where an update goes along the `keyed` dimensions. A place is an index into the rest, with
    # the windows' own dimensions last, so that overlapping windows are applied in the order of their indices.
    keyed = sorted({*layout.scattered_dims_to_operand_dims, *paired})
    placing = [*points, *(along[at] for at in keyed if at in along)]
    keyed_sizes, place_sizes = [sizes[at] for at in keyed], [update_sizes[at] for at in placing]
    count = product(place_sizes)
    window = [update_sizes[along[at]] if at in along else Int(1) for at in range(len(sizes))]

    def index_of(place: Int) -> dict[int, Int]:
        return dict(zip(placing, unflatten(place, place_sizes), strict=True))

    def key_of(place: Int) -> Int:
        """-1 for all of a window that is even partly out of bounds. XLA skips those, and JAX relies on it."""
        index = index_of(place)
        point = [index[at] for at in points]
        target = {
            at: index[along[at]] if at in along else point[paired[at]] if at in paired else Int(0) for at in keyed
        }
        is_inside = Bit(True)
        for number, at in enumerate(layout.scattered_dims_to_operand_dims):
            start = starts.read(point, number)
            is_inside &= start.is_within(sizes[at] - window[at] + 1)
            target[at] += start
        return is_inside.select(flatten(list(target.values()), keyed_sizes), -1)

    search = (
        _one_by_one(elements, count, key_of)
        if count.is_known and count.size <= _FEW_PLACES
        else _sorted(t, count, key_of)
    )

    def updated(index: Index) -> Values:
        def update(place: Int, so_far: Values) -> Values:
            own = {own: index[at] for at, own in along.items()} | index_of(place)
            return combine(so_far, t.read_all(updates, [own[at] for at in range(len(update_sizes))]))

        is_reached = all_of(index[at] < window[at] for at in range(len(sizes)) if at not in keyed)
        key, before = flatten([index[at] for at in keyed], keyed_sizes), t.read_all(inputs, index)
        return choose(is_reached, elements, lambda: search(key, before, update), lambda: before)

    return t.compute(elements, sizes, updated)


# Folds an update into some values for each place that has a key.
Search = Callable[[Int, Values, Callable[[Int, Values], Values]], Values]


def _one_by_one(elements: Sequence[str], count: Int, key_of: Callable[[Int], Int]) -> Search:
    def search(key: Int, before: Values, update: Callable[[Int, Values], Values]) -> Values:
        def consider(place: Int, so_far: Values) -> Values:
            return choose(key_of(place).equals(key), elements, lambda: update(place, so_far), lambda: so_far)

        return fold(0, count, 1, before, consider)

    return search


def _sorted(t: Tensors, count: Int, key_of: Callable[[Int], Int]) -> Search:
    def precedes(left: Values, right: Values) -> Bit:
        return Int(left[0]) < Int(right[0])

    unsorted = t.indexed("index", [count], [], lambda index: key_of(index[0]).value)
    keys, places = sorted_by(t, [unsorted, Counter("index", t.shape([count]), 0)], 0, precedes)

    def search(key: Int, before: Values, update: Callable[[Int, Values], Values]) -> Values:
        first = first_where(0, count, lambda at: Int(t.read(keys, [at])) >= key)
        end = first_where(first, count, lambda at: Int(t.read(keys, [at])) > key)
        return fold(first, end, 1, before, lambda at, so_far: update(Int(t.read(places, [at])), so_far))

    return search


def _scatter(op: TensorOp) -> list[Node]:
    t, count, function = op.t, len(op.results), op.function()
    numbers = op.numbers("Scatter", "scatter_dimension_numbers")
    layout = Layout(*(getattr(numbers, name) for name in Layout.__dataclass_fields__))
    inputs, updates = (
        list(map(t.converted, op.operands[start:], op.elements[start:], op.argument_elements()[:count]))
        for start in (0, count + 1)
    )
    starts = Starts(t, op.operands[count], op.elements[count], numbers.index_vector_dim)
    return scattered(op, inputs, starts, updates, layout, lambda old, new: function(*old, *new))


LOWERINGS: dict[str, Lowering] = {"scatter": _scatter}
