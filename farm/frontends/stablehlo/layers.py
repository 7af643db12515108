"""Matmuls, softmax, normalization, attention and resampling. Narrow floats are computed in f32 and rounded once."""

import math
from collections.abc import Sequence
from typing import Literal

from farm.frontends.stablehlo.indexing import take
from farm.frontends.stablehlo.movement import replaced, squeeze
from farm.frontends.stablehlo.program import current
from farm.frontends.stablehlo.reductions import Axes, mean, reduce
from farm.frontends.stablehlo.tensor import (
    Operand,
    Tensor,
    broadcast_shapes,
    broadcast_to,
    elementwise,
    emit,
    where,
    with_shape,
)
from farm.frontends.stablehlo.text import F32, I64, DType, dimension_numbers, widened


def dot_general(
    left: Tensor,
    right: Tensor,
    contracted: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    dtype: DType | None = None,
) -> Tensor:
    """The result has the batch axes, then the left's other axes, then the right's. `dtype` is the result's."""
    sums, batches = (
        [list(map(x.axis, axes)) for x, axes in zip((left, right), pair, strict=True)] for pair in (contracted, batch)
    )
    shape = [left.shape[axis] for axis in batches[0]]
    for x, summed, batched in zip((left, right), sums, batches, strict=True):
        shape += [size for axis, size in enumerate(x.shape) if axis not in summed and axis not in batched]
    numbers = dimension_numbers(
        "dot",
        lhs_batching_dimensions=batches[0],
        rhs_batching_dimensions=batches[1],
        lhs_contracting_dimensions=sums[0],
        rhs_contracting_dimensions=sums[1],
    )
    dtype = left.dtype if dtype is None else dtype
    attributes = {"dot_dimension_numbers": numbers}
    if current().allows_tf32 and left.dtype == F32:
        attributes["precision_config"] = "[#stablehlo<precision HIGH>, #stablehlo<precision HIGH>]"
    return emit("dot_general", [left, right], dtype, shape, **attributes)


def matmul(left: Tensor, right: Tensor, dtype: DType | None = None, *, transpose_right: bool = False) -> Tensor:
    """Multiply as NumPy's `matmul` does. With `transpose_right`, the right's last two axes count as swapped."""
    contracted = [-1], [-1 if transpose_right or right.ndim == 1 else -2]
    if 2 < right.ndim <= left.ndim and set(right.shape[:-2]) == {1}:
        right = squeeze(right, *range(right.ndim - 2))
    if right.ndim <= 2 or left.ndim == 1:
        return dot_general(left, right, contracted, dtype=dtype)
    leading = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (broadcast_to(x, leading + x.shape[-2:]) for x in (left, right))
    return dot_general(left, right, contracted, (range(len(leading)), range(len(leading))), dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a weight of the layout [outputs, inputs] as it lies."""
    if bias is None:
        return dot_general(x, weight, ([-1], [-1]))
    return (dot_general(x, weight, ([-1], [-1]), dtype=widened(x.dtype)) + bias.widened()).astype(x.dtype)


def softmax(x: Tensor, axis: int) -> Tensor:
    wide = x.widened()
    powers = elementwise("exponential", wide - reduce(wide, "maximum", axis, keepdims=True))
    return (powers / reduce(powers, "add", axis, keepdims=True)).astype(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = x.widened()
    shifted = wide - reduce(wide, "maximum", axis, keepdims=True)
    total = reduce(elementwise("exponential", shifted), "add", axis, keepdims=True)
    return (shifted - elementwise("log", total)).astype(x.dtype)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance, widened, with the reduced axes kept."""
    average = mean(wide := x.widened(), axes, keepdims=True)
    return average, mean((wide - average) * (wide - average), axes, keepdims=True)


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if scale is None else x * scale.astype(x.dtype)
    return scaled if bias is None else scaled + bias.astype(x.dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape a vector so that it broadcasts along axis 1 of `x`."""
    return broadcast_to(values, replaced([1] * x.ndim, 1, values.shape[0]), [1])


def layer_norm(x: Tensor, axes: Axes, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """Normalize over any axes. Instance and group normalization are this, on other axes or after a reshape."""
    average, variance = moments(x, axes)
    return affine((x.widened() - average) * elementwise("rsqrt", variance + epsilon), scale, bias).astype(x.dtype)


def rms_norm(x: Tensor, axes: Axes, scale: Tensor | None, epsilon: float) -> Tensor:
    wide = x.widened()
    inverse = elementwise("rsqrt", mean(wide * wide, axes, keepdims=True) + epsilon)
    return affine(wide * inverse, scale, None).astype(x.dtype)


def batch_norm(
    x: Tensor, average: Tensor, variance: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Normalize by given statistics, which like the scale and the bias are vectors along axis 1."""
    wide = x.widened()
    factor = affine(elementwise("rsqrt", variance.astype(wide.dtype) + epsilon), scale, None)
    centered = wide - per_channel(average.astype(wide.dtype), x)
    return affine(centered, per_channel(factor, x), None if bias is None else per_channel(bias, x)).astype(x.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: Operand, mask: Tensor | None = None) -> Tensor:
    """Attend over the last two axes. A mask is added to the scores or, if it is boolean, says which of them count.

    A row in which no score counts is NaN.
    """
    scores = matmul(query, key, widened(query.dtype), transpose_right=True) * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.kind == "b" else scores + mask.astype(scores.dtype)
    return matmul(softmax(scores, -1).astype(value.dtype), value)


def cubic_weights(fraction: Tensor, a: float = -0.75) -> list[Tensor]:
    """Return the weights of the four elements around a position, by Keys's cubic convolution kernel."""
    near = [((a + 2) * t - (a + 3)) * t * t + 1 for t in (fraction, 1 - fraction)]
    far = [((a * t - 5 * a) * t + 8 * a) * t - 4 * a for t in (fraction + 1, 2 - fraction)]
    return [far[0], *near, far[1]]


def resample(x: Tensor, axis: int, positions: Tensor, mode: Literal["linear", "cubic"], a: float = -0.75) -> Tensor:
    """Interpolate along an axis at a vector of fractional positions. Beyond its ends, the axis repeats them.

    Resizing is this along each axis in turn, and `take` does it for the nearest element.
    """
    axis, wide, floor = x.axis(axis), x.widened(), elementwise("floor", positions)
    fraction, shape = (positions - floor).astype(wide.dtype), replaced(x.shape, axis, positions.shape[0])
    first, weights = (0, [1 - fraction, fraction]) if mode == "linear" else (-1, cubic_weights(fraction, a))
    terms = [
        take(wide, floor.astype(I64) + offset, axis) * broadcast_to(weight, shape, [axis])
        for offset, weight in enumerate(weights, first)
    ]
    return with_shape(sum(terms[1:], terms[0]), shape).astype(x.dtype)
