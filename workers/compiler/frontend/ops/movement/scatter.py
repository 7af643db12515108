"""Lowers `scatter` as a gather: each element of the result searches for its updates, and applies them in order.

So repeated indices need no atomics, any combiner and any type work, and every run on every target gives the same bits.

The start indices decide where an update goes along some of the operand's dimensions, the *keyed* ones. An update's
coordinates along those, flattened, are its *key*. Along any other dimension, an update keeps its own coordinate. The
updates that differ only along those others share a key, and form one *slot*. So the kernel is

    for each index of the result:
        value = operand[index]
        for each slot whose key is that of index:      # By a linear search, or a binary one over sorted keys.
            value = combine(value, updates[slot, index])
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TypeAlias

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Combine, Values, binary_search, for_loop, if_else
from workers.compiler.frontend.graph.nodes import Iota, Node
from workers.compiler.frontend.ops.movement.gather import StartIndices
from workers.compiler.frontend.ops.movement.sort import sorted_by
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.integers import Bit, Index, Int, all_of, flatten, product, unflatten

# Up to this many slots are searched linearly. More, or a dynamic number of them, are sorted by key first.
_MAX_LINEAR_SLOTS = 32
# The inputs share this much fused weight, and the updates as much again.
_TOTAL_WEIGHT = 16
# Applies one slot's update to some values.
_Update: TypeAlias = Callable[[Int, Values], Values]
# Takes a key, some values and an `_Update`, and applies it to them for each slot that has the key.
_Search: TypeAlias = Callable[[Int, Values, _Update], Values]


@dataclass(frozen=True)
class ScatterDimensions:
    """The dimension numbers of a scatter, under the names that StableHLO's bindings give them."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scattered_dims_to_operand_dims: Sequence[int]
    input_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


def scatter(op: TensorOp) -> list[Node]:
    graph, count, function = op.graph, len(op.results), op.scalar_function()
    numbers = op.dimension_numbers("Scatter", "scatter_dimension_numbers")
    dims = ScatterDimensions(*(getattr(numbers, each.name) for each in fields(ScatterDimensions)))
    # The operands are `count` inputs, the indices and `count` updates. The combiner may work in wider types.
    inputs, updates = (
        list(map(graph.converted, op.operands[first:], op.elements[first:], op.argument_elements()[:count]))
        for first in (0, count + 1)
    )
    starts = StartIndices(graph, op.operands[count], op.elements[count], numbers.index_vector_dim)
    return scattered(op, inputs, starts, updates, dims, lambda old, new: function(*old, *new))


