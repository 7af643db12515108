"""A kernel bound to the parameters of the function that is being emitted.

A schedule decides where its lanes are in the loop nest, as a list of loop counters. `Nest` then emits the loads, the
body and the stores for those iterations.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, defining_op
from workers.compiler.ir.elements import Element
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.body import Subgraph
from workers.compiler.kernels.kernel import Access, LoopNest, Size, Update
from workers.compiler.schedules.vectorize.lanes import Address, Lanes, Ramp, as_integer
from workers.compiler.schedules.vectorize.loops import ZERO, trip_count
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Vectorizer

# This maps the number of each input that a schedule has staged, as a transpose does, to a function that reads it back.
StagedInputs: TypeAlias = Mapping[int, Callable[[], Lanes]]


@dataclass(frozen=True)
class Buffer:
    """An input or output, with a stride for each loop."""

    pointer: Value
    element: Element
    strides: list[Unsigned]
    is_stride_0_or_1: bool = False

    def position(self, counters: Sequence[Unsigned]) -> Unsigned:
        return sum((counter * stride for counter, stride in zip(counters, self.strides, strict=True)), start=ZERO)

    def address(self, lanes: Vectorizer, counters: Sequence[Unsigned], along: int = -1, part: int = 0) -> Address:
        """Return the lanes' addresses, when the first is at `counters` and the others follow it along one loop."""
        position = lanes.ramp(self.position(counters), self.strides[along], self.is_stride_0_or_1)
        return Address(self.pointer, position, self.element.bytes, part)


