"""Sizes, indices and conditions with arithmetic, for the host program and for kernels. What is known is folded."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value

Integral: TypeAlias = "Int | int"


def _arithmetic(name: str, fold: Callable[[int, int], int], neutral: int | None) -> Callable[["Int", Integral], "Int"]:
    def apply(left: "Int", other: Integral) -> "Int":
        right = Int.of(other)
        if left.is_known and right.is_known:
            return Int(fold(left.size, right.size))
        if right.is_known and right.size == neutral:
            return left
        return Int(front.value(f"arith.{name}", [left.value, right.value]))

    return apply


def _comparison(predicate: str, fold: Callable[[int, int], bool]) -> Callable[["Int", Integral], "Bit"]:
    def apply(left: "Int", other: Integral) -> "Bit":
        right = Int.of(other)
        if left.is_known and right.is_known:
            return Bit(fold(left.size, right.size))
        return Bit(front.compare(predicate, left.value, right.value))

    return apply


@dataclass(frozen=True, eq=False)
class Int:
    """A number, or a value of type `index`. `//` and `%` are for operands that are not negative."""

    size: int | Value

    @staticmethod
    def of(number: Integral) -> "Int":
        return number if isinstance(number, Int) else Int(number)

    @property
    def is_known(self) -> bool:
        return isinstance(self.size, int)

    def is_exactly(self, number: int) -> bool:
        return self.is_known and bool(self.size == number)

    @property
    def value(self) -> Value:
        return front.constant(self.size, "index") if self.is_known else self.size

    def __mul__(self, other: Integral) -> "Int":
        return Int(0) if self.is_exactly(0) or Int.of(other).is_exactly(0) else self._times(other)

    def __floordiv__(self, other: Integral) -> "Int":
        # Whatever divides by an empty size is never run.
        return Int(0) if Int.of(other).is_exactly(0) else self._over(other)

    def __mod__(self, other: Integral) -> "Int":
        return Int(0) if Int.of(other).is_exactly(0) or Int.of(other).is_exactly(1) else self._remainder(other)

    def __rsub__(self, other: int) -> "Int":
        return Int(other) - self

    def divided_up(self, other: Integral) -> "Int":
        return (self + other - 1) // other

    def clamped(self, low: Integral, high: Integral) -> "Int":
        return self.at_most(high).at_least(low)

    __add__ = __radd__ = _arithmetic("addi", operator.add, 0)
    __sub__ = _arithmetic("subi", operator.sub, 0)
    _times = _arithmetic("muli", operator.mul, 1)
    _over = _arithmetic("divui", operator.floordiv, 1)
    _remainder = _arithmetic("remui", operator.mod, None)
    at_most, at_least = _arithmetic("minsi", min, None), _arithmetic("maxsi", max, None)
    __lt__, __le__ = _comparison("slt", operator.lt), _comparison("sle", operator.le)
    __gt__, __ge__ = _comparison("sgt", operator.gt), _comparison("sge", operator.ge)
    equals = _comparison("eq", operator.eq)
    # From 0 up to a bound that is not negative, without it.
    is_within = _comparison("ult", lambda number, bound: 0 <= number < bound)


@dataclass(frozen=True, eq=False)
class Bit:
    """A truth, or a value of type `i1`."""

    truth: bool | Value

    @property
    def is_known(self) -> bool:
        return isinstance(self.truth, bool)

    @property
    def value(self) -> Value:
        return front.number(str(self.truth).lower(), "i1") if self.is_known else self.truth

    def __bool__(self) -> bool:
        raise TypeError("a condition of the compiled program cannot steer the compiler")

    def __and__(self, other: "Bit") -> "Bit":
        for one, rest in ((self, other), (other, self)):
            if one.is_known:
                return rest if one.truth else one
        return Bit(front.value("arith.andi", [self.truth, other.truth]))

    def __or__(self, other: "Bit") -> "Bit":
        return ~(~self & ~other)

    def __invert__(self) -> "Bit":
        return Bit(not self.truth if self.is_known else front.value("arith.xori", [self.truth, Bit(True).value]))

    def select(self, then: Integral, otherwise: Integral) -> Int:
        if self.is_known:
            return Int.of(then if self.truth else otherwise)
        return Int(self.pick(Int.of(then).value, Int.of(otherwise).value))

    def pick(self, then: Value, otherwise: Value) -> Value:
        if self.is_known:
            return then if self.truth else otherwise
        return front.value("arith.select", [self.truth, then, otherwise])


Index: TypeAlias = Sequence[Int]


def all_of(conditions: Iterable[Bit]) -> Bit:
    return functools.reduce(operator.and_, conditions, Bit(True))


def product(sizes: Iterable[Int]) -> Int:
    return functools.reduce(lambda total, size: size * total, sizes, Int(1))


@dataclass(frozen=True, eq=False)
class _Digit(Int):
    """The place of a position in one dimension. It remembers, so that putting the places together divides nothing."""

    whole: Int
    # Of all the dimensions that are longer than 1, and which of them this is.
    sizes: Index
    number: int


def flatten(index: Index, sizes: Index) -> Int:
    position, rest = Int(0), [pair for pair in zip(index, sizes, strict=True) if not pair[1].is_exactly(1)]
    while rest:
        (place, size), count = rest[0], 1
        if isinstance(place, _Digit) and _are_all_digits(place, rest):
            size, count = product(place.sizes), len(place.sizes)
            place = place.whole
        position, rest = place + position * size, rest[count:]
    return position


def _are_all_digits(first: _Digit, places: Sequence[tuple[Int, Int]]) -> bool:
    return len(places) >= len(first.sizes) and all(
        isinstance(place, _Digit) and place.sizes is first.sizes and place.number == number and size.size == own.size
        for number, ((place, size), own) in enumerate(zip(places, first.sizes, strict=False))
    )


def unflatten(position: Int, sizes: Index) -> list[Int]:
    wide, places, rest = [size for size in sizes if not size.is_exactly(1)], [], position
    for size in reversed(wide[1:]):
        places.append(rest % size)
        rest //= size
    digits = (_Digit(place.size, position, wide, at) for at, place in enumerate([rest, *reversed(places)]))
    return [Int(0) if size.is_exactly(1) else next(digits) if len(wide) > 1 else position for size in sizes]


def replaced(index: Index, dimension: int, place: Integral) -> list[Int]:
    return [*index[:dimension], Int.of(place), *index[dimension + 1 :]]
