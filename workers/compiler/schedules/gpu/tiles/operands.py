"""An operand of a tiled kernel, and what emitting its prologue shows about how it lies in memory.

A prologue is arbitrary code, so its layout is found by trial: it is emitted for a vector along each axis, into a region
that is then erased, and the addresses of its loads are examined.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, defining_op, ops_in, producer_of
from workers.compiler.ir.integers import Bit, Unsigned, all_of
from workers.compiler.kernels.body import Subgraph
from workers.compiler.schedules.gpu.block import gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.tiles.shared import OUTER, K, Point
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer
from workers.compiler.schedules.vectorize.lanes import Address, Lanes, Ramp, as_integer, is_uniform
from workers.compiler.schedules.vectorize.reduction import SERIAL
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Emitted, Vectorizer

# Each of these ops gives a multiple of whatever divides both of its last two operands, or its only one.
_KEEPS_DIVISORS = ("addi", "subi", "minui", "minsi", "maxui", "maxsi", "remui", "remsi", "select")
_CASTS = ("index_cast", "index_castui", "extui", "extsi", "trunci")


@dataclass(frozen=True)
class Operand:
    prologue: Subgraph
    # This puts a vectorizer's first lane at a point, and the others after it along an axis.
    bind: Callable[[Vectorizer, Point, str], None]
    extents: Point
    # The type that its tiles hold. A prologue with a wider type is converted to it.
    stored_as: str

    @property
    def element_bytes(self) -> int:
        return int(back.type(self.stored_as).width) // 8

    @property
    def width(self) -> int:
        """The number of elements in a chunk."""
        return CHUNK_BYTES // self.element_bytes

    def read(self, lanes: Vectorizer, at: Point, axis: str) -> Value:
        """Emit the elements from `at` along an axis. The coordinate there is a multiple of the number of lanes."""
        lanes.takes_whole_strips = True
        self.bind(lanes, at, axis)
        (vector,) = lanes.vectors(self.prologue)
        if vectors.scalar_type(vector) == self.stored_as:
            return vector
        narrowing = "arith.trunci" if self.stored_as.startswith("i") else "arith.truncf"
        return back.value(narrowing, [vector], vectors.vector_of(self.stored_as, lanes.width))

    @property
    def guarded(self) -> tuple[Value | None, Subgraph]:
        """Split a prologue of the form `element if condition else 0`, as padding is. Any other has no condition."""
        branch = defining_op(self.prologue.values[0])
        if branch is not None and branch.name == "scf.if" and len(branch.results) == 1:
            then, otherwise = (region.blocks[0] for region in branch.regions)
            element, padding = (ops_in(each)[-1].operands[0] for each in (then, otherwise))
            if _has_no_bit_set(padding):
                return branch.operands[0], Subgraph([element], [*self.prologue.blocks, then])
        return None, self.prologue

    def source(self, at: Point, axis: str) -> tuple[Value, Bit]:
        """Return the address of a chunk of an operand that `is_plain`, and whether to read it. If not, it is zeros."""
        lanes = aligned_lanes(self.width)
        lanes.takes_whole_strips = True
        self.bind(lanes, at, axis)
        condition, element = self.guarded
        wanted = [producer_of(element.values[0]).operands[0], *([] if condition is None else [condition])]
        address, *conditions = lanes.evaluate(Subgraph(wanted, element.blocks))
        assert isinstance(address, Address) and isinstance(address.position, Ramp)
        is_read = all_of(Bit(cast(Value, each)) for each in conditions)
        return address.pointer(address.position.first, self.stored_as), is_read


def _has_no_bit_set(value: Value) -> bool:
    if (op := defining_op(value)) is None or op.name != "arith.constant":
        return False
    number = op.attributes["value"].value
    return bool(number == 0 and math.copysign(1, number) > 0)


@dataclass(frozen=True)
class Reading:
    """How to read an operand."""

    # Its neighbours in memory lie along this axis, as far as can be told.
    axis: str
    # Where this holds, a chunk along `axis` is wholly inside the operand or outside, and each load is an aligned
    # vector.
    is_aligned: Bit
    # The prologue only loads, or gives zeros in place of that, so a chunk need not pass through registers.
    is_plain: bool = False
    # The prologue loads nothing but the chunk, so its address may be computed for a point outside the operand.
    has_one_load: bool = False
    # A branch in the prologue may differ between adjacent elements, so they must be emitted one by one.
    is_scalar: bool = False


class _AlignedVectorizer(GpuVectorizer):
    """A vectorizer for a caller that knows every contiguous load to be aligned. It records what it loads."""

    def __init__(self) -> None:
        super().__init__(SERIAL)
        self.loads: list[Lanes] = []

    def load(self, address: Address, type_: str) -> Lanes:
        self.loads.append(address.position)
        return super().load(address, type_)

    def is_vector_access(self, address: Address, position: Ramp) -> Bit:
        return Bit(position.step.known == 1)

    def _emit(self, op: Op, operands: list[Emitted]) -> Sequence[Emitted]:
        """Keep a strip whole when it moves by a multiple of its length, as it does to the start of a part of K."""
        results = super()._emit(op, operands)
        if op.name == "arith.addi" and isinstance(total := results[0], Ramp):
            ramp, distance = sorted(operands, key=is_uniform)
            is_moved = isinstance(ramp, Ramp) and ramp.strip and is_uniform(distance)
            if is_moved and _sizes_that_align([as_integer(distance)], self.width) == []:
                return [replace(total, strip=self.width)]
        return results


def aligned_lanes(width: int) -> _AlignedVectorizer:
    return _AlignedVectorizer().scope(width)


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Within this context, emit into a region that is erased afterwards."""
    scratch = back.op("scf.execute_region", regions=1)
    try:
        with back.at(back.block(scratch.regions[0])):
            yield
    finally:
        scratch.erase()


