"""Vector values. A vector of one lane is a plain scalar."""

from collections.abc import Sequence

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Type, Value, integer_array


def vector_of(type_: str | Type, width: int) -> str:
    return str(type_) if width == 1 else f"vector<{width}x{type_}>"


def width_of(value: Value) -> int:
    return int(value.type.shape[0]) if isinstance(value.type, back.ir.VectorType) else 1


def scalar_type(value: Value) -> str:
    return str(getattr(value.type, "element_type", value.type) if width_of(value) > 1 else value.type)


def splat(value: Value, width: int) -> Value:
    return value if width == 1 else back.value("vector.broadcast", [value], vector_of(value.type, width))


def filled(number: object, type_: str, width: int) -> Value:
    """`number` is as MLIR spells it."""
    vector = vector_of(type_, width)
    return back.value("arith.constant", [], vector, value=f"{number if width == 1 else f'dense<{number}>'} : {vector}")


def zeros(type_: str, width: int) -> Value:
    return filled("false" if type_ == "i1" else 0 if type_.startswith("i") else 0.0, type_, width)


def iota(type_: str, width: int) -> Value:
    return filled(list(range(width)), type_, width)


def join(lanes: Sequence[Value]) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    return back.value("vector.from_elements", lanes, vector_of(lanes[0].type, len(lanes)))


def split(vector: Value) -> list[Value]:
    if (width := width_of(vector)) == 1:
        return [vector]
    return list(back.op("vector.to_elements", [vector], [vector.type.element_type] * width).results)


def shuffle(left: Value, right: Value, lanes: Sequence[int]) -> Value:
    """The lanes of `right` are numbered after those of `left`."""
    if len(lanes) == 1:
        return split(left)[lanes[0]]
    type_ = vector_of(left.type.element_type, len(lanes))
    return back.value("vector.shuffle", [left, right], type_, mask=integer_array(lanes))


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    return back.value("arith.select", [condition, then, otherwise])


def multiply_add(left: Value, right: Value, addend: Value) -> Value:
    """With one rounding, on a processor that can."""
    if scalar_type(addend).startswith("i"):
        return back.value("arith.addi", [back.value("arith.muli", [left, right]), addend])
    return back.value("llvm.intr.fmuladd", [left, right, addend])


def first_lanes(count: Value, width: int) -> Value:
    """A mask, from an i32."""
    if width == 1:
        return back.compare("ne", count, 0)
    signed_less_than = 2
    operands = [iota("i32", width), splat(count, width)]
    return back.value("arith.cmpi", operands, vector_of("i1", width), predicate=signed_less_than)
