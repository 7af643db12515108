"""Legalizes the constant ops of every dialect. What comes out depends on how MLIR prints the value:

    dense<1.0> : tensor<4xf32>              "farm.splat"() {number = "1.000000e+00"}
    dense<[1, 2, 3]> : tensor<3xi32>        arith.constant dense<[1, 2, 3]>
    dense<"0x…"> or dense_resource<name>    "farm.data"() {bytes = "…"}

An `arith.constant` must be signless, so a list of unsigned integers or of 8-bit floats gets a `farm.cast` behind it.
The largest constants do not get here, since the parser has made weights of them.
"""

import math

from workers.compiler.frontend.constant_values import constant_in
from workers.compiler.frontend.legalize.farm_ops import broadcast, pack, splat, zero
from workers.compiler.frontend.scalar.float8 import stored_literal
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type


def legalize_constant(op: Op) -> Value:
    """Emit the tensor that is in the op's `value` attribute."""
    if not (constant := constant_in(op)):
        hint = "Write `value = dense<…> : tensor<…>`, and print the module without eliding constants."
        raise Diagnostic(f"'{op.name}' has no values", hint, op.location)
    type_ = checked_type(constant.type_, op.location)
    if constant.is_splat:
        return splat(constant.contents, type_)
    # This is the shape of a scalar.
    if type_ == TensorType("index", (0,)):
        return pack([])
    byte_count = math.prod(size or 0 for size in type_.sizes or ()) * ELEMENTS[type_.element].bytes
    if constant.is_resource:
        if len(constant.data) != byte_count:
            message = f"the resource {constant.contents} has {len(constant.data)} bytes, and {type_} takes {byte_count}"
            raise Diagnostic(message, "Keep the `dialect_resources` at the end of the file.", op.location)
        return _data(constant.data, type_) if byte_count else broadcast([zero(type_.element)], [], type_)
    # Booleans must not reach upstream MLIR as hexadecimal text: jaxlib prints a byte for each, and it reads a bit.
    if constant.is_hexadecimal and len(constant.data) == byte_count:
        return _data(constant.data, type_)
    signless = TensorType(ELEMENTS[type_.element].signless, type_.sizes)
    if constant.value is not None and signless == type_:
        return front.value("arith.constant", [], str(type_), value=constant.value)
    numbers = stored_literal(constant.contents, type_.element)
    return front.value("farm.cast", [front.literal(f"dense<{numbers}> : {signless}")], str(type_))


def _data(data: bytes, type_: TensorType) -> Value:
    return front.value("farm.data", [], str(type_), bytes=front.string(data))
