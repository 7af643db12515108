"""Matmuls, attention, convolutions and norms as plain JAX, each with its arguments and a tolerance that suits it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.gpu_check.projects import Argument, Program, Sizes
from tests.workers.compiler.xla import jax

jnp, lax = jax.numpy, jax.lax

# Each is a few roundings of a result of that type. That of f32 is below TF32's error, so it notices rounded operands.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-12, "int32": None}
# TF32 has the 10 bits of fraction that f16 has. Some GPUs sum the products of 8-bit floats in little more than that.
_COARSE_TOLERANCE = 4e-3
_INT8 = (-128, 127)


def _operand(shape: Sequence[Any], dtype: str) -> Argument:
    return Argument(shape, dtype, _INT8) if dtype == "int8" else Argument(shape, dtype)


def _result_type(dtype: str) -> str:
    return "int32" if dtype == "int8" else "float32" if dtype.startswith("float8") else dtype


def matmul(dtype: str, equation: str = "mk,kn->mn", cases: Sequence[Sizes] = (), **sizes: int) -> Program:
    """The equation's letters name the sizes. The dtype "tf32" is f32 at a precision that allows TF32."""
    stored, precision = ("float32", "high") if dtype == "tf32" else (dtype, None)
    result, operands = _result_type(stored), equation.partition("->")[0].split(",")
    return Program(
        lambda x, y: jnp.einsum(equation, x, y, precision=precision, preferred_element_type=result),
        lambda **sizes: [_operand([sizes[letter] for letter in each], stored) for each in operands],
        sizes,
        _COARSE_TOLERANCE if dtype.startswith(("tf32", "float8")) else TOLERANCES[result],
        cases,
    )


def dense_layer(dtype: str, **sizes: int) -> Program:
    """A matmul with a bias, an activation and a residual behind it."""

    def function(x: Any, weights: Any, bias: Any, skip: Any) -> Any:
        return (jax.nn.gelu(jnp.dot(x, weights.T, preferred_element_type="float32") + bias) + skip).astype(dtype)

    def arguments(m: int, k: int, n: int) -> list[Argument]:
        weights = Argument((n, k), dtype, (-3 / k**0.5, 3 / k**0.5))
        return [Argument((m, k), dtype), weights, Argument((n,), dtype), Argument((m, n), dtype)]

    return Program(function, arguments, sizes, TOLERANCES[dtype])


