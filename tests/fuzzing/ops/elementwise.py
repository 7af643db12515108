"""Elementwise ops."""

import operator

import ml_dtypes
import numpy as np

from tests.fuzzing.builder import require
from tests.fuzzing.operands import like, of_type, predicate
from tests.fuzzing.ops.table import op
from tests.fuzzing.program import BOOLEANS, DTYPES, FLOATS, INTEGERS, NUMBERS, SIGNED, Value
from tests.fuzzing.ranges import Range

_RANGE_OF = {"add": operator.add, "sub": operator.add, "mul": operator.mul, "max": operator.or_, "min": operator.or_}
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")


def combine(b, x, y):
    """Append a binary op on two values of one shape and type."""
    if x.dtype in BOOLEANS:
        return b.emit(f"lax.{b.choice(*_BITWISE, 'max', 'min')}({x}, {y})", like=x)
    name = b.choice("add", "add", "sub", "sub", "mul", "mul", "max", "min")
    (x, y), within = b.exact([x, y], _RANGE_OF[name])
    return b.emit(f"lax.{name}({x}, {y})", within, like=x)


def tolerance(dtype, wide_ulps, narrow_ulps):
    """The relative error to allow. f16 and bf16 are computed in f32, so only their own roundings count."""
    return float(ml_dtypes.finfo(dtype).eps) * (narrow_ulps if np.dtype(dtype).itemsize == 2 else wide_ulps)


@op(14)
def arithmetic(b, x):
    combine(b, *b.shuffled([x, like(b, x)]))


@op(3)
def integer_arithmetic(b, x):
    """Append a bitwise op, a shift or a division. Division by zero and oversized shifts must match XLA too."""
    x = of_type(b, x, INTEGERS)
    b.emit(f"lax.{b.choice(*_BITWISE, *_SHIFTS, 'div', 'div', 'rem', 'rem')}({x}, {like(b, x)})", like=x)


@op(4)
def unary(b, x):
    if x.dtype in FLOATS:
        whole = x.range.rounded()
        choices = [(f"lax.{name}({x})", whole) for name in ("floor", "ceil", "round", "sign")]
        choices += [(f"jnp.rint({x})", whole), (f"-{x}", x.range), (f"abs({x})", x.range)]
        b.emit(*b.choice(*choices), like=x)
        return
    names = ["bitwise_not"] + ["neg", "sign", "population_count", "clz"] * (x.dtype in INTEGERS)
    b.emit(f"lax.{b.choice(*names, *['abs'] * (x.dtype in SIGNED))}({x})", like=x)


@op(1)
def power(b, x):
    x = of_type(b, x, NUMBERS)
    (x,), within = b.exact([x], lambda each: each * each * each | each * each)
    b.emit(f"lax.integer_pow({x}, {b.choice(2, 3)})", within, like=x)


@op(1)
def float_division(b, x):
    """Append a division by a power of two or a remainder, both of which are exact."""
    x = of_type(b, x, FLOATS)
    (x,), within = b.exact([x], lambda each: Range(each.bound, each.step / 4))
    name, divisor = b.choice(("div", 2), ("div", -4), ("rem", 3), ("rem", -2))
    b.emit(f"lax.{name}({x}, {b.literal(x.dtype, divisor)})", within, like=x)


@op(3)
def compare(b, x):
    source = f"lax.{b.choice('eq', 'ne', 'lt', 'le', 'gt', 'ge')}({x}, {like(b, x)})"
    if x.dtype in FLOATS and b.has_nans and b.chance(0.3):
        source = f"jnp.{b.choice('isfinite', 'isnan', 'isinf')}({x})"
    b.emit(source, like=Value("", x.shape, "bool"))


@op(4)
def select(b, x):
    y = like(b, x)
    b.emit(f"lax.select({predicate(b, x)}, {x}, {y})", x.range | y.range, like=x)


@op(1)
def clamp(b, x):
    x = of_type(b, x, NUMBERS)
    low, high = like(b, x), like(b, x)
    b.emit(f"lax.clamp({low}, {x}, {high})", low.range | x.range | high.range, like=x)


@op(4)
def convert(b, x):
    b.convert(x, b.dtype([each for each in DTYPES if each != x.dtype]))


@op(1)
def bitcast(b, x):
    require(x.dtype in INTEGERS)
    dtype = b.choice(*(each for each in INTEGERS if each != x.dtype))
    ratio = np.dtype(dtype).itemsize // np.dtype(x.dtype).itemsize
    require(ratio <= 1 or x.shape[-1:] == (ratio,))
    # XLA cannot refine the symbolic sizes of a bitcast that changes the width.
    require(ratio == 1 or all(isinstance(size, int) for size in x.shape))
    b.emit(f"lax.bitcast_convert_type({x}, {dtype!r})")


@op(2)
def approximate(b, x):
    """Append a math function. Each side may err by 8 ULPs, or by one rounding to a narrow type."""
    require(not b.depth)
    x = of_type(b, x, FLOATS)
    x = x if x.range.bound <= 64 else b.narrow(x, 64)
    name = b.choice("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt", "div")
    operands = x.name
    if name == "div":
        y = like(b, x)
        operands += f", jnp.where({y} == 0, {b.literal(x.dtype, 3)}, {y})"
    b.emit(f"lax.{name}({operands})", tolerance=tolerance(x.dtype, 2 if name in ("sqrt", "div") else 16, 1), like=x)
