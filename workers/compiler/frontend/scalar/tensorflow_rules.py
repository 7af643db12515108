"""TensorFlow's elementwise ops, each as a rule on one element.

To add an op, add a row to `RULES`, and a NumPy reference to the tests' `tensorflow_references.py`. The legalize stage,
the partitioner and a manifest's `op = "..."` all read this table. Manifests are read in the user's process, so this
module must not import MLIR.

A rule says nothing of shapes beyond `broadcasts`. The special ways in which `BiasAdd` and `Select` line up a vector are
in `legalize/dialects/tensorflow.py`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from workers.compiler.ir.elements import ELEMENTS

if TYPE_CHECKING:
    from workers.compiler.frontend.scalar.expressions import Scalar

# Each is a set of `Element.kind` letters: boolean, signed integer, unsigned integer, float and complex.
BOOL, INTEGER, FLOAT, INEXACT, REAL, NUMBER, ANY = "b", "iu", "f", "fc", "iuf", "iufc", "biufc"
_MANTISSA_BITS = {
    "bf16": 7,
    "f16": 10,
    "f32": 23,
    "f64": 52,
    "complex<f32>": 23,
    "complex<f64>": 52,
    # An 8-bit float's name gives the number after its M, as in f8E4M3FN.
    **{name: int(name.partition("M")[2][0]) for name, element in ELEMENTS.items() if element.is_float8},
}


@dataclass(frozen=True)
class Rule:
    """What one op accepts and computes."""

    # The op accepts operands of these kinds.
    kinds: str
    # Its positional parameters are the operands. Its keyword-only ones are the op's attributes, under TensorFlow's
    # names, and `to`, which is the result's element type.
    lower: Callable[..., Scalar]
    # The result's element type is the operands', a boolean, the type of a complex operand's parts, the complex type
    # made of the operands, or whatever the source declares.
    result: Literal["same", "bool", "part", "complex", "declared"] = "same"
    # Floats of 8 or 16 bits are computed in f32 and rounded once.
    widen: bool = False
    # The first operand is a boolean, whatever the others are.
    has_condition: bool = False
    # The operands broadcast as in NumPy. Otherwise they must have equal shapes or be scalars.
    broadcasts: bool = True

    @property
    def arity(self) -> int:
        return sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in self._parameters)

    @property
    def attributes(self) -> list[str]:
        return [each.name for each in self._parameters if each.kind is each.KEYWORD_ONLY]

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.lower).parameters.values())

    def result_for(self, element: str) -> str:
        """The result's element type for operands of this one. For a "declared" result, it is the operands' own."""
        part = ELEMENTS[element].stored_as if ELEMENTS[element].kind == "c" else element
        return {"bool": "i1", "part": part, "complex": f"complex<{element}>"}.get(self.result, element)


def _unary(name: str, kinds: str) -> Rule:
    return Rule(kinds, lambda x: x.apply(name))


def _binary(name: str, kinds: str) -> Rule:
    return Rule(kinds, lambda x, y: x.apply(name, y))


def _comparison(direction: str, kinds: str) -> Rule:
    return Rule(kinds, lambda x, y: x.compare(direction, y), result="bool")


def _unless_zero(function: Callable[[Scalar, Scalar], Scalar]) -> Rule:
    """A rule that gives `function(x, y)`, or zero wherever `x` is zero, even if `y` is NaN."""
    return Rule(INEXACT, lambda x, y: x.equals(0).select(x, function(x, y)), widen=True)


def _conjugate(z: Scalar) -> Scalar:
    return z.real.with_imaginary(-z.imag) if z.element.kind == "c" else z


def _signs_differ(x: Scalar, y: Scalar) -> Scalar:
    """Whether exactly one of the two is negative. It is false if `x` is zero."""
    return x.differs(0) & ((x < 0) ^ (y < 0))


def _floor_div(x: Scalar, y: Scalar) -> Scalar:
    quotient = x / y
    if x.element.kind == "f":
        # A negative quotient that underflows to -0, as 1 / -inf does, still floors to -1.
        return (quotient.equals(0) & _signs_differ(x, y)).select(-1, quotient.apply("floor"))
    # Integer division truncates, so an inexact negative quotient is one too high. Division by zero keeps its -1.
    return (y.differs(0) & _signs_differ(x % y, y)).select(quotient - 1, quotient)


def _floor_mod(x: Scalar, y: Scalar) -> Scalar:
    remainder = x % y
    return _signs_differ(remainder, y).select(remainder + y, remainder)


def _truncate_div(x: Scalar, y: Scalar) -> Scalar:
    quotient = x / y
    return (quotient < 0).select(quotient.apply("ceil"), quotient.apply("floor")) if x.element.kind == "f" else quotient


def _clip(x: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return x.apply("minimum", high).apply("maximum", low)


def _shift(name: str, x: Scalar, count: Scalar) -> Scalar:
    """Shift by a count that is clamped to the type's width, as TensorFlow does. StableHLO shifts every bit out."""
    return x.apply(name, _clip(count, 0, x.element.bits - 1))


