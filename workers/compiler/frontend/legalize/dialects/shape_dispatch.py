"""Proves that a branch on shapes only repeats the general case that ends its chain of `else`s.

TensorFlow's templates spell one elementwise expression out for scalars, for equal shapes and for each merged rank.
The last spelling serves every shape, and the compiler gives it a fast path of its own, so the others would only add
device functions. Anything that is not proved here is compiled as it is written.
"""

from dataclasses import dataclass

from workers.compiler.frontend.legalize.dialects.shape_facts import (
    RESHAPES,
    Equal,
    Expression,
    Flat,
    Known,
    Layout,
    Merged,
    Padded,
    RankAtMost,
    Single,
    SizesFor,
    Terms,
    View,
)
from workers.compiler.ir.core import Block, Op, Value, body_of, ops_in


@dataclass(frozen=True)
class _Case:
    """A block that yields an elementwise expression, and can fail only in these views, assertions and merges."""

    expression: Expression
    views: frozenset[View]
    asserted: frozenset[RankAtMost]
    merged: frozenset[frozenset[Value]]


def is_needless(branch: Op) -> bool:
    """Whether the `else` of this `scf.if` gives the same elements and errors, whatever the condition."""
    try:
        return (
            len(branch.results) == 1 and _is_only_reshaped(branch.results[0]) and bool(_general_case(branch, Terms()))
        )
    except RecursionError:
        # No dispatch depends on so long a chain of ops.
        return False


def _is_only_reshaped(value: Value) -> bool:
    """The cases differ in their results' shapes, so no user may see those."""
    for use in value.uses:
        user = use.owner.operation
        if user.name == "scf.yield" and user.parent.name == "scf.if":
            if not _is_only_reshaped(user.parent.results[use.operand_number]):
                return False
        elif user.name not in RESHAPES or use.operand_number:
            return False
    return True


def _general_case(branch: Op, terms: Terms) -> _Case | None:
    special, general = _case(body_of(branch), terms), _case(branch.regions[1].blocks[0], terms)
    condition = terms.of(branch.operands[0])
    if not special or not general or not isinstance(condition, Known) or special.asserted:
        return None
    return general if special.expression == general.expression and _agree(special, general, condition) else None


def _case(block: Block, terms: Terms) -> _Case | None:
    *ops, end = ops_in(block)
    found: list[object] = []
    asserted: set[RankAtMost] = set()
    inner = None
    for op in ops:
        if op.name == "scf.if":
            if list(op.results) != list(end.operands) or not (inner := _general_case(op, terms)):
                return None
        elif op.name == "cf.assert":
            known = terms.of(op.operands[0])
            if not isinstance(known, Known) or not all(isinstance(fact, RankAtMost) for fact in known.facts):
                return None
            asserted |= known.facts
        else:
            found += [terms.of(result) for result in op.results] or [None]
    yielded = inner.expression if inner else terms.expression(end.operands[0])
    if not yielded or None in found:
        return None
    views = {each.view if isinstance(each, SizesFor) else each for each in found if isinstance(each, View | SizesFor)}
    merged = {each.group for each in found if isinstance(each, Merged)}
    rest = inner or _Case(yielded, yielded.views, frozenset(), frozenset())
    return _Case(yielded, rest.views | views, rest.asserted | asserted, rest.merged | merged)


def _agree(special: _Case, general: _Case, condition: Known) -> bool:
    """Whether, under the condition, both line the same elements up, and neither fails."""
    layouts: set[Layout] = {view.layout for view in general.views}
    if len(layouts) != 1 or not isinstance(widest := layouts.pop(), Padded):
        return False
    group = widest.group
    groups = {*special.merged, *general.merged, *(each.group for each in general.asserted)}
    if groups - {group} or any(view.tensor not in group for view in special.views):
        return False
    allowed = min([widest.rank, *(each.rank for each in general.asserted)])

    bounds = [fact.rank for fact in condition.facts if isinstance(fact, RankAtMost) and fact.group == group]
    if bounds:
        own = {view.layout for view in special.views}
        return min(bounds) <= allowed and any(own == {Padded(group, rank)} for rank in range(min(bounds), allowed + 1))

    singles = {fact.tensor for fact in condition.facts if isinstance(fact, Single)}
    rest = group - singles
    alike = set(list(rest)[:1])
    for _ in condition.facts:
        alike.update(*(fact.tensors for fact in condition.facts if isinstance(fact, Equal) and fact.tensors & alike))

    def is_faithful(view: View) -> bool:
        if view.layout is None:
            return view.tensor in singles
        return isinstance(view.layout, Flat) and {view.tensor, *view.layout.like} <= alike

    return allowed >= 1 and rest <= alike and all(map(is_faithful, special.views))
