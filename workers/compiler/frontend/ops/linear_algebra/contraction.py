"""Emits a contraction: a sum of products over labelled dimensions, as in an einsum.

One with two operands becomes a matmul, if it accumulates in f32, f64 or i32 and is not known to be small. Its result is
transposed afterwards if the op wants another order. Any other, such as a matrix times a vector, becomes an ordinary
reduction.
"""

import math
from collections.abc import Hashable, Sequence

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import in_order, inverse_of, laid_out, natural_order
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.shapes import is_static
from workers.compiler.frontend.ops.linear_algebra.dot_algorithms import by_algorithm
from workers.compiler.frontend.ops.linear_algebra.matmul import (
    TILED_ELEMENTS,
    Factor,
    Labels,
    Loops,
    matmul,
    rereadable,
)
from workers.compiler.frontend.ops.linear_algebra.operand_types import allowed_rounding
from workers.compiler.frontend.ops.linear_algebra.packing import is_packed_once
from workers.compiler.frontend.ops.linear_algebra.split_k import count_column_parts, summed_in_parts
from workers.compiler.frontend.ops.linear_algebra.sums import multiply, summed
from workers.compiler.frontend.ops.op import TensorOp, accumulator_for
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product, unflatten
from workers.compiler.ir.marks import NestKind

# Tiling does not pay below these values of M, N and K, or below this many multiplications in all.
_MIN_TILED_SIZES, MIN_TILED_WORK = (4, 8, 4), 2**15
# On a CPU, tiling pays for even two columns if K is at least this long.
_MIN_NARROW_DEPTH = 32


def contracted(op: TensorOp, operands: Sequence[Node], labels: Sequence[Labels], result: Labels) -> Node:
    """Multiply one or two operands, and sum over the labels that `result` lacks. The sum gets the op's result type."""

    def contract(nodes: Sequence[Node], elements: Sequence[str], accumulator: str) -> Node:
        return sum_of_products(op, nodes, elements, labels, result, accumulator)

    if op.name.endswith(".dot_general") and op.has("algorithm"):
        return by_algorithm(op, contract)
    accumulator = full_precision(op)
    return op.graph.converted(contract(operands, op.elements, accumulator), accumulator, op.results[0].element)


def full_precision(op: TensorOp) -> str:
    """Return the type to multiply and add in. It rounds no float operand, so it meets any `precision_config`."""
    element = ELEMENTS[accumulator_for(op.results[0].element)]
    same_kind_operands = [
        ELEMENTS[each] for each in op.elements[:2] if ELEMENTS[each].kind == element.kind and element.kind in "fc"
    ]
    return max([element, *same_kind_operands], key=lambda each: each.bits).name


def sum_of_products(
    op: TensorOp,
    operands: Sequence[Node],
    elements: Sequence[str],
    labels: Sequence[Labels],
    result: Labels,
    accumulator: str,
) -> Node:
    """Check the shapes, and emit the contraction in the type `accumulator`. `elements` are the operands' types."""
    graph, shapes = op.graph, [op.graph.sizes(node) for node in operands]
    sizes: dict[Hashable, Int] = {}
    for shape, operand_labels in zip(shapes, labels, strict=True):
        for label, size in zip(operand_labels, shape, strict=True):
            sizes[label] = graph.require_equal(sizes.get(label, size), size)
    graph.check(f"{op.name}: the shapes {' and '.join(['%s'] * len(shapes))} do not match", [], *shapes)
    k_labels = [label for label in sizes if label not in result]
    kind = None
    if accumulator in TILED_ELEMENTS and len(operands) == 2:
        lhs, rhs = map(Factor, (rereadable(graph, node) for node in operands), elements, labels)
        loops = _matmul_loops(graph, lhs, rhs, result, sizes)
        if loops and (transposed := _with_k_last(graph, lhs, rhs, loops)):
            operands, kind = [lhs.node, transposed], NestKind.ROWS
        elif loops:
            total = matmul(graph, lhs, rhs, loops, accumulator, allowed_rounding(op))
            order = [*loops.batch, *loops.m, *loops.n]
            return in_order(graph, total, tuple(map(order.index, result)))
    nodes, k_sizes = list(map(graph.rereadable, operands)), [sizes[label] for label in k_labels]

    def term(index: Index, number: Int) -> Value:
        coordinates = dict(zip([*k_labels, *result], [*unflatten(number, k_sizes), *index], strict=True))
        factors = [
            graph.convert(graph.read(node, [coordinates[label] for label in operand_labels]), element, accumulator)
            for node, operand_labels, element in zip(nodes, labels, elements, strict=False)
        ]
        return multiply(graph, accumulator, *factors) if len(factors) > 1 else factors[0]

    # What counts is the order of each operand's labels in memory.
    walked = [[each[dim] for dim in natural_order(graph, node)] for node, each in zip(nodes, labels, strict=True)]
    kind = kind or _access_pattern(walked, k_labels, sizes)
    shape, depth = [sizes[label] for label in result], product(k_sizes)
    is_row_by_matrix = kind is NestKind.COLUMNS and len(nodes) == 2 and accumulator in TILED_ELEMENTS
    if is_row_by_matrix and graph.settings.saves_launches and (parts := count_column_parts(graph, shape, depth)):
        return summed_in_parts(
            graph, accumulator, [Int(1), *shape], depth, lambda at, k: term(at[1:], k), parts, shape, kind
        )
    return summed(graph, accumulator, shape, depth, term, kind)


