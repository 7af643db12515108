"""Decides, for a GPU, where the elementwise ops behind a matmul end, and stores that value as the matmul's epilogue.

    h = x + (a @ w + bias)          # Stored by the matmul's kernel, since several ops use it.
    return h + mlp(norm(h))

Left lazy, `h` would be computed again by each kernel that reads it, from the matmul's wide sums. In a model, each norm
would then add up the residuals of all the layers before it. Storing it costs no launch: see `fusion/epilogues.py`.
"""

from collections.abc import Mapping

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import stored_as_it_lies
from workers.compiler.frontend.graph.nodes import Elementwise, Node, Stored, leaves_of
from workers.compiler.ir.buffers import root_of
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Value, defining_op, producer_of

_MATMULS = (".dot_general", ".convolution", ".dynamic_conv")


class MatmulResults:
    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        # Each of these is made of a matmul's result by maps and reshapes, and so far nothing else reads that result.
        self._open: set[Value] = set()

    def follow(self, op: Op, nodes: Mapping[Value, Node]) -> None:
        """Take note of an op that has just been lowered, and store its result if an epilogue ends there."""
        if not (self._continues(op, nodes) or (op.name.endswith(_MATMULS) and _is_fresh(nodes[op.results[0]]))):
            return
        value = op.results[0]
        users = {user for use in value.uses if (user := use.owner.operation).name != "farm.size"}
        # A block's results are stored together at its end, where they may overwrite donated arguments.
        if any(user.name.endswith((".return", ".yield")) for user in users):
            return
        if len(users) == 1:
            self._open.add(value)
        elif users and isinstance(node := self._graph.fuser.latest(nodes[value]), Elementwise):
            with front.located(op.location):
                stored_as_it_lies(self._graph, node)

    def _continues(self, op: Op, nodes: Mapping[Value, Node]) -> bool:
        if op.name not in ("farm.map", "farm.reshape") or not isinstance(shape := nodes[op.results[0]].shape, tuple):
            return False
        canonical = self._graph.shapes.canonical
        operands = [each for each in op.operands if each in self._open and producer_of(each).block == op.block]
        return any(op.name == "farm.reshape" or canonical(nodes[each].shape) == canonical(shape) for each in operands)


def _is_fresh(node: Node) -> bool:
    """Return whether one kernel has written the sums. A choice of kernels at run time could take no epilogue."""
    roots = [defining_op(root_of(leaf.buffer)) for leaf, _ in leaves_of(node) if isinstance(leaf, Stored)]
    return len(roots) == 1 and roots[0] is not None and roots[0].name == "memref.alloc"
