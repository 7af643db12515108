"""Lowers TensorFlow's matmuls to contractions."""

from collections.abc import Callable
from dataclasses import replace

from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.linear_algebra.contraction import contracted
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.ops.tensorflow.checks import expect
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Int

_ACTIVATIONS = ("Elu", "LeakyRelu", "Relu", "Relu6", "Sigmoid", "Tanh")


def matmul(op: TensorOp) -> list[Node]:
    """Broadcast the batch dimensions, and contract `ik` with `kj`. A transposed operand swaps its two labels.

    The flags of the batched op ask for the adjoint, so they also conjugate a complex operand.
    """
    graph, is_batched = op.graph, op.name == "tf.BatchMatMulV2"
    shapes = [graph.sizes(node) for node in op.operands[:2]]
    expect(op, all(len(sizes) >= 2 if is_batched else len(sizes) == 2 for sizes in shapes), "takes matrices")
    batch_rank = max(map(len, shapes)) - 2
    lhs_batch, rhs_batch = ([Int(1)] * (batch_rank + 2 - len(sizes)) + sizes[:-2] for sizes in shapes)
    batch = [Int(graph.shapes.broadcast(lhs.size, rhs.size)) for lhs, rhs in zip(lhs_batch, rhs_batch, strict=True)]
    graph.check(f"{op.name}: the shapes %s and %s do not broadcast", [], *shapes)
    operands, labels = [], []
    flags = ("adj_x", "adj_y") if is_batched else ("transpose_a", "transpose_b")
    for node, sizes, letters, flag in zip(op.operands, shapes, ("ik", "kj"), flags, strict=False):
        if is_batched and op.attribute(flag) and ELEMENTS[node.element].kind == "c":
            node = graph.mapped("conjugate", RULES["Conj"].lower, [node.element], node)
        operands.append(graph.broadcast(graph.rereadable(node), [*batch, *sizes[-2:]]) if batch_rank else node)
        labels.append([*range(batch_rank), *(letters[::-1] if op.attribute(flag) else letters)])
    return [contracted(op, operands, labels, [*range(batch_rank), "i", "j"])]


def fused_matmul(op: TensorOp) -> list[Node]:
    """Expand `_FusedMatMul` into a matmul, a bias and at most one activation."""
    graph, element = op.graph, op.elements[0]
    fused = [each.value for each in op.op.attributes["fused_ops"]] if op.has("fused_ops") else []
    if fused not in (["BiasAdd"], *(["BiasAdd", name] for name in _ACTIVATIONS)):
        raise op.error(f"fuses {fused}", f"It takes BiasAdd, and then one of {', '.join(_ACTIVATIONS)}.")
    (node,), bias = matmul(replace(op, operands=op.operands[:2])), op.operands[2]
    expect(op, len(graph.sizes(bias)) == 1, "takes a vector for its bias")
    bias_sizes, sizes = graph.sizes(bias), graph.sizes(node)
    graph.require_equal(bias_sizes[0], sizes[1])
    graph.check(f"{op.name}: the bias of shape %s does not suit %s", [], bias_sizes, sizes)
    node = graph.mapped("add", lambda x, y: x + y, [element] * 2, node, graph.rearranged(bias, sizes, [1]))
    for name in fused[1:]:
        attributes = {"alpha": op.attribute("leakyrelu_alpha", 0.2)} if name == "LeakyRelu" else {}
        node = graph.mapped(f"{name} {attributes}", _activation(name, attributes), [element], node)
    return [node]


def _activation(name: str, attributes: dict[str, float]) -> Callable[[Scalar], Scalar]:
    return lambda x: RULES[name].lower(x.widened(), **attributes).convert(x.element.name)
