"""Lists the `farm` ops for constants and shapes, and builds the common ones. `ops/primitives.py` lowers them.

    farm.splat {number}                        a tensor with one number in every element
    farm.data {bytes}                          a long constant; a short one is an `arith.constant`
    farm.weight {name, number}                 a weight, whose values come from the runtime
    farm.iota(shape?) {dimension}              each element is its own index along that dimension
    farm.broadcast(x, shape?) {dims}           as `stablehlo.broadcast_in_dim`
    farm.reshape(x, shape?)                    the same elements in another shape
    farm.cast(x)                               the same value under a type with other static sizes or signedness
    farm.size(x) {dimension}                   one size of a tensor, as a `tensor<index>`
    farm.pack(scalars...)                      a short tensor made of scalars, usually a shape
    farm.pick(vector) {position}               one element of such a vector
    farm.assert(condition, values...) {message}    a run-time error; `{0}` in the message shows the first value

`shape` is a vector of sizes, which may be left out if the result's type is static. A cast changes no bits, but the
value's shape is checked against the new type, at run time if need be.
"""

from collections.abc import Sequence

from workers.compiler.frontend.scalar.float8 import stored_literal
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import TensorType, Value, integer_array
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS


def splat(number: object, type_: TensorType) -> Value:
    """Emit a tensor filled with a number, which is given as MLIR would print it in a `dense<…>`."""
    return front.value("farm.splat", [], str(type_), number=front.string(stored_literal(str(number), type_.element)))


def zero(element: str) -> Value:
    return splat({"c": "(0.0, 0.0)", "f": "0.0"}.get(ELEMENTS[element].kind, 0), TensorType(element))


def broadcast(operands: Sequence[Value], dims: Sequence[int], result: TensorType) -> Value:
    """Emit a `farm.broadcast`. `operands` are the tensor and, optionally, the result's shape."""
    return front.value("farm.broadcast", operands, str(result), dims=integer_array(dims))


def size_of(tensor: Value, dimension: int) -> Value:
    if not 0 <= dimension < rank_of(tensor):
        raise Diagnostic(f"{tensor.type} has no dimension {dimension}", "Count dimensions from 0.", front.location)
    return front.value("farm.size", [tensor], "tensor<index>", dimension=dimension)


def pack(sizes: Sequence[Value]) -> Value:
    return front.value("farm.pack", sizes, f"tensor<{len(sizes)}xindex>")


def shape_with(sizes: Sequence[int | None] | None, dynamic: Sequence[Value]) -> Value:
    """Emit a vector of sizes, with the next of `dynamic` in place of each None."""
    remaining, index = iter(dynamic), TensorType("index")
    return pack([next(remaining) if size is None else splat(size, index) for size in sizes or ()])


def shape_of(tensor: Value) -> Value:
    """Emit the vector of a ranked tensor's sizes."""
    return pack([size_of(tensor, dimension) for dimension in range(rank_of(tensor))])


def rank_of(tensor: Value) -> int:
    """The rank in the tensor's type. An unranked tensor is reported as an error in the current op."""
    sizes = TensorType.of(tensor.type).sizes
    if sizes is None:
        hint = "Give the operand a ranked type; its sizes may stay dynamic."
        raise Diagnostic(f"this op needs to know the rank of its {tensor.type} operand", hint, front.location)
    return len(sizes)
