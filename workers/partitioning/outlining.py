"""A cluster as a source of its own, with its small constants sunk into it."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, body_of
from workers.partitioning.graph import Node, Tensor

# The function's name is part of a key. With one name for all, equal clusters are compiled once.
_ENTRY = "main"


@dataclass(frozen=True)
class Outline:
    text: str
    arguments: list[Tensor]
    results: list[Tensor]
    # For each line of the body, its op in the graph and the member that it is there for.
    lines: list[tuple[Op, Node]]

    def member_at(self, line: int) -> Node | None:
        """The signature takes the first line."""
        return self.lines[line - 2][1] if 2 <= line < len(self.lines) + 2 else None


def outline(members: Sequence[Node]) -> Outline:
    inside = set(members)
    operands = dict.fromkeys(tensor for node in members for tensor in node.operands)
    arguments = [tensor for tensor in operands if tensor.producer not in inside and tensor.constant is None]
    results = [tensor for node in members for tensor in node.results if not inside.issuperset(tensor.users)]
    lines: list[tuple[Op, Node]] = []

    module = front.module()
    with front.at(body_of(module)):
        function = front.function(_ENTRY, [str(tensor.type) for tensor in arguments], public=True)
    values = dict(zip(arguments, body_of(function).arguments, strict=True))
    with front.at(body_of(function)):
        for node in members:
            for tensor in node.operands:
                if tensor.constant is not None and tensor not in values:
                    values[tensor] = front.clone(tensor.constant).results[0]
                    lines.append((tensor.constant, node))
            copy = front.clone(node.op)
            for position, tensor in enumerate(node.operands):
                copy.operands[position] = values[tensor]
            values.update(zip(node.results, copy.results, strict=True))
            lines.append((node.op, node))
    front.finish(function, [values[tensor] for tensor in results])
    return Outline(function.get_asm(use_local_scope=True).rstrip() + "\n", arguments, results, lines)
