"""Emits a group of nodes as one elementwise kernel.

Each buffer that is subscripted directly by the loop counters becomes an operand of the nest, and its broadcast or
transpose becomes that operand's indexing map. For `tanh(x) + y`, where `y` is a row:

    linalg.generic {indexing_maps = [(d0, d1) -> (d0, d1), (d0, d1) -> (d1), (d0, d1) -> (d0, d1)]}
        ins(%x, %y) outs(%out) { %t = func.call @tanh(%a); %r = func.call @add(%t, %b); linalg.yield %r }

A dynamic size may turn out to be 1 at run time, and so broadcast. Its operand becomes a view whose stride is then 0. An
unranked group gets a fixed number of loops, so every nest is ranked. A buffer behind an `Indexed` node is read at a
computed index, so it is no operand: the body reads it with `farm.load`.
"""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.buffers import contiguous_strides, view
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.loop_nest import NestOperand, emit_nest
from workers.compiler.frontend.graph.nodes import NO_DIMENSION, Node, Stored, Use, identity
from workers.compiler.frontend.graph.origins import note_origin
from workers.compiler.frontend.graph.reading import evaluate, may_broadcast, post_order, zero_if_broadcast
from workers.compiler.frontend.graph.shapes import Shape, Shapes, Sizes, Unranked
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Int


def emit_map(outputs: Sequence[Node], shape: Shape, shapes: Shapes, max_rank: int) -> list[Value]:
    """Emit the kernel that computes `outputs`, which all have this canonical shape, and return their buffers."""
    roots = [(node, identity(shape)) for node in outputs]
    reads = [(node, dims) for node, dims in post_order(roots) if isinstance(node, Stored)]
    if isinstance(shape, Unranked):
        extents, operands = _unranked_operands([node for node, _ in reads], shape, shapes, max_rank)
    else:
        extents = shape
        operands = [_ranked_operand(node, dims or (), extents, shapes) for node, dims in reads]

    def body(loaded: Values, counter: Callable[[int], Int]) -> Values:
        values: dict[Use, Value] = dict(zip(reads, loaded, strict=True))
        results = evaluate(roots, values, counter, extents, shapes)
        # Even a kernel that only fills a buffer with a constant has an op to name.
        note_origin(outputs[0].origin)
        return results

    return emit_nest([node.element for node in outputs], extents, operands, body)


def _ranked_operand(node: Stored, dims: Sequence[int], extents: Sizes, shapes: Shapes) -> NestOperand:
    """Return a buffer as an operand. A static broadcast is a subscript of 0, and a dynamic one a strided view."""
    assert isinstance(node.shape, tuple)
    sizes = shapes.canonical(node.shape)
    loops = [
        None if loop == NO_DIMENSION or (size == 1 and extents[loop] != 1) else loop
        for loop, size in zip(dims, sizes, strict=True)
    ]
    view_sizes = [size if loop is None else extents[loop] for loop, size in zip(loops, sizes, strict=True)]
    if not any(map(may_broadcast, sizes, view_sizes)):
        return NestOperand(node.buffer, loops)
    strides = list(map(zero_if_broadcast, contiguous_strides(sizes), sizes, view_sizes))
    return NestOperand(view(node.buffer, view_sizes, strides), loops)


def _unranked_operands(
    nodes: Sequence[Stored], shape: Unranked, shapes: Shapes, max_rank: int
) -> tuple[Sizes, list[NestOperand]]:
    """Return the extents and the operands of an unranked group's nest.

    If every operand is a scalar or has the result's shape, there is one flat loop. Otherwise there are `max_rank`
    loops, and the host merges adjacent dimensions at run time to fit into them. The call fails if they do not fit.
    """
    broadcast_shapes = list(dict.fromkeys(node.shape for node in nodes if node.shape not in (shape, ())))
    strides: dict[Shape, Sizes] = {}
    if broadcast_shapes:
        # The host fills in one row of extents, and then a row of strides for each shape that may be broadcast.
        table = front.stack_words(max_rank * (1 + len(broadcast_shapes)))
        shapes.host.stage([shapes.record(each) for each in broadcast_shapes])
        shapes.host.run("merge_dimensions", shape.record, len(broadcast_shapes), max_rank, table)
        rows: list[Sizes] = [
            tuple(front.resize(front.load_word(table, row * max_rank + loop), "index") for loop in range(max_rank))
            for row in range(1 + len(broadcast_shapes))
        ]
        extents, strides = rows[0], dict(zip(broadcast_shapes, rows[1:], strict=True))
    else:
        extents = (shapes.element_count(shape),)

    def operand(node: Stored) -> NestOperand:
        if node.shape == ():
            return NestOperand(node.buffer, [])
        # An operand of the result's own shape has no row of strides, and None makes its view contiguous.
        return NestOperand(view(node.buffer, extents, strides.get(node.shape)), range(len(extents)))

    return extents, list(map(operand, nodes))
