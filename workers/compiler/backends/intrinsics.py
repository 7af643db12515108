"""Emits calls of LLVM's intrinsics, from which the GPU backends define the schedules' primitives."""

from collections.abc import Sequence

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value, integer_array


def intrinsic(name: str, operands: Sequence[Value], *results: str) -> list[Value]:
    """Call `llvm.NAME`, which has one result or none."""
    call = back.op(
        "llvm.call_intrinsic",
        operands,
        results,
        intrin=back.string(f"llvm.{name}"),
        operandSegmentSizes=integer_array([len(operands), 0], "i32"),
        op_bundle_sizes="array<i32>",
    )
    return list(call.results)


def struct_of(type_: str, count: int) -> str:
    return f"!llvm.struct<({', '.join([type_] * count)})>"


def members_of(struct: Value, type_: str, count: int) -> list[Value]:
    return [back.value("llvm.extractvalue", [struct], type_, position=integer_array([at])) for at in range(count)]
