"""Prepares the math ops of a module for a CPU. The CPU targets and the simulator share it.

    %y = math.erf %x : f32        ->        %y = func.call @erff(%x)

With `enable_ftz`, each op that computes on f32 also gets explicit code that flushes subnormals to zero.
"""

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, replace, walk
from workers.compiler.ir.vectors import filled, scalar_type, vector_of, width_of

# These passes lower a module of `scf`, `arith` and `memref` ops to the `llvm` dialect.
TO_LLVM = ("convert-scf-to-cf", "convert-to-llvm", "reconcile-unrealized-casts")
_SMALLEST_NORMAL_F32 = "0x00800000"
# LLVM has no intrinsic for these, or, for expm1 and log1p, an expansion that loses its digits near zero.
_ONLY_IN_LIBM = {f"math.{name}" for name in ("acosh", "asinh", "atanh", "cbrt", "erf", "erfc", "expm1", "log1p")}
# These become LLVM intrinsics, which LLVM itself turns into calls of libm.
_THROUGH_LLVM = "acos asin atan atan2 cos cosh exp exp2 log log10 log2 powf sin sinh tan tanh"
# Each of these ops ends up as a call of libm, which takes one value at a time and so cannot be vectorized.
IN_LIBM = {*_ONLY_IN_LIBM, *(f"math.{name}" for name in _THROUGH_LLVM.split()), "arith.remf"}
_MOVES_BITS_ONLY = ("arith.bitcast", "arith.constant", "arith.select", "math.copysign")


def lower_math(module: Op, enable_ftz: bool) -> None:
    if enable_ftz:
        flush_subnormals(module)
    call_libm(module)


def call_libm(module: Op) -> None:
    """Replace the math ops that LLVM cannot lower well with calls of libm.

    The ops must be on scalars of f32 or f64. MLIR's `convert-math-to-libm` would do this, but it fails on any math op
    that it has no pattern for.
    """
    declared = set()
    for op in walk(module):
        if op.name in _ONLY_IN_LIBM:
            type_ = str(op.results[0].type)
            name = op.name.removeprefix("math.") + ("f" if type_ == "f32" else "")
            with back.at(op):
                replace(op, back.call(name, op.operands, [type_]).results)
            declared.add((name, type_))
    with back.at(body_of(module)):
        for name, type_ in sorted(declared):
            back.declare(name, [type_], [type_])


def flush_subnormals(module: Op) -> None:
    """Flush the operands and the result of each op that computes on f32 to zero where they are subnormal.

    The CPU's own flush mode would also affect f64, and the caller's thread.
    """
    for op in list(walk(module)):
        if not op.name.startswith(("arith.", "math.", "llvm.intr.fmuladd")) or op.name in _MOVES_BITS_ONLY:
            continue
        with back.at(op):
            for position, operand in enumerate(op.operands):
                if scalar_type(operand) == "f32":
                    op.operands[position] = _flushed(operand)
            if scalar_type(op.results[0]) == "f32":
                # The flush goes before `op`, so it needs a copy to read. The original is left unused.
                op.results[0].replace_all_uses_with(_flushed(back.clone(op).results[0]))


def _flushed(value: Value) -> Value:
    width, ordered_less_than = width_of(value), 4
    operands = [back.value("math.absf", [value]), filled(_SMALLEST_NORMAL_F32, "f32", width)]
    is_tiny = back.value("arith.cmpf", operands, vector_of("i1", width), predicate=ordered_less_than)
    zero = back.value("math.copysign", [filled(0.0, "f32", width), value])
    return back.value("arith.select", [is_tiny, zero, value])
