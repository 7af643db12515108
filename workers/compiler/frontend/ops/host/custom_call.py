"""Lowers `custom_call` to `farm.call`, by which the host program calls a function that the user has registered."""

from workers.compiler.frontend.graph.buffers import allocate
from workers.compiler.frontend.graph.nodes import Node, Stored
from workers.compiler.frontend.ops.host.control_flow import ranked_results
from workers.compiler.frontend.ops.op import TensorOp, static_sizes
from workers.compiler.ir.contexts import front
from workers.compiler.ir.elements import ELEMENTS


def custom_call(op: TensorOp) -> list[Node]:
    """Materialize the inputs, allocate the results, and pass all those buffers to the function.

    If any result has a dynamic size, JAX adds an operand with the shape of each result.
    """
    graph, shape_operands = op.graph, op.integers("indices_of_shape_operands")
    inputs = [number for number in range(len(op.operands)) if number not in shape_operands]
    shapes = [graph.host_integers(op.operands[number]) for number in shape_operands]
    if not shape_operands:
        for result in op.results:
            if (sizes := static_sizes(result)) is None:
                hint = "Give a static shape, or `indices_of_shape_operands`."
                raise op.error("has a result whose shape is not known", hint)
            shapes.append(sizes)
    results: list[Node] = []
    for sizes, type_ in zip(shapes, ranked_results(op), strict=True):
        graph.check_not_negative(sizes)
        results.append(Stored(type_.element, graph.shape(sizes), allocate(graph.shape(sizes), type_.element)))
    for number in inputs:
        # This refuses an unranked input.
        graph.sizes(op.operands[number])
    stored = graph.fuser.materialize([*(op.operands[number] for number in inputs), *results])
    elements = [*(op.elements[number] for number in inputs), *(result.element for result in op.results)]
    front.op(
        "farm.call",
        [node.buffer for node in stored],
        inputs=len(inputs),
        target=op.op.attributes["target"],
        config=op.op.attributes["config"],
        dtypes=front.string(",".join(ELEMENTS[element].dtype for element in elements)),
    )
    return results
