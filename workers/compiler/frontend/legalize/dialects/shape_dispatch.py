"""Proves that a branch on shapes is only a fast path, so that legalization can keep just the general case.

TensorFlow's kernel templates write one elementwise expression several times:

    if x has one element:           reshape x to a scalar and y to a vector, and compute
    else if the shapes are equal:   reshape both to vectors, and compute
    else if the merged rank <= 2:   reshape both to rank 2, and compute
    else:                           assert that the merged rank <= 5, reshape both to rank 5, and compute

The merged shapes are those of `minimum_broadcast_shapes`, which joins adjacent dimensions that broadcast alike. The
last case is right for every shape that the others accept, and this compiler gives it a fast path of its own, so the
others would only add device functions. A branch for which the proof fails is compiled as it is written.

The cases agree in their elements and their errors, but not in the shape of their results. So the proof also requires
that the result is reshaped before anything else reads it.
"""

from dataclasses import dataclass

from workers.compiler.frontend.legalize.dialects.shape_facts import (
    RESHAPES,
    Condition,
    Evaluator,
    Expression,
    Flat,
    HasOneElement,
    Layout,
    MergedShape,
    Padded,
    RankAtMost,
    SameShape,
    SizesFor,
    Tensors,
    View,
)
from workers.compiler.ir.core import Block, Op, Value, body_of, ops_in, parent_of


@dataclass(frozen=True)
class _Case:
    """A block that yields an elementwise expression. It can fail only in the reshapes, assertions and merges listed."""

    expression: Expression
    views: frozenset[View]
    asserted: frozenset[RankAtMost]
    # These are the groups of tensors that it passes to `minimum_broadcast_shapes`.
    merged: frozenset[frozenset[Value]]


def is_redundant_branch(branch: Op) -> bool:
    """Whether this `scf.if` can be replaced with its `else`, without any user of its result seeing a difference."""
    try:
        return (
            len(branch.results) == 1
            and _is_only_reshaped(branch.results[0])
            and bool(_general_case(branch, Evaluator()))
        )
    except RecursionError:
        # A real dispatch never depends on such a long chain of ops, so the branch is kept.
        return False


def _is_only_reshaped(value: Value) -> bool:
    """Whether no user can see the value's shape, which differs between the cases.

    A user must be a reshape of the value, or the yield of an enclosing `scf.if` whose result passes the same test.
    """
    for use in value.uses:
        user = use.owner.operation
        if user.name == "scf.yield" and parent_of(user).name == "scf.if":
            if not _is_only_reshaped(parent_of(user).results[use.operand_number]):
                return False
        # Operand 0 of a reshape is its data, and operand 1 is the new shape.
        elif user.name not in RESHAPES or use.operand_number != 0:
            return False
    return True


def _general_case(branch: Op, evaluator: Evaluator) -> _Case | None:
    """The case in the branch's `else`, if the one in its `then` is a fast path of it, or else None."""
    special, general = _case(body_of(branch), evaluator), _case(branch.regions[1].blocks[0], evaluator)
    condition = evaluator.evaluate(branch.operands[0])
    if not special or not general or not isinstance(condition, Condition) or special.asserted:
        return None
    return general if special.expression == general.expression and _agree(special, general, condition) else None


def _case(block: Block, evaluator: Evaluator) -> _Case | None:
    """Summarize a block, or return None if it holds any op whose effect is not understood."""
    *ops, end = ops_in(block)
    # These are what the evaluator makes of the ops' results, with None for one that it does not understand.
    symbols: list[object] = []
    asserted: set[RankAtMost] = set()
    inner = None
    for op in ops:
        if op.name == "scf.if":
            # A nested branch must give this block's result and be redundant itself. Its `else` then stands for it.
            if list(op.results) != list(end.operands) or not (inner := _general_case(op, evaluator)):
                return None
        elif op.name == "cf.assert":
            known = evaluator.evaluate(op.operands[0])
            if not isinstance(known, Condition) or not all(isinstance(fact, RankAtMost) for fact in known.facts):
                return None
            asserted |= {fact for fact in known.facts if isinstance(fact, RankAtMost)}
        elif len(op.results) == 0:
            # An op without results is there for an effect, and only an assertion's is understood.
            symbols.append(None)
        else:
            symbols += [evaluator.evaluate(result) for result in op.results]
    yielded = inner.expression if inner else evaluator.expression(end.operands[0])
    if not yielded or None in symbols:
        return None
    views = {each.view if isinstance(each, SizesFor) else each for each in symbols if isinstance(each, View | SizesFor)}
    merged = {each.group for each in symbols if isinstance(each, MergedShape)}
    rest = inner or _Case(yielded, yielded.views, frozenset(), frozenset())
    return _Case(yielded, rest.views | views, rest.asserted | asserted, rest.merged | merged)


def _agree(special: _Case, general: _Case, condition: Condition) -> bool:
    """Whether, when the condition holds, both cases combine the same elements and neither fails."""
    # The general case must pad all its tensors to one rank, and both cases must concern that one group of tensors.
    layouts: set[Layout] = {view.layout for view in general.views}
    if len(layouts) != 1 or not isinstance(padded := layouts.pop(), Padded):
        return False
    group = padded.group
    groups = {*special.merged, *general.merged, *(each.group for each in general.asserted)}
    if groups - {group} or any(view.tensor not in group for view in special.views):
        return False
    # The general case fails on any merged rank above this.
    general_max_rank = min([padded.rank, *(each.rank for each in general.asserted)])
    tested_ranks = [fact.rank for fact in condition.facts if isinstance(fact, RankAtMost) and fact.group == group]
    if tested_ranks:
        return _is_low_rank_path(special, group, min(tested_ranks), general_max_rank)
    # Scalars and tensors of one shape have merged shapes of rank 1 at most.
    return general_max_rank >= 1 and _is_flat_path(special, group, condition)


def _is_low_rank_path(special: _Case, group: Tensors, tested_rank: int, general_max_rank: int) -> bool:
    """Whether the case pads all its tensors to one rank, from the condition's bound up to the general case's."""
    layouts = {view.layout for view in special.views}
    return any(layouts == {Padded(group, rank)} for rank in range(tested_rank, general_max_rank + 1))


def _is_flat_path(special: _Case, group: Tensors, condition: Condition) -> bool:
    """Whether the case treats tensors of one element as scalars, and flattens the rest, whose shapes must match."""
    singles = {fact.tensor for fact in condition.facts if isinstance(fact, HasOneElement)}
    rest = group - singles
    # The search may start from any one of the rest, since it must reach them all.
    same_shape = {next(iter(rest))} if rest else set()
    # Equality is transitive. One round for each fact is enough to reach every tensor of the same shape.
    for _ in condition.facts:
        same_shape.update(
            *(fact.tensors for fact in condition.facts if isinstance(fact, SameShape) and fact.tensors & same_shape)
        )

    def keeps_alignment(view: View) -> bool:
        if view.layout is None:
            return view.tensor in singles
        return isinstance(view.layout, Flat) and {view.tensor, *view.layout.like} <= same_shape

    return rest <= same_shape and all(map(keeps_alignment, special.views))
