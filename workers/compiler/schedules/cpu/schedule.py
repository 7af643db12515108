"""What a CPU schedule provides beyond the common contract: tiles that threads can share, and their cost."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Forall, FusedRowReduction, LoopNest
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.cpu.vectorizer import cpu_lanes
from workers.compiler.schedules.schedule import Knob, Schedule, knob
from workers.compiler.schedules.vectorize.loops import (
    NO_UNROLL,
    ONE,
    ZERO,
    Carried,
    StripMining,
    delinearize,
    loop,
    trip_count,
)
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.tools.microkernels.linking import symbol_of
from workers.compiler.tools.microkernels.multiply import Multiply
from workers.compiler.tools.microkernels.transpose import Transpose
from workers.spec.cpu_options import MAX_LANES

# A load or a store costs about as much as this many other ops.
_ACCESS_COST = 4
# Scalar code takes about this many times as long for each element as vector code does.
_SCALAR_SLOWDOWN = 8
# Waking a thread takes some ten microseconds, so each must get at least this much work, in `work`'s units.
_GRAIN = 2**19
# Threads that are still spinning after the last kernel pay off on much less. The last of these means one thread.
_OTHER_GRAINS = (2**13, 2**16, 2**60)

LoopNestT = TypeVar("LoopNestT", bound=LoopNest)


@dataclass(frozen=True)
class Tiles:
    """A kernel cut into independent tiles. A thread runs a range of them, numbered in row-major order."""

    # The extents of the loops over the tiles, outermost first.
    extents: Sequence[Unsigned]
    # This emits the tile that has these counters.
    emit_tile: Callable[[Sequence[Unsigned]], None]
    # This emits what a thread does once before its range, such as allocating scratch space on its stack.
    prepare: Callable[[], None] = lambda: None

    @property
    def count(self) -> Unsigned:
        return trip_count(self.extents)

    def emit_range(self, start: Unsigned, stop: Unsigned) -> None:
        """Emit the loop over a range of tiles. Its counters advance like an odometer, which needs no division."""
        self.prepare()
        extents = [extent for extent in self.extents if extent.known != 1]

        def iteration(tile_number: Unsigned, carried: Carried) -> Carried:
            # With at most one loop that is longer than 1, nothing is carried, and the tile's number is its counter.
            counters = list(map(Unsigned, carried)) or [tile_number]
            remaining = iter(counters)
            self.emit_tile([ZERO if extent.known == 1 else next(remaining) for extent in self.extents])
            carry = ONE
            for at in reversed(range(len(carried))):
                following = counters[at] + carry
                wraps = following.equals(extents[at])
                counters[at], carry = Unsigned.of(wraps.select(0, following)), Unsigned.of(wraps.select(1, 0))
            return [counter.value for counter in counters[: len(carried)]]

        first = [counter.value for counter in delinearize(start, extents)] if len(extents) > 1 else []
        loop(start, stop, 1, iteration, first, annotation=None)


@dataclass(frozen=True)
class CpuSchedule(Schedule[LoopNestT, CpuTarget, Nest]):
    # The number of lanes. With 1, the code is scalar, which any body allows.
    vector_width: int
    # Each thread gets at least this much work. The tiles do not depend on it, and so neither do the results.
    grain: int = field(default=_GRAIN, kw_only=True)

    def knobs(self, kernel: LoopNestT, target: CpuTarget) -> list[Knob]:
        threads = [knob("grain", _OTHER_GRAINS)] if target.options.multithread else []
        return threads + (self.vector_knobs(kernel, target) if self.vector_width > 1 else [])

    def vector_knobs(self, kernel: LoopNestT, target: CpuTarget) -> list[Knob]:
        """Return the schedule's own knobs. What the user has fixed by an option is not among them."""
        return []

    @abc.abstractmethod
    def emit(self, kernel: LoopNestT, nest: Nest) -> Tiles:
        """Cut the kernel into tiles. Their loops are emitted when the caller asks for a range of them."""

    def work(self, kernel: LoopNestT, nest: Nest) -> Unsigned:
        """Emit an estimate of the whole kernel's work, in ops on one lane. It decides how many threads to wake."""
        terms = trip_count(nest.extents)
        if isinstance(kernel, Forall):
            terms *= nest.size(kernel.steps)
        elif kernel.body.reductions and not isinstance(kernel, FusedRowReduction):
            terms *= nest.reduction_length(cpu_lanes(), ZERO)
        return terms * self.cost_per_term(kernel)

    def cost_per_term(self, kernel: LoopNestT) -> int:
        """Estimate the work for one element or term."""
        cost = len(kernel.body.ops) + _ACCESS_COST * (len(kernel.loaded_element_bytes) + len(kernel.outputs))
        return cost if self.vector_width > 1 else _SCALAR_SLOWDOWN * max(cost, kernel.body.instructions)


def stack_array(type_: str, count: int) -> Value:
    """Allocate scratch space on the thread's stack, aligned to a cache line."""
    return back.value("llvm.alloca", [back.constant(count)], POINTER, elem_type=type_, alignment=64)


def clear(pointer: Value, size: Unsigned) -> None:
    """Zero this many bytes."""
    back.op("llvm.intr.memset", [pointer, back.constant(0, "i8"), size.typed("i64")], isVolatile="false")


def call_microkernel(function: Multiply | Transpose, arguments: Sequence[Unsigned | Value]) -> None:
    words = [each.typed("i64") if isinstance(each, Unsigned) else each for each in arguments]
    back.call(symbol_of(function), words)


def fitted(width: int, extent: Unsigned) -> int:
    """Narrow a vector width to the smallest power of two that covers a short static loop."""
    return width if extent.known is None else min(width, 1 << max(extent.known - 1, 0).bit_length())


def widths_near(width: int, *factors: float) -> list[int]:
    """Return these multiples of a vector width, as far as they are still vectors and have at most `MAX_LANES`."""
    return [int(width * factor) for factor in factors if 2 <= width * factor <= MAX_LANES]


def peeling_knob(target: CpuTarget, length: object, width: int) -> Knob:
    """Offer both ways to end a loop of this length, unless it has no short vector at its end."""
    is_exact = isinstance(length, int) and length % width == 0
    return [] if is_exact or target.options.peel is not None else knob("is_peeled", (False, True))


def strips_of(width: int, is_peeled: bool, annotation: str = NO_UNROLL) -> StripMining:
    """Return the strip-mining for a width. A scalar loop has no annotation, so that LLVM may vectorize it itself."""
    return StripMining(width, is_peeled, annotation) if width > 1 else StripMining(1, annotation=None)
