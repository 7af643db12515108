"""Symbolic integers and conditions, for sizes and indices in the host program and in kernels.

An `Int` is a Python number or an IR value. Its operators fold what is known at compile time, and emit `arith` ops at
the current insertion point for the rest, so one piece of code serves static and dynamic shapes:

    (Int(8) * 4).known              # 32, and nothing is emitted
    Int(size).divided_up(4)         # %0 = arith.addi %size, 3; %1 = arith.divui %0, 4
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias, TypeVar

from workers.compiler.ir.contexts import current_builder
from workers.compiler.ir.core import Value

Integral: TypeAlias = "Int | int"


@dataclass(frozen=True, eq=False)
class Int:
    """A number, or an IR value of type `index` or of any integer type. Both operands of an op must have one type.

    Comparisons, `at_most` and `at_least` are signed. `//` and `%` are only for operands that are not negative.
    """

    # The number or the IR value, which may be a coordinate or any other integer as well as a size.
    size: int | Value
    # The letter that `arith` uses for this signedness, as in `slt` and `minsi`.
    _SIGN: ClassVar[str] = "s"

    @classmethod
    def of(cls, number: "Integral | Value") -> Self:
        return number if isinstance(number, cls) else cls(number.size if isinstance(number, Int) else number)

    @property
    def known(self) -> int | None:
        """The number, if it is known at compile time."""
        return self.size if isinstance(self.size, int) else None

    @property
    def is_known(self) -> bool:
        return isinstance(self.size, int)

    def is_exactly(self, number: int) -> bool:
        """Return whether this is known at compile time to be `number`. `equals` emits a test instead."""
        return self.known == number

    def is_multiple_of(self, number: int) -> bool:
        """Return whether this is known at compile time to be a multiple of `number`."""
        return number == 1 or (isinstance(self.size, int) and self.size % number == 0)

    @property
    def value(self) -> Value:
        """The IR value. A known number becomes a constant of type `index`."""
        return current_builder().constant(self.size, "index") if isinstance(self.size, int) else self.size

    def typed(self, type_: str) -> Value:
        """Return the IR value as `type_`, zero-extended or truncated."""
        builder = current_builder()
        return builder.constant(self.size, type_) if isinstance(self.size, int) else builder.resize(self.size, type_)

    def __add__(self, other: Integral) -> Self:
        return self.of(other) if self.known == 0 else self._apply("addi", operator.add, other, neutral=0)

    def __radd__(self, other: int) -> Self:
        return self + other

    def __sub__(self, other: Integral) -> Self:
        return self._apply("subi", operator.sub, other, neutral=0)

    def __rsub__(self, other: int) -> Self:
        return self.of(other) - self

    def __mul__(self, other: Integral) -> Self:
        if self.known == 0 or _known(other) == 0:
            return self.of(0)
        return self.of(other) if self.known == 1 else self._apply("muli", operator.mul, other, neutral=1)

    def __floordiv__(self, other: Integral) -> Self:
        # Code that divides by the size of an empty dimension never runs, so any result will do.
        return self.of(0) if _known(other) == 0 else self._apply("divui", operator.floordiv, other, neutral=1)

    def __mod__(self, other: Integral) -> Self:
        return self.of(0) if _known(other) in (0, 1) else self._apply("remui", operator.mod, other)

    def __and__(self, other: Integral) -> Self:
        return self._apply("andi", operator.and_, other)

    def __xor__(self, other: Integral) -> Self:
        return self.of(other) if self.known == 0 else self._apply("xori", operator.xor, other, neutral=0)

    def divided_up(self, other: Integral) -> Self:
        """Divide and round up. As with `//`, neither operand may be negative."""
        return (self + (self.of(other) - 1)) // other

    def at_most(self, other: Integral) -> Self:
        return self._apply(f"min{self._SIGN}i", min, other)

    def at_least(self, other: Integral) -> Self:
        return self._apply(f"max{self._SIGN}i", max, other)

    def clamped(self, low: Integral, high: Integral) -> Self:
        """Clamp to `[low, high]`. If `high` is below `low`, the result is `low`."""
        return self.at_most(high).at_least(low)

    def __lt__(self, other: Integral) -> "Bit":
        return self._compare(f"{self._SIGN}lt", operator.lt, other)

    def __le__(self, other: Integral) -> "Bit":
        return self._compare(f"{self._SIGN}le", operator.le, other)

    def __gt__(self, other: Integral) -> "Bit":
        return self._compare(f"{self._SIGN}gt", operator.gt, other)

    def __ge__(self, other: Integral) -> "Bit":
        return self._compare(f"{self._SIGN}ge", operator.ge, other)

    def equals(self, other: Integral) -> "Bit":
        return self._compare("eq", operator.eq, other)

    def is_within(self, bound: Integral) -> "Bit":
        """Test `0 <= self < bound` with one comparison. The bound must not be negative."""
        return self._compare("ult", lambda number, limit: 0 <= number < limit, bound)

    def _apply(self, name: str, fold: Callable[[int, int], int], other: Integral, neutral: int | None = None) -> Self:
        """Fold or emit a binary op. `neutral` is the right operand that leaves the left one unchanged."""
        left, right = self.size, other.size if isinstance(other, Int) else other
        if isinstance(right, int):
            if isinstance(left, int):
                return self.of(fold(left, right))
            if right == neutral:
                return self
        return self.of(current_builder().value(f"arith.{name}", _values(left, right)))

    def _compare(self, predicate: str, fold: Callable[[int, int], bool], other: Integral) -> "Bit":
        left, right = self.size, other.size if isinstance(other, Int) else other
        if isinstance(left, int) and isinstance(right, int):
            return Bit(fold(left, right))
        return Bit(current_builder().compare(predicate, *_values(left, right)))


class Unsigned(Int):
    """An `Int` that compares as unsigned. Schedules count with these, since no position in a kernel is negative."""

    _SIGN = "u"


_Number = TypeVar("_Number", bound=Int)


def _known(number: Integral) -> int | None:
    return number.known if isinstance(number, Int) else number


def _values(left: int | Value, right: int | Value) -> list[Value]:
    """Return both operands as IR values. A number becomes a constant of the other operand's type."""
    if isinstance(left, int):
        assert not isinstance(right, int)
        return [current_builder().constant(left, right.type), right]
    return [left, current_builder().constant(right, left.type) if isinstance(right, int) else right]


