"""Emits a `MATMUL` kernel, which the schedules tile. Dots and convolutions both end here.

The operands' dimensions have labels, which are grouped into four flat dimensions:

    for batch, m, n:  out[batch, m, n] = sum(lhs[batch, m, k] * rhs[batch, k, n] for k in K)

For a GPU, whatever produces the operands just fuses into that. A CPU's microkernel asks more of them: the left one must
be in memory, narrow elements are multiplied in pairs, and the right one is packed into panels if that can be done once.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import is_in_memory, natural_order, stored_as_it_lies
from workers.compiler.frontend.graph.nodes import Node, is_cheap
from workers.compiler.frontend.ops.linear_algebra import packing, pairs, split_k
from workers.compiler.frontend.ops.linear_algebra.operand_types import operand_types
from workers.compiler.frontend.ops.linear_algebra.sums import multiply, summed
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product, unflatten
from workers.compiler.ir.marks import FACTORS, TYPICAL_ROWS, CpuOperands, NestKind, RhsLayout

# One label for each dimension. Dimensions with the same label have the same size and the same coordinate.
Labels: TypeAlias = Sequence[Hashable]
Coordinates: TypeAlias = Mapping[Hashable, Int]
# The matmul schedules accumulate in these types.
TILED_ELEMENTS = ("f32", "f64", "i32")


@dataclass(frozen=True)
class Factor:
    """An operand of a matmul."""

    node: Node
    # This is the source's element type, with its sign.
    element: str
    labels: Labels
    # By default a dimension's coordinate is its label's. The left operand's may be any sum of coordinates times steps.
    index_at: Callable[[Coordinates], Index] | None = None

    def read(self, graph: GraphBuilder, at: Coordinates) -> Value:
        return graph.read(self.node, self.index_at(at) if self.index_at else [at[label] for label in self.labels])


@dataclass(frozen=True)
class Loops:
    """The labels that make up each of a matmul's dimensions, outermost first, and every label's size."""

    batch: Labels
    m: Labels
    n: Labels
    k: Labels
    sizes: Mapping[Hashable, Int]
    # If set, this label of K walks one whole dimension of each operand, so adjacent elements along it may be paired.
    paired: Hashable | None = None
    # This is a guess at a dynamic M, from which a GPU's schedule chooses its tiles.
    typical_rows: int | None = None

    @property
    def shape(self) -> Index:
        """The sizes of the matmul's result."""
        return [self.sizes[label] for label in (*self.batch, *self.m, *self.n)]

    def extent(self, group: Labels) -> Int:
        return product(self.sizes[label] for label in group)

    def split(self, *counters: tuple[Labels, Int]) -> dict[Hashable, Int]:
        """Return the coordinate of each label in some groups, from a counter for each group."""
        return {
            label: coordinate
            for group, counter in counters
            for label, coordinate in zip(group, unflatten(counter, [self.sizes[each] for each in group]), strict=True)
        }


def rereadable(graph: GraphBuilder, node: Node) -> Node:
    """Do what `graph.rereadable` does, but without transposing what it stores: a matmul reads any layout."""
    return node if is_cheap(node := graph.fuser.latest(node)) else stored_as_it_lies(graph, node)