def _right_shift(x: Scalar, count: Scalar) -> Scalar:
    return _shift("shift_right_logical" if x.element.kind == "u" else "shift_right_arithmetic", x, count)


def _cast(x: Scalar, *, to: str, Truncate: bool = False) -> Scalar:
    """Convert. With `Truncate`, a float loses its extra mantissa bits in place of being rounded."""
    # The two defaults make this negative, so that nothing is truncated, unless both types are floats or complex.
    dropped = _MANTISSA_BITS.get(x.element.name, 0) - _MANTISSA_BITS.get(to, 64)
    if not Truncate or dropped <= 0:
        return x.convert(to)
    if x.element.kind == "c":
        part = ELEMENTS[to].stored_as if ELEMENTS[to].kind == "c" else to
        real, imaginary = (_cast(half, to=part, Truncate=True) for half in (x.real, x.imag))
        return real.with_imaginary(imaginary) if ELEMENTS[to].kind == "c" else real
    bits = x.apply("bitcast_convert", to=f"i{x.element.bits}") & -(2**dropped)
    return x.differs(x).select(x, bits.apply("bitcast_convert", to=x.element.name)).convert(to)


def _squared_difference(x: Scalar, y: Scalar) -> Scalar:
    difference = x - y
    return difference * _conjugate(difference)


def _selu(x: Scalar) -> Scalar:
    # The constants are SELU's scale, and its scale times alpha.
    return (x > 0).select(x * 1.0507009873554805, x.apply("exponential_minus_one") * 1.7580993408473768)


def _softplus(x: Scalar) -> Scalar:
    # This is log(1 + exp(x)), in a form whose exponential cannot overflow.
    return x.apply("maximum", 0) + (-abs(x)).apply("exponential").apply("log_plus_one")


