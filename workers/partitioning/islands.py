"""Reads and builds the `tf_executor` dialect, in which each op may sit in an island with a control token as a result.

%y, %control = tf_executor.island { %0 = "tf.Neg"(%x)  tf_executor.yield %0 }
"""

from collections.abc import Callable, Sequence

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Type, Value, is_used, ops_in

GRAPH, ISLAND, CONTROL = "tf_executor.graph", "tf_executor.island", "!tf_executor.control"


def unwrapped(op: Op) -> Op:
    """Return the op inside an island that wraps exactly one. Any other op is returned as it is."""
    if op.name == ISLAND and len(op.regions) == 1 and len(op.regions[0].blocks) == 1 and len(op.results):
        inside = ops_in(op.regions[0].blocks[0])
        # The island must hold one op and a yield of exactly that op's results. Its own last result is the token.
        if len(inside) == 2 and len(inside[0].results) == len(op.results) - 1:
            return inside[0] if list(inside[1].operands) == list(inside[0].results) else op
    return op


def has_control_dependency(op: Op) -> bool:
    """Say whether an island waits for a control token, or anything waits for its own."""
    return any(str(value.type) == CONTROL for value in (*op.operands, *filter(is_used, op.results)))


def routes_dead_values(op: Op) -> bool:
    """Say whether an op is Switch, Merge, a loop op, or any other op of the executor but a graph or an island.

    These pass dead values down the branch that is not taken, and an op with any dead input does not run. Merging ops
    would change which of them run.
    """
    return op.name.startswith("tf_executor.") and op.name not in (GRAPH, ISLAND)


def in_island(build: Callable[[], Sequence[Value]], results: Sequence[Type]) -> list[Value]:
    """Emit an island around the ops that `build` emits, and return its results without the control token."""
    island = front.op(ISLAND, [], [*results, CONTROL], regions=1)
    with front.at(front.block(island.regions[0])):
        front.op("tf_executor.yield", build())
    return list(island.results)[:-1]
