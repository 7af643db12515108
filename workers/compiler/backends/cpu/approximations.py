"""Math functions of f32 as plain arithmetic, which lanes can share. docs/schedules.md has their errors.

The coefficients are minimax fits of the relative error, over the ranges that the comments give, lowest power first.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, replace
from workers.compiler.ir.vectors import multiply_add

# (e^r - 1 - r) / r^2, for |r| up to ln(2) / 2.
_EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518)
# (ln(1 + f) - f + f^2 / 2) / f^3, for 1 + f from the root of a half to that of two.
_LOG = (0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201759, -0.13160183, 0.12761575, -0.07634493)
# (sin(r) - r) / r^3 and (cos(r) - 1 + r^2 / 2) / r^4 in r^2, for |r| up to pi / 4.
_SIN, _COS = (-0.16666655, 0.008332156, -0.00019514632), (0.041666646, -0.001388731, 2.4432413e-05)
# Numerators and denominators of f(x) / x in x^2, up to where f rounds to 1.
_TANH = (
    (1.0, 0.13382688, 0.0034974578, 2.0635825e-05, 1.3384295e-08),
    (1.0, 0.46716008, 0.025884362, 0.00032885178, 7.790251e-07),
)
_ERF = (
    (1.1283792, 0.1902461, 0.05271922, 0.0037563, 0.00028424093, 2.045694e-06),
    (1.0, 0.5019342, 0.11403512, 0.014951183, 0.0011594568, 3.8012608e-05),
)
# The first has so few digits that its product with an exponent is exact.
# Written out, since `math.log` would give the build machine's last digit.
_LOG_OF_TWO = 0.6931471805599453
_LN2 = (0.693359375, _LOG_OF_TWO - 0.693359375)
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
# Adding one of these rounds to a whole number, and leaves it in the low bits.
_ROUNDER, _WIDE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52
_ROOT_OF_HALF, _FRACTION_BITS = 0x3F3504F3, 23
_PREDICATES = {"==": 1, ">": 2, ">=": 3, "<": 4}


def _constant(number: float, type_: str) -> Value:
    if type_.startswith("i"):
        return back.constant(int(number), type_)
    return back.number("0x" + struct.pack(">f" if type_ == "f32" else ">d", number).hex().upper(), type_)


def _operator(of_floats: str, of_integers: str) -> Callable[["_N", "_N | float"], "_N"]:
    return lambda left, right: left.apply(f"arith.{of_integers if left.type.startswith('i') else of_floats}", right)


@dataclass(frozen=True)
class _N:
    """A float or an integer, with arithmetic."""

    value: Value

    @property
    def type(self) -> str:
        return str(self.value.type)

    def like(self, other: "_N | float") -> "_N":
        return other if isinstance(other, _N) else _N(_constant(other, self.type))

    def apply(self, name: str, *others: "_N | float", to: str | None = None) -> "_N":
        return _N(back.value(name, [self.value, *(self.like(other).value for other in others)], to or self.type))

    def times_plus(self, factor: "_N | float", term: "_N | float") -> "_N":
        return _N(multiply_add(self.value, self.like(factor).value, self.like(term).value))

    def test(self, relation: str, other: "_N | float") -> Value:
        return back.value("arith.cmpf", [self.value, self.like(other).value], "i1", predicate=_PREDICATES[relation])

    def unless(self, condition: Value, instead: "_N | float") -> "_N":
        return _N(back.value("arith.select", [condition, self.like(instead).value, self.value]))

    def at_most(self, bound: float) -> "_N":
        """NaN stays."""
        return self.unless(self.test(">", bound), bound)

    def recast(self) -> "_N":
        """A float's bits, or the float that has these."""
        return self.apply("arith.bitcast", to={"f": "i", "i": "f"}[self.type[0]] + self.type[1:])

    def polynomial(self, coefficients: Sequence[float]) -> "_N":
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total

    __add__, __sub__, __mul__ = _operator("addf", "addi"), _operator("subf", "subi"), _operator("mulf", "muli")
    __truediv__, __and__, __xor__ = _operator("divf", ""), _operator("", "andi"), _operator("", "xori")
    __lshift__, __rshift__ = _operator("", "shli"), _operator("", "shrsi")


def _power_of_two(exponent: _N) -> _N:
    return ((exponent + 127) << _FRACTION_BITS).recast()


