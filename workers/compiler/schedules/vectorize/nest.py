"""A kernel's loops and buffers, as a schedule sees them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, defining_op, ops_in, walk
from workers.compiler.ir.elements import Element
from workers.compiler.kernels.kernel import FACTORS, PRODUCT_THREADS, PRODUCT_TILE, Access, Form, Kernel, Size
from workers.compiler.schedules.vectorize.loops import Num, dot, product
from workers.compiler.schedules.vectorize.vectorizer import Address, Wide, Widener, as_number, term_of

_MOST_TURNED = 4
# A launch of teams needs no more threads than this, and 32 bits can count them.
_MOST_THREADS = 2**30


@dataclass(frozen=True)
class Operand:
    buffer: Value
    element: Element
    # For each loop.
    steps: list[Num]
    # The one step is 0 or 1.
    is_flag: bool = False

    def address(self, lanes: Widener, counters: Sequence[Num], along: int = -1, part: int = 0) -> Address:
        position = lanes.ramp(dot(counters, self.steps), self.steps[along], self.is_flag)
        return Address(self.buffer, position, self.element.bytes, part)


def replaced(places: Sequence[Num], loop: int, place: Num) -> list[Num]:
    result = list(places)
    result[loop] = place
    return result


def threads_of(form: Form, team: int, extents: Sequence[Num]) -> Num:
    """How many threads' worth of work a launch has."""
    if form == "map":
        return product(extents)
    if form == "whole rows":
        extents = [*extents[:-1], extents[-1].at_most(1)]
    elif form == "product":
        extents, team = [extents[0], *(each.divided_up(PRODUCT_TILE) for each in extents[1:])], PRODUCT_THREADS
    return (product(extents) * team).at_most(_MOST_THREADS)


def turned_inputs(kernel: Kernel, least: int) -> tuple[int, list[int]] | None:
    """For a transpose: the loop along which some inputs' neighbours lie, and those inputs.

    That loop and the last must have `least` iterations, for all that is known.
    """
    if kernel.form != "map" or any(access.element.lanes > 1 for access in (*kernel.inputs, *kernel.outputs)):
        return None
    found: dict[int, list[int]] = {}
    for number, access in enumerate(kernel.inputs):
        if access.layout == "strided" and access.steps[-1] not in (0, 1) and 1 in access.steps:
            found.setdefault(len(access.steps) - 1 - access.steps[::-1].index(1), []).append(number)
    for loop, numbers in found.items():
        if not any(isinstance(size, int) and size < least for size in (kernel.extents[loop], kernel.extents[-1])):
            return loop, numbers[:_MOST_TURNED]
    return None


def _bound(value: Value) -> int | None:
    op = defining_op(value)
    return int(op.attributes["value"].value) if op is not None and op.name == "arith.constant" else None


