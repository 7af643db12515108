"""TensorFlow's reductions, matrix products, softmax and scatters."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import HostSize, Node
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.contracting import contracted
from workers.compiler.frontend.ops.movement import Starts
from workers.compiler.frontend.ops.op import Lowering, TensorOp, accumulator_for
from workers.compiler.frontend.ops.reducers import Reducer
from workers.compiler.frontend.ops.reducing import reduced
from workers.compiler.frontend.ops.scattering import Layout, scattered
from workers.compiler.frontend.ops.tensorflow.checks import axis_within, checked, constants, expect
from workers.compiler.frontend.ops.tensorflow.shapes import index_depth, shape_operand
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Int, product

_ACTIVATIONS = ("Elu", "LeakyRelu", "Relu", "Relu6", "Sigmoid", "Tanh")


def _extreme(x: Scalar, sign: int) -> Scalar:
    bits = x.element.bits - (x.element.kind == "i")
    if x.element.kind == "f":
        return x.like(sign * math.inf)
    return x.like(2**bits - 1 if sign > 0 else -(2**bits) * (x.element.kind == "i"))


# From each reduction to its op on two elements, and the value that this leaves others as they are with.
_FOLDS: dict[str, tuple[str, Callable[[Scalar], Scalar]]] = {
    "All": ("and", lambda x: x.like(1)),
    "Any": ("or", lambda x: x.like(0)),
    "Max": ("maximum", lambda x: _extreme(x, -1)),
    "Min": ("minimum", lambda x: _extreme(x, 1)),
    "Prod": ("multiply", lambda x: x.like(1)),
    "Sum": ("add", lambda x: x.like(0)),
}


def _combining(t: Tensors, name: str, element: str) -> Callable[[Values, Values], Values]:
    return lambda left, right: [t.scalar(name, lambda x, y: x.apply(name, y), [element] * 2, *left, *right)]


def _folded(t: Tensors, kind: str, node: Node, element: str, axes: Collection[int]) -> Node:
    name, neutral = _FOLDS[kind]
    initial = t.indexed(node.element, [], [], lambda _: t.scalar(f"no {kind}", neutral, [element]))
    return reduced(t, [node], axes, [initial], Reducer(_combining(t, name, element), commutes=True))[0]


def _reduction(op: TensorOp) -> list[Node]:
    t, kind, given = op.t, op.name.removeprefix("tf."), op.elements[0]
    sizes = t.sizes(op.operands[0])
    axes = {axis_within(op, axis, len(sizes)) for axis in constants(op, 1, "axes")}
    # A mean of narrow integers does not wrap.
    element = {"i": "i64", "u": "ui64"}.get(ELEMENTS[given].kind * (kind == "Mean"), accumulator_for(given))
    node = _folded(t, "Sum" if kind == "Mean" else kind, t.converted(op.operands[0], given, element), element, axes)
    if kind == "Mean":
        count = HostSize("i64", (), product(sizes[axis] for axis in sorted(axes)).size)
        node = t.mapped("mean", lambda total, count: total / count.convert(element), [element, "i64"], node, count)
    node = t.converted(node, element, given)
    if not op.value("keep_dims", False):
        return [node]
    kept = [at for at in range(len(sizes)) if at not in axes]
    return [t.rearranged(node, [size if at in kept else Int(1) for at, size in enumerate(sizes)], kept)]


def _softmax(op: TensorOp) -> list[Node]:
    t, given, element = op.t, op.elements[0], accumulator_for(op.elements[0])
    sizes = t.sizes(op.operands[0])
    last = axis_within(op, -1, len(sizes))

    def along_rows(kind: str, node: Node) -> Node:
        return t.rearranged(_folded(t, kind, node, element, [last]), sizes, range(last))

    logits = t.converted(op.operands[0], given, element)
    shifted = t.mapped("subtract", lambda x, y: x - y, [element] * 2, logits, along_rows("Max", logits))
    powers = t.mapped("exponential", lambda x: x.apply("exponential"), [element], shifted)
    total = along_rows("Sum", powers)
    if op.name == "tf.Softmax":
        return [t.converted(t.mapped("divide", lambda x, y: x / y, [element] * 2, powers, total), element, given)]
    return [
        t.converted(
            t.mapped("less log", lambda x, y: x - y.apply("log"), [element] * 2, shifted, total), element, given
        )
    ]


def _matmul(op: TensorOp) -> list[Node]:
    t, is_batched = op.t, op.name == "tf.BatchMatMulV2"
    shapes = [t.sizes(node) for node in op.operands[:2]]
    expect(op, all(len(sizes) >= 2 if is_batched else len(sizes) == 2 for sizes in shapes), "takes matrices")
    rank = max(map(len, shapes)) - 2
    left, right = ([1] * (rank + 2 - len(sizes)) + [size.size for size in sizes[:-2]] for sizes in shapes)
    batch = [Int(t.shapes.broadcast(*pair)) for pair in zip(left, right, strict=True)]
    t.check(f"{op.name}: the shapes %s and %s do not broadcast", [], *shapes)
    operands = []
    flags = ("adj_x", "adj_y") if is_batched else ("transpose_a", "transpose_b")
    for node, sizes, labels, flag in zip(op.operands, shapes, ("ik", "kj"), flags, strict=False):
        if is_batched and op.value(flag) and ELEMENTS[node.element].kind == "c":
            node = t.mapped("conjugate", RULES["Conj"].lower, [node.element], node)
        wide = t.broadcast(t.reread(node), [*batch, *sizes[-2:]]) if rank else node
        operands.append((wide, [*range(rank), *(labels[::-1] if op.value(flag) else labels)]))
    return [contracted(op, operands, [*range(rank), "i", "j"])]


def _fused_matmul(op: TensorOp) -> list[Node]:
    t, element = op.t, op.elements[0]
    fused = [each.value for each in op.op.attributes["fused_ops"]] if op.has("fused_ops") else []
    if fused not in (["BiasAdd"], *(["BiasAdd", name] for name in _ACTIVATIONS)):
        raise op.error(f"fuses {fused}", f"It takes BiasAdd, and then one of {', '.join(_ACTIVATIONS)}.")
    (node,), bias = _matmul(replace(op, operands=op.operands[:2])), op.operands[2]
    expect(op, len(t.sizes(bias)) == 1, "takes a vector for its bias")
    shapes = t.sizes(bias), t.sizes(node)
    t.same(shapes[0][0], shapes[1][1])
    t.check(f"{op.name}: the bias of shape %s does not suit %s", [], *shapes)
    node = t.mapped("add", lambda x, y: x + y, [element] * 2, node, t.rearranged(bias, t.sizes(node), [1]))
    for name in fused[1:]:
        given = {"alpha": op.value("leakyrelu_alpha", 0.2)} if name == "LeakyRelu" else {}
        node = t.mapped(f"{name} {given}", _activation(name, given), [element], node)
    return [node]


def _activation(name: str, attributes: dict[str, float]) -> Callable[[Scalar], Scalar]:
    return lambda x: RULES[name].lower(x.widened(), **attributes).convert(x.element.name)


def _scattered(op: TensorOp, tensor: Node, position: int, name: str | None) -> list[Node]:
    """An update that is out of bounds is ignored, as on TensorFlow's GPU."""
    t, indices, updates = op.t, op.operands[position], op.operands[position + 1]
    rank = len(t.sizes(tensor))
    if len(t.sizes(indices)) == 1 and len(t.sizes(updates)) == rank:
        indices = t.rearranged(indices, [*t.sizes(indices), Int(1)], [0])
    depth, points = index_depth(op, indices, rank), len(t.sizes(indices)) - 1
    expect(op, len(t.sizes(updates)) == points + rank - depth, "takes a slice of updates for each index")
    for pair in zip(t.sizes(updates)[points:], t.sizes(tensor)[depth:], strict=True):
        t.same(*pair)
    layout = Layout(range(points, points + rank - depth), range(depth), range(depth))
    combine = _combining(t, name, op.results[0].element) if name else lambda _, new: new
    return scattered(op, [tensor], Starts(t, indices, op.elements[position], points), [updates], layout, combine)