def scattered(
    op: TensorOp,
    inputs: Sequence[Node],
    starts: StartIndices,
    updates: Sequence[Node],
    dims: ScatterDimensions,
    combine: Combine,
) -> list[Node]:
    """Check the shapes and emit the kernels of a scatter. `combine` takes the old values, and then the update's."""
    graph, elements = op.graph, [node.element for node in inputs]
    sizes, update_sizes = op.common_sizes(inputs), op.common_sizes(updates)
    inputs, updates = (
        [graph.fusible(node, _TOTAL_WEIGHT // len(inputs)) for node in nodes] for nodes in (inputs, updates)
    )
    batching = starts.pair_batching(dims.input_batching_dims, dims.scatter_indices_batching_dims)
    # This maps each dimension of the inputs that a window spans to the dimension of the updates that runs along it.
    spanned = [dim for dim in range(len(sizes)) if dim not in (*dims.inserted_window_dims, *batching)]
    window_dims = dict(zip(spanned, dims.update_window_dims, strict=True))
    # The updates' other dimensions choose an index vector.
    point_dims = [dim for dim in range(len(update_sizes)) if dim not in dims.update_window_dims]
    for dim, size in zip(point_dims, starts.batch_sizes, strict=True):
        graph.require_equal(update_sizes[dim], size)
    for dim, batch_dim in batching.items():
        graph.require_equal(sizes[dim], starts.batch_sizes[batch_dim])
    graph.require_equal(starts.vector_length, Int(len(dims.scattered_dims_to_operand_dims)))
    fits = [update_sizes[update_dim] <= sizes[dim] for dim, update_dim in window_dims.items()]
    message = f"{op.name}: updates of shape %s and indices of shape %s do not suit %s"
    graph.check(message, fits, update_sizes, starts.sizes, sizes)

    keyed = sorted({*dims.scattered_dims_to_operand_dims, *batching})
    # The windows' dimensions come last, so that overlapping windows are applied in the order of their indices.
    slot_dims = [*point_dims, *(window_dims[dim] for dim in keyed if dim in window_dims)]
    keyed_sizes, slot_sizes = [sizes[dim] for dim in keyed], [update_sizes[dim] for dim in slot_dims]
    slot_count = product(slot_sizes)
    window = [update_sizes[window_dims[dim]] if dim in window_dims else Int(1) for dim in range(len(sizes))]

    def coordinates_of(slot: Int) -> dict[int, Int]:
        return dict(zip(slot_dims, unflatten(slot, slot_sizes), strict=True))

    def key_of(slot: Int) -> Int:
        """A window that is even partly out of bounds gets the key -1. XLA skips those, and JAX relies on it."""
        index = coordinates_of(slot)
        point = [index[dim] for dim in point_dims]
        target = {
            dim: index[window_dims[dim]] if dim in window_dims else point[batching[dim]] if dim in batching else Int(0)
            for dim in keyed
        }
        is_inside = Bit(True)
        for component, dim in enumerate(dims.scattered_dims_to_operand_dims):
            start = starts.read(point, component)
            is_inside &= start.is_within(sizes[dim] - window[dim] + 1)
            target[dim] += start
        return is_inside.select(flatten(list(target.values()), keyed_sizes), -1)

    if slot_count.known is not None and slot_count.known <= _MAX_LINEAR_SLOTS:
        search = _linear_search(elements, slot_count, key_of)
    else:
        search = _sorted_search(graph, slot_count, key_of)

    def updated(index: Index) -> Values:
        def update(slot: Int, values: Values) -> Values:
            source = {update_dim: index[dim] for dim, update_dim in window_dims.items()} | coordinates_of(slot)
            return combine(values, graph.read_all(updates, [source[dim] for dim in range(len(update_sizes))]))

        # Along a dimension that is not keyed, every window starts at 0, so no update reaches past its length.
        is_reached = all_of(index[dim] < window[dim] for dim in range(len(sizes)) if dim not in keyed)
        key, before = flatten([index[dim] for dim in keyed], keyed_sizes), graph.read_all(inputs, index)
        return if_else(is_reached, elements, lambda: search(key, before, update), lambda: before)

    return graph.compute(elements, sizes, updated)


def _linear_search(elements: Sequence[str], slot_count: Int, key_of: Callable[[Int], Int]) -> _Search:
    def search(key: Int, before: Values, update: _Update) -> Values:
        def step(slot: Int, values: Values) -> Values:
            return if_else(key_of(slot).equals(key), elements, lambda: update(slot, values), lambda: values)

        return for_loop(0, slot_count, 1, before, step)

    return search


def _sorted_search(graph: GraphBuilder, slot_count: Int, key_of: Callable[[Int], Int]) -> _Search:
    """Emit a stable sort of the slots by key now, and return a search that finds a key's range in it."""

    def precedes(left: Values, right: Values) -> Bit:
        return Int(left[0]) < Int(right[0])

    unsorted = graph.indexed("index", [slot_count], [], lambda index: key_of(index[0]).value)
    keys, slots = sorted_by(graph, [unsorted, Iota("index", graph.shape([slot_count]), 0)], 0, precedes)

    def search(key: Int, before: Values, update: _Update) -> Values:
        first = binary_search(0, slot_count, lambda rank: Int(graph.read(keys, [rank])) >= key)
        end = binary_search(first, slot_count, lambda rank: Int(graph.read(keys, [rank])) > key)
        return for_loop(first, end, 1, before, lambda rank, values: update(Int(graph.read(slots, [rank])), values))

    return search
