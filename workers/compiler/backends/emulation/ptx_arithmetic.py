"""What PTX's arithmetic instructions compute, where that is too long for a row of `ptx_instructions`.

Each function takes and returns the values of `values`, so calling it emits LLVM IR.
"""

import operator
from collections.abc import Callable

from workers.compiler.backends.emulation.values import (
    BOOL,
    F64,
    U32,
    Type,
    Value,
    call,
    concatenate,
    constant,
    signed,
    where,
)

_TRUE, _FALSE = constant(BOOL, 1), constant(BOOL, 0)
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# Atomics and `redux` combine an old value and a new one with one of these.
COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    **LOGIC,
    "add": operator.add,
    "min": Value.minimum,
    "max": Value.maximum,
    "exch": lambda _, new: new,
    "inc": lambda old, limit: where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: where(old.equals(0) | (old > limit), limit, old - 1),
}
# This maps PTX's name for each comparison to the one that `Value.compare` takes.
RELATIONS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"{name}u": f"u{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lo": "lt",
    "ls": "le",
    "hi": "gt",
    "hs": "ge",
    "num": "ord",
    "nan": "uno",
}
# This maps each mode of rounding to a whole number to its LLVM intrinsic.
INTEGER_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def multiply(a: Value, b: Value, half: str) -> Value:
    """Return the low half, the high half or the whole of a double-width product, for `lo`, `hi` or `wide`."""
    if half == "lo":
        return a * b
    whole = a.widened * b.widened
    return whole if half == "wide" else whole.split(2)[1]


def add(a: Value, b: Value, carry: Value = _FALSE) -> tuple[Value, Value]:
    """Return the sum and the carry out."""
    total, overflow = (a.bits.widened + b.bits + carry).split(2)
    return total, overflow.to(BOOL)


def multiply_add(a: Value, b: Value, c: Value, carry: Value = _FALSE, *, half: str) -> tuple[Value, Value]:
    return add(multiply(a, b, half), c, carry)


def subtract(a: Value, b: Value, borrow: Value = _FALSE) -> tuple[Value, Value]:
    """Return the difference and the borrow out."""
    difference, underflow = (a.bits.widened - b.bits - borrow).split(2)
    return difference, underflow.to(BOOL)


