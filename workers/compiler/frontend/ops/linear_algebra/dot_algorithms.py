"""Implements the `algorithm` of a `dot_general`, which asks for operands that are rounded, or split into parts.

    bf16, 1 operation     dot(round(a), round(b))
    bf16, 3 operations    dot(a1, b0) + dot(a0, b1) + dot(a0, b0), where a = a0 + a1 and b = b0 + b1 in bf16 parts

Each of these dots is an ordinary contraction.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import TensorOp, accumulator_for
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.elements import ELEMENTS

# Emits one dot. It takes the operands, their element types and the type to accumulate in, which its result has.
Dot: TypeAlias = Callable[[Sequence[Node], Sequence[str], str], Node]
# For each number of operations, the parts of the two operands that each dot takes, from the smallest dot up.
_PART_PAIRS = {
    3: ((1, 0), (0, 1), (0, 0)),
    6: ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)),
    9: ((2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)),
}
# These types have the exponent of f32, so an f32 with a shortened mantissa can stand for them.
_MANTISSA_BITS = {"bf16": 7, "tf32": 10}


def by_algorithm(op: TensorOp, dot: Dot) -> Node:
    """Compute the op's result with one or more calls of `dot`, as its algorithm says."""
    graph, algorithm = op.graph, dict(re.findall(r"(\w+) = (\w+)", str(op.op.attributes["algorithm"])))
    types = [algorithm[f"{side}_precision_type"] for side in ("lhs", "rhs")]
    operations, declared = int(algorithm["num_primitive_operations"]), algorithm["accumulation_type"]
    accumulator = accumulator_for(declared)
    is_native = operations == 1 and all(each in ELEMENTS for each in types)
    fits_f32 = operations in (1, *_PART_PAIRS) and accumulator == "f32" and set(types) <= set(_MANTISSA_BITS)
    if not (is_native or fits_f32) or any(ELEMENTS[each].kind != "f" for each in op.elements):
        name = "_".join([*types, declared]).upper() + (f"_X{operations}" if operations > 1 else "")
        problem = f"has the algorithm {name}, which is not supported on {' and '.join(op.elements)}"
        raise op.error(problem, "Leave `algorithm` out, or convert the operands to a real floating-point type.")

    if is_native:
        total = dot(list(map(graph.converted, op.operands, op.elements, types)), types, accumulator)
    else:
        operands = list(map(graph.converted, op.operands, op.elements, ["f32"] * 2))
        total = _emulated_in_f32(graph, operands, types, operations, dot)
    return graph.converted(graph.converted(total, accumulator, declared), declared, op.results[0].element)


def _emulated_in_f32(
    graph: GraphBuilder, operands: Sequence[Node], types: Sequence[str], operations: int, dot: Dot
) -> Node:
    if operations == 1:
        rounded = [
            graph.mapped(f"as {type_}", functools.partial(_rounded, type_), ["f32"], node)
            for node, type_ in zip(operands, types, strict=True)
        ]
        return dot(rounded, ["f32"] * 2, "f32")

    @functools.cache
    def part(side: int, number: int) -> Node:
        rule = functools.partial(_part, types[side], number)
        return graph.materialize(graph.mapped(f"{types[side]} part {number}", rule, ["f32"], operands[side]))

    dots = [dot([part(0, lhs), part(1, rhs)], ["f32"] * 2, "f32") for lhs, rhs in _PART_PAIRS[operations]]
    return graph.mapped("sum of products", _total, ["f32"] * operations, *dots)


def _rounded(type_: str, x: Scalar) -> Scalar:
    return x.apply("reduce_precision", exponent_bits="8 : i32", mantissa_bits=f"{_MANTISSA_BITS[type_]} : i32")


def _part(type_: str, number: int, x: Scalar) -> Scalar:
    """Round what is left of `x` after its first `number` parts. A clamp keeps a finite number's parts finite."""
    largest = float(2**128 - 2 ** (127 - _MANTISSA_BITS[type_]))
    first = x.apply("is_finite", to="i1").select(_rounded(type_, x.like(-largest).apply("clamp", x, largest)), x)
    return _part(type_, number - 1, x - first) if number else first


def _total(*dots: Scalar) -> Scalar:
    """Add up the dots. An infinity's later parts are NaN, so the last dot stands alone if it is not finite."""
    return dots[-1].apply("is_finite", to="i1").select(functools.reduce(operator.add, dots), dots[-1])
