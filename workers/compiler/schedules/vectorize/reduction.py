"""Emits a reduction loop, with its terms dealt out to the lanes of a vector and the threads of a group.

For a group of T threads with W lanes each, thread t runs:

    accumulators = identity
    for first in range(t * W, length, T * W):
        accumulators = combine(accumulators, prologue(first : first + W))
    partial = combine the lanes of accumulators
    total = combine(initial, combine the partials of all threads)

That reorders the terms, so a combiner that does not commute needs T = W = 1. With W = 1, a thread takes its terms one
at a time, and its lanes are free to hold adjacent results instead. If the combiner has no known identity, each lane
starts from its first term, and the merges skip the lanes and threads that had none.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, defining_op
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.body import ReductionLoop, Subgraph
from workers.compiler.schedules.vectorize.lanes import Lanes, as_integer, is_uniform
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, Carried, StripMining
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Vectorizer

# A lane combines floats in blocks of this many terms, and then combines the blocks. That keeps a long sum's rounding
# error small. A loop that is known to have at most four blocks is left whole.
SUMMATION_BLOCK = 256
_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF << 52}
_INTEGER_IDENTITIES = {"arith.addi": "0", "arith.ori": "0", "arith.maxui": "0", "arith.muli": "1"}

# This combines two partial results. Its third argument emits the test of whether the second one covers any term.
Merge = Callable[[Carried, Carried, Callable[[], Value]], Carried]


class ThreadGroup:
    """The threads that share one reduction. This base class is a thread that works alone."""

    # This thread's number within the group, and the number of threads in the group.
    rank, size = ZERO, ONE

    def all_reduce(self, partial: Carried, merge: Merge, has_terms: Callable[[Unsigned], Bit]) -> Carried:
        """Combine all threads' partial results, and give each the total. `has_terms` tells if a rank had any term."""
        return partial


@dataclass(frozen=True)
class ReductionPlan:
    """How a schedule shares out the terms of its kernel's reductions. A `Vectorizer` calls it for each loop."""

    # With a width above 1, the lanes take adjacent terms, and so cannot also take adjacent results.
    terms: StripMining
    group: ThreadGroup = field(default_factory=ThreadGroup)
    # This emits the prologue, for lanes whose first term has the given number.
    emit_terms: Callable[[Vectorizer, Unsigned, Subgraph], Carried] = lambda lanes, _, prologue: lanes.vectors(prologue)

    def __call__(self, outer: Vectorizer, loop: ReductionLoop) -> list[Lanes]:
        return _Emitter(self, outer, loop).emit()


# One thread takes all the terms, one after another.
SERIAL = ReductionPlan(StripMining(1))


class Accumulator:
    """Emits the steps of one reduction on accumulators whose `term_lanes` lanes each take terms of their own."""

    def __init__(self, outer: Vectorizer, loop: ReductionLoop, term_lanes: int) -> None:
        self._outer, self._loop, self._combiner, self._term_lanes = outer, loop, loop.combiner, term_lanes
        self._identity = identity_of(loop)
        self.has_identity = self._identity is not None

    def empty(self, initial: Carried) -> Carried:
        """Emit accumulators that cover no term. Without an identity, they are placeholders for the first terms."""
        if not self._identity:
            return [vectors.splat(each, self._term_lanes) for each in initial]
        type_ = str(self._combiner.values[0].type)
        return [vectors.filled(self._identity, type_, max(self._term_lanes, self._outer.width))]

    def needs_blocks(self, length: Unsigned, step: Unsigned) -> bool:
        """Return whether a lane that takes every `step`-th term should combine them in blocks of `SUMMATION_BLOCK`."""
        # Only the names of float types, and of complex types of them, have an "f".
        has_floats = any("f" in str(value.type) for value in self._combiner.values)
        return has_floats and (length.known is None or length.known > 4 * SUMMATION_BLOCK * (step.known or 1))

    def add(self, sums: Carried, terms: Carried, active: Unsigned | None, is_empty: Callable[[], Bit]) -> Carried:
        """Combine the first `active` lanes of `terms` into `sums`. `is_empty` tells whether those cover no term yet."""
        combined = self._combine(sums, terms, is_in_order=True)
        if not self._identity:
            combined = _pick(is_empty(), terms, combined)
        if active is None:
            return combined
        return _select(vectors.first_lanes(active.typed("i32"), self._term_lanes), combined, sums)

    def all_reduce(self, sums: Carried, group: ThreadGroup, length: Unsigned) -> Carried:
        """Combine the lanes, and then the group's threads, which have shared `length` terms."""
        partial = self._combine_lanes(sums, group.rank * self._term_lanes, length)
        return group.all_reduce(partial, self._merge, lambda rank: rank * self._term_lanes < length)

    def with_initial(self, initial: Carried, total: Carried, length: Unsigned) -> Carried:
        return self._merge(initial, total, lambda: (length > 0).value)

    def _combine(self, left: Carried, right: Carried, *, is_in_order: bool) -> Carried:
        inner = self._outer.scope(vectors.width_of(left[0])) if self._term_lanes > 1 else self._outer.scope()
        inner.values.update(zip(self._loop.combiner_arguments, map(inner.varying, (*left, *right)), strict=True))
        inner.values.update((flag, back.constant(int(is_in_order), "i1")) for flag in self._loop.in_order_flags)
        return inner.vectors(self._combiner)

    def _merge(self, left: Carried, right: Carried, right_has_terms: Callable[[], Value]) -> Carried:
        combined = self._combine(left, right, is_in_order=False)
        return combined if self._identity else _select(right_has_terms(), combined, left)

    def _combine_lanes(self, values: Carried, start: Unsigned, length: Unsigned) -> Carried:
        """Combine each vector's upper half with its lower half, until one lane is left."""
        for halvings in range(1, self._term_lanes.bit_length()):
            half = self._term_lanes >> halvings
            lower, upper = ([vectors.shuffle(each, each, range(at, at + half)) for each in values] for at in (0, half))

            def upper_has_terms(half: int = half) -> Value:
                # Lane `i` began at term `start + i`. The subtraction is unsigned, so it is kept from going below 0.
                remaining = length.at_least(start + half) - (start + half)
                return vectors.first_lanes(remaining.at_most(half).typed("i32"), half)

            values = self._merge(lower, upper, upper_has_terms)
        return values


