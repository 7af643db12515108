"""Decides, for a GPU, where the elementwise ops behind a matmul end, and stores that value as the matmul's epilogue.

    h = x + (a @ w + bias)          # Stored by the matmul's kernel, since several ops use it.
    return h + mlp(norm(h))

Left lazy, `h` would be computed again by each kernel that reads it, from the matmul's wide sums. In a model, each norm
would then add up the residuals of all the layers before it. Storing it costs no launch: see `fusion/epilogues.py`.

A matmul whose K is split has no epilogue. There the norm's kernel, which adds up the parts, stores `h` as well.
"""

from collections.abc import Mapping

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import stored_as_it_lies
from workers.compiler.frontend.graph.nodes import Elementwise, Node, PartialSums, Stored, leaves_of
from workers.compiler.ir.buffers import root_of
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Value, defining_op, producer_of

_MATMULS = (".dot_general", ".convolution", ".dynamic_conv")


class MatmulResults:
    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        # Each key is computed from a matmul's result by maps and reshapes that have one user each, so an epilogue may
        # go on from it. Its value says whether that matmul can take an epilogue.
        self._unfinished: dict[Value, bool] = {}

    def follow(self, op: Op, nodes: Mapping[Value, Node]) -> None:
        """Take note of an op that has just been lowered, and store its result if an epilogue ends there."""
        if not (matmuls := self._matmuls_behind(op, nodes)):
            return
        value = op.results[0]
        users = {user for use in value.uses if (user := use.owner.operation).name != "farm.size"}
        # A block's results are stored together at its end, where they may overwrite donated arguments.
        if any(user.name.endswith((".return", ".yield")) for user in users):
            return
        if len(users) == 1:
            self._unfinished[value] = any(matmuls)
        elif users and isinstance(node := self._graph.fuser.latest(nodes[value]), Elementwise):
            if any(matmuls):
                with front.located(op.location):
                    stored_as_it_lies(self._graph, node)
            else:
                self._graph.fuser.keep(node, lambda: any(each not in nodes for user in users for each in user.results))

    def _matmuls_behind(self, op: Op, nodes: Mapping[Value, Node]) -> list[bool]:
        """For each matmul whose result leads only to this op's, say whether it can take an epilogue."""
        if op.name.endswith(_MATMULS):
            leaves = [leaf for leaf, _ in leaves_of(nodes[op.results[0]])]
            return [_has_one_kernel(leaf) for leaf in leaves if _has_one_kernel(leaf) or isinstance(leaf, PartialSums)]
        if op.name not in ("farm.map", "farm.reshape") or not isinstance(shape := nodes[op.results[0]].shape, tuple):
            return []
        canonical = self._graph.shapes.canonical
        return [
            self._unfinished[each]
            for each in op.operands
            if each in self._unfinished and producer_of(each).block == op.block
            if op.name == "farm.reshape" or canonical(nodes[each].shape) == canonical(shape)
        ]


def _has_one_kernel(sums: Node) -> bool:
    """Return whether one kernel has stored the sums. A choice of kernels at run time could take no epilogue."""
    origin = defining_op(root_of(sums.buffer)) if isinstance(sums, Stored) else None
    return origin is not None and origin.name == "memref.alloc"