def _with_k_last(graph: GraphBuilder, lhs: Factor, rhs: Factor, loops: Loops) -> Node | None:
    """Store a right operand of a few columns with K innermost, if the left one has K there too.

    Such a matmul would leave most of a tile's lanes idle. As a reduction along rows it fills them all with terms.
    """
    columns, rhs_order = loops.extent(loops.n).known, natural_order(graph, rhs.node)
    if columns is None or columns >= _MIN_TILED_SIZES[1] or len(loops.k) != 1:
        return None
    if lhs.labels[natural_order(graph, lhs.node)[-1]] != loops.k[0]:
        return None
    order = tuple(sorted(rhs_order, key=lambda dim: rhs.labels[dim] == loops.k[0]))
    return in_order(graph, laid_out(graph, rhs.node, order), inverse_of(order))


def _access_pattern(labels: Sequence[Labels], k_labels: Labels, sizes: dict[Hashable, Int]) -> NestKind:
    """Classify a contraction that is not tiled. An operand with every label is read once, so its layout decides."""
    non_unit_labels = [
        [label for label in operand_labels if not sizes[label].is_exactly(1)] for operand_labels in labels
    ]
    largest = max(non_unit_labels, key=len)
    if not largest or not all(set(each) <= set(largest) for each in non_unit_labels):
        return NestKind.STRIDED
    return NestKind.ROWS if largest[-1] in k_labels else NestKind.COLUMNS


def _matmul_loops(
    graph: GraphBuilder, lhs: Factor, rhs: Factor, result: Labels, sizes: dict[Hashable, Int]
) -> Loops | None:
    """Group the labels, if this is a matmul that is worth tiling."""
    batch = [label for label in result if label in lhs.labels and label in rhs.labels]
    m, n = ([label for label in result if label not in other.labels] for other in (rhs, lhs))
    # K follows the right operand through memory, since that is the one which is read in vectors.
    in_rhs = [rhs.labels[dim] for dim in natural_order(graph, rhs.node)]
    k = [label for label in dict.fromkeys([*in_rhs, *sizes]) if label not in result]

    def is_below(group: Labels, least: int) -> bool:
        """A group with a dynamic size is taken to be large."""
        group_sizes = tuple(sizes[label].size for label in group)
        return is_static(group_sizes) and math.prod(group_sizes) < least

    least_sizes = _MIN_TILED_SIZES
    if graph.settings.cpu:
        # A plain reduction would read the large operand once for each of a few rows or columns. Panels that are packed
        # already serve even a single row best.
        least_sizes = (1 if is_packed_once(graph, rhs.node) else 2, 8 if is_below(k, _MIN_NARROW_DEPTH) else 2, 4)
    is_small = any(map(is_below, (m, n, k), least_sizes)) or is_below(list(sizes), MIN_TILED_WORK)
    return None if is_small else Loops(batch, m, n, k, sizes, paired=k[-1])
