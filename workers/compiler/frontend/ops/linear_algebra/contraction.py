"""Emits a contraction: a sum of products over labelled dimensions, as in an einsum.

One with two operands becomes a `MATMUL` kernel, which the schedules tile, if it accumulates in f32, f64 or i32 and is
not known to be small. Its labels are grouped into four flat dimensions, and the result is transposed afterwards if the
op wants another order:

    for batch, m, n:  out[batch, m, n] = sum(lhs[batch, m, k] * rhs[batch, k, n] for k in K)

Any other, such as a matrix times a vector, becomes an ordinary reduction.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.reduction import ReductionSpec, reduce
from workers.compiler.frontend.graph.shapes import is_static
from workers.compiler.frontend.ops.linear_algebra.dot_algorithms import by_algorithm
from workers.compiler.frontend.ops.op import TensorOp, accumulator_for
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product, unflatten
from workers.compiler.ir.marks import FACTORS, NestKind

# One label for each dimension. Dimensions with the same label have the same size and the same coordinate.
Labels: TypeAlias = Sequence[Hashable]
# The matmul schedules accumulate in these types.
_TILED_ELEMENTS = ("f32", "f64", "i32")
# Tiling does not pay below these values of M, N and K, or below this many multiplications in all.
_MIN_TILED_SIZES, _MIN_TILED_WORK = (4, 8, 4), 2**15


def contracted(op: TensorOp, operands: Sequence[Node], labels: Sequence[Labels], result: Labels) -> Node:
    """Multiply one or two operands, and sum over the labels that `result` lacks. The sum gets the op's result type."""

    def contract(nodes: Sequence[Node], elements: Sequence[str], accumulator: str) -> Node:
        return _sum_of_products(op, nodes, elements, labels, result, accumulator)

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


def summed(
    graph: GraphBuilder,
    element: str,
    sizes: Index,
    length: Int,
    term: Callable[[Index, Int], Value],
    kind: NestKind = NestKind.STRIDED,
) -> Node:
    """Emit a tensor in which each element is the sum of `length` terms."""

    def add(left: Values, right: Values) -> Values:
        return [graph.scalar("add", lambda x, y: x + y, [element] * 2, *left, *right)]

    reduction = ReductionSpec(
        elements=[ELEMENTS[element].signless],
        sizes=sizes,
        length=length,
        term=lambda index, number: [term(index, number)],
        initial=lambda _: [graph.constant(0, element)],
        combine=add,
        commutes=True,
        kind=kind,
    )
    return reduce(graph, reduction)[0]


def multiply(graph: GraphBuilder, element: str, left: Value, right: Value) -> Value:
    """Multiply two elements. Complex ones use the textbook formula: MLIR's care for infinities costs ten times more."""
    if ELEMENTS[element].kind != "c":
        return graph.scalar("multiply", lambda x, y: x * y, [element] * 2, left, right)

    def textbook(x: Scalar, y: Scalar) -> Scalar:
        return (x.real * y.real - x.imag * y.imag).with_imaginary(x.real * y.imag + x.imag * y.real)

    return graph.scalar("plain product", textbook, [element] * 2, left, right)


def _sum_of_products(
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
    nodes, k_labels = list(map(graph.rereadable, operands)), [label for label in sizes if label not in result]

    def sizes_of(group: Labels) -> list[Int]:
        return [sizes[label] for label in group]

    k = product(sizes_of(k_labels))
    matmul_loops = _matmul_loops(labels, result, sizes) if accumulator in _TILED_ELEMENTS else None

    def term(index: Index, number: Int) -> Value:
        coordinates = dict(zip(k_labels, unflatten(number, sizes_of(k_labels)), strict=True))
        # Each loop runs over a group of labels: one of a matmul's three, or else a single label of the result.
        for group, counter in zip(matmul_loops or [[label] for label in result], index, strict=True):
            coordinates.update(zip(group, unflatten(counter, sizes_of(group)), strict=True))
        factors = [
            graph.convert(graph.read(node, [coordinates[label] for label in operand_labels]), element, accumulator)
            for node, operand_labels, element in zip(nodes, labels, elements, strict=False)
        ]
        if matmul_loops:
            factors = list(front.op(FACTORS, factors, [each.type for each in factors]).results)
        return multiply(graph, accumulator, *factors) if len(factors) > 1 else factors[0]

    if not matmul_loops:
        return summed(graph, accumulator, sizes_of(result), k, term, _access_pattern(labels, k_labels, sizes))
    order = [label for group in matmul_loops for label in group]
    extents = [product(sizes_of(group)) for group in matmul_loops]
    total = graph.viewed(summed(graph, accumulator, extents, k, term, NestKind.MATMUL), sizes_of(order))
    return total if order == list(result) else graph.rearranged(total, sizes_of(result), list(map(result.index, order)))


def _access_pattern(labels: Sequence[Labels], k_labels: Labels, sizes: dict[Hashable, Int]) -> NestKind:
    """Classify a contraction that is not tiled. An operand with every label is read once, so its layout decides."""
    non_unit_labels = [
        [label for label in operand_labels if not sizes[label].is_exactly(1)] for operand_labels in labels
    ]
    largest = max(non_unit_labels, key=len)
    if not largest or not all(set(each) <= set(largest) for each in non_unit_labels):
        return NestKind.STRIDED
    return NestKind.ROWS if largest[-1] in k_labels else NestKind.COLUMNS


def _matmul_loops(labels: Sequence[Labels], result: Labels, sizes: dict[Hashable, Int]) -> list[Labels] | None:
    """Return the labels of the batch, of M and of N, if this is a matmul that is worth tiling."""
    if len(labels) != 2:
        return None
    lhs, rhs = labels
    batch = [label for label in result if label in lhs and label in rhs]
    m, n = [label for label in result if label not in rhs], [label for label in result if label not in lhs]
    k = [label for label in sizes if label not in result]

    def is_below(group: Labels, least: int) -> bool:
        """A group with a dynamic size is taken to be large."""
        group_sizes = tuple(sizes[label].size for label in group)
        return is_static(group_sizes) and math.prod(group_sizes) < least

    is_small = any(map(is_below, (m, n, k), _MIN_TILED_SIZES)) or is_below(list(sizes), _MIN_TILED_WORK)
    return None if is_small else [batch, m, n]
