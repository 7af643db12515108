"""Writes a cluster as the source text of one function, with a copy of each small constant that it uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, body_of
from workers.partitioning.graph import Node, Tensor

# The function's name is part of the cache key. With one name for all, equal clusters are compiled once.
_ENTRY = "main"


@dataclass(frozen=True)
class Line:
    """One line of a cluster's body, which is a copy of `op`: the member's own op, or a constant that it reads."""

    op: Op
    member: Node


@dataclass(frozen=True)
class Outline:
    """A cluster's source, and the graph's tensors that its arguments and results stand for."""

    text: str
    arguments: list[Tensor]
    results: list[Tensor]
    lines: list[Line]

    def member_at(self, line: int) -> Node | None:
        """Return the member that a line of `text` belongs to. Line 1 is the signature, which belongs to none."""
        # Each op is printed on one line, since `screening.py` keeps ops with regions out of clusters.
        index = line - 2
        return self.lines[index].member if 0 <= index < len(self.lines) else None


def outline(members: Sequence[Node]) -> Outline:
    """Copy the members, which must be in topological order, into a new function. The graph is not changed."""
    inside = set(members)
    operands = dict.fromkeys(tensor for node in members for tensor in node.operands)
    arguments = [tensor for tensor in operands if tensor.producer not in inside and tensor.sinkable_constant is None]
    # A value is returned if any of its users is outside the cluster. The block's terminator counts as one.
    results = [tensor for node in members for tensor in node.results if not inside.issuperset(tensor.users)]
    lines: list[Line] = []

    module = front.module()
    with front.at(body_of(module)):
        function = front.function(_ENTRY, [str(tensor.type) for tensor in arguments], public=True)
    values = dict(zip(arguments, body_of(function).arguments, strict=True))
    with front.at(body_of(function)):
        for node in members:
            for tensor in node.operands:
                if tensor.sinkable_constant is not None and tensor not in values:
                    values[tensor] = front.clone(tensor.sinkable_constant).results[0]
                    lines.append(Line(tensor.sinkable_constant, node))
            copy = front.clone(node.op)
            for position, tensor in enumerate(node.operands):
                copy.operands[position] = values[tensor]
            values.update(zip(node.results, copy.results, strict=True))
            lines.append(Line(node.op, node))
    front.finish(function, [values[tensor] for tensor in results])
    return Outline(function.get_asm(use_local_scope=True).rstrip() + "\n", arguments, results, lines)