class Nest:
    def __init__(self, kernel: LoopNest, parameters: Sequence[Value], index_type: str = "index") -> None:
        """`index_type` is the type of the extents and of a strided access's strides. Only a GPU map narrows it."""
        self.kernel, self._parameters, self._index_type = kernel, parameters, index_type
        # A kernel without extents gets one loop over its count. A kernel with an empty loop is never launched, but its
        # code must not divide by a constant 0.
        self.extents = [self.size(extent or 1) for extent in kernel.extents or (kernel.count,)]
        # These products may not fit a narrow index type even if the tensor does, since it may be empty.
        wide = [each if each.is_known else Unsigned(each.typed("index")) for each in self.extents]
        self._row_major = [trip_count(wide[loop + 1 :]) for loop in range(len(wide))]
        self.inputs, self.outputs = (list(map(self._buffer, side)) for side in (kernel.inputs, kernel.outputs))
        arguments = iter(kernel.body.block.arguments)
        self._input_arguments = [list(itertools.islice(arguments, each.element.parts)) for each in kernel.inputs]
        self._counter_arguments = [(next(arguments), loop) for loop in kernel.counters]
        # The scalars and the tables, which are the same in every iteration, by the body's argument for each.
        self.invariants = {next(arguments): back.resize(parameters[each.position], "i64") for each in kernel.scalars}
        self.invariants |= {next(arguments): parameters[table.position] for table in kernel.tables}

    def size(self, size: Size) -> Unsigned:
        if isinstance(size, int):
            return Unsigned(size)
        return Unsigned(back.resize(self._parameters[size.position], self._index_type))

    def _buffer(self, access: Access) -> Buffer:
        if access.layout == "contiguous":
            strides = list(self._row_major)
        else:
            # A uniform access lists no strides.
            strides = list(map(self.size, access.strides or [0] * len(self.extents)))
        return Buffer(self._parameters[access.buffer.position], access.element, strides, access.layout == "either")

    def collapse_loops(self) -> None:
        """Merge the last two loops for as long as no access or counter tells them apart, to lengthen the last.

        The last must have a static length. This changes `extents` and the buffers' strides in place, so loop numbers
        from the kernel no longer apply.
        """
        while len(self.extents) > 1 and not self._counter_arguments and (length := self.extents[-1].known):
            buffers = (*self.inputs, *self.outputs)
            strides = [(each.strides[-2].known, each.strides[-1].known) for each in buffers]
            if length > 1 and any(inner is None or outer != inner * length for outer, inner in strides):
                return
            self.extents[-2:] = [self.extents[-2] * length]
            for buffer in buffers:
                del buffer.strides[-1 if length == 1 else -2]

    def bind_counters(self, lanes: Vectorizer, counters: Sequence[Unsigned], along: int | None = -1) -> None:
        """Put the first lane at `counters`, and the others after it along one loop, or with None at the same place."""
        lanes.values.update(self.invariants)
        for argument, loop in self._counter_arguments:
            # A fused row reduction passes no counter for the last loop, on which the totals do not depend.
            if loop < len(counters):
                varies = along is not None and loop == along % len(self.extents) and lanes.width > 1
                lanes.values[argument] = lanes.counter(counters[loop]) if varies else counters[loop].typed("i64")

    def reduction_length(self, lanes: Vectorizer, batch: Unsigned) -> Unsigned:
        """Emit the number of terms of the first result of a batch. For a matmul this is K, or its part of a split K."""
        body = self.kernel.body
        self.bind_counters(lanes, [batch, *[ZERO] * (len(self.extents) - 1)], None)
        return as_integer(lanes.evaluate(Subgraph([body.reductions[0].length], [body.block]))[0])

    def matmul_operand(
        self, lanes: Vectorizer, operand: Subgraph, counters: Sequence[Unsigned], k: Unsigned, along: int | None
    ) -> Value:
        """Emit a vector of one of a contraction's `operands`. The lanes run along a loop, or with None along K."""
        self.bind_matmul(lanes, counters, k, along)
        return lanes.vectors(operand)[0]

    def bind_matmul(self, lanes: Vectorizer, counters: Sequence[Unsigned], k: Unsigned, along: int | None) -> None:
        self.bind_counters(lanes, counters, along)
        lanes.values[self.kernel.body.reductions[0].counter] = lanes.counter(k) if along is None else k.value

    def table_of(self, load: Op) -> Value:
        """Return the buffer that one of the body's loads reads."""
        pointer = load.operands[0]
        while (step := defining_op(pointer)) is not None:
            pointer = step.operands[0]
        return self.invariants[pointer]

    def compute(
        self, lanes: Vectorizer, counters: Sequence[Unsigned], staged: StagedInputs | None = None
    ) -> list[Value]:
        """Load the inputs and emit what `lanes` has not yet emitted of the body, along the last loop."""
        self.bind_counters(lanes, counters)
        for number, (buffer, arguments) in enumerate(zip(self.inputs, self._input_arguments, strict=True)):
            for part, argument in enumerate(arguments):
                lanes.values[argument] = (
                    staged[number]()
                    if staged and number in staged
                    else lanes.load(buffer.address(lanes, counters, part=part), buffer.element.stored_as)
                )
        return lanes.vectors(self.kernel.body.outputs)

    def store(self, lanes: Vectorizer, counters: Sequence[Unsigned], results: Sequence[Value]) -> None:
        parts = [(buffer, part) for buffer in self.outputs for part in range(buffer.element.parts)]
        for (buffer, part), result in zip(parts, results, strict=True):
            lanes.store(buffer.address(lanes, counters, part=part), result)

    def run(self, lanes: Vectorizer, counters: Sequence[Unsigned], staged: StagedInputs | None = None) -> None:
        """Compute the lanes' iterations, and store their results."""
        results = self.compute(lanes, counters, staged)
        if isinstance(self.kernel, Update):
            self._store_in_place(lanes, results[:-1])
        else:
            self.store(lanes, counters, results)

    def _store_in_place(self, lanes: Vectorizer, parts: Sequence[Value]) -> None:
        """Store an update's elements where its body says."""
        (output,), position = self.outputs, lanes.values[self.kernel.body.outputs.values[-1]]
        assert not isinstance(position, Address)
        if lanes.width > 1 and not (isinstance(position, Ramp) and position.step.known == 1):
            raise CannotVectorize
        for part, value in enumerate(parts):
            lanes.store(Address(output.pointer, position, output.element.bytes, part), value)
