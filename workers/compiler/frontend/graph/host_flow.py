"""Branches and loops of the host program, over whole tensors."""

from collections.abc import Callable, Collection, Iterator, Sequence

from workers.compiler.frontend.graph import flow
from workers.compiler.frontend.graph.nodes import HostSize, Node, Stored
from workers.compiler.frontend.graph.shape_vectors import as_vector, shape_in
from workers.compiler.frontend.graph.shapes import Unranked, as_value, type_of
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.graph.views import view
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import POINTER, TensorType, Value
from workers.compiler.ir.integers import Bit, Index, Int

Nodes = Sequence[Node]
# How a value crosses the edge of a region: in a buffer of a type, or if the host keeps it, as an index or a
# shape's record. An unranked tensor crosses as a flat buffer and a record.
Carrier = tuple[TensorType, bool]


def branch(
    t: Tensors, condition: Bit, types: Sequence[TensorType], *sides: Callable[[], Nodes], on_host: Collection[int] = ()
) -> list[Node]:
    if condition.is_known:
        return list(sides[0 if condition.truth else 1]())
    carriers = [(type_, at in on_host) for at, type_ in enumerate(types)]

    def side(build: Callable[[], Nodes]) -> Callable[[], list[Value]]:
        def scoped() -> list[Value]:
            with t.scope():
                return _pack(t, build(), carriers)

        return scoped

    crossing = [type_ for carrier in carriers for type_ in _types_of(carrier)]
    return _unpack(flow.choose(condition, crossing, *map(side, sides)), carriers)


def loop(
    t: Tensors,
    initial: Nodes,
    carriers: Sequence[Carrier],
    goes_on: Callable[[Nodes], Bit],
    body: Callable[[Nodes], Nodes],
) -> list[Node]:
    def test(values: Sequence[Value]) -> Bit:
        with t.scope():
            # After a failure nothing is computed, so no condition would ever change.
            return goes_on(_unpack(values, carriers)) & Bit(front.compare("eq", t.host.call("status"), 0))

    def step(values: Sequence[Value]) -> list[Value]:
        with t.scope():
            return _pack(t, body(_unpack(values, carriers)), carriers)

    return _unpack(flow.repeat(_pack(t, initial, carriers), test, step), carriers)


def passes(
    t: Tensors, initial: Nodes, counting: tuple[int, Int, Callable[[Int], Int]], body: Callable[[Int, Nodes], Nodes]
) -> list[Node]:
    """Tensors of one shape, computed anew for each value of a counter: its start, its bound and its next value."""
    start, stop, advance = counting
    sizes = t.sizes(initial[0])
    carriers = [(TensorType("index"), True), *((type_of(t.shape(sizes), node.element), False) for node in initial)]

    def step(state: Nodes) -> Nodes:
        counter = Int(t.host_values.size(state[0]))
        return [HostSize("index", (), advance(counter).size), *body(counter, with_sizes(t, state[1:], sizes))]

    first = [HostSize("index", (), start), *initial]
    return with_sizes(
        t, loop(t, first, carriers, lambda state: Int(t.host_values.size(state[0])) < stop, step)[1:], sizes
    )


def with_sizes(t: Tensors, nodes: Nodes, sizes: Index) -> list[Node]:
    """Buffers that have crossed an edge, under the sizes that they are known to have."""
    return [Stored(node.element, t.shape(sizes), t.store(node).buffer) for node in nodes]


def _types_of(carrier: Carrier) -> list[str]:
    type_, is_on_host = carrier
    if is_on_host:
        return [POINTER if type_.sizes else "index"]
    return [f"memref<?x{type_.element}>", POINTER] if type_.sizes is None else [f"memref<{type_.body}>"]


def _pack(t: Tensors, nodes: Nodes, carriers: Sequence[Carrier]) -> list[Value]:
    pairs = list(zip(nodes, carriers, strict=True))
    stored = iter(t.fusion.store([node for node, (_, is_on_host) in pairs if not is_on_host]))
    values = []
    for node, (type_, is_on_host) in pairs:
        if is_on_host:
            values.append(t.shapes.record(shape_in(t, node)) if type_.sizes else as_value(t.host_values.size(node)))
        elif type_.sizes is None:
            shape = t.shapes.normal(node.shape)
            values += [view(next(stored).buffer, [as_value(t.shapes.count(shape))]), t.shapes.record(shape)]
        else:
            buffer, wanted = next(stored).buffer, front.type(f"memref<{type_.body}>")
            values.append(buffer if buffer.type == wanted else front.value("memref.cast", [buffer], wanted))
    return values


def _unpack(values: Sequence[Value], carriers: Sequence[Carrier]) -> list[Node]:
    remaining = iter(values)
    return [_unpacked(remaining, *carrier) for carrier in carriers]


def _unpacked(values: Iterator[Value], type_: TensorType, is_on_host: bool) -> Node:
    value = next(values)
    if is_on_host:
        return as_vector(Unranked.at(value)) if type_.sizes else HostSize(type_.element, (), value)
    if type_.sizes is None:
        return Stored(type_.element, Unranked.at(next(values)), value)
    sizes = [
        front.value("memref.dim", [value, as_value(dimension)], "index") if size is None else size
        for dimension, size in enumerate(type_.sizes)
    ]
    return Stored(type_.element, tuple(sizes), value)
