"""Lowers `triangular_solve` and `cholesky` by unblocked elimination.

The host loops over the pivots, and launches for each one a map with a thread for every element.
"""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import TensorOp, accumulator_for
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int


def triangular_solve(op: TensorOp) -> list[Node]:
    """Solve by substitution: each step finishes the pivot's row of unknowns, and subtracts it from the later rows."""
    graph, declared = op.graph, op.elements[0]
    element, is_left, transposition = accumulator_for(declared), op.attribute("left_side"), op.enum("transpose_a")
    matrix, right_side = graph.rereadable(op.operands[0]), graph.converted(op.operands[1], declared, element)
    square, sizes = graph.sizes(matrix), graph.sizes(right_side)
    order = sizes[-2 if is_left else -1]
    for pair in (*zip(square[:-2], sizes[:-2], strict=True), (square[-2], order), (square[-1], order)):
        graph.require_equal(*pair)
    graph.check(f"{op.name}: the shapes %s and %s do not match", [], square, sizes)
    # x·A = b is solved as Aᵀ·xᵀ = bᵀ. A lower triangle is solved from the top, and an upper one from the bottom.
    is_transposed = (transposition != "NO_TRANSPOSE") == is_left
    is_forward = op.attribute("lower") != is_transposed

    def coefficient(batch: Index, row: Int, column: Int) -> Value:
        stored = graph.read(matrix, [*batch, column, row] if is_transposed else [*batch, row, column])
        value = graph.convert(stored, declared, element)
        return graph.scalar("conjugate", _conjugate, [element], value) if transposition == "ADJOINT" else value

    def eliminate(step: Int, state: Sequence[Node]) -> list[Node]:
        pivot = step if is_forward else order - 1 - step

        def element_at(index: Index) -> Values:
            *batch, row, column = index if is_left else [*index[:-2], index[-1], index[-2]]
            current = graph.read(state[0], index)
            solved = graph.read(state[0], [*batch, pivot, column] if is_left else [*batch, column, pivot])
            if not op.attribute("unit_diagonal"):
                diagonal = coefficient(batch, pivot, pivot)
                solved = graph.scalar("divide", lambda x, y: x / y, [element] * 2, solved, diagonal)
            factor = coefficient(batch, row, pivot)
            updated = graph.scalar("less product", lambda x, y, z: x - y * z, [element] * 3, current, factor, solved)
            is_pivot, is_later = row.equals(pivot), row > pivot if is_forward else row < pivot
            return [is_pivot.pick(solved, is_later.pick(updated, current))]

        return graph.compute([element], sizes, element_at)

    return [graph.converted(_for_each_pivot(graph, right_side, order, eliminate), element, declared)]


def cholesky(op: TensorOp) -> list[Node]:
    """Factor by the right-looking method: each step scales the pivot's column, and updates the trailing submatrix.

    The other triangle of the result is zero. A pivot that is not positive gives NaN from there on.
    """
    graph, declared, is_lower = op.graph, op.elements[0], op.attribute("lower", False)
    element, sizes = accumulator_for(declared), graph.sizes(op.operands[0])
    order = graph.require_equal(sizes[-2], sizes[-1])
    graph.check(f"{op.name}: the shape %s is not square", [], sizes)

    def scaled(x: Scalar, pivot: Scalar) -> Scalar:
        root = pivot.real.apply("sqrt")
        return (x.real / root).with_imaginary(x.imag / root) if ELEMENTS[element].kind == "c" else x / root

    def eliminate(step: Int, state: Sequence[Node]) -> list[Node]:
        def element_at(index: Index) -> Values:
            def entry(row: Int, column: Int) -> Value:
                """An upper triangle is read transposed, so the code below sees a lower one."""
                return graph.read(state[0], [*index[:-2], row, column] if is_lower else [*index[:-2], column, row])

            row, column = index[-2:] if is_lower else (index[-1], index[-2])
            current, pivot = entry(row, column), entry(step, step)
            left, above = (
                graph.scalar("scaled", scaled, [element] * 2, entry(each, step), pivot) for each in (row, column)
            )
            updated = graph.scalar(
                "less square", lambda x, y, z: x - y * _conjugate(z), [element] * 3, current, left, above
            )
            is_outside, zero = row < column, graph.constant(0, element)
            is_pivot_column, is_trailing = column.equals(step), column > step
            return [is_outside.pick(zero, is_pivot_column.pick(left, is_trailing.pick(updated, current)))]

        return graph.compute([element], sizes, element_at)

    matrix = graph.converted(op.operands[0], declared, element)
    return [graph.converted(_for_each_pivot(graph, matrix, order, eliminate), element, declared)]


def _for_each_pivot(
    graph: GraphBuilder, matrix: Node, order: Int, eliminate: Callable[[Int, Sequence[Node]], list[Node]]
) -> Node:
    return host_flow.counted_loop(graph, [matrix], eliminate, start=0, stop=order, advance=lambda step: step + 1)[0]


def _conjugate(z: Scalar) -> Scalar:
    return z.real.with_imaginary(-z.imag) if z.element.kind == "c" else z
