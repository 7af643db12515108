"""A dot's `algorithm`: the types that its operands are rounded to, and how many products of their parts it adds up.

bf16, 1 operation     dot(round(a), round(b))
bf16, 3 operations    a = a0 + a1 and b = b0 + b1, each part a bf16; dot(a1, b0) + dot(a0, b1) + dot(a0, b0)
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.op import TensorOp, accumulator_for
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.elements import ELEMENTS

# Takes the operands, their element types and the type to sum in, which its result has.
Dot = Callable[[Sequence[Node], Sequence[str], str], Node]
# For each number of operations, the parts of the two operands that they multiply, from the smallest product up.
_PRODUCTS = {
    3: ((1, 0), (0, 1), (0, 0)),
    6: ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)),
    9: ((2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)),
}
# These types have the exponent of f32, so an f32 with a shortened mantissa can stand for them.
_MANTISSA_BITS = {"bf16": 7, "tf32": 10}


def by_algorithm(op: TensorOp, dot: Dot) -> Node:
    t, fields = op.t, dict(re.findall(r"(\w+) = (\w+)", str(op.op.attributes["algorithm"])))
    types, accumulation = [fields[f"{side}_precision_type"] for side in ("lhs", "rhs")], fields["accumulation_type"]
    operations, element = int(fields["num_primitive_operations"]), accumulator_for(accumulation)
    is_single = operations == 1 and all(each in ELEMENTS for each in types)
    is_split = operations in (1, *_PRODUCTS) and element == "f32" and all(each in _MANTISSA_BITS for each in types)
    if not (is_single or is_split) or any(ELEMENTS[each].kind != "f" for each in op.elements):
        name = "_".join([*types, accumulation]).upper() + (f"_X{operations}" if operations > 1 else "")
        problem = f"has the algorithm {name}, which is not supported on {' and '.join(op.elements)}"
        raise op.error(problem, "Leave `algorithm` out, or convert the operands to a real floating-point type.")

    if is_single:
        total = dot(list(map(t.converted, op.operands, op.elements, types)), types, element)
    else:
        wide = list(map(t.converted, op.operands, op.elements, ["f32"] * 2))
        total = _sum_of_products(t, wide, types, operations, dot)
    return t.converted(t.converted(total, element, accumulation), accumulation, op.results[0].element)


def _sum_of_products(t: Tensors, operands: Sequence[Node], types: Sequence[str], operations: int, dot: Dot) -> Node:
    if operations == 1:
        rounded = [
            t.mapped(f"as {type_}", functools.partial(_rounded, type_), ["f32"], node)
            for node, type_ in zip(operands, types, strict=True)
        ]
        return dot(rounded, ["f32"] * 2, "f32")

    @functools.cache
    def part(side: int, number: int) -> Node:
        rule = functools.partial(_part, types[side], number)
        return t.store(t.mapped(f"{types[side]} part {number}", rule, ["f32"], operands[side]))

    products = [dot([part(0, left), part(1, right)], ["f32"] * 2, "f32") for left, right in _PRODUCTS[operations]]
    return t.mapped("sum of products", _total, ["f32"] * operations, *products)


def _rounded(type_: str, x: Scalar) -> Scalar:
    return x.apply("reduce_precision", exponent_bits="8 : i32", mantissa_bits=f"{_MANTISSA_BITS[type_]} : i32")


def _part(type_: str, number: int, x: Scalar) -> Scalar:
    """What is left of `x` after its first `number` parts, rounded. A finite number's parts never overflow."""
    largest = float(2**128 - 2 ** (127 - _MANTISSA_BITS[type_]))
    first = x.apply("is_finite", to="i1").select(_rounded(type_, x.like(-largest).apply("clamp", x, largest)), x)
    return _part(type_, number - 1, x - first) if number else first


def _total(*products: Scalar) -> Scalar:
    """An infinite operand's later parts are NaN, so the product of the first parts then stands alone."""
    return products[-1].apply("is_finite", to="i1").select(functools.reduce(operator.add, products), products[-1])
