"""Says in which types a GPU's matrix instructions may take a matmul's operands.

A type qualifies if it holds every value of both operands, or if the program allows them to be rounded to it. So an f32
matmul stays f32 unless its precision is HIGH, or its algorithm names a narrower type.
"""

import re
from collections.abc import Sequence

from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.core import Op
from workers.compiler.ir.elements import ELEMENTS


def allowed_rounding(op: TensorOp) -> str | None:
    """Return the narrower type that an op's attributes let f32 operands have, if any."""
    return rounding_allowed_by(op.op)


def rounding_allowed_by(op: Op) -> str | None:
    if "algorithm" in op.attributes:
        types = set(re.findall(r"[lr]hs_precision_type = (\w+)", str(op.attributes["algorithm"])))
        return None if not types <= {"bf16", "tf32"} else "tf32" if "tf32" in types else "bf16"
    precisions = (
        re.findall(r"precision (\w+)", str(op.attributes["precision_config"]))
        if "precision_config" in op.attributes
        else []
    )
    return "tf32" if "HIGH" in precisions and "HIGHEST" not in precisions else None


def operand_types(elements: Sequence[str], accumulator: str, rounding: str | None) -> list[str]:
    """List the types, fastest first. `elements` are those of the operands, and `rounding` is `allowed_rounding`."""
    lhs, rhs = (_types_holding(each, accumulator, rounding) for each in elements)
    return [*(each for each in lhs if each in rhs), accumulator]


def _types_holding(name: str, accumulator: str, rounding: str | None) -> list[str]:
    element = ELEMENTS[name]
    if accumulator == "i32":
        return ["i8"] if element.kind in "biu" and element.bits <= 8 and name != "ui8" else []
    if accumulator != "f32":
        return []
    if element.bits <= 8:
        # Every 8-bit number is a normal bf16, while some are subnormal in f16.
        return [*([name] if element.is_float8 else []), "bf16", "f16", "tf32"]
    narrowest = name if element.is_half else rounding
    return list(dict.fromkeys([narrowest, "tf32"])) if narrowest else []