def reading_of(operand: Operand) -> Reading:
    """Examine an operand. If its alignment depends on dynamic sizes, this emits the test of those."""
    fallback = Reading(K, Bit(False), is_scalar=True)
    for axis in (K, OUTER):
        lanes, anywhere = aligned_lanes(operand.width), gpu_index("thread_id")
        with on_trial():
            try:
                at = {axis: anywhere * operand.width}
                operand.read(lanes, Point(at.get(OUTER, anywhere), at.get(K, anywhere)), axis)
            except CannotVectorize:
                continue
            varying = [each for each in lanes.loads if not is_uniform(each)]
            firsts = [each.first for each in varying if isinstance(each, Ramp) and each.step.known == 1]
            is_contiguous = len(firsts) == len(varying)
            sizes = _sizes_that_align([operand.extents[axis], *firsts], operand.width) if is_contiguous else None
        # Along an axis that only repeats the elements, the other one may still be contiguous.
        if sizes is not None and (firsts or axis == OUTER):
            condition, element = operand.guarded
            (value,) = element.values
            is_load = (op := defining_op(value)) is not None and op.name == "llvm.load"
            is_plain = is_load and bool(firsts) and str(value.type) == operand.stored_as
            # An address is computed whatever the condition, so it must not depend on a load that the condition guards.
            is_plain &= condition is None or len(lanes.loads) == 1
            is_aligned = all_of((Unsigned(size) % operand.width).equals(0) for size in sizes)
            return Reading(axis, is_aligned, is_plain, len(lanes.loads) == 1)
        if fallback.is_scalar or (firsts and is_contiguous):
            fallback = Reading(axis, Bit(False))
    return fallback


def _sizes_that_align(numbers: Sequence[Unsigned], width: int) -> list[Value] | None:
    """Return kernel parameters which, if they are multiples of `width`, make all the numbers so, or None if none do."""
    parameters: dict[Value, int] = {}

    def are_aligned() -> bool:
        known: dict[Value, int] = {}
        return all(_divisor(each.size, width, parameters, known) == width for each in numbers)

    if not are_aligned():
        return None
    for parameter in parameters:
        parameters[parameter] = 1
        if not are_aligned():
            parameters[parameter] = width
    return [parameter for parameter, divisor in parameters.items() if divisor == width]


def _divisor(number: int | Value, width: int, parameters: dict[Value, int], known: dict[Value, int]) -> int:
    """Return a divisor of `width` that divides the number. A new parameter is assumed to be a multiple."""
    if isinstance(number, int):
        return math.gcd(number, width)
    if (op := defining_op(number)) is None:
        is_parameter = cast(Block, number.owner).owner.operation.name == "gpu.func"
        return parameters.setdefault(number, width) if is_parameter else 1
    if number not in known:
        name = op.name.removeprefix("arith.")
        if name == "constant":
            known[number] = math.gcd(int(op.attributes["value"].value), width)
        elif name in ("muli", *_KEEPS_DIVISORS, *_CASTS):
            divisors = [_divisor(each, width, parameters, known) for each in list(op.operands)[-2:]]
            known[number] = math.gcd(math.prod(divisors), width) if name == "muli" else min(divisors)
    return known.get(number, 1)