def _scatter_nd(op: TensorOp) -> list[Node]:
    t, element = op.t, op.elements[1]
    zero = t.indexed(ELEMENTS[element].signless, shape_operand(op, 2), [], lambda _: t.number(0, element))
    return _scattered(op, zero, 0, "add")


def _tensor_scatter(name: str | None, kinds: str) -> Lowering:
    return checked(lambda op: _scattered(op, op.operands[0], 1, name), "TIT:T", kinds)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("All", "Any"), checked(_reduction, "TI:T", "b")),
    **dict.fromkeys(("Max", "Min"), checked(_reduction, "TI:T", "iuf")),
    **dict.fromkeys(("Mean", "Prod", "Sum"), checked(_reduction, "TI:T", "iufc")),
    **dict.fromkeys(("BatchMatMulV2", "MatMul"), checked(_matmul, "TT:T", "iufc")),
    **dict.fromkeys(("LogSoftmax", "Softmax"), checked(_softmax, "T:T", "f")),
    "_FusedMatMul": checked(_fused_matmul, "TTT:T", "f"),
    "ScatterNd": checked(_scatter_nd, "ITI:T"),
    "TensorScatterAdd": _tensor_scatter("add", "biufc"),
    "TensorScatterMax": _tensor_scatter("maximum", "iuf"),
    "TensorScatterMin": _tensor_scatter("minimum", "iuf"),
    "TensorScatterSub": _tensor_scatter("subtract", "iufc"),
    "TensorScatterUpdate": _tensor_scatter(None, "biufc"),
}