def _reduced(x: _N) -> tuple[_N, _N]:
    """The integer n and the fraction f for which e^x is 2^n (1 + f)."""
    shifted = x.times_plus(1 / _LOG_OF_TWO, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.times_plus(-_LN2[1], whole.times_plus(-_LN2[0], x))
    return shifted.recast() - x.like(_ROUNDER).recast(), (rest * rest).times_plus(rest.polynomial(_EXP), rest)


def _exp(x: _N, scales: bool) -> _N:
    # An underflow takes some processors a hundred cycles, and a masked softmax has many, so they are not computed.
    is_zero = x.test("<", -104)
    exponent, fraction = _reduced(x.unless(is_zero, 0).at_most(89))
    if scales:
        operands = [(fraction + 1).value, exponent.value]
        # MLIR's own op for it takes no vector of exponents.
        sizes = {"operandSegmentSizes": "array<i32: 2, 0>", "op_bundle_sizes": "array<i32>"}
        return _N(back.value("llvm.call_intrinsic", operands, "f32", intrin='"llvm.ldexp"', **sizes)).unless(is_zero, 0)
    half = exponent >> 1
    return ((fraction + 1) * _power_of_two(half) * _power_of_two(exponent - half)).unless(is_zero, 0)


def _expm1(x: _N) -> _N:
    exponent, fraction = _reduced(x.unless(x.test("<", -20), -20).at_most(89))
    # Half of the result, since the whole power may overflow where the result does not.
    scale = _power_of_two(exponent - 1)
    result = (fraction.times_plus(scale, scale - 0.5) * 2).unless(back.compare("eq", exponent.value, 0), fraction)
    return result.unless(x.test("==", 0), x)


def _log_of_normal(x: _N, offset: _N, correction: _N | None = None) -> _N:
    """ln(x) + offset ln(2) + correction."""
    bits = x.recast() - _ROOT_OF_HALF
    exponent = (bits >> _FRACTION_BITS).apply("arith.sitofp", to="f32") + offset
    f = ((bits & (2**_FRACTION_BITS - 1)) + _ROOT_OF_HALF).recast() - 1
    small = exponent.times_plus(_LN2[1], correction) if correction else exponent * _LN2[1]
    return exponent.times_plus(_LN2[0], (f * f).times_plus(f.polynomial((-0.5, *_LOG)), small) + f)


def _with_log_limits(result: _N, x: _N) -> _N:
    special = x.unless(x.test("<", 0), math.nan).unless(x.test("==", 0), -math.inf)
    return special.unless(back.value("arith.andi", [x.test(">", 0), x.test("<", math.inf)]), result)


def _log(x: _N) -> _N:
    is_tiny = x.test("<", math.ldexp(1, -126))
    scaled = x * x.like(1).unless(is_tiny, 2**_FRACTION_BITS)
    return _with_log_limits(_log_of_normal(scaled, x.like(0).unless(is_tiny, -_FRACTION_BITS)), x)


def _log1p(x: _N) -> _N:
    whole = x + 1
    result = _log_of_normal(whole, x.like(0), (x - (whole - 1)) / whole)
    return _with_log_limits(result, whole).unless(whole.test("==", 1), x)


def _saturating(x: _N, fit: tuple[Sequence[float], ...], limit: float) -> _N:
    """An odd function that rounds to 1 from `limit` on."""
    size = x.apply("math.absf")
    square = size * size
    ratio = size * square.polynomial(fit[0]) / square.polynomial(fit[1])
    return ratio.at_most(1).unless(size.test(">=", limit), 1).apply("math.copysign", x)


def _sine(x: _N, name: str) -> _N:
    """The range is reduced in f64, which has the digits for all but huge arguments. Those go to libm."""

    def reduced() -> list[Value]:
        wide = x.apply("arith.extf", to="f64")
        shifted = wide.times_plus(2 / math.pi, _WIDE_ROUNDER)
        turns = shifted - _WIDE_ROUNDER
        rest = turns.times_plus(-_HALF_PI[1], turns.times_plus(-_HALF_PI[0], wide)).apply("arith.truncf", to="f32")
        quadrant, square = shifted.recast().apply("arith.trunci", to="i32") + (name == "math.cos"), rest * rest
        sine = (rest * square).times_plus(square.polynomial(_SIN), rest).apply("math.copysign", rest)
        result = sine.unless(back.compare("ne", (quadrant & 1).value, 0), square.polynomial((1, -0.5, *_COS)))
        result = (result.recast() ^ ((quadrant & 2) << 30)).recast()
        return [(result.unless(x.test("==", 0), x) if name == "math.sin" else result).value]

    near = reduced()
    return _N(
        back.branch(x.apply("math.absf").test(">", 2**20), lambda: [x.apply(name).value], lambda: near, ["f32"])[0]
    )


def approximate(op: Op, scales: bool) -> bool:
    """Replaces the op, if there is an approximation for it. `scales` is whether ldexp is an instruction."""
    rules: dict[str, Callable[[_N], _N]] = {
        "math.cos": lambda x: _sine(x, "math.cos"),
        "math.erf": lambda x: _saturating(x, _ERF, 3.92),
        "math.exp": lambda x: _exp(x, scales),
        "math.expm1": _expm1,
        "math.log": _log,
        "math.log1p": _log1p,
        "math.sin": lambda x: _sine(x, "math.sin"),
        "math.tanh": lambda x: _saturating(x, _TANH, 9.011),
    }
    if op.name not in rules or str(op.results[0].type) != "f32":
        return False
    with back.at(op):
        replace(op, [rules[op.name](_N(op.operands[0])).value])
    return True
