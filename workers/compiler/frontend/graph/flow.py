"""Branches and loops over plain values, in a kernel or in the host program."""

from collections.abc import Callable, Sequence

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Int, Integral

Values = Sequence[Value]


def choose(condition: Bit, types: Sequence[str], then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    """Unlike a select, it does not evaluate the other side, which may be out of bounds."""
    if condition.is_known:
        return then() if condition.truth else otherwise()
    return front.branch(condition.value, then, otherwise, types)


def fold(
    start: Integral, stop: Integral, step: Integral, initial: Values, body: Callable[[Int, Values], Values]
) -> Values:
    types = [value.type for value in initial]
    loop = front.op("scf.for", [*(Int.of(bound).value for bound in (start, stop, step)), *initial], types, regions=1)
    block = front.block(loop.regions[0], ["index", *types])
    counter, *carried = block.arguments
    with front.at(block):
        front.op("scf.yield", body(Int(counter), carried))
    return list(loop.results)


def repeat(initial: Values, goes_on: Callable[[Values], Bit], body: Callable[[Values], Values]) -> Values:
    types = [value.type for value in initial]
    loop = front.op("scf.while", initial, types, regions=2)
    test, step = (front.block(region, types) for region in loop.regions)
    with front.at(test):
        front.op("scf.condition", [goes_on(list(test.arguments)).value, *test.arguments])
    with front.at(step):
        front.op("scf.yield", body(list(step.arguments)))
    return list(loop.results)


def first_where(low: Integral, high: Integral, holds: Callable[[Int], Bit]) -> Int:
    """By bisection, for a condition that stays true once it is. `high` if it never is."""

    def halve(bounds: Values) -> Values:
        low, high = map(Int, bounds)
        is_found = holds(middle := (low + high) // 2)
        return [is_found.select(low, middle + 1).value, is_found.select(middle, high).value]

    return Int(repeat([Int.of(low).value, Int.of(high).value], lambda at: Int(at[0]) < Int(at[1]), halve)[0])
