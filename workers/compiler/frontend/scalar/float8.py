"""Floats of 8 bits. They are held as bytes and converted with plain ops, so no target needs to know them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS, Element

if TYPE_CHECKING:
    from workers.compiler.frontend.scalar.expressions import Scalar

_SIGN, _MAGNITUDE = 0x80, 0x7F
# The bits of the mantissa, and the bias of the exponent.
_WIDE = {"f32": (23, 127), "f64": (52, 1023)}


@dataclass(frozen=True)
class _Format:
    mantissa: int
    bias: int
    # The codes of positive values. `overflow` is infinity, or NaN for a format without one.
    largest: int
    overflow: int
    nan: int

    @staticmethod
    def of(element: Element) -> _Format:
        # Here and below, so that no other program waits for NumPy.
        import ml_dtypes

        facts = ml_dtypes.finfo(getattr(ml_dtypes, element.dtype))  # type: ignore[no-untyped-call]
        codes = (_code(number, element) for number in (float(facts.max), math.inf, math.nan))
        return _Format(facts.nmant, 1 - facts.minexp, *codes)

    @property
    def has_negative_zero(self) -> bool:
        """The others use its code for their one NaN."""
        return self.nan != _SIGN


def _code(number: float, element: Element) -> int:
    import ml_dtypes
    import numpy as np

    return int(np.array(number).astype(getattr(ml_dtypes, element.dtype)).view(np.uint8))


def spelled_as_stored(numbers: str, element: str) -> str:
    """What MLIR prints between `dense<` and `>`, for the type that holds this element's values."""
    if not ELEMENTS[element].is_float8 or numbers.startswith('"'):
        return numbers

    def as_byte(number: re.Match[str]) -> str:
        code = int(number[0], 16) if number[0].startswith("0x") else _code(float(number[0]), ELEMENTS[element])
        return str((code ^ _SIGN) - _SIGN)

    return re.sub(r"[^\[\], ]+", as_byte, numbers)


def refuse_plain_arithmetic(op: Op) -> None:
    """An op that is copied into a kernel as it stands would be handed bytes."""
    if op.name in ("linalg.yield", "tensor.extract"):
        return
    for value in (*op.operands, *op.results):
        if (element := TensorType.of(value.type).element).startswith("f8"):
            hint = "Use StableHLO's op, or convert with `stablehlo.convert` first."
            raise Diagnostic(f"'{op.name}' is not supported on {element}", hint, op.location)


def applied(name: str, operands: Sequence[Scalar], result: Element, attributes: Mapping[str, Any]) -> Scalar:
    """An op with such an operand or result. Arithmetic is done in f32, which holds every value, and rounded once."""
    first, *others = operands
    if name == "stablehlo.select":
        return first.select(*others)
    if name == "stablehlo.bitcast_convert":
        byte = _byte(first) if first.element.is_float8 else first.convert("i8")
        return replace(byte, element=result) if result.is_float8 else byte.convert(result.name)
    if name == "stablehlo.convert":
        source = _decoded(first) if first.element.is_float8 else first
        return _encoded(source.real, result) if result.is_float8 else source.convert(result.name)
    if name == "chlo.next_after":
        return _next_after(*operands)
    if name == "stablehlo.reduce_precision":
        raise Diagnostic(f"'{name}' is not supported on {result.name}", "Convert to f32 first.", front.location)
    wide_result = "f32" if result.is_float8 else result.name
    wide = first.widened().apply(name, *(other.widened() for other in others), to=wide_result, **attributes)
    return wide.convert(result.name)


def compared(direction: str, x: Scalar, y: Scalar | float, total_order: bool) -> Scalar:
    if total_order:
        return _rank(x).compare(direction, _rank(x.like(y)))
    return x.widened().compare(direction, y if isinstance(y, int | float) else y.widened())


def _rank(x: Scalar) -> Scalar:
    """An integer that sorts as the total order does. A NaN that has no sign comes first, as in XLA."""
    byte = _byte(x).convert("i32")
    rank = (byte < 0).select(byte ^ _MAGNITUDE, byte)
    return rank if _Format.of(x.element).has_negative_zero else byte.equals(-_SIGN).select(-_SIGN - 1, rank)


def _byte(x: Scalar) -> Scalar:
    return replace(x, element=ELEMENTS["i8"])


def _bits_as(x: Scalar, element: str) -> Scalar:
    return x.apply("bitcast_convert", to=element)


def _decoded(x: Scalar) -> Scalar:
    format_, (mantissa, bias) = _Format.of(x.element), _WIDE["f32"]
    byte = _byte(x).convert("i32")
    magnitude = byte & _MAGNITUDE
    normal = magnitude.apply("shift_left", mantissa - format_.mantissa) + ((bias - format_.bias) << mantissa)
    subnormal = magnitude.convert("f32") * math.ldexp(1, 1 - format_.bias - format_.mantissa)
    value = (magnitude < 1 << format_.mantissa).select(subnormal, _bits_as(normal, "f32"))
    value = (magnitude > format_.largest if format_.has_negative_zero else byte.equals(-_SIGN)).select(math.nan, value)
    if format_.overflow != format_.nan:
        value = magnitude.equals(format_.overflow).select(math.inf, value)
    return _bits_as(_bits_as(value, "i32") | (byte & -(2**31)), "f32")


def _encoded(x: Scalar, to: Element) -> Scalar:
    """Rounds to nearest even. An integer that f32 would round is too large for any of these formats."""
    x = x if x.element.name in _WIDE else x.convert("f32")
    format_, (mantissa, bias) = _Format.of(to), _WIDE[x.element.name]
    integer, dropped = f"i{x.element.bits}", mantissa - format_.mantissa
    bits = _bits_as(x, integer)
    magnitude = bits & (2 ** (x.element.bits - 1) - 1)
    size = _bits_as(magnitude, x.element.name)

    is_odd = magnitude.apply("shift_right_logical", dropped) & 1
    rounded = (magnitude + is_odd + (2 ** (dropped - 1) - 1)).apply("shift_right_logical", dropped)
    normal = rounded - ((bias - format_.bias) << format_.mantissa)
    # The last place of this number is the smallest subnormal, so adding it rounds to a count of those.
    anchor = x.like(math.ldexp(1, 1 - format_.bias + dropped))
    subnormal = _bits_as(size + anchor, integer) - _bits_as(anchor, integer)

    code = (size < math.ldexp(1, 1 - format_.bias)).select(subnormal, normal)
    code = x.differs(x).select(format_.nan, (code > format_.largest).select(format_.overflow, code))
    is_negative = bits < 0 if format_.has_negative_zero else (bits < 0) & code.differs(0)
    return replace(is_negative.select(code | _SIGN, code).convert("i8"), element=to)


def _next_after(x: Scalar, toward: Scalar) -> Scalar:
    byte = _byte(x)
    stepped = ((x < toward) ^ (byte < 0)).select(byte + 1, byte - 1)
    if not _Format.of(x.element).has_negative_zero:
        stepped = stepped.equals(-_SIGN).select(0, stepped)
    stepped = x.equals(0).select((_byte(toward) & -_SIGN) | 1, stepped)
    result = x.equals(toward).select(toward, replace(stepped, element=x.element))
    return (x.differs(x) | toward.differs(toward)).select(math.nan, result)
