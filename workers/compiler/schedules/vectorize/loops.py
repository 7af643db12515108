"""The loops and branches that schedules are built from. What is known at compile time is folded away."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Type, Value
from workers.compiler.ir.integers import Bit, Unsigned

# By default LLVM is told to leave a schedule's loops alone, which keeps compile times short.
NO_UNROLL = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <disable = true>>"
ZERO, ONE = Unsigned(0), Unsigned(1)

# The values that a loop carries from one iteration to the next.
Carried: TypeAlias = Sequence[Value]


def unrolled(count: int) -> str:
    """Return the annotation that has LLVM unroll a loop this many times."""
    return f"#llvm.loop_annotation<vectorize = <disable = true>, unroll = <count = {count} : i32>>"


def trip_count(extents: Iterable[Unsigned]) -> Unsigned:
    """Return the number of iterations of a nest of loops."""
    return math.prod(extents, start=ONE)


def delinearize(iteration: Unsigned, extents: Sequence[Unsigned], divide_as: str = "index") -> list[Unsigned]:
    """Split a row-major iteration number into each loop's counter, outermost first.

    An `index` is 64 bits wide, and a GPU divides those slowly, so `divide_as` may name a narrower type that suffices.
    """
    inner = []
    for extent in reversed(extents[1:]):
        if extent.known == 1 or divide_as == "index":
            quotient = iteration // extent
        else:
            narrow = back.value("arith.divui", [iteration.typed(divide_as), extent.typed(divide_as)])
            quotient = Unsigned(back.resize(narrow, "index"))
        inner.append(ZERO if extent.known == 1 else iteration - quotient * extent)
        iteration = quotient
    return [iteration, *reversed(inner)] if extents else []


def active_lanes(first: Unsigned, extent: Unsigned, width: int) -> Unsigned | None:
    """Return how many of `width` iterations from `first` lie within a loop, or None if all are known to.

    `first` must be a multiple of `width`, and the result holds only if it is less than `extent`.
    """
    return None if extent.is_multiple_of(width) else (extent - first).at_most(width)


def when(
    condition: Bit,
    then: Callable[[], Sequence[Value] | None],
    otherwise: Callable[[], Sequence[Value] | None] | None = None,
    results: Sequence[str | Type] = (),
) -> list[Value]:
    """Emit an `scf.if`, or only the side that is taken if the condition is known."""
    if not isinstance(condition.truth, bool):
        return back.branch(condition.truth, then, otherwise, results)
    taken = then if condition.truth else otherwise
    return list(taken() or ()) if taken else []


def loop(
    start: Unsigned | int,
    stop: Unsigned | int,
    step: Unsigned | int,
    body: Callable[[Unsigned, Carried], Carried | None],
    initial: Carried = (),
    annotation: str | None = NO_UNROLL,
) -> Carried:
    """Emit an `scf.for` over `index`, and return its results. A loop known to run at most once is left out."""
    start, stop, step = map(Unsigned.of, (start, stop, step))
    if start.known is not None and stop.known is not None and step.known and stop.known <= start.known + step.known:
        return (body(start, initial) or ()) if start.known < stop.known else initial
    types = [value.type for value in initial]
    op = back.op("scf.for", [start.value, stop.value, step.value, *initial], types, regions=1)
    if annotation:
        op.attributes["loop_annotation"] = back.attribute(annotation)
    block = back.block(op.regions[0], ["index", *types])
    counter, *carried = block.arguments
    with back.at(block):
        back.op("scf.yield", body(Unsigned(counter), carried) or ())
    return list(op.results)


def for_each(
    start: Unsigned | int, stop: Unsigned | int, step: Unsigned | int, body: Callable[[Unsigned], object]
) -> None:
    """Emit a loop that carries no values."""

    def iteration(counter: Unsigned, _: Carried) -> None:
        body(counter)

    loop(start, stop, step, iteration)


@dataclass(frozen=True)
class StripMining:
    """How a loop is cut into strips of `width` adjacent iterations, one for each lane of a vector."""

    width: int
    # If set, a last strip that is short gets code of its own, so that the others need no mask.
    is_peeled: bool = False
    annotation: str | None = NO_UNROLL

    def run(
        self,
        start: Unsigned,
        stop: Unsigned,
        body: Callable[[Unsigned, Unsigned | None, Carried], Carried | None],
        *,
        is_exact: bool,
        step: Unsigned | None = None,
        initial: Carried = (),
    ) -> Carried:
        """Emit the loop over the strips, which start `step` apart (by default, `width`).

        `body` takes a strip's first iteration, its number of active lanes (None if all are), and the carried values.
        `is_exact` promises that no strip is short.
        """
        step = step or Unsigned(self.width)

        def full(first: Unsigned, carried: Carried) -> Carried | None:
            return body(first, None, carried)

        def masked(first: Unsigned, carried: Carried) -> Carried | None:
            return body(first, (stop - first).at_most(self.width), carried)

        if is_exact or not self.is_peeled:
            return loop(start, stop, step, full if is_exact else masked, initial, self.annotation)
        full_end = stop - (stop - start) % step
        carried = loop(start, full_end, step, full, initial, self.annotation)
        types = [value.type for value in initial]
        return when(full_end < stop, lambda: masked(full_end, carried), lambda: carried, types)
