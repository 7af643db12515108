"""The `tf_executor` dialect, in which each op may sit in an island of its own, with control tokens between them."""

from collections.abc import Callable, Sequence

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Type, Value, is_used, ops_in

GRAPH, ISLAND, CONTROL = "tf_executor.graph", "tf_executor.island", "!tf_executor.control"


def unwrapped(op: Op) -> Op:
    """The one op that an island stands for. Anything else stands for itself."""
    if op.name == ISLAND and len(op.regions) == 1 and len(op.regions[0].blocks) == 1 and len(op.results):
        inside = ops_in(op.regions[0].blocks[0])
        if len(inside) == 2 and len(inside[0].results) == len(op.results) - 1:
            return inside[0] if list(inside[1].operands) == list(inside[0].results) else op
    return op


def has_control_dependency(op: Op) -> bool:
    """Whether it waits for a token, or anything waits for its own."""
    return any(str(value.type) == CONTROL for value in (*op.operands, *filter(is_used, op.results)))


def routes_dead_values(op: Op) -> bool:
    """Switch, Merge and the loop ops. Around them, whether an op runs at all depends on each of its inputs."""
    return bool(op.name.startswith("tf_executor.")) and op.name not in (GRAPH, ISLAND)


def in_island(build: Callable[[], Sequence[Value]], results: Sequence[Type]) -> list[Value]:
    island = front.op(ISLAND, [], [*results, CONTROL], regions=1)
    with front.at(front.block(island.regions[0])):
        front.op("tf_executor.yield", build())
    return list(island.results)[:-1]
