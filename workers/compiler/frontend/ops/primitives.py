"""Lowers the ops that `legalize/farm_ops.py` lists: constants, broadcasts, reshapes and sizes.

Each becomes a lazy node, a buffer, a view or host code. Some emit kernels on the way: a reshape or a cast from an
unranked type materializes a lazy operand, a long `pack` is joined in groups, and a shape that the host cannot
evaluate is computed on the device and read back.
"""

from workers.compiler.frontend.graph.buffers import data_buffer, memref_type
from workers.compiler.frontend.graph.host_values import indices_of
from workers.compiler.frontend.graph.layouts import as_buffer, merged_in_order, split_window
from workers.compiler.frontend.graph.nodes import Elementwise, HostSize, Iota, Node, Splat, Stored
from workers.compiler.frontend.ops.movement.concatenate import concatenated
from workers.compiler.frontend.ops.op import TensorOp, signless
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, integers
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Int
from workers.compiler.ir.marks import WEIGHT


def splat(op: TensorOp) -> list[Node]:
    (result,) = op.results
    return [Splat(signless(result), _static_sizes(result), op.attribute("number"))]


def constant(op: TensorOp) -> list[Node]:
    """Lower a small constant to a read-only buffer. One that could be a shape also keeps its numbers."""
    (result,) = op.results
    sizes, numbers = _static_sizes(result), None
    if ELEMENTS[result.element].kind == "i" and len(sizes) == 1 and sizes[0] <= MAX_RANK:
        value = op.op.attributes["value"]
        numbers = tuple(integers(value)) if isinstance(value, front.ir.DenseIntElementsAttr) else None
    tensor = front.clone(op.op).results
    buffer = front.value("bufferization.to_buffer", tensor, f"memref<{result.body}>", read_only="unit")
    return [Stored(result.element, sizes, buffer, numbers)]


def data(op: TensorOp) -> list[Node]:
    """Lower `farm.data`, a large constant whose contents are a string of raw bytes, to a read-only buffer."""
    element, sizes = signless(op.results[0]), _static_sizes(op.results[0])
    return [Stored(element, sizes, data_buffer(op.op.attributes["bytes"].value_bytes, element, sizes))]


def weight(op: TensorOp) -> list[Node]:
    """Lower a weight to a read-only buffer, which is already on the device."""
    element, sizes = signless(op.results[0]), _static_sizes(op.results[0])
    buffer = front.value(WEIGHT, [], memref_type(sizes, element), number=op.attribute("number"))
    return [Stored(element, sizes, buffer)]


def cast(op: TensorOp) -> list[Node]:
    """Pass the operand on. `_Walker._as_declared` in `specialize.py` then fits it to the result's type, as for any op.

    That checks the static sizes, and gives an unranked operand its rank by materializing it.
    """
    return list(op.operands)


def broadcast(op: TensorOp) -> list[Node]:
    node, *shape = op.operands
    graph, sizes, dims = op.graph, _result_sizes(op, *shape), op.integers("dims")
    # A dimension that is known not to expand needs no test of whether it is 1 in the kernels that read the result.
    if nonexpanding := op.integers("nonexpanding"):
        own = graph.sizes(node)
        for dim in nonexpanding:
            graph.require_equal(sizes[dims[dim]], own[dim])
        graph.check("the shape %s does not broadcast to %s without expanding", [], own, sizes)
    return [graph.broadcast(node, sizes, dims)]


def reshape(op: TensorOp) -> list[Node]:
    """If a transpose is to follow, as when grouped heads are joined, the result may be stored in its order at once."""
    node, *shape = op.operands
    sizes, users = _result_sizes(op, *shape), [use.owner.operation for use in op.op.results[0].uses]
    if len(users) == 1 and users[0].name.endswith("hlo.transpose"):
        order = tuple(integers(users[0].attributes["permutation"]))
        if merged := merged_in_order(op.graph, node, sizes, order):
            return [merged]
    if op.graph.settings.saves_launches and (window := split_window(op.graph, node, sizes)):
        return [window]
    # Transposes that cancel out would otherwise be copied.
    if isinstance(node, Elementwise) and isinstance(node.shape, tuple) and len(node.shape) > 1:
        node = as_buffer(op.graph, node) or node
    return [op.graph.reshaped(node, sizes)]


def iota(op: TensorOp) -> list[Node]:
    return [Iota("index", op.graph.shape(_result_sizes(op, *op.operands)), op.attribute("dimension"))]


def size(op: TensorOp) -> list[Node]:
    """Lower the size of one dimension to a scalar on the host."""
    graph = op.graph
    dimension_size = graph.sizes(op.operands[0])[op.attribute("dimension")]
    return [HostSize("index", (), graph.host_values.note_tensor_size(dimension_size))]


def pack(op: TensorOp) -> list[Node]:
    """Lower `farm.pack`, which lists a tensor's elements as scalars, in row-major order. It is usually a shape."""
    graph, (result,) = op.graph, op.results
    if not op.operands:
        return [Splat(signless(result), (0,), "0")]
    parts = [graph.rearranged(scalar, [Int(1)], []) for scalar in op.operands]
    return [graph.reshaped(concatenated(graph, parts, 0, "tensor.from_elements"), _result_sizes(op))]


def pick(op: TensorOp) -> list[Node]:
    """Lower `farm.pick`, which takes the element at a constant position of a vector whose length is static."""
    (vector,), position = op.operands, op.attribute("position")
    if (position,) not in indices_of(vector, op.graph.shapes):
        raise Diagnostic(f"the index {position} is out of range", "Count from 0.", op.op.location)
    return [op.graph.reindexed(vector, [], lambda _: [Int(position)], is_static=True)]


def _static_sizes(type_: TensorType) -> tuple[int, ...]:
    sizes = tuple(size for size in type_.sizes or () if size is not None)
    assert len(sizes) == len(type_.sizes or ())
    return sizes


def _result_sizes(op: TensorOp, shape: Node | None = None) -> list[Int]:
    """Return the sizes in a shape operand or, if the op has none, those of its static type."""
    graph = op.graph
    if shape is None:
        return list(map(Int, _static_sizes(op.results[0])))
    sizes = list(map(Int, graph.shape(graph.host_integers(shape))))
    graph.check_not_negative(sizes)
    return sizes