def dequantized(dtype: str, stored: str, **sizes: int) -> Program:
    """A matmul whose weights are integers, with a scale for each `group` of them along K."""

    def function(x: Any, weights: Any, scales: Any) -> Any:
        grouped = weights.astype(dtype).reshape(*scales.shape, -1) * scales[..., None]
        return x @ grouped.reshape(weights.shape).T

    def arguments(m: int, k: int, n: int, group: int) -> list[Argument]:
        weights = Argument((n, k), stored, (-8, 7) if stored == "int4" else _INT8)
        return [Argument((m, k), dtype), weights, Argument((n, max(k // group, 1)), dtype, (0.005, 0.02))]

    return Program(function, arguments, sizes, TOLERANCES[dtype])


def rescaled_int8(**sizes: int) -> Program:
    """A matmul of 8-bit integers, whose sums are scaled by row and by column."""

    def function(x: Any, weights: Any, row_scales: Any, column_scales: Any) -> Any:
        sums = jnp.dot(x, weights.T, preferred_element_type="int32")
        return (sums * row_scales[:, None] * column_scales).astype("float16")

    def arguments(m: int, k: int, n: int) -> list[Argument]:
        scales = [Argument((size,), "float32", (0.001, 0.01)) for size in (m, n)]
        return [_operand((m, k), "int8"), _operand((n, k), "int8"), *scales]

    return Program(function, arguments, sizes, TOLERANCES["float16"])


def attend(query: Any, key: Any, value: Any, masked: Callable[[Any], Any] = lambda scores: scores) -> Any:
    """Each operand is [batch, head, position, feature]. Several heads of queries may share one of keys and values."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = jnp.repeat(key, group, 1), jnp.repeat(value, group, 1)
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type="float32") * query.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(masked(scores)).astype(value.dtype), value)


def causal(scores: Any) -> Any:
    queries, keys = (lax.broadcasted_iota("int32", scores.shape[2:], each) for each in (0, 1))
    return jnp.where(keys <= queries, scores, -jnp.inf)


def up_to(scores: Any, last: Any) -> Any:
    """Hide the keys after the `last` of each batch, as those that a KV cache does not hold yet."""
    return jnp.where(jnp.arange(scores.shape[-1]) <= last.reshape(-1, 1, 1, 1), scores, -jnp.inf)


_MASKS: dict[str, Callable[..., Any]] = {
    "none": lambda scores: scores,
    "causal": causal,
    "additive": lambda scores, bias: scores + bias,
    "boolean": lambda scores, allowed: jnp.where(allowed, scores, -1e9),
    "cache": up_to,
}


def attention(dtype: str, mask: str = "none", cases: Sequence[Sizes] = (), **sizes: int) -> Program:
    def function(query: Any, key: Any, value: Any, *extra: Any) -> Any:
        return attend(query, key, value, lambda scores: _MASKS[mask](scores, *extra))

    def arguments(queries: Any, keys: Any, size: int, batch: Any = 2, heads: int = 2, group: int = 1) -> list[Argument]:
        extra = {
            "additive": lambda: Argument((queries, keys), dtype, (-4, 0)),
            "boolean": lambda: Argument((batch, 1, queries, keys), "bool", (0, 1)),
            "cache": lambda: Argument((batch,), "int32", (0, keys - 1)),
        }
        # The scores then spread widely enough that a running maximum keeps changing.
        query = Argument((batch, heads * group, queries, size), dtype, (-4, 4))
        cached = Argument((batch, heads, keys, size), dtype)
        return [query, cached, cached, *([extra[mask]()] if mask in extra else [])]

    # The probabilities are rounded too, at a point that differs from one schedule to another.
    return Program(function, arguments, sizes, 2 * TOLERANCES[dtype], cases)


def convolution(
    dtype: str,
    *,
    layout: str = "NHWC",
    stride: int = 1,
    dilation: int = 1,
    spread: int = 1,
    groups: int = 1,
    has_epilogue: bool = False,
    cases: Sequence[Sizes] = (),
    **sizes: int,
) -> Program:
    """A 2-D convolution, padded to keep its size. A `spread` above 1 makes it a transposed one."""
    filter_layout = layout.replace("N", "O").replace("C", "I")

    def function(image: Any, filter_: Any, *bias: Any) -> Any:
        result = lax.conv_general_dilated(
            image,
            filter_,
            (stride,) * 2,
            [(filter_.shape[filter_layout.index("H")] // 2 * dilation,) * 2] * 2,
            lhs_dilation=(spread,) * 2,
            rhs_dilation=(dilation,) * 2,
            dimension_numbers=(layout, filter_layout, layout),
            feature_group_count=groups,
            preferred_element_type=_result_type(dtype),
        )
        return jax.nn.relu(result + bias[0]) if bias else result

    def arguments(batch: Any, side: Any, inputs: int, outputs: int, taps: int = 3) -> list[Argument]:
        image = {"N": batch, "H": side, "W": side, "C": inputs}
        filter_ = {"O": outputs, "H": taps, "W": taps, "I": inputs // groups}
        operands = [[image[each] for each in layout], [filter_[each] for each in filter_layout]]
        return [_operand(shape, dtype) for shape in (*operands, *[(outputs,)] * has_epilogue)]

    return Program(function, arguments, sizes, TOLERANCES[_result_type(dtype)], cases)


def layer_norm(x: Any, scale: Any, shift: Any) -> Any:
    wide = x.astype("float32")
    normal = (wide - wide.mean(-1, keepdims=True)) * lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    return (normal * scale + shift).astype(x.dtype)


def _rms_norm(x: Any, scale: Any) -> Any:
    wide = x.astype("float32")
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5) * scale).astype(x.dtype)


def _in_f32(function: Callable[[Any], Any], x: Any) -> Any:
    return function(x.astype("float32")).astype(x.dtype)


# Each has the ranks of its arguments.
_NORMS: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "layer_norm": (layer_norm, (2, 1, 1)),
    "rms_norm": (_rms_norm, (2, 1)),
    "add_rms_norm": (lambda x, skip, scale: (x + skip, _rms_norm(x + skip, scale)), (2, 2, 1)),
    "softmax": (functools.partial(_in_f32, jax.nn.softmax), (2,)),
    "log_softmax": (functools.partial(_in_f32, jax.nn.log_softmax), (2,)),
}


def norm(kind: str, dtype: str, cases: Sequence[Sizes] = (), *, is_donated: bool = False, **sizes: int) -> Program:
    function, ranks = _NORMS[kind]

    def arguments(rows: Any, length: Any) -> list[Argument]:
        shapes = [(rows, length)[-rank:] for rank in ranks]
        return [Argument(shape, dtype, (-2, 3), is_donated and not at) for at, shape in enumerate(shapes)]

    return Program(function, arguments, sizes, TOLERANCES[dtype], cases)
