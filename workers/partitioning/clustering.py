"""Groups candidate ops into large clusters that form no cycle, in a few passes over the graph.

An op's level is the greatest number of times that a path to it leaves the candidates, or changes device:

    Exp -> Neg -> Unique -> Tanh -> Mul        Unique is not a candidate.
    0      0                1       1

No path can leave a level and return to it, so each level can be one cluster for each device. Some path runs through all
the levels, so on one device fewer clusters would form a cycle. Ops are then moved to a later level if all their users
are there or beyond, and a level that exceeds the size limit is cut into pieces. A cluster need not be connected.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from workers.partitioning.graph import Node


@dataclass(frozen=True, eq=False)
class Group:
    """Candidates with the same level and device, which become a cluster if there are enough of them."""

    level: int
    # The members are in the source's order.
    members: list[Node]

    @property
    def device(self) -> str:
        return self.members[0].device

    def would_form_cycle_with(self, other: "Group") -> bool:
        """Whether only their levels keep the two apart. This words a message, and does not search for the cycle."""
        return self.level != other.level and self.device == other.device


def find_groups(
    nodes: Sequence[Node],
    candidates: Collection[Node],
    shape_providers: Iterable[Node],
    smallest: int,
    largest: int | None,
) -> list[Group]:
    """Group the candidates, with at most `largest` in a group, or any number if that is None.

    `shape_providers` are moved to the level of their users where possible. A group may have fewer than `smallest`
    members, and the caller must then drop it.
    """
    levels = _earliest_levels(nodes, candidates)
    # Both loops go backwards, so that an op's users have already moved when its own turn comes.
    for node in sorted(shape_providers, key=lambda node: -node.index):
        _move_to_users([node], levels)
    for component in sorted(_components(levels), key=lambda members: -levels[members[0]]):
        _move_to_users(component, levels)
    together: dict[tuple[int, str], list[Node]] = {}
    for node, level in levels.items():
        together.setdefault((level, node.device), []).append(node)
    return [
        Group(level, sorted(piece, key=lambda node: node.index))
        for (level, _), members in together.items()
        for piece in _split(members, smallest, largest or len(members))
    ]


def _earliest_levels(nodes: Sequence[Node], candidates: Collection[Node]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for node in nodes:
        # None differs from every device, so an edge from a candidate to any other op raises the level.
        device = node.device if node in candidates else None
        levels[node] = max(
            (levels[earlier] + (earlier in candidates and earlier.device != device) for earlier in node.predecessors),
            default=0,
        )
    return {node: level for node, level in levels.items() if node in candidates}


def _components(levels: dict[Node, int]) -> Iterator[list[Node]]:
    """Yield the connected components of each level."""
    seen: set[Node] = set()
    for first in levels:
        if first not in seen:
            seen.add(first)
            members = [first]
            for node in members:
                for neighbour in (*node.predecessors, *node.successors):
                    if neighbour not in seen and levels.get(neighbour) == levels[first]:
                        seen.add(neighbour)
                        members.append(neighbour)
            yield members


def _move_to_users(members: Sequence[Node], levels: dict[Node, int]) -> None:
    """Move ops to the earliest level of their users, to fuse with them, if all those are candidates on their device."""
    users = {user for node in members for user in node.successors}.difference(members)
    if users and all(user in levels and user.device == members[0].device for user in users):
        levels.update(dict.fromkeys(members, min(levels[user] for user in users)))


def _split(members: list[Node], smallest: int, largest: int) -> list[list[Node]]:
    """Cut a group into pieces of at most `largest` ops, in an order that forms no cycle."""
    total, count = len(members), math.ceil(len(members) / largest)
    if count == 1:
        return [members]
    ordered = _producers_first(members)
    if 0 < total % largest < smallest and count * smallest <= total:
        # Full pieces would leave a remainder that is too small, and equal pieces do not.
        return [ordered[total * piece // count : total * (piece + 1) // count] for piece in range(count)]
    return [ordered[start : start + largest] for start in range(0, total, largest)]


def _producers_first(members: list[Node]) -> list[Node]:
    """Sort ops topologically, depth first from the last ones.

    This keeps each chain together however the source interleaves them, so a cut crosses few values.
    """
    unvisited = set(members)
    ordered: list[Node] = []
    ends = [node for node in members if unvisited.isdisjoint(node.successors)]
    # A node is pushed again with True below its predecessors, so that it is appended after them.
    stack = [(node, False) for node in reversed(ends)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif node in unvisited:
            unvisited.remove(node)
            stack += [(node, True), *((earlier, False) for earlier in reversed(node.predecessors))]
    return ordered
