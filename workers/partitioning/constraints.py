"""Follows what ops need to know backwards, until a type or a constant tells it or a cluster's argument cannot."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from workers.compiler.frontend.tiers import Need, Policy
from workers.compiler.ir.elements import ELEMENTS
from workers.partitioning.graph import CONSTANT, MAX_SUNK_ELEMENTS, Node, Tensor, place_of
from workers.partitioning.screening import Exclusion
from workers.spec.messages import Reason

_REASONS: dict[Need, Reason] = {Need.RANK: "rank", Need.SHAPE: "shape", Need.VALUE: "value"}


class Unknown(NamedTuple):
    """Where following a need ended."""

    tensor: Tensor
    need: Need


class Unmet(NamedTuple):
    operand: int
    need: Need
    cause: Unknown


def unmet_needs(members: Iterable[Node], policies: Mapping[Node, Policy]) -> dict[Node, Unmet]:
    """The members that cannot stay in this cluster. Once one has left, its result counts as an argument."""
    # Each member's answers are worked out once, before its users ask, so a long chain is not walked again and again.
    answers: dict[Tensor, dict[Need, Unknown | None]] = {}

    def follow(tensor: Tensor, need: Need) -> Unknown | None:
        if _is_told(tensor, need):
            return None
        if tensor not in answers or (need is Need.VALUE and not _can_be_needed_value(tensor)):
            return Unknown(tensor, need)
        return answers[tensor][need]

    def first_unmet(node: Node, of_result: Need) -> Unmet | None:
        for number, (tensor, need) in enumerate(zip(node.operands, policies[node].needs(of_result), strict=True)):
            if cause := follow(tensor, need):
                return Unmet(number, need, cause)
        return None

    unmet: dict[Node, Unmet] = {}
    for node in members:
        if own := first_unmet(node, Need.NOTHING):
            unmet[node] = own
        else:
            found = {need: first_unmet(node, need) for need in _REASONS}
            answers[node.results[0]] = {need: each.cause if each else None for need, each in found.items()}
    return unmet


def informants(policies: Mapping[Node, Policy]) -> set[Node]:
    """The ops that tell a later one what no type does, and so must share its cluster."""
    needs: dict[Node, Need] = {}
    for node, policy in reversed(list(policies.items())):
        for tensor, need in zip(node.operands, policy.needs(needs.get(node, Need.NOTHING)), strict=True):
            if tensor.producer and tensor.producer in policies and not _is_told(tensor, need):
                needs[tensor.producer] = max(need, needs.get(tensor.producer, need))
    return set(needs)


def explain(node: Node, unmet: Unmet) -> Exclusion:
    tensor, need = unmet.cause
    message = f"needs the {_REASONS[unmet.need]} of operand {unmet.operand} at compile time"
    if tensor is not node.operands[unmet.operand]:
        message += f", and for that the {_REASONS[need]} of {_describe(tensor)}"
    else:
        message += f", which is {_describe(tensor)}"
    if need is Need.VALUE and not _can_be_needed_value(tensor):
        message += ", not an integer scalar or vector"
    elif need is Need.VALUE and tensor.producer and tensor.producer.name == CONSTANT:
        message += f", not a plain constant of at most {MAX_SUNK_ELEMENTS} elements"
    return Exclusion(_REASONS[unmet.need], message)


def _describe(tensor: Tensor) -> str:
    if tensor.producer:
        place = place_of(tensor.producer.op)
        return f"the {tensor.type} from {tensor.producer.name}" + (f" on line {place[0]}" if place else "")
    number = getattr(tensor.value, "arg_number", None)
    return f"a {tensor.type} from another block" if number is None else f"argument {number}, a {tensor.type}"


def _is_told(tensor: Tensor, need: Need) -> bool:
    if need is Need.VALUE:
        return tensor.constant is not None and _can_be_needed_value(tensor)
    if need is Need.NOTHING or tensor.constant is not None:
        return True
    sizes = tensor.type.sizes if tensor.type else None
    return sizes is not None and (need is Need.RANK or None not in sizes)


def _can_be_needed_value(tensor: Tensor) -> bool:
    type_ = tensor.type
    return type_ is not None and ELEMENTS[type_.element].kind in "iu" and len(type_.sizes or ()) <= 1
