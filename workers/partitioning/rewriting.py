"""Replaces each cluster of a block with a call, and reorders the other ops so that every dependency still holds.

%0 = "tf.Exp"(%x)                      %1 = "tf.Unique"(%y)
%1 = "tf.Unique"(%y)          ->       %2 = func.call @model_cluster_0(%x, %1)
%2 = "tf.Mul"(%0, %1)

Where a `func.call` could not find its callee, as inside a `tf_executor.graph`, the call is a `tf.PartitionedCall`.
"""

import functools
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, Type, Value, ops_in, parent_of
from workers.partitioning import islands
from workers.partitioning.graph import Node
from workers.partitioning.outlining import Outline

_CALL_DEFAULTS = dict.fromkeys(("config", "config_proto", "executor_type"), '""')


@dataclass(frozen=True)
class Call:
    """A cluster, and the name of the function that is called in its place."""

    name: str
    members: Sequence[Node]
    outline: Outline


def topological_order(nodes: Sequence[Node], clusters: Sequence[Sequence[Node]]) -> Iterator[Node]:
    """Yield the nodes in an order in which they can run, as close to the source's as possible.

    A cluster appears once, as its last member, which is called its leader.
    """
    leader = {node: node for node in nodes} | {node: members[-1] for members in clusters for node in members}
    followers: dict[Node, list[Node]] = {node: [] for node in leader.values()}
    waiting = dict.fromkeys(followers, 0)
    for node in nodes:
        for earlier in node.predecessors:
            if leader[earlier] is not leader[node]:
                followers[leader[earlier]].append(leader[node])
                waiting[leader[node]] += 1
    # A sorted list is a valid heap.
    ready = sorted(node.index for node, count in waiting.items() if not count)
    while ready:
        yield (node := nodes[heapq.heappop(ready)])
        for follower in followers[node]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower.index)
    assert not any(waiting.values()), "the clusters form a cycle"


def rewrite(block: Block, order: Sequence[Node], calls: Sequence[Call]) -> None:
    """Put the block's ops into `order`, with a call in place of each cluster's leader, and erase the members."""
    terminator = ops_in(block)[-1]
    by_leader = {call.members[-1]: call for call in calls}
    is_hidden = _hides_symbols(parent_of(terminator))
    replaced: dict[Value, Value] = {}
    for node in order:
        if not (call := by_leader.get(node)):
            node.outer.move_before(terminator)
            continue
        arguments = [replaced.get(tensor.value, tensor.value) for tensor in call.outline.arguments]
        types = [tensor.value.type for tensor in call.outline.results]
        build = functools.partial(_call, is_hidden, call.name, arguments, types, node.device)
        with front.at(terminator):
            results = islands.in_island(build, types) if node.outer.name == islands.ISLAND else build()
        replaced.update(zip((tensor.value for tensor in call.outline.results), results, strict=True))
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    for call in calls:
        # Users are erased before the ops whose results they use.
        for node in reversed(call.members):
            node.outer.erase()


def _hides_symbols(owner: Op) -> bool:
    """Say whether a `func.call` inside `owner` would fail to find its callee.

    MLIR takes an unknown op with one region, such as an island, for a symbol table that it cannot search.
    """
    return owner.name != "func.func" and (len(owner.regions) == 1 or _hides_symbols(parent_of(owner)))


def _call(is_hidden: bool, name: str, arguments: Sequence[Value], results: Sequence[Type], device: str) -> list[Value]:
    placement = {"device": front.string(device)} if device else {}
    callee = front.ir.FlatSymbolRefAttr.get(name, front.context)
    if is_hidden:
        return list(front.op("tf.PartitionedCall", arguments, results, f=callee, **_CALL_DEFAULTS, **placement).results)
    return list(front.op("func.call", arguments, results, callee=callee, **placement).results)
