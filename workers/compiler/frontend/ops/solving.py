"""Triangular solves and Cholesky factors, by elimination: a launch for each column, and a thread for each element."""

from collections.abc import Sequence

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import Lowering, TensorOp, accumulator_for
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int


def _conjugate(z: Scalar) -> Scalar:
    return z.real.with_imaginary(-z.imag) if z.element.kind == "c" else z


def _triangular_solve(op: TensorOp) -> list[Node]:
    t, given = op.t, op.elements[0]
    element, is_left, transposition = accumulator_for(given), op.value("left_side"), op.case("transpose_a")
    matrix, unknowns = t.reread(op.operands[0]), t.converted(op.operands[1], given, element)
    square, sizes = t.sizes(matrix), t.sizes(unknowns)
    order = sizes[-2 if is_left else -1]
    for pair in (*zip(square[:-2], sizes[:-2], strict=True), (square[-2], order), (square[-1], order)):
        t.same(*pair)
    t.check(f"{op.name}: the shapes %s and %s do not match", [], square, sizes)
    # x·A = b is Aᵀ·xᵀ = bᵀ, and an upper triangle is solved from the bottom.
    is_turned = (transposition != "NO_TRANSPOSE") == is_left
    is_downward = op.value("lower") != is_turned

    def coefficient(batch: Index, row: Int, column: Int) -> Value:
        value = t.convert(t.read(matrix, [*batch, column, row] if is_turned else [*batch, row, column]), given, element)
        return t.scalar("conjugate", _conjugate, [element], value) if transposition == "ADJOINT" else value

    def eliminate(step: Int, state: Sequence[Node]) -> list[Node]:
        pivot = step if is_downward else order - 1 - step

        def at(index: Index) -> Values:
            *batch, row, column = index if is_left else [*index[:-2], index[-1], index[-2]]
            own, solved = (
                t.read(state[0], index),
                t.read(state[0], [*batch, pivot, column] if is_left else [*batch, column, pivot]),
            )
            if not op.value("unit_diagonal"):
                solved = t.scalar("divide", lambda x, y: x / y, [element] * 2, solved, coefficient(batch, pivot, pivot))
            rest = t.scalar(
                "less product", lambda x, y, z: x - y * z, [element] * 3, own, coefficient(batch, row, pivot), solved
            )
            return [row.equals(pivot).pick(solved, (row > pivot if is_downward else row < pivot).pick(rest, own))]

        return t.compute([element], sizes, at)

    return [
        t.converted(host_flow.passes(t, [unknowns], (0, order, lambda step: step + 1), eliminate)[0], element, given)
    ]


def _cholesky(op: TensorOp) -> list[Node]:
    """The other triangle of the result is zero. A pivot that is not positive gives NaN from there on."""
    t, given, is_lower = op.t, op.elements[0], op.value("lower", False)
    element, sizes = accumulator_for(given), t.sizes(op.operands[0])
    order = t.same(sizes[-2], sizes[-1])
    t.check(f"{op.name}: the shape %s is not square", [], sizes)

    def scaled(x: Scalar, pivot: Scalar) -> Scalar:
        root = pivot.real.apply("sqrt")
        return (x.real / root).with_imaginary(x.imag / root) if ELEMENTS[element].kind == "c" else x / root

    def eliminate(step: Int, state: Sequence[Node]) -> list[Node]:
        def at(index: Index) -> Values:
            def entry(row: Int, column: Int) -> Value:
                return t.read(state[0], [*index[:-2], row, column] if is_lower else [*index[:-2], column, row])

            row, column = index[-2:] if is_lower else index[:-3:-1]
            own, pivot = entry(row, column), entry(step, step)
            left, above = (
                t.scalar("scaled", scaled, [element] * 2, entry(each, step), pivot) for each in (row, column)
            )
            rest = t.scalar("less square", lambda x, y, z: x - y * _conjugate(z), [element] * 3, own, left, above)
            return [
                (row < column).pick(
                    t.number(0, element), column.equals(step).pick(left, (column > step).pick(rest, own))
                )
            ]

        return t.compute([element], sizes, at)

    matrix = t.converted(op.operands[0], given, element)
    return [t.converted(host_flow.passes(t, [matrix], (0, order, lambda step: step + 1), eliminate)[0], element, given)]


LOWERINGS: dict[str, Lowering] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
