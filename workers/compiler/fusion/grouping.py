"""Groups nodes into kernels: each kernel takes all that its results need, up to a limit on arguments and on depth.

    a = tanh(x); return a + y, a * z        one kernel with two results, which computes `a` once
    return x0 + x1 + ... + x99              two kernels, since one cannot take 100 buffers

MLIR's own elementwise fusion copies the growing body at each step, which is superlinear in a chain's length, and it
stops at any value with two users. Pulling each result through the graph once has neither fault.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from workers.compiler.frontend.graph.buffers import view
from workers.compiler.frontend.graph.fuser import Fuser, RowReductionSpec
from workers.compiler.frontend.graph.nodes import (
    Dims,
    Elementwise,
    Indexed,
    Node,
    Stored,
    Use,
    depth_of,
    has_trigonometry,
    identity,
    is_cheap,
    leaves_of,
    total_weight_of,
)
from workers.compiler.frontend.graph.reading import post_order
from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.graph.shapes import Shape, Shapes, Sizes, is_static
from workers.compiler.fusion.epilogues import awaits_epilogue, fuse_epilogues
from workers.compiler.fusion.maps import emit_map
from workers.compiler.fusion.row_reductions import RowBuffers, RowTotal, emit_fused_rows
from workers.compiler.ir.buffers import root_of
from workers.compiler.ir.core import Op, Value, body_of
from workers.compiler.ir.marks import MAX_ARGUMENTS

# LLVM and ptxas take time that is superlinear in a function's length, so a longer chain continues in another kernel.
MAX_DEPTH = 1024


def _is_costly(node: Node, *, is_for_gpu: bool) -> bool:
    """Return whether a node gathers, as an attention mask often does, so that computing it again would be slow.

    On a GPU, so would a sine or a cosine, as in RoPE's tables. What depends on a row's totals is left lazy, since
    storing it would keep the reduction out of its reader.
    """
    leaves = [leaf for leaf, _ in leaves_of(node)]
    gathers = any(isinstance(leaf, Indexed) and not leaf.origin_of and not is_cheap(leaf) for leaf in leaves)
    return (gathers or (is_for_gpu and has_trigonometry(node))) and not any(
        isinstance(leaf, RowTotal) for leaf in leaves
    )


def _are_separate_epilogues(node: Node, others: Sequence[Node]) -> bool:
    """Return whether a node follows other matmuls than a group does. Apart, each can join its own matmul's kernel."""

    def sums_in(nodes: Sequence[Node]) -> set[Value]:
        buffers = {leaf.buffer for each in nodes for leaf, _ in leaves_of(each) if isinstance(leaf, Stored)}
        return set(filter(awaits_epilogue, map(root_of, buffers)))

    own = sums_in([node])
    return bool(own) and bool(theirs := sums_in(others)) and own.isdisjoint(theirs)


