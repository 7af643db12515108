"""Checks that a cluster can know, at compile time, each rank, shape and value that its ops need.

A Transpose, for example, needs the value of its permutation. Such a `Need` is followed backwards through the cluster's
ops. It is met if it ends at a static type or a constant, and unmet if it ends at an argument whose type says too
little.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from workers.compiler.frontend.tiers import Need, Policy
from workers.compiler.ir.elements import ELEMENTS
from workers.partitioning.graph import CONSTANT, MAX_SUNK_ELEMENTS, Node, Tensor, line_and_column
from workers.partitioning.screening import Exclusion
from workers.spec.messages import Reason

_REASONS: dict[Need, Reason] = {Need.RANK: "rank", Need.SHAPE: "shape", Need.VALUE: "value"}


@dataclass(frozen=True)
class MissingFact:
    """The tensor at which following a need ended, and what is not known of it."""

    tensor: Tensor
    need: Need


@dataclass(frozen=True)
class UnmetNeed:
    """What an op needs to know of one operand, and the missing fact that keeps it from knowing."""

    operand: int
    need: Need
    cause: MissingFact


def unmet_needs(members: Iterable[Node], policies: Mapping[Node, Policy]) -> dict[Node, UnmetNeed]:
    """Return the members that cannot stay in this cluster, each with its first unmet need.

    `members` must be in topological order. The result of a member that has to leave counts as an argument for the later
    ones.
    """
    # Each member's answers are worked out once, before its users ask, so a long chain is not walked again and again.
    answers: dict[Tensor, dict[Need, MissingFact | None]] = {}

    def follow(tensor: Tensor, need: Need) -> MissingFact | None:
        if _is_known(tensor, need):
            return None
        # A tensor without answers is an argument of the cluster.
        if tensor not in answers or (need is Need.VALUE and not _is_integer_vector(tensor)):
            return MissingFact(tensor, need)
        return answers[tensor][need]

    def first_unmet(node: Node, of_result: Need) -> UnmetNeed | None:
        for position, (tensor, need) in enumerate(zip(node.operands, policies[node].needs(of_result), strict=True)):
            if cause := follow(tensor, need):
                return UnmetNeed(position, need, cause)
        return None

    unmet: dict[Node, UnmetNeed] = {}
    for node in members:
        # An op stays if its needs are met when nothing is asked of its result, of which a candidate has exactly one.
        if blocker := first_unmet(node, Need.NOTHING):
            unmet[node] = blocker
        else:
            if_asked = {need: first_unmet(node, need) for need in _REASONS}
            answers[node.results[0]] = {need: each.cause if each else None for need, each in if_asked.items()}
    return unmet


def shape_providers(policies: Mapping[Node, Policy]) -> set[Node]:
    """Return the ops that a later op's need is followed through, and that must therefore share its cluster.

    `policies` must be in topological order.
    """
    needs: dict[Node, Need] = {}
    for node, policy in reversed(list(policies.items())):
        for tensor, need in zip(node.operands, policy.needs(needs.get(node, Need.NOTHING)), strict=True):
            if tensor.producer and tensor.producer in policies and not _is_known(tensor, need):
                needs[tensor.producer] = max(need, needs.get(tensor.producer, need))
    return set(needs)


def explain(node: Node, unmet: UnmetNeed) -> Exclusion:
    """Put an unmet need into words for the user."""
    tensor, need = unmet.cause.tensor, unmet.cause.need
    message = f"needs the {_REASONS[unmet.need]} of operand {unmet.operand} at compile time"
    if tensor is not node.operands[unmet.operand]:
        message += f", and for that the {_REASONS[need]} of {_describe(tensor)}"
    else:
        message += f", which is {_describe(tensor)}"
    if need is Need.VALUE and not _is_integer_vector(tensor):
        message += ", not an integer scalar or vector"
    elif need is Need.VALUE and tensor.producer and tensor.producer.name == CONSTANT:
        message += f", not a plain constant of at most {MAX_SUNK_ELEMENTS} elements"
    return Exclusion(_REASONS[unmet.need], message)


def _describe(tensor: Tensor) -> str:
    if tensor.producer:
        place = line_and_column(tensor.producer.op)
        return f"the {tensor.type} from {tensor.producer.name}" + (f" on line {place[0]}" if place else "")
    position = getattr(tensor.value, "arg_number", None)
    return f"a {tensor.type} from another block" if position is None else f"argument {position}, a {tensor.type}"


def _is_known(tensor: Tensor, need: Need) -> bool:
    """Say whether a tensor's own type, or its being a constant, meets a need."""
    if need is Need.VALUE:
        return tensor.sinkable_constant is not None and _is_integer_vector(tensor)
    if need is Need.NOTHING or tensor.sinkable_constant is not None:
        return True
    sizes = tensor.type.sizes if tensor.type else None
    return sizes is not None and (need is Need.RANK or None not in sizes)


def _is_integer_vector(tensor: Tensor) -> bool:
    """Say whether a tensor is an integer scalar or vector, or is unranked and so may be one.

    Only such a value can serve as a shape, an axis or a permutation.
    """
    type_ = tensor.type
    return type_ is not None and ELEMENTS[type_.element].kind in "iu" and len(type_.sizes or ()) <= 1
