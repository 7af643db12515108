"""Matmuls, Einsum and the normalizations."""

import collections
import string
from collections.abc import Sequence

from farm.frontends import stablehlo as hlo
from farm.frontends.onnx_models.node import Node, converts
from farm.frontends.onnx_models.values import dtype_of
from farm.frontends.stablehlo import Tensor, Unsupported, elementwise


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    left, right = node.tensors()
    inner = left.shape[-1], right.shape[-min(right.ndim, 2)]
    if left.dtype != right.dtype or (hlo.is_static(inner) and inner[0] != inner[1]):
        raise Unsupported(f"{left.dtype}{list(left.shape)} cannot be multiplied by {right.dtype}{list(right.shape)}")
    return hlo.matmul(left, right)


def gemm(node: Node) -> Tensor:
    """Return the result of a Gemm before it is rounded to a narrow float."""
    node.ignore("broadcast")
    left, right, alpha, beta = node.tensor(0), node.tensor(1), node.attribute("alpha", 1), node.attribute("beta", 1)
    contracted = [-2 if node.attribute("transA") and left.ndim > 1 else -1], [1 if node.attribute("transB") else 0]
    result = hlo.dot_general(left, right, contracted, dtype=hlo.widened(left.dtype))
    if result.kind != "f" and (alpha % 1 or beta % 1):
        result = result.astype(hlo.F64)
    if alpha != 1:
        result *= alpha
    if node.has(2) and beta != 0:
        bias = node.tensor(2).astype(result.dtype)
        result += bias if beta == 1 else bias * beta
    return result


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    return gemm(node).astype(node.dtype(0))


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    """Contract the operands from left to right. Each axis is summed as soon as no later term needs it."""
    operands, (terms, arrow, output) = node.tensors(), node.attribute("equation").replace(" ", "").partition("->")
    pairs = list(zip(terms.split(","), operands, strict=True))
    # The axes under an ellipsis are labelled by their distance from its end, so that they line up as in a broadcast.
    spans = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in pairs]
    dots = "".join(chr(0x100 + distance) for distance in reversed(range(max(spans))))
    labels = [term.replace("...", dots[len(dots) - span :]) for (term, _), span in zip(pairs, spans, strict=True)]
    if list(map(len, labels)) != [x.ndim for x in operands]:
        raise Unsupported("its equation does not suit the ranks of its inputs")
    counts = collections.Counter("".join(labels))
    single = sorted(label for label, count in counts.items() if count == 1 and label in string.ascii_letters)
    output = output.replace("...", dots) if arrow else dots + "".join(single)
    # An axis of size 1 broadcasts against one with the same label in another term.
    sizes: dict[str, hlo.Shape] = {}
    for label, size in zip("".join(labels), (size for x in operands for size in x.shape), strict=True):
        sizes[label] = hlo.broadcast_shapes(sizes.get(label, [1]), [size])

    def prepared(position: int) -> tuple[Tensor, str]:
        needed = output + "".join(labels[:position] + labels[position + 1 :])
        x, own = _without_repeats(operands[position], labels[position])
        shape = [sizes[label][0] for label in own]
        summed = [axis for axis, label in enumerate(own) if label not in needed]
        # An operand that goes straight into a matmul stays narrow, so that it can use a GPU's matrix instructions.
        x = hlo.broadcast_to(x, shape)
        return hlo.reduce(x.widened(), "add", summed) if summed else x, "".join(
            label for label in own if label in needed
        )

    result, own = prepared(0)
    for position in range(1, len(operands)):
        (other, others), later = prepared(position), output + "".join(labels[position + 1 :])
        batch, summed = ([each for each in own if each in others and (each in later) == kept] for kept in (True, False))
        pair = (result, other) if result.dtype == other.dtype else (result.widened(), other.widened())
        result = hlo.dot_general(*pair, _axes(summed, own, others), _axes(batch, own, others), hlo.widened(other.dtype))
        own = "".join([*batch, *(each for each in own + others if each not in batch + summed)])
    return hlo.transpose(result, [own.index(label) for label in output]).astype(node.dtype(0))


def _axes(labels: Sequence[str], left: str, right: str) -> tuple[list[int], list[int]]:
    return list(map(left.index, labels)), list(map(right.index, labels))


def _without_repeats(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """Take the diagonal of the axes that share a label."""
    for label in [label for label in dict.fromkeys(labels) if labels.count(label) > 1]:
        axes = [axis for axis, each in enumerate(labels) if each == label]
        x, labels = hlo.gather(x, dict.fromkeys(axes, hlo.iota([x.shape[axes[0]]]))), label + labels.replace(label, "")
    return x, labels


def _normalized_axes(node: Node) -> range:
    return range(node.tensor(0).axis(node.attribute("axis", -1)), len(node.shape(0)))


@converts("LayerNormalization")
def _layer_norm(node: Node) -> tuple[Tensor, ...]:
    x, axes, epsilon = node.tensor(0), _normalized_axes(node), node.attribute("epsilon", 1e-5)
    (mean, variance), stash = hlo.moments(x, axes), dtype_of(node.attribute("stash_type", 1))
    statistics = mean.astype(stash), elementwise("rsqrt", variance + epsilon).astype(stash)
    return hlo.layer_norm(x, axes, node.optional(1), node.optional(2), epsilon), *statistics


# ONNX Runtime put the second of these in ONNX's own domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> Tensor:
    node.ignore("stash_type")
    scale, epsilon = node.tensor(1), node.attribute("epsilon", 1e-5)
    return hlo.rms_norm(node.tensor(0).widened(), _normalized_axes(node), scale, epsilon).astype(scale.dtype)


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    x, scale, bias = node.tensors()
    affine = hlo.per_channel(scale, x), hlo.per_channel(bias, x)
    return hlo.layer_norm(x, range(2, x.ndim), *affine, node.attribute("epsilon"))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> tuple[Tensor, ...]:
    node.ignore("is_test")
    x, scale, bias, *running = node.tensors()
    epsilon, momentum = node.attribute("epsilon"), node.attribute("momentum")
    if not node.attribute("training_mode"):
        return (hlo.batch_norm(x, running[0], running[1], scale, bias, epsilon),)
    mean, variance = (hlo.reshape(each, scale.shape) for each in hlo.moments(x, [0, *range(2, x.ndim)]))
    pairs = zip(running, (mean, variance), strict=True)
    updated = [old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in pairs]
    return hlo.batch_norm(x, mean, variance, scale, bias, epsilon), *updated


@converts("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x, is_euclidean = node.tensor(0).widened(), node.choice("p", {1: False, 2: True})
    total = hlo.reduce(x * x if is_euclidean else abs(x), "add", node.attribute("axis"), keepdims=True)
    norm = elementwise("sqrt", total) if is_euclidean else total
    return hlo.where(hlo.equal(norm, 0), 0, x / norm).astype(node.dtype(0))


@converts("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = node.tensor(0).widened(), node.attribute("size")
    ones, padding = [1] * (x.ndim - 2), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    energy = hlo.pool(x * x, "add", [size, *ones], [1, *ones], padding)
    divisor: Tensor = (node.attribute("bias") + node.attribute("alpha") / size * energy) ** node.attribute("beta")
    return (x / divisor).astype(node.dtype(0))
