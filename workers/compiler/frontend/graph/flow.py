"""Emits `scf` branches and loops over plain IR values, in a kernel or in the host program.

Each body is a Python callback that returns what its region yields. `host_flow.py` does the same for whole tensors.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Int, Integral

Values: TypeAlias = Sequence[Value]
# Merges two sets of values into one: a reduction's accumulators with a term, or a scatter's elements with an update.
Combine: TypeAlias = Callable[[Values, Values], Values]


def if_else(
    condition: Bit, types: Sequence[str], then: Callable[[], Values], otherwise: Callable[[], Values]
) -> Values:
    """Emit an `scf.if`, or only one side if the condition is known. Unlike a select, it can guard a load."""
    if condition.is_known:
        return then() if condition.truth else otherwise()
    return front.branch(condition.value, then, otherwise, types)


def for_loop(
    start: Integral, stop: Integral, step: Integral, initial: Values, body: Callable[[Int, Values], Values]
) -> Values:
    """Emit an `scf.for` over `index`. `body` takes the counter and the carried values, and returns the next ones."""
    types = [value.type for value in initial]
    loop = front.op("scf.for", [*(Int.of(bound).value for bound in (start, stop, step)), *initial], types, regions=1)
    block = front.block(loop.regions[0], ["index", *types])
    counter, *carried = block.arguments
    with front.at(block):
        front.op("scf.yield", body(Int(counter), carried))
    return list(loop.results)


def while_loop(initial: Values, condition: Callable[[Values], Bit], body: Callable[[Values], Values]) -> Values:
    """Emit an `scf.while`, and return the carried values that ended it."""
    types = [value.type for value in initial]
    loop = front.op("scf.while", initial, types, regions=2)
    test, step = (front.block(region, types) for region in loop.regions)
    with front.at(test):
        front.op("scf.condition", [condition(list(test.arguments)).value, *test.arguments])
    with front.at(step):
        front.op("scf.yield", body(list(step.arguments)))
    return list(loop.results)


def binary_search(low: Integral, high: Integral, holds: Callable[[Int], Bit]) -> Int:
    """Emit a search for the first number in `[low, high)` for which `holds` is true, or `high` if there is none.

    The condition must stay true for all the numbers after that one.
    """

    def halve(bounds: Values) -> Values:
        low, high = map(Int, bounds)
        is_found = holds(middle := (low + high) // 2)
        return [is_found.select(low, middle + 1).value, is_found.select(middle, high).value]

    initial = [Int.of(low).value, Int.of(high).value]
    return Int(while_loop(initial, lambda bounds: Int(bounds[0]) < Int(bounds[1]), halve)[0])
