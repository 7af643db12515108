"""Vector loads and stores on a GPU, where the lanes are adjacent elements that one thread works on.

A GPU has no masked access, and a vector access must be aligned. So an access to adjacent elements is:

    if all lanes are active and the first is aligned:   one access of up to 16 bytes
    else:                                               one access for each lane

The test is left out where the schedule knows its outcome, and LLVM removes it where static shapes decide it.
"""

import math

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.kernel import ALIGNMENT
from workers.compiler.schedules.vectorize.lanes import Address, Ramp, Varying, as_integer
from workers.compiler.schedules.vectorize.loops import Carried, loop, when
from workers.compiler.schedules.vectorize.reduction import SERIAL
from workers.compiler.schedules.vectorize.vectorizer import Vectorizer


def gpu_lanes(width: int = 1, active: Unsigned | None = None) -> "GpuVectorizer":
    """Return a vectorizer for a thread that works through any reduction by itself."""
    return GpuVectorizer(SERIAL).scope(width, active)


class GpuVectorizer(Vectorizer):
    """Its lanes cannot diverge, so a body that it emits at a width above 1 must have `is_straight_line` set."""

    # If set, adjacent elements that cannot take one access get a loop over the lanes. That is slower than unrolled
    # code, but much smaller, so it suits a schedule in which few accesses are like that.
    loops_over_lanes = False

    def is_scalar_only(self, op: Op) -> bool:
        return op.name.startswith(("math.", "arith.remf"))

    def lane_offsets(self) -> list[Unsigned]:
        """Return each lane's distance from the first. An inactive lane repeats the last active one, so it is safe."""
        lanes = map(Unsigned, range(self.width))
        return [lane.at_most(self.active - 1) for lane in lanes] if self.active else list(lanes)

    def load_vector(self, address: Address, type_: str, parts: int = 1) -> Value:
        """With two `parts`, load whole complex elements, and return their real and imaginary parts interleaved."""
        position = address.position

        def load(first: Unsigned, count: int) -> Value:
            pointer, loaded = address.pointer(first, type_), vectors.vector_of(type_, count * parts)
            return back.value("llvm.load", [pointer], loaded, alignment=_alignment(address, count))

        def gather(positions: list[Unsigned]) -> list[Value]:
            return [vectors.join([part for each in positions for part in vectors.split(load(each, 1))])]

        def broadcast(first: Unsigned) -> list[Value]:
            return [vectors.join(vectors.split(load(first, 1)) * self.width)]

        if isinstance(position, Varying):
            positions, mask = position.vector, self.mask()
            if mask is not None:
                # An inactive lane's position may be anywhere, so it reads that of the first lane, which is active.
                positions = vectors.select(mask, positions, vectors.splat(vectors.split(positions)[0], self.width))
            return gather(list(map(Unsigned, vectors.split(positions))))[0]
        if not isinstance(position, Ramp):
            return broadcast(as_integer(position))[0]

        def shift_in(lane: Unsigned, carried: Carried) -> Carried:
            loaded = load(position.first + (lane.at_most(self.active - 1) if self.active else lane), 1)
            return [vectors.join([*vectors.split(carried[0])[parts:], *vectors.split(loaded)])]

        def otherwise() -> Carried:
            if self.loops_over_lanes and position.step.known == 1:
                return loop(0, self.width, 1, shift_in, [vectors.zeros(type_, self.width * parts)])
            if position.is_aligned and position.is_step_0_or_1:
                return broadcast(position.first)
            return gather([position.first + lane * position.step for lane in self.lane_offsets()])

        is_vector, vector = self.is_vector_access(address, position), vectors.vector_of(type_, self.width * parts)
        return when(is_vector, lambda: [load(position.first, self.width)], otherwise, [vector])[0]

    def store_vector(self, address: Address, vector: Value) -> None:
        """The vector may hold the interleaved parts of complex elements."""
        position, type_ = address.position, vectors.scalar_type(vector)

        def store(first: Unsigned, count: int, value: Value) -> None:
            back.op("llvm.store", [value, address.pointer(first, type_)], alignment=_alignment(address, count))

        if not isinstance(position, Ramp):
            assert self.width == 1
            store(as_integer(position), 1, vector)
            return

        parts = vectors.width_of(vector) // self.width

        def shift_out(lane: Unsigned, carried: Carried) -> Carried:
            scalars = vectors.split(carried[0])
            store(position.first + lane, 1, vectors.join(scalars[:parts]))
            return [vectors.join([*scalars[parts:], *scalars[:parts]])]

        def lane_by_lane() -> None:
            if self.loops_over_lanes:
                loop(0, self.active or self.width, 1, shift_out, [vector])
                return
            scalars = vectors.split(vector)
            for lane in range(self.width):

                def store_lane(lane: int = lane) -> None:
                    store(position.first + lane, 1, vectors.join(scalars[lane * parts : (lane + 1) * parts]))

                # The first lane is always active.
                when(self.active > lane if self.active and lane else Bit(True), store_lane)

        when(self.is_vector_access(address, position), lambda: store(position.first, self.width, vector), lane_by_lane)

    def is_vector_access(self, address: Address, position: Ramp) -> Bit:
        if position.step.known not in (1, None):
            return Bit(False)
        is_contiguous = position.step.equals(1)
        if position.is_aligned:
            return is_contiguous
        is_aligned = (position.first % (_alignment(address, self.width) // address.element_bytes)).equals(0)
        return is_aligned & is_contiguous & (self.active.equals(self.width) if self.active else Bit(True))


def _alignment(address: Address, count: int) -> int:
    """Return the alignment of `count` elements that start at a multiple of `count`."""
    return math.gcd(ALIGNMENT, address.element_bytes * count)
