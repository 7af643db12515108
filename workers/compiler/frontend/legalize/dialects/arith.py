"""Legalizes the ops of arith, math and complex, on scalars or on whole tensors.

Each result becomes a `farm.map` whose body is the same op on one element. A scalar becomes a tensor of rank 0:

    %k = arith.addi %n, %n : index    becomes    "farm.map"(%n, %n) {body = @arith_addi_0, ...} -> tensor<index>

Tensor and integer constants become constants in place of maps. In the other bodies, `scalar/defined_arithmetic.py`
gives a value to cases such as a division by zero.
"""

from workers.compiler.frontend.legalize import farm_ops
from workers.compiler.frontend.legalize.constants import legalize_constant
from workers.compiler.frontend.legalize.source_op import SourceOp
from workers.compiler.frontend.scalar.float8 import refuse_plain_arithmetic
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import (
    Value,
)
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.signature import checked_type

# Every op whose name starts with one of these is lowered here, so this module needs no table.
DIALECTS = ("arith.", "math.", "complex.")


def lower(source: SourceOp) -> list[Value]:
    op = source.op
    types = [checked_type(result.type, op.location) for result in op.results]
    # Only a shaped type, such as a tensor's, has `has_rank`.
    if source.name == "arith.constant" and hasattr(op.results[0].type, "has_rank"):
        return [legalize_constant(op)]
    refuse_plain_arithmetic(op)
    attributes = {name: op.attributes[name] for name in op.attributes}
    if source.name == "arith.constant" and ELEMENTS[types[0].element].kind == "i":
        return [farm_ops.splat(attributes["value"].value, types[0])]

    def lower_result(position: int) -> Value:
        def build(*values: Value) -> Value:
            return front.op(source.name, values, [type_.element for type_ in types], **attributes).results[position]

        variant = (position, *attributes.items())
        return source.maps.of_values(source.name, variant, build, source.operands, types[position])

    return [lower_result(position) for position in range(len(types))]