@dataclass(frozen=True, eq=False)
class Bit:
    """A condition: a Python bool, or an IR value of type `i1`."""

    truth: bool | Value

    @property
    def is_known(self) -> bool:
        return isinstance(self.truth, bool)

    @property
    def value(self) -> Value:
        if isinstance(self.truth, bool):
            return current_builder().number(str(self.truth).lower(), "i1")
        return self.truth

    def __bool__(self) -> bool:
        raise TypeError("a condition of the compiled program cannot steer the compiler")

    def __and__(self, other: "Bit") -> "Bit":
        for one, rest in ((self, other), (other, self)):
            if isinstance(one.truth, bool):
                return rest if one.truth else one
        return Bit(current_builder().value("arith.andi", [self.value, other.value]))

    def __or__(self, other: "Bit") -> "Bit":
        return ~(~self & ~other)

    def __invert__(self) -> "Bit":
        if isinstance(self.truth, bool):
            return Bit(not self.truth)
        return Bit(current_builder().value("arith.xori", [self.truth, Bit(True).value]))

    def select(self, then: Integral, otherwise: Integral) -> Int:
        """Choose between two integers of type `index`."""
        if isinstance(self.truth, bool):
            return Int.of(then if self.truth else otherwise)
        return Int(self.pick(Int.of(then).value, Int.of(otherwise).value))

    def pick(self, then: Value, otherwise: Value) -> Value:
        """Choose between two IR values of any one type. Both are computed, so this cannot guard a load."""
        if isinstance(self.truth, bool):
            return then if self.truth else otherwise
        return current_builder().value("arith.select", [self.truth, then, otherwise])


