"""Legalizes the constant ops of every dialect. What comes out depends on how MLIR prints the value:

    dense<1.0> : tensor<4xf32>              "farm.splat"() {number = "1.000000e+00"}
    dense<[1, 2, 3]> : tensor<3xi32>        arith.constant dense<[1, 2, 3]>
    dense<"0x…"> or dense_resource<name>    "farm.data"() {bytes = "…"}

An `arith.constant` must be signless, so a list of unsigned integers or of 8-bit floats gets a `farm.cast` behind it.
The value is read from its printed form, because jaxlib's bindings cannot read a complex constant or a resource.
"""

import math
import re

from workers.compiler.frontend.legalize.farm_ops import broadcast, pack, splat, zero
from workers.compiler.frontend.scalar.float8 import stored_literal
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type

_DENSE = re.compile(r"(dense|dense_resource)<([^>]*)> : (tensor<[^<>]*(?:<\w+>)?>)")


def legalize_constant(op: Op) -> Value:
    """Emit the tensor that is in the op's `value` attribute."""
    try:
        value = op.attributes["value"] if "value" in op.attributes else None  # noqa: SIM401
        text = str(value)
    except TypeError:
        # The bindings raise this for a dense complex attribute, but they can print the op that holds it.
        value, text = None, op.get_asm(print_generic_op_form=True, use_local_scope=True).partition("value = ")[2]
    match = _DENSE.match(text)
    if not match or match[2] == "__elided__":
        hint = "Write `value = dense<…> : tensor<…>`, and print the module without eliding constants."
        raise Diagnostic(f"'{op.name}' has no values", hint, op.location)
    kind, contents, type_ = match[1], match[2], checked_type(front.type(match[3]), op.location)
    # What is neither empty, a list nor a hexadecimal string is one number for every element.
    if kind == "dense" and contents[:1] not in ("", "[", '"'):
        return splat(contents, type_)
    # This is the shape of a scalar.
    if type_ == TensorType("index", (0,)):
        return pack([])
    byte_count = math.prod(size or 0 for size in type_.sizes or ()) * ELEMENTS[type_.element].bytes
    if kind == "dense_resource":
        if len(data := _resource_bytes(op)) != byte_count:
            message = f"the resource {contents} has {len(data)} bytes, and {type_} takes {byte_count}"
            raise Diagnostic(message, "Keep the `dialect_resources` at the end of the file.", op.location)
        return _data(data, type_) if data else broadcast([zero(type_.element)], [], type_)
    if contents.startswith('"0x') and len(data := bytes.fromhex(contents[len('"0x') : -1])) == byte_count:
        # Booleans must not reach upstream MLIR as hexadecimal text: jaxlib prints a byte for each, and it reads a bit.
        return _data(bytes(map(bool, data)) if type_.element == "i1" else data, type_)
    signless = TensorType(ELEMENTS[type_.element].signless, type_.sizes)
    if value is not None and signless == type_:
        return front.value("arith.constant", [], str(type_), value=value)
    numbers = stored_literal(contents, type_.element)
    return front.value("farm.cast", [front.literal(f"dense<{numbers}> : {signless}")], str(type_))


def _data(data: bytes, type_: TensorType) -> Value:
    return front.value("farm.data", [], str(type_), bytes=front.string(data))


def _resource_bytes(op: Op) -> bytes:
    """Read the op's resource by printing a module that holds only this op.

    The resource is printed after the module, in hexadecimal: four bytes of alignment, and then the data.
    """
    module = front.module()
    with front.at(body_of(module)):
        front.clone(op)
    printed = re.search(r'dialect_resources:.*?"0x.{8}(\w*)"', module.get_asm(assume_verified=True), re.DOTALL)
    return bytes.fromhex(printed[1]) if printed else b""
