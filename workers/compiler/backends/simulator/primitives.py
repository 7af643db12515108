"""The simulator's definitions of the GPU primitives, as LLVM IR that calls `runtime/device.ll`.

    define void @farm.wait_for_copies.1() { call void @farm_sim_wait_for_copies(i64 1) ... }

A matrix instruction is defined from its row's layouts alone, so the simulator can run any row of the table.
"""

import functools
from collections.abc import Sequence

from workers.compiler.backends.simulator.fragments import DECLARATIONS, Fragments, WarpMultiply, multiply_function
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
from workers.spec.matrix_instructions import Layout, MatrixInstruction

_SUMS = {"f32": "float", "f64": "double", "i32": "i32"}
_LOAD_MATRICES = """define {type} @"{name}"(ptr addrspace(3) %row) {{
  %address = ptrtoint ptr addrspace(3) %row to i32
  %all = call <4 x i32> @farm_sim_load_matrices(i32 %address, i64 {count}, i1 {is_transposed})
  %whole = bitcast <4 x i32> %all to i128
  %wanted = {narrow} i128 %whole to i{bits}
  %words = bitcast i{bits} %wanted to {type}
  ret {type} %words
}}"""
_EXP2 = """define float @"{name}"(float %exponent) {{
  %power = call float @llvm.exp2.f32(float %exponent)
  %is_subnormal = fcmp olt float %exponent, -126.0
  %flushed = select i1 %is_subnormal, float 0.0, float %power
  ret float %flushed
}}"""
_COPY = """define void @"{name}"(ptr addrspace(3) %to, ptr addrspace(1) %from, i1 %reads) {{
  %target = ptrtoint ptr addrspace(3) %to to i32
  %source = ptrtoint ptr addrspace(1) %from to i64
  %read = select i1 %reads, i64 {bytes}, i64 0
  call void @farm_sim_copy(i64 -1, i64 %source, i32 %target, i64 {bytes}, i64 %read)
  ret void
}}"""


def definitions_of(primitives: Sequence[Primitive]) -> str:
    return "\n".join([DECLARATIONS, *map(_definition, primitives)])


def warp_multiply(row: MatrixInstruction) -> WarpMultiply:
    """List the elements that each lane holds, according to a row's layouts."""

    def fragments(type_: str, layout: Layout, rows: str, columns: str) -> Fragments:
        def place(lane: int, element: int) -> tuple[int, int]:
            return layout.coordinate(rows, element, lane), layout.coordinate(columns, element, lane)

        return Fragments.of(type_, row.lanes, layout.elements, place)

    operand = "rounded tf32" if row.operand == "tf32" else row.operand
    lhs, rhs = fragments(operand, row.lhs, "m", "k"), fragments(operand, row.rhs, "k", "n")
    return WarpMultiply(lhs, rhs, fragments(row.accumulator, row.sums, "m", "n"))


def _vector(element: str, count: int) -> str:
    return element if count == 1 else f"<{count} x {element}>"


@functools.cache
def _definition(primitive: Primitive) -> str:
    name = primitive.symbol
    match primitive:
        case MultiplyAccumulate(row):
            operands = [_vector("i32", row.words(layout)) for layout in (row.lhs, row.rhs)]
            sums = _vector(_SUMS[row.accumulator], row.sums.elements)
            return multiply_function(name, warp_multiply(row), [*operands, sums])
        case LoadMatrices(count, is_transposed):
            return _LOAD_MATRICES.format(
                name=name,
                type=_vector("i32", count),
                count=count,
                is_transposed=int(is_transposed),
                narrow="bitcast" if count == 4 else "trunc",
                bits=32 * count,
            )
        case CopyAsync():
            return _COPY.format(name=name, bytes=CHUNK_BYTES)
        case Exp2():
            return _EXP2.format(name=name)
        case CommitCopies():
            return f'define void @"{name}"() {{ call void @farm_sim_commit_copies() ret void }}'
        case WaitForCopies(pending):
            return f'define void @"{name}"() {{ call void @farm_sim_wait_for_copies(i64 {pending}) ret void }}'
    raise NotImplementedError(f"the simulator has no definition of {primitive}")