def divide(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the quotient and the remainder. Both are all ones for a divisor of zero, and an overflow wraps round."""
    # The division runs whatever the divisor is. `simulator/checks.py` keeps it from trapping.
    quotient = where(b.equals(-1), -a, a / b) if a.type.kind == "signed" else a / b
    return where(b.equals(0), -1, quotient), where(b.equals(0), -1, a - quotient * b)


def clamped(a: Value, type_: Type) -> Value:
    """Clamp an integer to the range of another integer type, for `cvt.sat`."""
    lowest = -(2 ** (type_.bits - 1)) if type_.kind == "signed" else 0
    return a.to(signed(128)).maximum(lowest).minimum(lowest + 2**type_.bits - 1)


def shift_left(a: Value, amount: Value) -> Value:
    """Shift left. Unlike LLVM's, PTX's shifts are defined for amounts of the width or more."""
    return where(amount < a.type.bits, a << amount, 0)


def shift_right(a: Value, amount: Value) -> Value:
    fill = a >> a.type.bits - 1 if a.type.kind == "signed" else 0
    return where(amount < a.type.bits, a >> amount, fill)


def funnel_shift(low: Value, high: Value, amount: Value, side: str, mode: str) -> Value:
    """Model `shf`: shift the 64 bits of `high` and `low`, and return the word that the bits move into."""
    whole, amount = concatenate([low, high]), amount.minimum(32) if mode == "clamp" else amount & 31
    return (whole << amount).split(2)[1] if side == "l" else (whole >> amount).split(2)[0]


def _low_bits(like: Value, count: Value) -> Value:
    """Return a mask of the lowest `count` bits, with the type of `like`."""
    return ~shift_left(like.like(-1), count)


def extract_field(a: Value, start: Value, length: Value) -> Value:
    """Model `bfe`: extract a bit field, and extend its sign if the type is signed."""
    start, length = start & 255, length & 255
    field = shift_right(a, start) & _low_bits(a, length)
    if a.type.kind != "signed":
        return field
    is_negative = shift_right(field, length - 1).to(BOOL) & (length > 0)
    return where(is_negative, field | ~_low_bits(a, length), field)


def extend_low_bits(a: Value, count: Value, mode: str) -> Value:
    """Model `szext`: extend the lowest `count` bits with their sign or with zeros."""
    return extract_field(a, count.like(0), count.minimum(32) if mode == "clamp" else count & 31)


def insert_field(field: Value, into: Value, start: Value, length: Value) -> Value:
    """Model `bfi`: replace a bit field of `into` with the low bits of `field`."""
    mask = shift_left(_low_bits(into, length & 255), start & 255)
    return into & ~mask | shift_left(field, start & 255) & mask


def leading_zeros(a: Value) -> Value:
    return call("llvm.ctlz", a.type, a, _FALSE).to(U32)


def highest_bit(a: Value, as_shift: str | None) -> Value:
    """Model `bfind`: find the highest bit that differs from the sign, or return -1 if there is none.

    With `as_shift`, the result is its distance from the top bit.
    """
    zeros = leading_zeros(where(a < 0, ~a, a))
    return where(zeros.equals(a.type.bits), -1, zeros if as_shift else -zeros + (a.type.bits - 1))


def permute(a: Value, b: Value, selectors: Value) -> Value:
    """Model `prmt`: each 4-bit selector picks one of the eight bytes of `a` and `b`, or that byte's sign."""

    def byte(selector: Value) -> Value:
        chosen = (concatenate([a, b]) >> (selector & 7) * 8).to(signed(8))
        return where((selector & 8) > 0, chosen >> 7, chosen)

    return concatenate([byte(selectors >> 4 * number) for number in range(4)])


def set_predicates(a: Value, b: Value, c: Value = _TRUE, *, relation: str, logic: str = "and") -> tuple[Value, Value]:
    """Model `setp`: return a comparison and its negation, each combined with the predicate `c`."""
    holds = a.compare(RELATIONS[relation], b)
    return LOGIC[logic](holds, c), LOGIC[logic](~holds, c)


def rounded(a: Value, rounding: str | None) -> Value:
    """Round a float to a whole number, if the opcode names a rounding."""
    return a.apply(INTEGER_ROUNDINGS[rounding]) if rounding else a


def to_integer(a: Value, rounding: str, t: Type, source: Type) -> Value:
    """Convert a float to an integer. NaN becomes 0, or the sign bit alone if either type has 64 bits."""
    for_nan = 1 << t.bits - 1 if 64 in (t.bits, source.bits) else 0
    return where(a.is_nan, for_nan, rounded(a, rounding).to(t))


def to_float(a: Value, t: Type) -> Value:
    """Convert an integer to a float. A 16-bit result is returned as f64, for the caller to round."""
    if t.bits > 16:
        return a.to(t)
    if a.type.bits == 64:
        # Rounding to odd first keeps the two roundings that follow from adding up to a wrong one.
        is_large = a.to(F64).apply("fabs") >= 2.0**53
        a = where(is_large & ((a & 0x7FF) > 0), a & ~0x7FF | 0x800, a)
    return a.to(F64)


def high_word(a: Value) -> Value:
    """Clear the low 32 bits of an f64, which `rcp.approx.f64` neither reads nor produces."""
    return (a.bits & -(2**32)).bitcast(F64)


def to_tf32(a: Value) -> Value:
    """Model `cvt.rna.tf32.f32`: round to 10 bits of fraction, with ties away from zero."""
    return where(a.is_nan, 0x7FFFE000, a.bits + 0x1000 & ~0x1FFF)
