"""Decides which ops share a kernel: all that a stored result needs, within a kernel's limits.

MLIR's elementwise fusion copies the growing body at each step, which is superlinear in a chain's length, and stops at
any value with two users. Pulling each result through the graph once has neither fault.
"""

from collections.abc import Callable, Collection, Sequence

from workers.compiler.frontend.graph.nodes import (
    Applied,
    Dims,
    Indexed,
    Node,
    Stored,
    depth_of,
    identity,
    leaves_of,
    weight_of,
)
from workers.compiler.frontend.graph.shapes import Shape, Shapes, is_static
from workers.compiler.fusion.generic import emit_generic
from workers.compiler.fusion.row_reductions import emit_row_kernel
from workers.compiler.ir.marks import MAX_ARGUMENTS

# LLVM and ptxas are superlinear in a function's length, so a longer chain continues in another kernel.
MAX_DEPTH = 1024


class Fusion:
    def __init__(self, shapes: Shapes, max_rank: int) -> None:
        self._shapes = shapes
        self._max_rank = max_rank
        self._stored: dict[Node, Stored] = {}

    def apply(self, build: Callable[[list[tuple[Node, Dims]]], Applied], inputs: list[tuple[Node, Dims]]) -> Applied:
        """Build a node on `inputs`, first storing those that would make its kernel too large."""
        while True:
            node = build([(self.latest(operand), dims) for operand, dims in inputs])
            pending = [operand for operand, _ in node.inputs if isinstance(operand, Applied | Indexed)]
            if pending and node.depth > MAX_DEPTH:
                self.store([max(pending, key=depth_of)])
            elif pending and self._arguments(node.shape, node.leaves, outputs=1) > MAX_ARGUMENTS:
                self.store([max(pending, key=lambda operand: sum(weight_of(leaf) for leaf, _ in leaves_of(operand)))])
            else:
                return node

    def latest(self, node: Node) -> Node:
        """Its buffer, if it has one by now."""
        return self._stored.get(node, node)

    def store(self, nodes: Sequence[Node], in_place: Collection[Node] = ()) -> list[Stored]:
        """Compute these nodes into buffers. Those of one shape share a kernel.

        Those `in_place` may overwrite an argument, which only a plain map can do.
        """
        groups: dict[Shape, list[list[Node]]] = {}
        for node in dict.fromkeys(nodes):
            if isinstance(node, Stored) or node in self._stored:
                continue
            kernels = groups.setdefault(self._shapes.normal(node.shape), [[]])
            together = [*kernels[-1], node]
            leaves = frozenset().union(*map(leaves_of, together))
            if kernels[-1] and self._arguments(node.shape, leaves, len(together)) > MAX_ARGUMENTS:
                kernels.append([])
            kernels[-1].append(node)
        for shape, kernels in groups.items():
            for outputs in kernels:
                buffers = None
                if isinstance(shape, tuple) and not any(node in in_place for node in outputs):
                    buffers = emit_row_kernel(outputs, shape, self._shapes)
                buffers = buffers or emit_generic(outputs, shape, self._shapes, self._max_rank)
                for node, buffer in zip(outputs, buffers, strict=True):
                    self._stored[node] = Stored(node.element, node.shape, buffer)
        return [node if isinstance(node, Stored) else self._stored[node] for node in nodes]

    def _arguments(self, shape: Shape, leaves: Collection[tuple[Node, Dims]], outputs: int) -> int:
        """An upper bound: a count, then buffers, and extents and strides unless they are static or not needed."""
        inlined = sum(leaf.weight for leaf in {leaf for leaf, _ in leaves} if isinstance(leaf, Indexed))
        if is_static(shape):
            return 1 + outputs + len(leaves) + inlined
        rank = len(shape) if isinstance(shape, tuple) else self._max_rank
        normal = self._shapes.normal
        costs = [
            1 if leaf.shape == () or (dims == identity(shape) and normal(leaf.shape) == normal(shape)) else 1 + rank
            for leaf, dims in leaves
        ]
        return 1 + rank + outputs + sum(costs) + inlined