class Body:
    """What a schedule needs to know of a kernel's scalar function."""

    def __init__(self, function: Op) -> None:
        self.block = body_of(function)
        self.ops = list(walk(function))
        self.folds = [op for op in ops_in(self.block) if term_of(op)]
        self.factors = next((op for op in self.ops if op.name == FACTORS), None)
        self.results = list(self.ops[-1].operands)
        self.names = [op.name for op in self.ops]
        self.is_complex = any(name.startswith("complex.") for name in self.names)
        # Its only control flow is its reductions.
        self.is_straight = not self.is_complex and sum(len(op.regions) for op in self.ops) == len(self.folds)
        bounds = [_bound(fold.operands[1]) for fold in self.folds]
        self.most_terms = None if None in bounds else max((bound or 0 for bound in bounds), default=1)

    def element_sizes(self, kernel: Kernel) -> list[int]:
        """Of all that it reads, in bytes."""
        loaded = [op.results[0].type.width // 8 for op in self.ops if op.name == "llvm.load"]
        return [*loaded, *(access.element.bytes for access in kernel.inputs)]


class Nest:
    def __init__(self, kernel: Kernel, body: Body, parameters: Sequence[Value]) -> None:
        self.kernel, self.body, self._parameters = kernel, body, parameters
        # An empty loop is never run, but its constant must not become a division by zero.
        self.extents = [self.size(extent or 1) for extent in kernel.extents or (kernel.count,)]
        self.inputs, self.outputs = (list(map(self._operand, side)) for side in (kernel.inputs, kernel.outputs))
        arguments = iter(body.block.arguments)
        self._elements = [list(itertools.islice(arguments, access.element.lanes)) for access in kernel.inputs]
        self._counters = [(next(arguments), loop) for loop in kernel.counters]
        self._shared = {next(arguments): back.resize(parameters[each.position], "i64") for each in kernel.scalars}
        self._shared |= {next(arguments): parameters[table.position] for table in kernel.tables}

    def size(self, size: Size) -> Num:
        return Num(size if isinstance(size, int) else back.resize(self._parameters[size.position], "index"))

    def _operand(self, access: Access) -> Operand:
        if access.layout == "contiguous":
            steps = [product(self.extents[loop + 1 :]) for loop in range(len(self.extents))]
        else:
            steps = list(map(self.size, access.steps or [0] * len(self.extents)))
        return Operand(self._parameters[access.buffer.position], access.element, steps, access.layout == "either")

    def is_even(self, width: int) -> bool:
        """Whether the loop that a reduction's lanes run along is known to be a multiple of this."""
        length = Num(self.body.most_terms or 1) if "rows" in self.kernel.form else self.extents[-1]
        return length.is_multiple_of(width)

    def merge_loops(self) -> None:
        """Makes the last loop longer, for as long as no access and no counter tells it from the one before."""
        while len(self.extents) > 1 and not self._counters and (length := self.extents[-1].known):
            operands = (*self.inputs, *self.outputs)
            pairs = [(each.steps[-2].known, each.steps[-1].known) for each in operands]
            if length > 1 and any(inner is None or outer != inner * length for outer, inner in pairs):
                return
            self.extents[-2:] = [self.extents[-2] * length]
            for operand in operands:
                del operand.steps[-1 if length == 1 else -2]

    def place(self, lanes: Widener, counters: Sequence[Num], along: int | None = -1) -> None:
        """Puts the first lane at these counters, and the others after it along one loop."""
        lanes.values.update(self._shared)
        for argument, loop in self._counters:
            if loop < len(counters):
                is_moving = along is not None and loop == along % len(self.extents) and lanes.width > 1
                lanes.values[argument] = (
                    lanes.ramp(counters[loop], Num(1)) if is_moving else counters[loop].typed("i64")
                )

    def fold_row(self, lanes: Widener, counters: Sequence[Num]) -> None:
        """Emits the reductions, which every place in the last loop shares. `counters` are of the other loops."""
        self.place(lanes, counters, None)
        lanes.evaluate([result for fold in self.body.folds for result in fold.results], self.body.block)

    def terms(self, lanes: Widener) -> Num:
        """Of its one reduction, for the first result."""
        self.place(lanes, [Num(0)] * len(self.extents), None)
        return as_number(lanes.evaluate([self.body.folds[0].operands[1]], self.body.block)[0])

    def factor(self, lanes: Widener, side: int, counters: Sequence[Num], term: Num, along: int | None) -> Value:
        """Of a matrix product. The lanes run along a loop, or with None along the terms."""
        assert self.body.factors
        block = body_of(self.body.folds[0])
        self.place(lanes, counters, along)
        lanes.values[block.arguments[0]] = lanes.ramp(term, Num(int(along is None)))
        return lanes.vectors([self.body.factors.operands[side]], self.body.block, block)[0]

    def compute(
        self, lanes: Widener, counters: Sequence[Num], staged: Mapping[int, Callable[[], Wide]] | None = None
    ) -> list[Value]:
        """`staged` gives those inputs, by number, that the schedule has read itself."""
        self.place(lanes, counters)
        for number, (operand, arguments) in enumerate(zip(self.inputs, self._elements, strict=True)):
            for part, argument in enumerate(arguments):
                lanes.values[argument] = (
                    staged[number]()
                    if staged and number in staged
                    else lanes.load(operand.address(lanes, counters, part=part), operand.element.stored_as)
                )
        return lanes.vectors(self.body.results, self.body.block)

    def store(self, lanes: Widener, counters: Sequence[Num], results: Sequence[Value]) -> None:
        parts = [(operand, part) for operand in self.outputs for part in range(operand.element.lanes)]
        for (operand, part), result in zip(parts, results, strict=True):
            lanes.store(operand.address(lanes, counters, part=part), result)

    def run(
        self, lanes: Widener, counters: Sequence[Num], staged: Mapping[int, Callable[[], Wide]] | None = None
    ) -> None:
        self.store(lanes, counters, self.compute(lanes, counters, staged))
