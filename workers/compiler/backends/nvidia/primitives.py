"""Defines the schedules' primitives with NVVM's intrinsics: `mma.sync`, `ldmatrix` and `cp.async`."""

from collections.abc import Sequence

from workers.compiler.backends.intrinsics import intrinsic, members_of, struct_of
from workers.compiler.backends.nvidia import warpgroups
from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.vectors import reinterpreted
from workers.compiler.schedules.gpu.primitives import (
    CHUNK_BYTES,
    CommitCopies,
    CopyAsync,
    Exp2,
    LoadMatrices,
    MultiplyAccumulate,
    Primitive,
    WaitForCopies,
)
from workers.spec.matrix_instructions import MatrixInstruction


def define(primitive: Primitive, arguments: Sequence[Value]) -> list[Value]:
    match primitive:
        case MultiplyAccumulate(instruction):
            return [_multiply_accumulate(instruction, *arguments)]
        case LoadMatrices(count, is_transposed):
            name = f"nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.b16"
            (loaded,) = intrinsic(name, arguments, struct_of("i32", count) if count > 1 else "i32")
            return [vectors.join(members_of(loaded, "i32", count)) if count > 1 else loaded]
        case CopyAsync():
            destination, source, is_inside = arguments
            # ptxas turns one `selp` back into a predicate. LLVM would emit a chain, with one for each part of an `and`.
            text, constraints = back.string(f"selp.b32 $0, {CHUNK_BYTES}, 0, $1;"), back.string("=r,b")
            size = back.value("llvm.inline_asm", [is_inside], "i32", asm_string=text, constraints=constraints)
            # With `cg` the copy passes the L1 cache by, since no other thread of the block reads the same bytes.
            return intrinsic(f"nvvm.cp.async.cg.shared.global.{CHUNK_BYTES}.s", [destination, source, size])
        case Exp2():
            return intrinsic("nvvm.ex2.approx.ftz", arguments, "f32")
        case CommitCopies():
            return intrinsic("nvvm.cp.async.commit.group", [])
        case WaitForCopies(pending):
            return intrinsic("nvvm.cp.async.wait.group", [back.constant(pending, "i32")])
    return warpgroups.define(primitive, arguments)


def _multiply_accumulate(row: MatrixInstruction, lhs: Value, rhs: Value, sums: Value) -> Value:
    operands = [*_registers(row, lhs), *_registers(row, rhs), *vectors.split(sums)]
    (result,) = intrinsic(f"nvvm.{row.intrinsic}", operands, struct_of(row.accumulator, row.sums.elements))
    return vectors.join(members_of(result, row.accumulator, row.sums.elements))


def _registers(row: MatrixInstruction, fragment: Value) -> list[Value]:
    """Split an operand's words into the arguments that the intrinsic takes."""
    if row.operand == "f64":
        return [reinterpreted(fragment, "f64")]
    words = vectors.split(fragment)
    if row.operand == "tf32":
        # The instruction itself would truncate, which biases every product toward zero.
        return [intrinsic("nvvm.f2tf32.rna", [reinterpreted(word, "f32")], "i32")[0] for word in words]
    return [reinterpreted(word, "vector<2xf16>") for word in words] if row.operand == "f16" else words
