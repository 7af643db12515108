"""The ops that legalize leaves beside `farm.map`. They move no data of their own.

farm.splat {number}                arith.constant {value}       farm.data {bytes}
farm.broadcast(x, shape?) {dims}   farm.reshape(x, shape?)   farm.iota(shape?) {dimension}   farm.cast(x)
farm.size(x) {dimension}           farm.pack(sizes...)       farm.pick(sizes) {position}
farm.assert(condition, values...) {message}

`shape` is a short vector of sizes, left out where the result's type is static.
"""

import math
import re
from collections.abc import Sequence

from workers.compiler.frontend.scalar.float8 import spelled_as_stored
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of, integer_array
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type


def splat(number: object, type_: TensorType) -> Value:
    return front.value("farm.splat", [], str(type_), number=front.string(spelled_as_stored(str(number), type_.element)))


def constant(op: Op) -> Value:
    """The dense `value` of a constant op of any dialect."""
    try:
        value = op.attributes["value"] if "value" in op.attributes else None  # noqa: SIM401
        text = str(value)
    except TypeError:
        # The bindings cannot hold a dense complex attribute, but they can print its op.
        value, text = None, op.get_asm(print_generic_op_form=True, use_local_scope=True).partition("value = ")[2]
    match = re.match(r"(dense|dense_resource)<([^>]*)> : (tensor<[^<>]*(?:<\w+>)?>)", text)
    if not match or match[2] == "__elided__":
        hint = "Write `value = dense<…> : tensor<…>`, and print the module without eliding constants."
        raise Diagnostic(f"'{op.name}' has no values", hint, op.location)
    type_ = checked_type(front.type(match[3]), op.location)
    if match[1] == "dense" and match[2][:1] not in ("", "[", '"'):
        return splat(match[2], type_)
    if type_ == TensorType("index", (0,)):
        return pack([])
    size = math.prod(size or 0 for size in type_.sizes or ()) * ELEMENTS[type_.element].bytes
    if match[1] == "dense_resource":
        if len(data := _resource(op)) != size:
            message = f"the resource {match[2]} has {len(data)} bytes, and {type_} takes {size}"
            raise Diagnostic(message, "Keep the `dialect_resources` at the end of the file.", op.location)
        return (
            front.value("farm.data", [], str(type_), bytes=front.string(data))
            if data
            else broadcast([zero(type_.element)], [], type_)
        )
    if match[2].startswith('"0x') and len(data := bytes.fromhex(match[2][3:-1])) == size:
        if type_.element == "i1":
            # Booleans cannot cross as text: jaxlib prints a byte for each, and upstream MLIR reads a bit for each.
            data = bytes(map(bool, data))
        return front.value("farm.data", [], str(type_), bytes=front.string(data))
    signless = TensorType(ELEMENTS[type_.element].signless, type_.sizes)
    if value is not None and signless == type_:
        return front.value("arith.constant", [], str(type_), value=value)
    numbers = spelled_as_stored(match[2], type_.element)
    return front.value("farm.cast", [front.literal(f"dense<{numbers}> : {signless}")], str(type_))


def _resource(op: Op) -> bytes:
    """The bindings cannot read one, but a module prints those that it uses: their alignment, and then their bytes."""
    module = front.module()
    with front.at(body_of(module)):
        front.clone(op)
    printed = re.search(r'dialect_resources:.*?"0x.{8}(\w*)"', module.get_asm(assume_verified=True), re.DOTALL)
    return bytes.fromhex(printed[1]) if printed else b""


def zero(element: str) -> Value:
    return splat({"c": "(0.0, 0.0)", "f": "0.0"}.get(ELEMENTS[element].kind, 0), TensorType(element))


def broadcast(operands: Sequence[Value], dims: Sequence[int], result: TensorType) -> Value:
    return front.value("farm.broadcast", operands, str(result), dims=integer_array(dims))


def size_of(tensor: Value, dimension: int) -> Value:
    if not 0 <= dimension < rank_of(tensor):
        raise Diagnostic(f"{tensor.type} has no dimension {dimension}", "Count dimensions from 0.", front.location)
    return front.value("farm.size", [tensor], "tensor<index>", dimension=dimension)


def pack(sizes: Sequence[Value]) -> Value:
    return front.value("farm.pack", sizes, f"tensor<{len(sizes)}xindex>")


def shape_of(tensor: Value) -> Value:
    return pack([size_of(tensor, dimension) for dimension in range(rank_of(tensor))])


def rank_of(tensor: Value) -> int:
    sizes = TensorType.of(tensor.type).sizes
    if sizes is None:
        hint = "Give the operand a ranked type; its sizes may stay dynamic."
        raise Diagnostic(f"this op needs to know the rank of its {tensor.type} operand", hint, front.location)
    return len(sizes)
