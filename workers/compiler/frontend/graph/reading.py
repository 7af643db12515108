"""Emits the code for elements of tensors that have not been computed, inside a kernel."""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.nodes import (
    Applied,
    Counter,
    Dims,
    Given,
    HostSize,
    Indexed,
    Node,
    Splat,
    Stored,
    as_element,
    compose,
    identity,
)
from workers.compiler.frontend.graph.shapes import Shapes, Size, Sizes, as_value
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int, flatten

Use = tuple[Node, Dims]


def read(nodes: Sequence[Node], index: Index, shapes: Shapes) -> list[Value]:
    """Of nodes with one ranked shape. The index must be in bounds."""
    roots = [(node, identity(node.shape)) for node in nodes]
    extents = shapes.normal(nodes[0].shape)
    assert isinstance(extents, tuple)
    return evaluate(roots, {}, index.__getitem__, extents, shapes)


def evaluate(
    roots: Sequence[Use], values: dict[Use, Value], counter: Callable[[int], Int], extents: Sizes, shapes: Shapes
) -> list[Value]:
    """`values` holds those that are loaded already, and `counter` gives the place in each loop."""

    def place(loop: int, size: Size) -> Int:
        if loop < 0 or size == 1:
            return Int(0)
        own = counter(loop)
        return Int(zero_if_broadcast(own.size, size, extents[loop])) if may_broadcast(size, extents[loop]) else own

    def index_of(node: Node, dims: Dims) -> list[Int]:
        assert isinstance(node.shape, tuple)
        return [place(loop, size) for loop, size in zip(dims or (), shapes.sizes(node.shape), strict=True)]

    def element(use: Use) -> Value:
        match use[0]:
            case Applied(body=body) as node:
                inputs = [values[each] for each in _inputs(use)]
                return front.call(body, inputs, [node.element]).results[0] if body else inputs[0]
            case Splat() as node:
                return front.number(node.number, node.element)
            case HostSize() as node:
                return as_element(node.size, node.element)
            case Given(value=value):
                return value
            case Counter(dimension=dimension):
                return index_of(*use)[dimension].value
            case Indexed(at=at):
                return at(index_of(*use))
            case Stored(shape=tuple(sizes)) as node:
                position = flatten(index_of(*use), list(map(Int, shapes.sizes(sizes))))
                return front.value("farm.load", [node.buffer, position.value], node.element)
        raise AssertionError(use)

    for use in in_order(roots):
        if use not in values:
            values[use] = element(use)
    return [values[root] for root in roots]


def _inputs(use: Use) -> list[Use]:
    node, dims = use
    return [(operand, compose(inner, dims)) for operand, inner in node.inputs] if isinstance(node, Applied) else []


def in_order(roots: Sequence[Use]) -> list[Use]:
    """Everything that the roots need, each after its inputs."""
    done: dict[Use, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        use, has_inputs = stack.pop()
        if has_inputs or not isinstance(use[0], Applied):
            done[use] = None
        elif use not in done:
            stack += [(use, True), *((each, False) for each in reversed(_inputs(use)))]
    return list(done)


def may_broadcast(size: Size, extent: Size) -> bool:
    return not isinstance(size, int) and size != extent


def zero_if_broadcast(value: Size, size: Size, extent: Size) -> Size:
    if not may_broadcast(size, extent):
        return value
    return front.value("arith.select", [front.compare("eq", size, 1), as_value(0), as_value(value)])
