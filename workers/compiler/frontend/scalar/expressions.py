"""One element of a tensor, as a rank-0 StableHLO value with arithmetic. Lowering rules are written in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from workers.compiler.frontend.scalar import float8
from workers.compiler.frontend.scalar.corrections import corrected
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS, Element

Operand: TypeAlias = "Scalar | float"


def _binary(name: str, swap: bool = False) -> Callable[["Scalar", Operand], "Scalar"]:
    return lambda self, other: self.like(other).apply(name, self) if swap else self.apply(name, other)


def _comparison(direction: str) -> Callable[["Scalar", Operand], "Scalar"]:
    return lambda self, other: self.compare(direction, other)


@dataclass(frozen=True, eq=False)
class Scalar:
    value: Value
    element: Element

    @staticmethod
    def wrap(value: Value, element: Element) -> "Scalar":
        """From a plain signless value."""
        tensor = front.value("tensor.from_elements", [value], f"tensor<{element.signless}>")
        return Scalar(_retype(tensor, _held_as(element)), element)

    def unwrap(self) -> Value:
        return front.value("tensor.extract", [_retype(self.value, self.element.signless)], self.element.signless)

    def like(self, number: Operand) -> "Scalar":
        """A constant of this type."""
        if isinstance(number, Scalar):
            return number
        if self.element.kind == "c":
            return self.real.like(number).convert(self.element.name)
        if self.element.is_float8:
            return self.widened().like(number).convert(self.element.name)
        type_ = front.type(f"tensor<{self.element.name}>")
        if self.element.kind == "f":
            rounded = front.ir.FloatAttr.get(type_.element_type, float(number), front.location)
            value = front.ir.DenseElementsAttr.get_splat(type_, rounded)
        else:
            value = f"dense<{int(number)}> : {type_}"
        return Scalar(front.value("stablehlo.constant", [], type_, value=value), self.element)

    def apply(self, name: str, *others: Operand, to: str | None = None, **attributes: Any) -> "Scalar":
        """A StableHLO op, or one named with its dialect, whose result has element type `to` or this one."""
        name = name if "." in name else f"stablehlo.{name}"
        operands = [self, *map(self.like, others)]
        result = to or self.element.name
        if ELEMENTS[result].is_float8 or any(operand.element.is_float8 for operand in operands):
            return float8.applied(name, operands, ELEMENTS[result], attributes)
        return corrected(name, operands, ELEMENTS[result]) or self.stock(name, *operands[1:], to=result, **attributes)

    def stock(self, name: str, *others: "Scalar", to: str | None = None, **attributes: Any) -> "Scalar":
        """The op itself, left to MLIR's own lowering."""
        result = ELEMENTS[to] if to else self.element
        operands = [self.value, *(other.value for other in others)]
        return Scalar(front.value(name, operands, f"tensor<{_held_as(result)}>", **attributes), result)

    def native(self, build: Callable[..., Value], *others: "Scalar") -> "Scalar":
        """What `build` makes of the plain values, for things that StableHLO cannot say."""
        return Scalar.wrap(build(self.unwrap(), *(other.unwrap() for other in others)), self.element)

    def convert(self, to: str) -> "Scalar":
        return self if to == self.element.name else self.apply("convert", to=to)

    def widened(self) -> "Scalar":
        return self.convert("f32") if self.element.is_half or self.element.is_float8 else self

    def compare(self, direction: str, other: Operand, total_order: bool = False) -> "Scalar":
        if self.element.is_float8:
            return float8.compared(direction, self, other, total_order)
        attributes = {"comparison_direction": f"#stablehlo<comparison_direction {direction}>"}
        if total_order:
            attributes["compare_type"] = "#stablehlo<comparison_type TOTALORDER>"
        return self.stock("stablehlo.compare", self.like(other), to="i1", **attributes)

    def select(self, then: Operand, otherwise: Operand) -> "Scalar":
        model = then if isinstance(then, Scalar) else otherwise
        assert isinstance(model, Scalar)
        return self.stock("stablehlo.select", model.like(then), model.like(otherwise), to=model.element.name)

    def with_imaginary(self, imaginary: "Scalar") -> "Scalar":
        return self.stock("stablehlo.complex", imaginary, to=f"complex<{self.element.name}>")

    @property
    def real(self) -> "Scalar":
        return self.stock("stablehlo.real", to=self.element.stored_as) if self.element.kind == "c" else self

    @property
    def imag(self) -> "Scalar":
        return self.stock("stablehlo.imag", to=self.element.stored_as) if self.element.kind == "c" else self.like(0)

    def __abs__(self) -> "Scalar":
        if self.element.kind == "u":
            return self
        return self.apply("abs", to=self.element.stored_as if self.element.kind == "c" else None)

    def __neg__(self) -> "Scalar":
        return self.apply("negate")

    def __invert__(self) -> "Scalar":
        return self.apply("not")

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __mod__ = _binary("remainder")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("LT", "LE", "GT", "GE"))
    equals, differs = map(_comparison, ("EQ", "NE"))


def _held_as(element: Element) -> str:
    return element.signless if element.is_float8 else element.name


def _retype(tensor: Value, element: str) -> Value:
    type_ = front.type(f"tensor<{element}>")
    return tensor if tensor.type == type_ else front.value("builtin.unrealized_conversion_cast", [tensor], type_)