# One integer for each dimension, outermost first: the coordinates of an element, or the sizes of a tensor.
Index: TypeAlias = Sequence[Int]


def all_of(conditions: Iterable[Bit]) -> Bit:
    return functools.reduce(operator.and_, conditions, Bit(True))


def product(sizes: Iterable[Int]) -> Int:
    return functools.reduce(lambda total, size: size * total, sizes, Int(1))


@dataclass(frozen=True, eq=False)
class _Coordinate(Int):
    """A coordinate that remembers the flat position that it came from, so that `flatten` can undo `unflatten`."""

    position: Int
    # The sizes, other than those of 1, that the position was split by.
    sizes: Index
    dimension: int

    @classmethod
    def of(cls, number: "Integral | Value") -> Int:  # type: ignore[override]
        """Arithmetic on a coordinate gives a plain integer."""
        return Int.of(number)


def flatten(index: Index, sizes: Index) -> Int:
    """Return the row-major position of an element. Coordinates from `unflatten` cost no division or multiplication."""
    position = Int(0)
    rest = [(coordinate, size) for coordinate, size in zip(index, sizes, strict=True) if not size.is_exactly(1)]
    while rest:
        (coordinate, size), count = rest[0], 1
        if isinstance(coordinate, _Coordinate) and _starts_whole_split(coordinate, rest):
            # These dimensions count as one, whose coordinate is the position that they were split from.
            size, count = product(coordinate.sizes), len(coordinate.sizes)
            coordinate = coordinate.position
        position, rest = coordinate + position * size, rest[count:]
    return position


def _starts_whole_split(first: _Coordinate, dimensions: Sequence[tuple[Int, Int]]) -> bool:
    """Return whether the (coordinate, size) pairs start with all the coordinates of `first`'s position, in order."""
    return len(dimensions) >= len(first.sizes) and all(
        isinstance(coordinate, _Coordinate)
        # Each call of `unflatten` makes its own list, so this tells that both come from one call.
        and coordinate.sizes is first.sizes
        and coordinate.dimension == dimension
        and size.size == split_size.size
        for dimension, ((coordinate, size), split_size) in enumerate(zip(dimensions, first.sizes, strict=False))
    )


def unflatten(position: Int, sizes: Index) -> list[Int]:
    """Return the coordinates of the element at a row-major position."""
    non_unit = [size for size in sizes if not size.is_exactly(1)]
    if len(non_unit) <= 1:
        return [Int(0) if size.is_exactly(1) else position for size in sizes]
    inner, rest = [], position
    # The position is in bounds, so the outermost coordinate is what remains after the others.
    for size in reversed(non_unit[1:]):
        inner.append(rest % size)
        rest //= size
    coordinates = (_Coordinate(each.size, position, non_unit, at) for at, each in enumerate([rest, *reversed(inner)]))
    return [Int(0) if size.is_exactly(1) else next(coordinates) for size in sizes]


def regrouped(index: Index, sizes: Sequence[int], to: Sequence[int]) -> list[Int]:
    """Return the coordinates that an element has after a reshape. Only dimensions that are merged or split cost ops."""
    result: list[Int] = []
    first = 0
    for stop in range(1, len(sizes) + 1):
        ends = (end for end in range(len(result), len(to) + 1) if math.prod(to[:end]) == math.prod(sizes[:stop]))
        if (end := max(ends, default=None)) is not None:
            position = flatten(index[first:stop], list(map(Int, sizes[first:stop])))
            result += unflatten(position, list(map(Int, to[len(result) : end])))
            first = stop
    return result


def replaced(index: Sequence[_Number], dimension: int, coordinate: "_Number | int") -> list[_Number]:
    """Return a copy of `index` with one coordinate changed. A negative dimension counts from the end."""
    result = list(index)
    result[dimension] = result[dimension].of(coordinate)
    return result
