"""A reduction's loop, with its terms shared among the lanes of a vector and the threads of a team."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, ops_in
from workers.compiler.kernels.kernel import IN_ORDER
from workers.compiler.schedules.vectorize.loops import Carried, Num, Strips
from workers.compiler.schedules.vectorize.vectorizer import NotWidened, Wide, Widener, as_number, is_uniform, term_of

# Floats are summed in runs of this many, and then the runs are, which keeps a long sum's rounding small.
RUN = 256
_INFINITIES = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF << 52}

# Takes two partial results, and a way to ask whether the second has any term.
Merge = Callable[[Carried, Carried, Callable[[], Value]], Carried]


class Team:
    """The threads that share a reduction. This one is a thread on its own."""

    lane, lanes = Num(0), Num(1)

    def total(self, own: Carried, merge: Merge, has_terms: Callable[[Num], Value]) -> Carried:
        """Gives every thread the result of all. `has_terms` tells whether a lane had any."""
        return own


@dataclass(frozen=True)
class Folding:
    # How a thread takes neighbouring terms side by side. With more than one, results cannot be side by side too.
    strips: Strips
    team: Team = field(default_factory=Team)

    def __call__(self, outer: Widener, op: Op) -> Sequence[Wide]:
        return _Fold(self, outer, op).results()


class _Fold:
    def __init__(self, folding: Folding, outer: Widener, op: Op) -> None:
        mark, self._block = term_of(op), body_of(op)
        assert mark
        # Such a loop has a term, and its initial value does not count.
        self._is_part = bool(mark.attributes["is_part"].value)
        count = len(mark.results) // 2
        self._op, self._outer, self._team = op, outer, folding.team
        self._term, self._pair = list(mark.operands)[count:], list(mark.results)
        self._combined = list(ops_in(self._block)[-1].operands)
        self._order_marks = [inner.results[0] for inner in ops_in(self._block) if inner.name == IN_ORDER]
        if not is_uniform(terms := outer.values[op.operands[1]]):
            raise NotWidened
        self._terms, self._strips = as_number(terms), folding.strips
        self._across = folding.strips.width
        self._width = max(self._across, outer.width)
        self._neutral = self._find_neutral()

    def results(self) -> list[Wide]:
        outer, team, terms = self._outer, self._team, self._terms
        initial = outer.vectors(list(self._op.operands)[3:])
        step = team.lanes * self._across
        is_alone = step.known == 1
        has_begun = is_alone and not self._is_part
        is_rounded = any("f" in str(value.type) for value in self._combined)
        is_short = terms.known is not None and terms.known <= 4 * RUN * (step.known or 1)
        # Without a neutral value, a lane's first term takes the place of this.
        blank = [vectors.splat(each, self._across) for each in initial]
        if self._neutral:
            blank = [vectors.filled(self._neutral, str(self._combined[0].type), self._width)]

        def run_from(start: Num, _: Num | None) -> Carried:
            bounds = (start, (start + step * RUN).at_most(terms), step)
            return self._accumulate(self._strips, bounds, blank, False, self._terms_at)

        start, first = team.lane * self._across, initial if has_begun else blank
        if is_rounded and not is_short:
            own = self._accumulate(Strips(self._across), (start, terms, step * RUN), first, has_begun, run_from)
        else:
            own = self._accumulate(self._strips, (start, terms, step), first, has_begun, self._terms_at)
        if not is_alone:
            own = team.total(self._across_lanes(own, start), self._merge, lambda lane: lane * self._across < terms)
            own = own if self._is_part else self._merge(initial, own, lambda: Num(0) < terms)
        return list(map(outer.spread, own))

    def _find_neutral(self) -> str | None:
        """As MLIR spells it."""
        op = getattr(self._combined[0].owner, "operation", None)
        if len(self._combined) > 1 or op is None or set(op.operands) != set(self._pair):
            return None
        type_ = str(op.results[0].type)
        if type_ not in _INFINITIES:
            return {"arith.addi": "0", "arith.ori": "0", "arith.maxui": "0", "arith.muli": "1"}.get(op.name)
        infinity, sign = _INFINITIES[type_], 1 << (op.results[0].type.width - 1)
        extremes = {"arith.minimumf": hex(infinity), "arith.maximumf": hex(infinity | sign)}
        return {"arith.addf": "-0.0", "arith.mulf": "1.0", **extremes}.get(op.name)

    def _terms_at(self, number: Num, active: Num | None) -> Carried:
        is_across = self._across > 1
        inner = self._outer.scope(self._across, active) if is_across else self._outer.scope()
        inner.values[self._block.arguments[0]] = inner.ramp(number, Num(int(is_across)))
        return inner.vectors(self._term, self._block)

    def _accumulate(
        self,
        strips: Strips,
        bounds: tuple[Num, Num, Num],
        first: Carried,
        has_begun: bool,
        values_at: Callable[[Num, Num | None], Carried],
    ) -> Carried:
        def add(number: Num, active: Num | None, so_far: Carried) -> Carried:
            values = values_at(number, active)
            added = self._combine(so_far, values, is_in_order=True)
            if not (has_begun or self._neutral):
                added = _picked(number.equals(bounds[0]), values, added)
            if active is None:
                return added
            return _picked(vectors.first_lanes(active.typed("i32"), self._across), added, so_far)

        return strips.run(bounds, self._terms.is_multiple_of(self._across), add, first)

    def _combine(self, left: Carried, right: Carried, *, is_in_order: bool) -> Carried:
        width = vectors.width_of(left[0])
        inner = self._outer.scope(width) if self._across > 1 else self._outer.scope()
        inner.values.update(zip(self._pair, map(inner.spread, (*left, *right)), strict=True))
        inner.values.update((mark, back.constant(int(is_in_order), "i1")) for mark in self._order_marks)
        return inner.vectors(self._combined, self._block)

    def _merge(self, left: Carried, right: Carried, has_terms: Callable[[], Value]) -> Carried:
        combined = self._combine(left, right, is_in_order=False)
        return combined if self._neutral else _picked(has_terms(), combined, left)

    def _across_lanes(self, values: Carried, start: Num) -> Carried:
        """Folds each vector's upper half onto its lower, until one lane is left."""
        for half in (self._across >> halvings for halvings in range(1, self._across.bit_length())):
            lower, upper = ([vectors.shuffle(each, each, range(at, at + half)) for each in values] for at in (0, half))

            def has_terms(half: int = half) -> Value:
                beyond = self._terms.at_least(start + half) - (start + half)
                return vectors.first_lanes(beyond.at_most(half).typed("i32"), half)

            values = self._merge(lower, upper, has_terms)
        return values


def _picked(condition: Value, then: Carried, otherwise: Carried) -> Carried:
    return [vectors.select(condition, *pair) for pair in zip(then, otherwise, strict=True)]
