"""The CPU schedule of a `Forall`. A tile is one iteration, or some adjacent ones that run in the lanes of vectors.

The body is emitted op by op, in order. Each of its loops that is marked as SIMD is strip-mined, and each reduction loop
takes a vector of terms at a time. A loop that the vectorizer cannot take stays scalar, and the others are not affected.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, body_of, integers, ops_in, walk
from workers.compiler.ir.cpu_lowering import IN_LIBM
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.ir.marks import SIMD, TRANSPOSE
from workers.compiler.kernels.body import ReductionLoop
from workers.compiler.kernels.kernel import Forall
from workers.compiler.schedules.cpu.schedule import CpuSchedule, Tiles, fitted, stack_array, widths_near
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import CpuVectorizer, reversed_lanes
from workers.compiler.schedules.schedule import Knob, knob
from workers.compiler.schedules.vectorize.lanes import Address, Lanes, Ramp, as_integer, is_uniform
from workers.compiler.schedules.vectorize.loops import NO_UNROLL, ONE, Carried, StripMining, for_each, loop
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import SERIAL, ReductionPlan
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Emitted, Vectorizer

# A tile has up to this many steps, if its iterations run in lanes and each has few.
_STEPS_PER_TILE = 4096
# One of `Forall.steps` takes about as long as this many ops on one lane of a vector.
_STEP_COST = 32
_REDUCTION_REGISTERS = 4


@dataclass(frozen=True)
class SimdLoops(CpuSchedule[Forall]):
    """`vector_width` counts lanes of 4 bytes. A loop over wider elements has fewer."""

    kernel_types = (Forall,)

    # The processor has masked accesses for elements of this many bytes or more. Other loops have their ends peeled.
    min_masked_bytes: int | None = None

    @classmethod
    def candidates(cls, kernel: Forall, target: CpuTarget) -> Iterator[Self]:
        if target.options.vectorize:
            yield cls(target.lanes(4), None if target.options.peel else target.cpu.min_masked_bytes)
        yield cls(1)

    def vector_knobs(self, kernel: Forall, target: CpuTarget) -> list[Knob]:
        return [knob("vector_width", [] if target.options.vector_size else widths_near(self.vector_width, 2, 0.5))]

    def cost_per_term(self, kernel: Forall) -> int:
        return _STEP_COST

    def emit(self, kernel: Forall, nest: Nest) -> Tiles:
        lanes, (*outer, length), chunk = _InOrder(self), nest.extents, 1
        if kernel.vectors:
            width = self.vector_width * kernel.vectors
            chunk = width * max(_STEPS_PER_TILE // (kernel.steps * width) if isinstance(kernel.steps, int) else 1, 1)

        def prepare() -> None:
            # The scratch arrays are the body's last arguments.
            for argument, size in zip(
                list(kernel.body.block.arguments)[::-1], kernel.scratch_bytes[::-1], strict=False
            ):
                lanes.values[argument] = stack_array("i8", size)

        def emit_tile(counters: Sequence[Unsigned]) -> None:
            def run(inner: _InOrder, last: Unsigned) -> None:
                nest.bind_counters(inner, [*counters[:-1], last])
                inner.emit_ops(kernel.body.block)

            if not kernel.vectors:
                return run(lanes.scope(), counters[-1])
            start = counters[-1] * chunk
            stop = length if length.known and length.known <= chunk else (start + chunk).at_most(length)
            return lanes.emit_strips(kernel.body.function, start, stop, length, run, kernel.vectors)

        return Tiles([*outer, length.divided_up(chunk)], emit_tile, prepare)


class _InOrder(CpuVectorizer):
    """Emits every op of a block, in order, where other vectorizers emit only what some value needs.

    A complex number is only ever loaded, taken apart, put together and stored here, so it is held as its two parts.
    """

    loop_annotation = NO_UNROLL

    def __init__(self, config: SimdLoops) -> None:
        super().__init__(self._reduce)
        self._config = config
        # Both are shared with every scope: the parts of each complex value, and a real part that waits to be stored.
        self._parts: dict[Value, list[Emitted]] = {}
        self._real_part: list[Value] = []

    def emit_ops(self, block: Block) -> list[Value]:
        """Emit a block, and return the scalar body's values that it yields."""
        *ops, terminator = ops_in(block)
        for op in ops:
            if self.width > 1 and op.name == "complex.create":
                self._parts[op.results[0]] = [self.values[each] for each in op.operands]
            elif self.width > 1 and op.name in ("complex.re", "complex.im") and op.operands[0] in self._parts:
                self.values[op.results[0]] = self._parts[op.operands[0]][op.name == "complex.im"]
            else:
                self.values.update(zip(op.results, self._emit(op, self._emitted(op.operands)), strict=True))
        return list(terminator.operands)

    def emit_block(self, block: Block, arguments: Sequence[Emitted] = ()) -> list[Value]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        yielded = self.emit_ops(block)
        return [self.vector(each, str(value.type)) for each, value in zip(self._emitted(yielded), yielded, strict=True)]

    def _emitted(self, values: Sequence[Value]) -> list[Emitted]:
        try:
            return [self.values[value] for value in values]
        except KeyError:
            # This is a complex number that is held as its parts.
            raise CannotVectorize from None

    def _emit(self, op: Op, operands: list[Emitted]) -> Sequence[Emitted]:
        name = op.name
        if name == "llvm.store":
            value, address = operands
            assert isinstance(address, Address)
            self.store(address, self.vector(value, str(op.operands[0].type)))
        elif name == "scf.for" and SIMD in op.attributes and self.width == 1:
            start, stop = map(as_integer, operands[:2])

            def run(inner: _InOrder, first: Unsigned) -> None:
                inner.emit_block(body_of(op), [inner.ramp(first, ONE)])

            self.emit_strips(op, start, stop, stop if start.is_exactly(0) else None, run)
        elif name == TRANSPOSE:
            self._transpose(op, operands)
        elif self.width > 1 and len(op.regions) and any("complex" in str(each.type) for each in op.results):
            raise CannotVectorize
        elif name == "scf.if" and not len(op.results):
            self._emit_statement_if(op, operands[0])
        else:
            return super()._emit(op, operands)
        return []

    def _is_uniform_op(self, op: Op, operands: Sequence[Emitted]) -> bool:
        """Only a `while` is asked about, since that has no vector form. Finding what a region captures is slow."""
        if self.width == 1 or op.name != "scf.while":
            return self.width == 1
        try:
            return super()._is_uniform_op(op, operands)
        except KeyError:
            return False

    def _emit_statement_if(self, op: Op, condition: Emitted) -> None:
        """Emit a branch that yields nothing. Where lanes diverge, a side runs under their mask, if any is set."""
        lanes = self.scope(1) if is_uniform(condition) else self
        taken = lanes.vector(condition)
        for number, region in enumerate(region for region in op.regions if len(region.blocks)):
            inner, mask = self.scope(), lanes.mask()
            runs = back.value("arith.xori", [taken, vectors.filled("true", "i1", lanes.width)]) if number else taken
            if lanes.width > 1:
                inner.branch_mask = runs = runs if mask is None else back.value("arith.andi", [mask, runs])
                runs = back.value("llvm.intr.vector.reduce.or", [runs], "i1")
            back.branch(runs, functools.partial(inner.emit_block, region.blocks[0]))

    def emit_strips(
        self,
        holder: Op,
        start: Unsigned,
        stop: Unsigned,
        length: Unsigned | None,
        run: Callable[[Self, Unsigned], None],
        registers: int = 1,
    ) -> None:
        """Emit a loop in vectors, or in scalars if that fails. `run` emits the ops of `holder` from one iteration on.

        If `length` is a multiple of a width, then so is `stop - start`.
        """
        sizes = _access_bytes(holder)
        widest = 1 if sizes is None else max(self._config.vector_width * 4 // max(*sizes, 4, 4), 1) * registers
        is_peeled = min(sizes or [4]) < (self._config.min_masked_bytes or math.inf)
        for width in dict.fromkeys((widest if length is None else fitted(widest, length), 1)):

            def strip(first: Unsigned, active: Unsigned | None, _: Carried, width: int = width) -> None:
                run(self.scope(width, active), first)

            is_exact = width == 1 or (length is not None and length.is_multiple_of(width))
            with contextlib.suppress(CannotVectorize), _erased_on_failure():
                StripMining(width, is_peeled).run(start, stop, strip, is_exact=is_exact)
                return

    def _reduce(self, outer: Vectorizer, reduction: ReductionLoop) -> list[Lanes]:
        width = self._config.vector_width * 4 // max(*(_access_bytes(reduction.op) or ()), 4, 4)
        if outer.width > 1 or width <= 1:
            return SERIAL(outer, reduction)
        terms = fitted(width * _REDUCTION_REGISTERS, as_integer(outer.values[reduction.length]))
        return ReductionPlan(StripMining(terms))(outer, reduction)

    def store_vector(self, address: Address, vector: Value) -> None:
        if backwards := self.backwards(address):
            return backwards[0].store_vector(backwards[1], reversed_lanes(vector))
        type_, position = vectors.scalar_type(vector), address.position
        size = back.type(type_).width // 8
        is_adjacent, is_part = isinstance(position, Ramp) and position.step.known == 1, address.element_bytes > size
        if is_adjacent and not is_part:
            return super().store_vector(address, vector)
        alignment, lanes = f"{size} : i32", range(self.width)
        if is_adjacent and address.part == 0:
            # The imaginary part is always the next store, and the two are interleaved.
            self._real_part[:] = [vector]
            return None
        if not isinstance(position, Ramp) or not (stride := self.short_stride(address, type_)):
            mask = self.mask() or vectors.filled("true", "i1", self.width)
            back.op("llvm.intr.masked.scatter", [vector, self.pointers(address, type_), mask], alignment=alignment)
            return None
        if is_adjacent:
            address, mask = replace(address, part=0), self.spread_mask(2, values=2)
            wide = vectors.shuffle(self._real_part[0], vector, [at + part for at in lanes for part in (0, self.width)])
        else:
            mask = self.spread_mask(stride)
            wide = vectors.shuffle(vector, vector, [at for at in lanes for _ in range(stride)])
        back.op("llvm.intr.masked.store", [wide, address.pointer(position.first, type_), mask], alignment=alignment)
        return None

    def _transpose(self, op: Op, operands: Sequence[Emitted]) -> None:
        """Transpose squares in registers. Interleaving n vectors log2(n) times does that, and is short as a loop."""
        type_, (rows, columns, source_stride, target_stride) = (
            str(op.attributes["element"]),
            integers(op.attributes["shape"]),
        )
        size, (array, source, target) = back.type(type_).width // 8, operands
        side = math.gcd(max(self._config.vector_width * 4 // size, 1), rows, columns)
        full, half = self.scope(side), side // 2
        masks = [[first + at + part for at in range(half) for part in (0, side)] for first in (0, half)]

        def address(position: Unsigned) -> Address:
            return Address(self.scope(1).vector(array), full.ramp(position, ONE), size)

        def interleave(_: Unsigned, square: Carried) -> Carried:
            return [vectors.shuffle(square[at], square[at + half], mask) for at in range(half) for mask in masks]

        def move_square(row: Unsigned, column: Unsigned) -> None:
            first = as_integer(source) + row * source_stride + column
            square = [full.vector(full.load(address(first + at * source_stride), type_)) for at in range(side)]
            first = as_integer(target) + column * target_stride + row
            for at, vector in enumerate(loop(0, side.bit_length() - 1, 1, interleave, square)):
                full.store(address(first + at * target_stride), vector)

        for_each(0, rows, side, lambda row: for_each(0, columns, side, lambda column: move_square(row, column)))


def _access_bytes(holder: Op) -> list[int] | None:
    """Return the size of each load and store in an op, or None if it calls libm, which lanes would not speed up."""
    sizes = []
    for op in walk(holder):
        if op.name in ("llvm.load", "llvm.store"):
            sizes.append((op.results if op.name == "llvm.load" else op.operands)[0].type.width // 8)
        elif op.name in IN_LIBM and str(op.results[0].type) != "f32":
            return None
    return sizes


@contextlib.contextmanager
def _erased_on_failure() -> Iterator[None]:
    """Emit into a branch that is always taken, and erase that if the vectorizer gives up."""
    branch = back.op("scf.if", [Bit(True).value], regions=2)
    try:
        with back.at(back.block(branch.regions[0])):
            yield
            back.op("scf.yield")
    except CannotVectorize:
        branch.erase()
        raise
