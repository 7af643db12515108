"""Decides which ops are candidates for a cluster, judging each by its name, types and attributes.

An op also stays out if it has a control dependency or nothing needs its result, and one Switch or Merge keeps every op
of its block out. A constant is never a candidate: `outlining.py` copies a small one into each cluster that reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.frontend.tiers import (
    BIAS_ADD_WITH_CHANNELS_FIRST,
    INCLUDED,
    POLICIES,
    SQUEEZE_OF_EVERY_UNIT_SIZE,
    Policy,
)
from workers.partitioning import islands
from workers.partitioning.graph import CONSTANT, MAX_SUNK_ELEMENTS, Node
from workers.spec.messages import Reason, Tier

_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid")
_FUSIONS = ('["BiasAdd"]', *(f'["BiasAdd", "{activation}"]' for activation in _ACTIVATIONS))


@dataclass(frozen=True)
class Exclusion:
    """Why an op stays out of every cluster. The message continues a sentence that starts with the op."""

    reason: Reason
    message: str


_UNUSED = Exclusion("unused", "gives a result that nothing needs")


def screen(nodes: Sequence[Node], tier: Tier) -> tuple[dict[Node, Policy], dict[Node, Exclusion]]:
    """Return the candidates in order with their policies, and the reason why each other node is not one."""
    has_dead_values = any(islands.routes_dead_values(node.outer) for node in nodes)
    unused = _unused(nodes)
    candidates: dict[Node, Policy] = {}
    excluded: dict[Node, Exclusion] = {}
    for node in nodes:
        verdict = _verdict(node, tier)
        if isinstance(verdict, Exclusion):
            excluded[node] = verdict
        elif has_dead_values:
            excluded[node] = Exclusion("control", "is in a graph with Switch, Merge or loop ops")
        elif node in unused:
            excluded[node] = _UNUSED
        else:
            candidates[node] = verdict
    return candidates, excluded


def _verdict(node: Node, tier: Tier) -> Policy | Exclusion:
    """Return an op's policy, which says what it must know of its operands, or the reason why it stays out."""
    if node.name == CONSTANT:
        if node.results and node.results[0].sinkable_constant:
            return Exclusion("constant", "is used outside the clusters") if node.results[0].users else _UNUSED
        return Exclusion("constant", f"is not sunk: only dense numbers are, up to {MAX_SUNK_ELEMENTS} of them")
    if not (policy := POLICIES.get(node.name)):
        return Exclusion("tier", "is in no tier" + ("" if node.is_pure else ", and may have side effects"))
    if policy.tier not in INCLUDED[tier]:
        return Exclusion("tier", f"is not in {tier}: it needs the tier {policy.tier}")
    if islands.has_control_dependency(node.outer):
        return Exclusion("control", "has a control dependency")
    if unsupported := next((tensor for tensor in (*node.operands, *node.results) if not tensor.type), None):
        return Exclusion("type", f"has the type {unsupported.value.type}, which no kernel takes")
    if problem := _attribute_problem(node):
        return Exclusion("attribute", problem)
    fitted = _refined(node, policy).for_count(len(node.operands))
    if not fitted or len(node.results) != 1 or len(node.op.regions):
        return Exclusion("refused", "has the wrong number of operands, results or regions")
    return fitted


def _attribute_problem(node: Node) -> str | None:
    if node.name == "tf._FusedMatMul" and (fused := str(node.attribute("fused_ops"))) not in _FUSIONS:
        return f"has fused_ops = {fused}: only BiasAdd compiles, alone or before one of {', '.join(_ACTIVATIONS)}"
    if str(node.attribute("incompatible_shape_error")) == "false":
        return "has incompatible_shape_error = false, and a kernel reports shapes that do not broadcast"
    return None


def _refined(node: Node, policy: Policy) -> Policy:
    """Return a stricter policy where an op's attributes make it need more than usual."""
    # An absent attribute prints as "None".
    if node.name == "tf.Squeeze" and str(node.attribute("squeeze_dims")) in ("None", "[]"):
        return SQUEEZE_OF_EVERY_UNIT_SIZE
    if node.name == "tf.BiasAdd" and str(node.attribute("data_format")).startswith('"NC'):
        return BIAS_ADD_WITH_CHANNELS_FIRST
    return policy


def _unused(nodes: Sequence[Node]) -> set[Node]:
    """Return the pure ops whose results nothing reads, directly or through other such ops."""
    unused: set[Node] = set()
    for node in reversed(nodes):
        is_read = any(user not in unused for result in node.results for user in result.users)
        if node.is_pure and not is_read and not islands.has_control_dependency(node.outer):
            unused.add(node)
    return unused
