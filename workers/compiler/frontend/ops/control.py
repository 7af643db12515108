"""`while`, `if` and `case`, which the host program runs, and calls of the user's own functions."""

from collections.abc import Sequence

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.fusion.generic import allocate
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, captured_by, ops_in
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Int


def _carried_types(op: TensorOp) -> list[TensorType]:
    if any(result.sizes is None for result in op.results):
        raise op.error("has a result of unknown rank", "Give it a ranked type; its sizes may stay dynamic.")
    return [TensorType(ELEMENTS[result.element].signless, result.sizes) for result in op.results]


def _fitted(op: TensorOp, nodes: Sequence[Node]) -> Sequence[Node]:
    """A region may give a dynamic size where the op has a static one."""
    for node, type_ in zip(nodes, op.results, strict=True):
        op.t.shapes.hold_to(node.shape, type_)
    return nodes


def _case(op: TensorOp) -> list[Node]:
    t, types, count = op.t, _carried_types(op), len(op.op.regions)
    (number,) = t.integers(op.operands[0])
    number = 1 - number if op.name.endswith(".if") else number.is_within(count).select(number, count - 1)

    def among(low: int, high: int) -> Sequence[Node]:
        if (middle := (low + high) // 2) == low:
            return _fitted(op, op.lower_block(op.block(low), []))
        return host_flow.branch(t, number < middle, types, lambda: among(low, middle), lambda: among(middle, high))

    return list(among(0, count))


def scf_if(op: TensorOp) -> list[Node]:
    """Its results may be unranked, and the sizes and shapes among them stay on the host."""
    (condition,) = op.t.integers(op.operands[0])
    types = [TensorType(ELEMENTS[result.element].signless, result.sizes) for result in op.results]

    def side(number: int) -> Sequence[Node]:
        nodes = op.lower_block(op.block(number), []) if number < len(op.op.regions) else []
        for node, type_ in zip(nodes, types, strict=True):
            if type_.sizes is not None:
                op.t.shapes.hold_to(node.shape, type_)
        return nodes

    on_host = [at for at, type_ in enumerate(types) if type_.element == "index" and type_.sizes in ((), (None,))]
    return host_flow.branch(op.t, ~condition.equals(0), types, lambda: side(0), lambda: side(1), on_host=on_host)


def _while(op: TensorOp) -> list[Node]:
    t, types, body = op.t, _carried_types(op), op.block(1)
    # Or they would be computed again in each round.
    for value in captured_by(op.op):
        _at_rest(op, op.nodes[value])
    given = list(ops_in(body)[-1].operands)
    changing = [at for at, argument in enumerate(body.arguments) if given[at] != argument]
    initial = [node if at in changing else _at_rest(op, node) for at, node in enumerate(_fitted(op, op.operands))]
    counters = _kept_on_host(op, changing)

    def merged(state: Sequence[Node]) -> list[Node]:
        return list((dict(enumerate(initial)) | dict(zip(changing, state, strict=True))).values())

    def goes_on(state: Sequence[Node]) -> Bit:
        return ~t.integers(op.lower_block(op.block(0), merged(state))[0])[0].equals(0)

    def step(state: Sequence[Node]) -> list[Node]:
        results = _fitted(op, op.lower_block(body, merged(state)))
        return [results[at] for at in changing]

    carriers = [(types[at], at in counters) for at in changing]
    return merged(host_flow.loop(t, [initial[at] for at in changing], carriers, goes_on, step))


def _at_rest(op: TensorOp, node: Node) -> Node:
    return node if op.t.host_values.is_on_host(node) else op.t.reread(node)


def _kept_on_host(op: TensorOp, changing: Sequence[int]) -> set[int]:
    """The integer scalars that never depend on the device. With them, a counted loop reads nothing back."""
    body, is_on_host = op.block(1), op.t.host_values.is_on_host
    *ops, end = ops_in(body)
    outside = {value for value in captured_by(op.op) if is_on_host(op.nodes[value])}
    kept = {at for at, node in enumerate(op.operands) if is_on_host(node) and (node.shape == () or at not in changing)}
    while True:
        known = outside | {body.arguments[at] for at in kept}
        for inner in ops:
            is_simple = inner.name in ("farm.splat", "farm.map", "farm.cast", "farm.broadcast", "farm.reshape")
            is_integer = is_simple and ELEMENTS[TensorType.of(inner.results[0].type).element].kind in "biu"
            if inner.name == "farm.size" or (is_integer and known.issuperset(inner.operands)):
                known.add(inner.results[0])
        if kept == (kept := {at for at in kept if end.operands[at] in known}):
            return kept


def _custom_call(op: TensorOp) -> list[Node]:
    """JAX passes a vector of sizes for each result if any is dynamic."""
    t, shape_operands = op.t, op.integers("indices_of_shape_operands")
    given = [at for at in range(len(op.operands)) if at not in shape_operands]
    if not shape_operands and any(result.sizes is None or None in result.sizes for result in op.results):
        raise op.error("has a result whose shape is not known", "Give a static shape, or `indices_of_shape_operands`.")
    shapes = [t.integers(op.operands[at]) for at in shape_operands] or [
        list(map(Int, each.sizes or ())) for each in op.results
    ]
    results: list[Node] = []
    for sizes, type_ in zip(shapes, _carried_types(op), strict=True):
        t.check("the shape %s has a negative size", [size >= 0 for size in sizes], sizes)
        results.append(Stored(type_.element, t.shape(sizes), allocate(t.shape(sizes), type_.element)))
    for at in given:
        t.sizes(op.operands[at])
    buffers = [node.buffer for node in t.fusion.store([*(op.operands[at] for at in given), *results])]
    dtypes = ",".join(
        ELEMENTS[each].dtype for each in (*(op.elements[at] for at in given), *(each.element for each in op.results))
    )
    described = {
        "target": op.op.attributes["target"],
        "config": op.op.attributes["config"],
        "dtypes": front.string(dtypes),
    }
    front.op("farm.call", buffers, inputs=len(given), **described)
    return results


LOWERINGS: dict[str, Lowering] = {"case": _case, "custom_call": _custom_call, "if": _case, "while": _while}