class GreedyFuser(Fuser):
    """Fuses whatever fits. `Fuser` documents the methods."""

    def __init__(self, shapes: Shapes, settings: SpecializeSettings) -> None:
        self._shapes = shapes
        self._max_rank = settings.max_rank
        self._is_for_gpu = settings.saves_launches
        self._stored: dict[Node, Stored] = {}
        self._replaced: dict[Node, Node] = {}
        self._kept: dict[Node, Callable[[], bool]] = {}
        self._donated: set[Value] = set()
        self._row_buffers: list[RowBuffers] = []

    def materialize(self, nodes: Sequence[Node], in_place: Collection[Node] = ()) -> list[Stored]:
        nodes, in_place = ([self._replaced.get(node, node) for node in each] for each in (nodes, in_place))
        for node in nodes:
            if node not in in_place and node not in self._stored and (rows := self._reshaped_rows(node)):
                assert isinstance(node.shape, tuple)
                buffer = view(self.materialize([rows])[0].buffer, self._shapes.canonical(node.shape))
                self._stored[node] = Stored(node.element, node.shape, buffer)
        for shape, groups in self._group(nodes).items():
            for wanted in groups:
                outputs = [*wanted, *self._kept_behind(wanted, shape)]
                buffers = emit_fused_rows(outputs, shape, self._shapes) if isinstance(shape, tuple) else None
                buffers = buffers or emit_map(outputs, shape, self._shapes, self._max_rank)
                for node, buffer in zip(outputs, buffers, strict=True):
                    self._stored[node] = Stored(node.element, node.shape, buffer)
                    if node in in_place:
                        self._donated.add(buffer)
        return [node if isinstance(node, Stored) else self._stored[node] for node in nodes]

    def latest(self, node: Node) -> Node:
        node = self._replaced.get(node, node)
        return self._stored.get(node, node)

    def replace(self, node: Node, equal: Node) -> None:
        self._replaced[node] = equal

    def keep(self, node: Node, is_needed_again: Callable[[], bool]) -> None:
        self._kept[node] = is_needed_again

    def bounded(self, node: Elementwise) -> Elementwise:
        for operand, dims in node.inputs:
            if self._is_broadcast(operand, dims, node) and _is_costly(operand, is_for_gpu=self._is_for_gpu):
                self.materialize([operand])
        while True:
            if any(self.latest(operand) is not operand for operand, _ in node.inputs):
                node = replace(node, inputs=[(self.latest(operand), dims) for operand, dims in node.inputs])
            lazy = [operand for operand, _ in node.inputs if isinstance(operand, Elementwise | Indexed)]
            # A node whose inputs are all in buffers is returned even if it is too large, and outlining then refuses it.
            if lazy and node.depth > MAX_DEPTH:
                self.materialize([max(lazy, key=depth_of)])
            elif lazy and self._count_arguments(node.shape, node.leaves, outputs=1) > MAX_ARGUMENTS:
                self.materialize([max(lazy, key=total_weight_of)])
            else:
                return node

    def reduce_rows(self, reduction: RowReductionSpec, sizes: Sizes, emit: Callable[[], Sequence[Value]]) -> list[Node]:
        self._row_buffers.append(pending := RowBuffers.of(reduction, sizes, emit))
        return [
            RowTotal(source.element, sizes, buffer, reduction=reduction, number=number)
            for number, (source, buffer) in enumerate(zip(reduction.sources, pending.buffers, strict=True))
        ]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outside = self._stored.copy(), self._replaced.copy()
        yield
        self._stored, self._replaced = outside

    def finish(self, function: Op) -> None:
        # A later reduction may be the only reader of an earlier one, so the later ones are resolved first.
        for pending in reversed(self._row_buffers):
            pending.resolve()
        fuse_epilogues(body_of(function), self._donated, is_for_gpu=self._is_for_gpu)

    def _kept_behind(self, outputs: Sequence[Node], shape: Shape) -> list[Node]:
        """Return the nodes of `keep` that a kernel for these outputs can store as well."""
        self._kept = {node: is_needed for node, is_needed in self._kept.items() if is_needed()}
        uses = post_order([(node, identity(shape)) for node in outputs]) if self._kept else []
        kept = [
            node
            for node, dims in uses
            if node in self._kept and node not in self._stored and node not in outputs
            if dims == identity(shape) and self._shapes.canonical(node.shape) == shape
        ]
        leaves = frozenset[Use]().union(*map(leaves_of, outputs))
        return kept if kept and self._count_arguments(shape, leaves, len(outputs) + len(kept)) <= MAX_ARGUMENTS else []

    def _reshaped_rows(self, node: Node) -> Node | None:
        """If a node only adds or drops sizes of 1, return its source in the shape in which its row reductions fuse."""
        if not isinstance(node, Elementwise) or node.body is not None or not isinstance(node.shape, tuple):
            return None
        ((source, dims),) = node.inputs
        shapes = [self._shapes.canonical(each.shape) for each in (source, node)]
        if dims is None or not isinstance(shapes[0], tuple) or not isinstance(shapes[1], tuple):
            return None
        walked = [(dim, size) for dim, size in zip(dims, shapes[0], strict=True) if size != 1]
        if walked != [(dim, size) for dim, size in enumerate(shapes[1]) if size != 1] or shapes[0] == shapes[1]:
            return None
        totals = [leaf for leaf, _ in node.leaves if isinstance(leaf, RowTotal)]
        fuses = any(self._shapes.canonical(total.reduction.sources[0].shape) == shapes[0] for total in totals)
        return source if fuses else self._reshaped_rows(source)

    def _is_broadcast(self, operand: Node, dims: Dims, user: Node) -> bool:
        """Return whether a user reads each element of a tensor several times. A scalar does not count."""
        if not isinstance(operand.shape, tuple) or not isinstance(user.shape, tuple) or dims is None:
            return False
        walked = {dim for dim, size in zip(dims, self._shapes.canonical(operand.shape), strict=True) if size != 1}
        return bool(walked) and any(
            size != 1 and dim not in walked for dim, size in enumerate(self._shapes.canonical(user.shape))
        )

    def _group(self, nodes: Sequence[Node]) -> dict[Shape, list[list[Node]]]:
        """Sort the nodes that have no buffer by shape, and cut those of one shape into groups that fit in a kernel."""
        by_shape: dict[Shape, list[list[Node]]] = {}
        for node in dict.fromkeys(nodes):
            if isinstance(node, Stored) or node in self._stored:
                continue
            groups = by_shape.setdefault(self._shapes.canonical(node.shape), [[]])
            together = [*groups[-1], node]
            leaves = frozenset[Use]().union(*map(leaves_of, together))
            is_too_large = self._count_arguments(node.shape, leaves, len(together)) > MAX_ARGUMENTS
            if groups[-1] and (is_too_large or (self._is_for_gpu and _are_separate_epilogues(node, groups[-1]))):
                groups.append([])
            groups[-1].append(node)
        return by_shape

    def _count_arguments(self, shape: Shape, leaves: Collection[Use], outputs: int) -> int:
        """Bound a kernel's arguments from above.

        It takes an element count and its buffers. With dynamic sizes it also takes its extents, and the strides of each
        operand that it does not read contiguously. An unranked kernel is charged for `max_rank` loops whatever its
        operands, even if `emit_map` then needs only one.
        """
        indexed_weight = sum(leaf.weight for leaf in {leaf for leaf, _ in leaves} if isinstance(leaf, Indexed))
        if is_static(shape):
            return 1 + outputs + len(leaves) + indexed_weight
        rank, canonical = len(shape) if isinstance(shape, tuple) else self._max_rank, self._shapes.canonical
        strided_count = sum(
            leaf.shape != () and (dims != identity(shape) or canonical(leaf.shape) != canonical(shape))
            for leaf, dims in leaves
        )
        return 1 + rank + outputs + len(leaves) + strided_count * rank + indexed_weight
