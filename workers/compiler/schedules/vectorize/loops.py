"""The positions and loops of a schedule. Nothing here is negative, and what is known is folded."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value

ROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <disable = true>>"

Numeric: TypeAlias = "Num | int"
Carried: TypeAlias = Sequence[Value]


def _arithmetic(name: str, fold: Callable[[int, int], int], neutral: int | None) -> Callable[["Num", Numeric], "Num"]:
    def apply(left: "Num", other: Numeric) -> "Num":
        right = Num.of(other)
        if left.known is not None and right.known is not None:
            return Num(fold(left.known, right.known))
        if neutral is not None and right.known == neutral:
            return left
        if name in ("addi", "muli") and left.known == neutral:
            return right
        if (name == "muli" and 0 in (left.known, right.known)) or (name == "remui" and right.known == 1):
            return Num(0)
        return Num(back.value(f"arith.{name}", [left.value, right.value]))

    return apply


def _comparison(predicate: str) -> Callable[["Num", Numeric], Value]:
    return lambda left, right: back.compare(predicate, left.value, Num.of(right).value)


@dataclass(frozen=True, eq=False)
class Num:
    """A number, or a value of type `index`."""

    held: int | Value

    @staticmethod
    def of(number: Numeric) -> "Num":
        return number if isinstance(number, Num) else Num(number)

    @property
    def known(self) -> int | None:
        return self.held if isinstance(self.held, int) else None

    @property
    def value(self) -> Value:
        return self.typed("index")

    def typed(self, type_: str) -> Value:
        return back.constant(self.held, type_) if isinstance(self.held, int) else back.resize(self.held, type_)

    def is_multiple_of(self, number: int) -> bool:
        return number == 1 or (self.known is not None and self.known % number == 0)

    def divided_up(self, other: Numeric) -> "Num":
        return (self + (Num.of(other) - 1)) // other

    __add__ = _arithmetic("addi", operator.add, 0)
    __sub__ = _arithmetic("subi", operator.sub, 0)
    __mul__ = _arithmetic("muli", operator.mul, 1)
    __floordiv__ = _arithmetic("divui", operator.floordiv, 1)
    __mod__ = _arithmetic("remui", operator.mod, None)
    __and__ = _arithmetic("andi", operator.and_, None)
    at_most, at_least = _arithmetic("minui", min, None), _arithmetic("maxui", max, None)
    __lt__, equals = _comparison("ult"), _comparison("eq")


def product(numbers: Iterable[Num]) -> Num:
    return functools.reduce(operator.mul, numbers, Num(1))


def dot(left: Sequence[Num], right: Sequence[Num]) -> Num:
    return functools.reduce(operator.add, (one * other for one, other in zip(left, right, strict=True)), Num(0))


def digits(number: Num, extents: Sequence[Num], type_: str = "index") -> list[Num]:
    """Its place in each of these loops, outermost first. They are divided as `type_`, which may be cheaper."""
    places = []
    for extent in reversed(extents[1:]):
        if extent.known == 1 or type_ == "index":
            rest = number // extent
        else:
            rest = Num(back.resize(back.value("arith.divui", [number.typed(type_), extent.typed(type_)]), "index"))
        places.append(Num(0) if extent.known == 1 else number - rest * extent)
        number = rest
    return [number, *reversed(places)] if extents else []


def pick(condition: Value, then: Numeric, otherwise: Numeric) -> Num:
    return Num(back.value("arith.select", [condition, Num.of(then).value, Num.of(otherwise).value]))


def both(left: Value, right: Value) -> Value:
    return back.value("arith.andi", [left, right])


def loop(
    start: Numeric,
    stop: Numeric,
    step: Numeric,
    body: Callable[[Num, Carried], Carried | None],
    initial: Carried = (),
    hint: str | None = ROLLED,
) -> Carried:
    """By default LLVM leaves it as it is, which is what keeps a schedule cheap to compile."""
    start, stop, step = map(Num.of, (start, stop, step))
    if start.known is not None and stop.known is not None and step.known and stop.known <= start.known + step.known:
        return (body(start, initial) or ()) if start.known < stop.known else initial
    types = [value.type for value in initial]
    op = back.op("scf.for", [start.value, stop.value, step.value, *initial], types, regions=1)
    if hint:
        op.attributes["loop_annotation"] = back.attribute(hint)
    block = back.block(op.regions[0], ["index", *types])
    counter, *carried = block.arguments
    with back.at(block):
        back.op("scf.yield", body(Num(counter), carried) or ())
    return list(op.results)


def each(
    start: Numeric, stop: Numeric, step: Numeric, body: Callable[[Num], object], hint: str | None = ROLLED
) -> None:
    def turn(counter: Num, _: Carried) -> None:
        body(counter)

    loop(start, stop, step, turn, hint=hint)


@dataclass(frozen=True)
class Strips:
    """How a loop is cut into runs of neighbours, one for each lane."""

    width: int
    # The last run gets code of its own, so that the others need no mask.
    is_peeled: bool = False
    hint: str | None = ROLLED

    def run(
        self,
        bounds: tuple[Num, Num, Num],
        is_whole: bool,
        body: Callable[[Num, Num | None, Carried], Carried | None],
        initial: Carried = (),
    ) -> Carried:
        """`body` takes a run's start, and its length if that may be short. With `is_whole`, none is."""
        start, stop, step = bounds

        def full(first: Num, carried: Carried) -> Carried | None:
            return body(first, None, carried)

        def partial(first: Num, carried: Carried) -> Carried | None:
            return body(first, (stop - first).at_most(self.width), carried)

        if is_whole or not self.is_peeled:
            return loop(start, stop, step, full if is_whole else partial, initial, self.hint)
        last = stop - (stop - start) % step
        carried = loop(start, last, step, full, initial, self.hint)
        types = [value.type for value in initial]
        return back.branch(last < stop, lambda: partial(last, carried), lambda: carried, types)
