"""Defines the schedules' primitives with AMD's intrinsics: MFMA on CDNA, and WMMA on RDNA."""

from collections.abc import Sequence

from workers.compiler.backends.intrinsics import intrinsic
from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.ir.vectors import reinterpreted
from workers.compiler.schedules.gpu.primitives import Exp2, MultiplyAccumulate, Primitive
from workers.spec.matrix_instructions import MatrixInstruction

# These are tf32's last bit within an f32, and the bits of a NaN that stays one in tf32.
_TF32_ULP, _QUIET_NAN = 0x2000, 0x7FC00000
_UNORDERED = 14


def define(primitive: Primitive, arguments: Sequence[Value]) -> list[Value]:
    if isinstance(primitive, Exp2):
        return intrinsic("amdgcn.exp2", arguments, "f32")
    if not isinstance(primitive, MultiplyAccumulate):
        raise NotImplementedError(primitive)
    row, (lhs, rhs, sums) = primitive.instruction, arguments
    # The table describes each instruction with its operands swapped.
    first, second = _operand(row, rhs), _operand(row, lhs)
    if row.name.startswith("mfma"):
        # The last three would broadcast parts of an operand between lanes.
        operands = [first, second, sums, *[back.constant(0, "i32")] * 3]
    elif row.operand == "i8":
        is_signed, saturates = back.number("true", "i1"), back.number("false", "i1")
        operands = [is_signed, first, is_signed, second, sums, saturates]
    else:
        operands = [first, second, sums]
    return intrinsic(f"amdgcn.{row.intrinsic}", operands, primitive.results[0])


def _operand(row: MatrixInstruction, words: Value) -> Value:
    """Give a fragment the type that the intrinsic takes."""
    if row.operand == "tf32":
        return vectors.join([_rounded_to_tf32(word) for word in vectors.split(words)])
    if row.operand_bytes == 1:
        return reinterpreted(words, "i64") if row.name.startswith("mfma") and row.words(row.lhs) == 2 else words
    # Only the newest intrinsics know the type bf16.
    element = "i16" if row.operand == "bf16" and not row.intrinsic.endswith("x32.bf16") else row.operand
    return reinterpreted(words, vectors.vector_of(element, row.lhs.elements))


def _rounded_to_tf32(word: Value) -> Value:
    """Round to nearest, with ties away from zero. The instruction itself would truncate."""
    is_nan = back.value("arith.cmpf", [reinterpreted(word, "f32")] * 2, "i1", predicate=_UNORDERED)
    rounded = ((Unsigned(word) + _TF32_ULP // 2) & -_TF32_ULP).value
    return reinterpreted(vectors.select(is_nan, back.constant(_QUIET_NAN, "i32"), rounded), "f32")
