"""Finds and chooses the order in which a tensor's dimensions lie in memory.

A buffer is always row-major, so a tensor with another layout is a lazy transpose of one. A convolution gives its result
with the features last, whatever the program asked for. The ops behind it then keep that order, and a network of them
transposes nothing until its end.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from workers.compiler.frontend.graph.buffers import view
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.nodes import (
    NO_DIMENSION,
    Elementwise,
    Indexed,
    Node,
    Stored,
    compose,
    identity,
)
from workers.compiler.frontend.graph.reading import post_order
from workers.compiler.ir.integers import Index, flatten

# A tensor's dimensions, from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]


def natural_order(graph: GraphBuilder, node: Node) -> Order:
    """Return the order in which computing a node would read its largest input front to back."""
    sizes = graph.sizes(node := graph.fuser.latest(node))

    def order_of(leaf: Node, dims: tuple[int, ...]) -> list[int]:
        inner: Order = tuple(range(len(dims)))
        # A slice, a pad or a concatenation keeps the order of its source.
        if isinstance(leaf, Indexed) and leaf.sources and identity(leaf.sources[0].shape) == inner:
            inner = natural_order(graph, leaf.sources[0])
        leaf_sizes = graph.sizes(leaf)
        return [dims[at] for at in inner if dims[at] != NO_DIMENSION and not leaf_sizes[at].is_exactly(1)]

    uses = post_order([(node, identity(node.shape))])
    orders = [order_of(leaf, dims) for leaf, dims in uses if isinstance(leaf, Stored | Indexed) and dims]
    # Of equal inputs, a transposed one wins, since it is an earlier convolution's result and the others are arguments.
    best = max(orders, key=lambda order: (len(order), order != sorted(order)), default=[])
    # The dimensions that this input lacks keep their places.
    remaining = iter(dict.fromkeys(best))
    return tuple(next(remaining) if dim in best else dim for dim in range(len(sizes)))


def in_order(graph: GraphBuilder, node: Node, order: Order) -> Node:
    """Describe the transpose whose dimension `i` is the node's dimension `order[i]`."""
    sizes = graph.sizes(node)
    if order == identity(node.shape):
        return node
    return graph.rearranged(node, [sizes[dim] for dim in order], inverse_of(order))


def inverse_of(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def laid_out(graph: GraphBuilder, node: Node, order: Order) -> Stored:
    """Return a buffer with a node's dimensions in this order. From now on, the node's readers use that buffer too."""
    moved = in_order(graph, node := graph.fuser.latest(node), order)
    if stored := as_buffer(graph, moved):
        return stored
    stored = graph.materialize(moved)
    if moved is not node:
        graph.fuser.replace(node, in_order(graph, stored, inverse_of(order)))
    return stored


def stored_as_it_lies(graph: GraphBuilder, node: Node) -> Node:
    """Put a node in memory in its natural order, and return it with its own order of dimensions.

    A broadcast stays one, and only what it repeats is stored, such as the keys that a group of heads shares.
    """
    if isinstance(node := graph.fuser.latest(node), Elementwise) and node.body is None and _repeats(graph, node):
        ((source, dims),) = node.inputs
        return graph.rearranged(stored_as_it_lies(graph, source), graph.sizes(node), dims or ())
    order = natural_order(graph, node)
    return in_order(graph, laid_out(graph, node, order), inverse_of(order))


def _repeats(graph: GraphBuilder, node: Elementwise) -> bool:
    """Return whether a rearrangement is known to repeat a tensor along some dimension other than its last."""
    ((source, dims),) = node.inputs
    walked = {dim for dim, size in zip(dims or (), graph.sizes(source), strict=True) if not size.is_exactly(1)}
    sizes = graph.sizes(node)
    return len(sizes) - 1 in walked and any(
        dim not in walked and not size.is_exactly(1) for dim, size in enumerate(sizes)
    )


def split_window(graph: GraphBuilder, node: Node, sizes: Index) -> Node | None:
    """Describe a reshape that only splits a dimension of a buffer's slice, such as into heads, without copying it."""
    node = graph.fuser.latest(node)
    if not isinstance(node, Indexed) or not is_in_memory(node) or not isinstance(node.sources[0], Stored):
        return None
    if graph.host_values.is_on_host(node) or not (
        run := merged_run(graph.shape(sizes), graph.shape(graph.sizes(node)))
    ):
        return None
    parts = sizes[run.start : run.stop]

    def source_index(index: Index) -> Index:
        return [*index[: run.start], flatten(index[run.start : run.stop], parts), *index[run.stop :]]

    return (
        graph.reindexed(node, sizes, source_index, is_affine=True)
        if sum(not each.is_exactly(1) for each in parts) > 1
        else None
    )


def merged_run(before: Sequence[object], after: Sequence[object]) -> range | None:
    """Return the static dimensions that a reshape merges into one, if it does nothing else."""
    for first, size in enumerate(after if len(after) < len(before) else ()):
        run = before[first : first + len(before) - len(after) + 1]
        numbers = [each for each in run if isinstance(each, int)]
        is_product = len(numbers) == len(run) and math.prod(numbers) == size
        if is_product and [*before[:first], size, *before[first + len(run) :]] == list(after):
            return range(first, first + len(run))
    return None


def merged_in_order(graph: GraphBuilder, node: Node, sizes: Index, order: Order) -> Node | None:
    """Store a reshape with its dimensions in this order, if it only merges some, and the node already lies that way."""
    if not isinstance(node.shape, tuple) or not (run := merged_run(graph.shape(graph.sizes(node)), graph.shape(sizes))):
        return None
    parts = [*([dim] for dim in range(run.start)), run, *([dim] for dim in range(run.stop, len(node.shape)))]
    unmerged, before = tuple(dim for merged in order for dim in parts[merged]), graph.sizes(node)
    wanted, natural = (
        [dim for dim in each if not before[dim].is_exactly(1)] for each in (unmerged, natural_order(graph, node))
    )
    if wanted != natural or wanted == sorted(wanted):
        return None
    return in_order(
        graph, graph.viewed(laid_out(graph, node, unmerged), [sizes[dim] for dim in order]), inverse_of(order)
    )


def is_in_memory(node: Node) -> bool:
    """Return whether each element is one load, from a position that is a sum of the coordinates times strides."""
    if isinstance(node, Elementwise):
        return node.body is None and is_in_memory(node.inputs[0][0])
    return is_in_memory(node.sources[0]) if isinstance(node, Indexed) and node.is_affine else isinstance(node, Stored)


def as_buffer(graph: GraphBuilder, node: Node) -> Stored | None:
    """Return the node as a view of a buffer, if it is that buffer under transposes that cancel out."""
    source, dims = node, identity(node.shape)
    while isinstance(source, Elementwise) and source.body is None:
        source, inner = source.inputs[0]
        dims = compose(inner, dims)
    if not isinstance(source, Stored) or source is node:
        return source if isinstance(source, Stored) else None
    shape, source_shape = graph.shape(graph.sizes(node)), graph.shape(graph.sizes(source))
    walked = [(dim, size) for dim, size in zip(dims or (), source_shape, strict=True) if size != 1]
    if walked != [(dim, size) for dim, size in enumerate(shape) if size != 1]:
        return None
    return source if shape == source_shape else Stored(node.element, shape, view(source.buffer, shape))