RULES: dict[str, Rule] = {
    "Abs": Rule(REAL, lambda x: abs(x)),
    "Acos": _unary("chlo.acos", INEXACT),
    "Acosh": _unary("chlo.acosh", INEXACT),
    "Add": _binary("add", NUMBER),
    "AddV2": _binary("add", NUMBER),
    "Angle": Rule(INEXACT, lambda z: z.imag.apply("atan2", z.real), result="part"),
    "ApproximateEqual": Rule(
        INEXACT, lambda x, y, *, tolerance=1e-5: abs(x - y) < tolerance, result="bool", broadcasts=False
    ),
    "Asin": _unary("chlo.asin", INEXACT),
    "Asinh": _unary("chlo.asinh", INEXACT),
    "Atan": _unary("chlo.atan", INEXACT),
    "Atan2": _binary("atan2", FLOAT),
    "Atanh": _unary("chlo.atanh", INEXACT),
    "BiasAdd": _binary("add", NUMBER),
    "BitwiseAnd": _binary("and", INTEGER),
    "BitwiseOr": _binary("or", INTEGER),
    "BitwiseXor": _binary("xor", INTEGER),
    "Cast": Rule(ANY, _cast, result="declared"),
    "Ceil": _unary("ceil", FLOAT),
    "ClipByValue": Rule(REAL, _clip, broadcasts=False),
    "Complex": Rule(FLOAT, lambda real, imaginary: real.with_imaginary(imaginary), result="complex"),
    "ComplexAbs": Rule(INEXACT, lambda z: abs(z), result="part"),
    "Conj": Rule(INEXACT, _conjugate),
    "Cos": _unary("cosine", INEXACT),
    "Cosh": _unary("chlo.cosh", INEXACT),
    "Digamma": _unary("chlo.digamma", FLOAT),
    "Div": _binary("divide", NUMBER),
    "DivNoNan": Rule(INEXACT, lambda x, y: y.equals(0).select(0, x / y)),
    "Elu": Rule(FLOAT, lambda x: (x > 0).select(x, x.apply("exponential_minus_one"))),
    "Equal": _comparison("EQ", ANY),
    "Erf": _unary("chlo.erf", FLOAT),
    "Erfc": _unary("chlo.erfc", FLOAT),
    "Exp": _unary("exponential", INEXACT),
    "Expm1": _unary("exponential_minus_one", INEXACT),
    "Floor": _unary("floor", FLOAT),
    "FloorDiv": Rule(REAL, _floor_div),
    "FloorMod": Rule(REAL, _floor_mod),
    "Greater": _comparison("GT", REAL),
    "GreaterEqual": _comparison("GE", REAL),
    "Identity": Rule(ANY, lambda x: x),
    "Imag": Rule(INEXACT, lambda z: z.imag, result="part"),
    "Inv": Rule(NUMBER, lambda x: 1 / x),
    "Invert": _unary("not", INTEGER),
    "IsFinite": Rule(FLOAT, lambda x: x.apply("is_finite", to="i1"), result="bool"),
    "IsInf": Rule(FLOAT, lambda x: x.apply("chlo.is_inf", to="i1"), result="bool"),
    "IsNan": Rule(FLOAT, lambda x: x.differs(x), result="bool"),
    "LeakyRelu": Rule(FLOAT, lambda x, *, alpha=0.2: (x > 0).select(x, x * alpha)),
    "LeftShift": Rule(INTEGER, lambda x, count: _shift("shift_left", x, count)),
    "Less": _comparison("LT", REAL),
    "LessEqual": _comparison("LE", REAL),
    "Lgamma": _unary("chlo.lgamma", FLOAT),
    "Log": _unary("log", INEXACT),
    "Log1p": _unary("log_plus_one", INEXACT),
    "LogicalAnd": _binary("and", BOOL),
    "LogicalNot": _unary("not", BOOL),
    "LogicalOr": _binary("or", BOOL),
    "Maximum": _binary("maximum", REAL),
    "Minimum": _binary("minimum", REAL),
    "Mod": _binary("remainder", REAL),
    "Mul": _binary("multiply", NUMBER),
    "MulNoNan": Rule(INEXACT, lambda x, y: y.equals(0).select(0, x * y)),
    "Neg": _unary("negate", NUMBER),
    "NextAfter": _binary("chlo.next_after", FLOAT),
    "NotEqual": _comparison("NE", ANY),
    "OnesLike": Rule(ANY, lambda x: x.like(1)),
    "Polygamma": _binary("chlo.polygamma", FLOAT),
    "Pow": _binary("power", NUMBER),
    "Real": Rule(INEXACT, lambda z: z.real, result="part"),
    "RealDiv": _binary("divide", NUMBER),
    "Reciprocal": Rule(NUMBER, lambda x: 1 / x),
    "Relu": Rule(REAL, lambda x: x.apply("maximum", 0)),
    "Relu6": Rule(REAL, lambda x: _clip(x, 0, 6)),
    "ReluGrad": Rule(REAL, lambda gradient, feature: (feature > 0).select(gradient, 0)),
    "RightShift": Rule(INTEGER, _right_shift),
    "Rint": _unary("round_nearest_even", FLOAT),
    "Round": Rule(REAL, lambda x: x.apply("round_nearest_even") if x.element.kind == "f" else x),
    "Rsqrt": _unary("rsqrt", INEXACT),
    "Select": Rule(ANY, lambda condition, x, y: condition.select(x, y), has_condition=True, broadcasts=False),
    "SelectV2": Rule(ANY, lambda condition, x, y: condition.select(x, y), has_condition=True),
    "Selu": Rule(FLOAT, _selu, widen=True),
    "Sigmoid": _unary("logistic", INEXACT),
    "Sign": Rule(NUMBER, lambda x: x.apply("minimum", 1) if x.element.kind == "u" else x.apply("sign")),
    "Sin": _unary("sine", INEXACT),
    "Sinh": _unary("chlo.sinh", INEXACT),
    "Softplus": Rule(FLOAT, _softplus, widen=True),
    "Softsign": Rule(FLOAT, lambda x: x / (abs(x) + 1), widen=True),
    "Sqrt": _unary("sqrt", INEXACT),
    "Square": Rule(NUMBER, lambda x: x * x),
    "SquaredDifference": Rule(NUMBER, _squared_difference),
    "StopGradient": Rule(ANY, lambda x: x),
    "Sub": _binary("subtract", NUMBER),
    "Tan": _unary("tan", INEXACT),
    "Tanh": _unary("tanh", INEXACT),
    "TruncateDiv": Rule(REAL, _truncate_div),
    "TruncateMod": _binary("remainder", REAL),
    "Xdivy": _unless_zero(lambda x, y: x / y),
    "Xlog1py": _unless_zero(lambda x, y: x * y.apply("log_plus_one")),
    "Xlogy": _unless_zero(lambda x, y: x * y.apply("log")),
    "ZerosLike": Rule(ANY, lambda x: x.like(0)),
    "Zeta": _binary("chlo.zeta", FLOAT),
}