class _Emitter:
    def __init__(self, plan: ReductionPlan, outer: Vectorizer, loop: ReductionLoop) -> None:
        if not is_uniform(length := outer.values[loop.length]):
            raise CannotVectorize
        self._plan, self._outer, self._loop, self._length = plan, outer, loop, as_integer(length)
        self._prologue, self._term_lanes = loop.prologue, plan.terms.width
        self._accumulator = Accumulator(outer, loop, self._term_lanes)

    def emit(self) -> list[Lanes]:
        outer, group, length, strips = self._outer, self._plan.group, self._length, self._plan.terms
        initial = outer.vectors(Subgraph(self._loop.initial, ()))
        step = group.size * self._term_lanes
        is_serial = step.known == 1
        starts_from_initial = is_serial and not self._loop.is_partial
        empty = self._accumulator.empty(initial)

        def sum_of_block(first: Unsigned, _: Unsigned | None) -> Carried:
            stop = (first + step * SUMMATION_BLOCK).at_most(length)
            return self._accumulate(strips, first, stop, step, self._terms_at, empty, is_empty=True)

        start = group.rank * self._term_lanes
        seed = initial if starts_from_initial else empty
        if self._accumulator.needs_blocks(length, step):
            blocks, block_step = StripMining(self._term_lanes), step * SUMMATION_BLOCK
            total = self._accumulate(blocks, start, length, block_step, sum_of_block, seed, not starts_from_initial)
        else:
            total = self._accumulate(strips, start, length, step, self._terms_at, seed, not starts_from_initial)
        if not is_serial:
            total = self._accumulator.all_reduce(total, group, length)
            if not self._loop.is_partial:
                total = self._accumulator.with_initial(initial, total, length)
        return list(map(outer.varying, total))

    def _terms_at(self, first: Unsigned, active: Unsigned | None) -> Carried:
        """Emit the prologue for the terms from `first` on."""
        has_term_lanes = self._term_lanes > 1
        inner = self._outer.scope(self._term_lanes, active) if has_term_lanes else self._outer.scope()
        inner.values[self._loop.counter] = inner.ramp(first, ONE if has_term_lanes else ZERO)
        return self._plan.emit_terms(inner, first, self._prologue)

    def _accumulate(
        self,
        strips: StripMining,
        start: Unsigned,
        stop: Unsigned,
        step: Unsigned,
        values_at: Callable[[Unsigned, Unsigned | None], Carried],
        seed: Carried,
        is_empty: bool,
    ) -> Carried:
        """Emit a loop that combines `values_at` each position into `seed`. An empty seed covers no term yet."""

        def iteration(first: Unsigned, active: Unsigned | None, sums: Carried) -> Carried:
            terms = values_at(first, active)
            return self._accumulator.add(sums, terms, active, lambda: first.equals(start) if is_empty else Bit(False))

        is_exact = self._length.is_multiple_of(self._term_lanes)
        return strips.run(start, stop, iteration, is_exact=is_exact, step=step, initial=seed)


def identity_of(loop: ReductionLoop) -> str | None:
    """Return the identity element as an MLIR literal, if the combiner is one op that has a known one."""
    result, *others = loop.combiner.values
    op = defining_op(result)
    if others or op is None or set(op.operands) != set(loop.combiner_arguments):
        return None
    if (infinity := _INFINITY_BITS.get(str(result.type))) is None:
        return _INTEGER_IDENTITIES.get(op.name)
    sign = 1 << (result.type.width - 1)
    extremes = {"arith.minimumf": hex(infinity), "arith.maximumf": hex(infinity | sign)}
    return {"arith.addf": "-0.0", "arith.mulf": "1.0", **extremes}.get(op.name)


def _pick(condition: Bit, then: Carried, otherwise: Carried) -> Carried:
    return [condition.pick(*pair) for pair in zip(then, otherwise, strict=True)]


def _select(condition: Value, then: Carried, otherwise: Carried) -> Carried:
    return [vectors.select(condition, *pair) for pair in zip(then, otherwise, strict=True)]