def matmul(
    graph: GraphBuilder, lhs: Factor, rhs: Factor, loops: Loops, accumulator: str, rounding: str | None = None
) -> Node:
    """Emit the matmul, whose result has a dimension for each label of the batch, of M and of N, in that order.

    A GPU may round f32 operands to the type `rounding`.
    """
    if not graph.settings.has_few_threads:
        return _gpu_matmul(graph, lhs, rhs, loops, accumulator, rounding)
    arithmetic, operands, source = ELEMENTS[accumulator].signless, None, rhs.node
    if graph.settings.cpu:
        if paired := _paired(graph, lhs, rhs, loops, accumulator):
            arithmetic, lhs, rhs, loops = paired
        else:
            lhs = replace(lhs, node=graph.converted(lhs.node, lhs.element, accumulator), element=accumulator)
        if not is_in_memory(lhs.node):
            lhs = replace(lhs, node=stored_as_it_lies(graph, lhs.node))
    is_paired = arithmetic in pairs.ARITHMETICS

    def element_of(factor: Factor, *counters: tuple[Labels, Int]) -> Value:
        element = factor.read(graph, loops.split(*counters))
        return element if is_paired else graph.convert(element, factor.element, accumulator)

    def rhs_at(batch: Int, k: Int, n: Int) -> Value:
        return element_of(rhs, (loops.batch, batch), (loops.k, k), (loops.n, n))

    batches, rows, columns, depth = map(loops.extent, (loops.batch, loops.m, loops.n, loops.k))
    read_rhs: packing.Reader = rhs_at
    if graph.settings.cpu:
        # The sizes count too, since one filter may be cut into different numbers of groups.
        groups = (tuple((label, loops.sizes[label].size) for label in each) for each in (loops.batch, loops.k, loops.n))
        key = (packing.identity_of(source), rhs.element, tuple(rhs.labels), *groups)
        panels = packing.packed_once(graph, source, rhs_at, [batches, depth, columns], arithmetic, key)
        read_rhs = panels or rhs_at
        operands = CpuOperands(arithmetic, RhsLayout.PANELS if panels else _layout_of(graph, rhs, loops))

    def term(index: Index, k: Int) -> Value:
        batch, m, n = index
        factors = [element_of(lhs, (loops.batch, batch), (loops.m, m), (loops.k, k)), read_rhs(batch, k, n)]
        mark = front.op(FACTORS, factors, [each.type for each in factors])
        for name, text in vars(operands).items() if operands else ():
            mark.attributes[name] = front.string(text)
        return pairs.dot(arithmetic, *mark.results) if is_paired else multiply(graph, accumulator, *mark.results)

    return graph.viewed(summed(graph, accumulator, [batches, rows, columns], depth, term, NestKind.MATMUL), loops.shape)


def _gpu_matmul(
    graph: GraphBuilder, lhs: Factor, rhs: Factor, loops: Loops, accumulator: str, rounding: str | None
) -> Node:
    elements = [lhs.element, rhs.element]
    lists = {"elements": elements, "operand_types": operand_types(elements, accumulator, rounding)}

    def term(index: Index, k: Int) -> Value:
        batch, m, n = index
        narrow = [
            lhs.read(graph, loops.split((loops.batch, batch), (loops.m, m), (loops.k, k))),
            rhs.read(graph, loops.split((loops.batch, batch), (loops.k, k), (loops.n, n))),
        ]
        factors = [*map(graph.convert, narrow, elements, [accumulator] * 2), *narrow]
        attributes = {name: front.string(" ".join(words)) for name, words in lists.items()}
        mark = front.op(FACTORS, factors, [each.type for each in factors], **attributes)
        if loops.typical_rows:
            mark.attributes[TYPICAL_ROWS] = front.attribute(loops.typical_rows)
        return multiply(graph, accumulator, mark.results[0], mark.results[1])

    *sizes, depth = map(loops.extent, (loops.batch, loops.m, loops.n, loops.k))
    if (parts := split_k.count_parts(sizes, depth)) > 1:
        return split_k.summed_in_parts(graph, accumulator, sizes, depth, term, parts, loops.shape)
    return graph.viewed(summed(graph, accumulator, sizes, depth, term, NestKind.MATMUL), loops.shape)


def _layout_of(graph: GraphBuilder, rhs: Factor, loops: Loops) -> RhsLayout:
    sizes = graph.sizes(rhs.node)
    walked = [rhs.labels[dim] for dim in natural_order(graph, rhs.node) if not sizes[dim].is_exactly(1)]
    return RhsLayout.COLUMNS if walked and walked[-1] in loops.k else RhsLayout.ROWS


def _paired(
    graph: GraphBuilder, lhs: Factor, rhs: Factor, loops: Loops, accumulator: str
) -> tuple[str, Factor, Factor, Loops] | None:
    """Restate a matmul of narrow elements as one of words, if the processor multiplies those in pairs."""
    arithmetic = pairs.arithmetic_for(graph, lhs.element, rhs.element, accumulator)
    if not arithmetic or loops.paired is None or not loops.sizes[loops.paired].is_multiple_of(2):
        return None
    if any(list(each.labels).count(loops.paired) != 1 for each in (lhs, rhs)):
        return None

    def in_words(factor: Factor, *, stays_lazy: bool) -> Factor:
        dimension = factor.labels.index(loops.paired)
        return replace(factor, node=pairs.paired(graph, factor.node, factor.element, dimension, stays_lazy=stays_lazy))

    lhs, rhs = in_words(lhs, stays_lazy=False), in_words(rhs, stays_lazy=packing.is_packed_once(graph, rhs.node))
    return arithmetic, lhs, rhs, replace(loops, sizes={**loops.sizes, loops.paired: loops.sizes[loops.paired] // 2})
