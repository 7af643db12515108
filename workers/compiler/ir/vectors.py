"""Emits ops on one-dimensional vectors, with the `back` builder.

A vector's *width* is its number of lanes. A width of 1 means a plain scalar, and not a `vector<1xf32>`, so one piece of
code serves vectorized and scalar loops.
"""

from collections.abc import Sequence

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Type, Value, integer_array, type_text


def vector_of(type_: str | Type, width: int) -> str:
    """Return the text of the type that has `width` lanes of a scalar type."""
    return type_text(type_) if width == 1 else f"vector<{width}x{type_text(type_)}>"


def width_of(value: Value) -> int:
    return int(value.type.shape[0]) if isinstance(value.type, back.ir.VectorType) else 1


def scalar_type(value: Value) -> str:
    """Return the type of one lane."""
    return type_text(getattr(value.type, "element_type", value.type) if width_of(value) > 1 else value.type)


def splat(value: Value, width: int) -> Value:
    """Repeat a scalar in every lane."""
    return value if width == 1 else back.value("vector.broadcast", [value], vector_of(value.type, width))


def filled(number: object, type_: str, width: int) -> Value:
    """Emit a constant with `number` in every lane. It must print as MLIR spells it: `0.0` for a float, and not `0`."""
    if width == 1:
        return back.number(str(number), type_)
    vector = vector_of(type_, width)
    return back.value("arith.constant", [], vector, value=f"dense<{number}> : {vector}")


def zeros(type_: str, width: int) -> Value:
    if type_ == "i1":
        return filled("false", type_, width)
    return filled(0 if type_.startswith("i") else 0.0, type_, width)


def iota(type_: str, width: int) -> Value:
    """Emit the constant `[0, 1, ...]` of an integer type. The width must be at least 2."""
    return filled(list(range(width)), type_, width)


def join(lanes: Sequence[Value]) -> Value:
    """Make a vector out of scalars."""
    if len(lanes) == 1:
        return lanes[0]
    return back.value("vector.from_elements", lanes, vector_of(lanes[0].type, len(lanes)))


def split(vector: Value) -> list[Value]:
    """Return a vector's lanes as scalars."""
    if (width := width_of(vector)) == 1:
        return [vector]
    return list(back.op("vector.to_elements", [vector], [vector.type.element_type] * width).results)


def shuffle(left: Value, right: Value, lanes: Sequence[int]) -> Value:
    """Make a vector out of the listed lanes. Those of `right` are numbered after those of `left`.

    A single lane must be one of `left`.
    """
    if len(lanes) == 1:
        return split(left)[lanes[0]]
    type_ = vector_of(left.type.element_type, len(lanes))
    return back.value("vector.shuffle", [left, right], type_, mask=integer_array(lanes))


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    return back.value("arith.select", [condition, then, otherwise])


def multiply_add(left: Value, right: Value, addend: Value) -> Value:
    """Emit `left * right + addend`. Floats are rounded once if the processor has a fused multiply-add, else twice."""
    if scalar_type(addend).startswith("i"):
        return back.value("arith.addi", [back.value("arith.muli", [left, right]), addend])
    return back.value("llvm.intr.fmuladd", [left, right, addend])


def first_lanes(count: Value, width: int) -> Value:
    """Emit a mask that is true in the first `count` lanes. `count` is an i32 that is not negative."""
    if width == 1:
        return back.compare("ne", count, 0)
    signed_less_than = 2
    operands = [iota("i32", width), splat(count, width)]
    return back.value("arith.cmpi", operands, vector_of("i1", width), predicate=signed_less_than)


def reinterpreted(value: Value, type_: str) -> Value:
    """View a scalar's or a vector's bits as another type of the same size."""
    return value if type_text(value.type) == type_ else back.value("llvm.bitcast", [value], type_)
