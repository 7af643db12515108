"""Emits, inside a kernel, the code that computes one element of some nodes.

This is where lazy nodes fuse into their reader. Reading `tanh(x) + y` at `[i, j]`, where `y` is a row, emits

    %x = "farm.load"(%x_buffer, i * columns + j)
    %t = func.call @tanh(%x)
    %y = "farm.load"(%y_buffer, j)
    %r = func.call @add(%t, %y)
"""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.nodes import (
    NO_DIMENSION,
    Dims,
    Elementwise,
    HostSize,
    Indexed,
    Iota,
    Node,
    RegionArgument,
    Splat,
    Stored,
    Use,
    compose,
    identity,
)
from workers.compiler.frontend.graph.origins import note_origin
from workers.compiler.frontend.graph.shapes import Shapes, Size, Sizes
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int, flatten


def read_elements(nodes: Sequence[Node], index: Index, shapes: Shapes) -> list[Value]:
    """Emit the element at `index` of each node. The nodes have one ranked shape, and the index must be in bounds."""
    roots = [(node, identity(node.shape)) for node in nodes]
    extents = shapes.canonical(nodes[0].shape)
    assert isinstance(extents, tuple)
    return evaluate(roots, {}, index.__getitem__, extents, shapes)


def evaluate(
    roots: Sequence[Use], values: dict[Use, Value], counter: Callable[[int], Int], extents: Sizes, shapes: Shapes
) -> list[Value]:
    """Emit one element of each root, in a nest of loops with these extents. `counter` gives each loop's counter.

    `values` holds the elements that the caller already has. Each other element is emitted once, and added to it.
    That does not reach behind an `Indexed` node, whose callback reads its sources afresh.
    """

    def coordinate(loop: int, size: Size) -> Int:
        if loop == NO_DIMENSION or size == 1:
            return Int(0)
        position, extent = counter(loop), extents[loop]
        return Int(zero_if_broadcast(position.size, size, extent)) if may_broadcast(size, extent) else position

    def index_of(node: Node, dims: Dims) -> list[Int]:
        assert isinstance(node.shape, tuple)
        return [coordinate(loop, size) for loop, size in zip(dims or (), shapes.canonical(node.shape), strict=True)]

    def element(use: Use) -> Value:
        match use[0]:
            case Elementwise(body=body) as node:
                inputs = [values[each] for each in _inputs(use)]
                return front.call(body, inputs, [node.element]).results[0] if body else inputs[0]
            case Splat() as node:
                return front.number(node.number, node.element)
            case HostSize() as node:
                return Int(node.size).typed(node.element)
            case RegionArgument(value=value):
                return value
            case Iota(dimension=dimension):
                return index_of(*use)[dimension].value
            case Indexed(element_at=element_at):
                return element_at(index_of(*use))
            case Stored(shape=tuple(sizes)) as node:
                position = flatten(index_of(*use), list(map(Int, shapes.canonical(sizes))))
                return front.value("farm.load", [node.buffer, position.value], node.element)
        raise AssertionError(use)

    for use in post_order(roots):
        if use not in values:
            values[use] = element(use)
            # A broadcast of a constant is shared by the whole program, so its place would only mislead.
            if isinstance(node := use[0], Indexed | Iota) or (isinstance(node, Elementwise) and node.leaves):
                note_origin(node.origin)
    return [values[root] for root in roots]


def post_order(roots: Sequence[Use]) -> list[Use]:
    """List the roots and all that they use, down to the leaves, each once and after its inputs."""
    done: dict[Use, None] = {}
    # A chain may be a thousand ops long, which is too deep for recursion.
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        use, inputs_are_done = stack.pop()
        if inputs_are_done or not isinstance(use[0], Elementwise):
            done[use] = None
        elif use not in done:
            stack += [(use, True), *((each, False) for each in reversed(_inputs(use)))]
    return list(done)


def _inputs(use: Use) -> list[Use]:
    node, dims = use
    return [(operand, compose(inner, dims)) for operand, inner in node.inputs] if isinstance(node, Elementwise) else []


def may_broadcast(size: Size, extent: Size) -> bool:
    """Return whether only the run can tell if an operand's size is 1 or the extent of the loop along it."""
    return not isinstance(size, int) and size != extent


def zero_if_broadcast(number: Size, size: Size, extent: Size) -> Size:
    """Return a coordinate or a stride, or 0 in its place if the dimension turns out to be broadcast at run time."""
    return Int(size).equals(1).select(0, Int(number)).size if may_broadcast(size, extent) else number
