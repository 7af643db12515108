"""Rewrites bf16 values as i16, and computes on them in f32.

Left alone, LLVM would take a vector of bf16 apart, and call a library function to round each lane.

    %sum = arith.addf %a, %b : vector<8xbf16>

becomes shifts that widen `%a` and `%b` to f32, an f32 addition, and integer arithmetic that rounds the sum.

It runs on vectorized loops, just before they are lowered to the LLVM dialect. An op with no rule here, such as a
conversion from f64, still computes in bf16, between bitcasts.
"""

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, replace, walk
from workers.compiler.ir.vectors import filled, scalar_type, select, vector_of, width_of

# These ops only move values, so they work on i16 as they are.
_MOVING = ("arith.select", "llvm.intr.masked.", "llvm.load", "llvm.store", "scf.", "vector.")
# These compute in f32 and round their result.
_ROUNDING = {f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "maximumf", "minimumf")}
# These have no float result, so they only need their operands widened.
_READING = ("arith.cmpf", "arith.fptosi", "arith.fptoui")
_SIGN, _MAGNITUDE = -0x8000, 0x7FFF
# These touch only the sign bit.
_ON_SIGN = {"arith.negf": ("xori", _SIGN), "math.absf": ("andi", _MAGNITUDE)}
# These are `arith.cmpf`'s predicate that tests for NaN, and the bit that makes an f32 NaN quiet.
_UNORDERED, _QUIET = 14, 1 << 22


def keep_as_bits(module: Op) -> None:
    """Turn every bf16 in a module into an i16, in vectors too.

    Only values are retyped, so no function's type may mention bf16. An op on bf16 that is not in `_MOVING` must have
    exactly one result.
    """
    ops = list(walk(module))
    blocks = [block for op in ops for region in op.regions for block in region.blocks]
    values = [*(each for op in ops for each in op.results), *(each for block in blocks for each in block.arguments)]
    retyped = {value for value in values if scalar_type(value) == "bf16"}
    for value in retyped:
        _retype(value, "i16")
    for op in ops:
        if not op.name.startswith(_MOVING) and not retyped.isdisjoint((*op.operands, *op.results)):
            with back.at(op):
                result, gives_bf16 = _on_bits(op, retyped), op.results[0] in retyped
                # The old result is about to be erased, and its users will look for the new one in the set.
                retyped.discard(op.results[0])
                replace(op, [result])
                if gives_bf16:
                    retyped.add(result)


def _on_bits(op: Op, retyped: set[Value]) -> Value:
    """Emit what replaces an op. `retyped` holds the values that were bf16, and are now typed as i16."""
    operands, (result,) = list(op.operands), op.results
    if op.name in _ON_SIGN:
        return _with_constant(operands[0], *_ON_SIGN[op.name])
    if op.name == "math.copysign":
        magnitude, sign = _with_constant(operands[0], "andi", _MAGNITUDE), _with_constant(operands[1], "andi", _SIGN)
        return back.value("arith.ori", [magnitude, sign])
    if op.name in ("arith.sitofp", "arith.uitofp"):
        return _rounded(back.value(op.name, operands, vector_of("f32", width_of(result))))
    if op.name in _ROUNDING:
        return _rounded(back.value(op.name, list(map(_widened, operands))))
    if op.name == "arith.truncf" and scalar_type(operands[0]) == "f32":
        return _rounded(operands[0])
    if op.name == "arith.extf" and scalar_type(result) == "f32":
        return _widened(operands[0])
    # Any other op is kept. It gets its operands in f32 if that is exact, or else cast back to bf16.
    read = _widened if op.name in (*_READING, "arith.extf") else lambda bits: _cast(bits, "bitcast", "bf16")
    operands = [read(each) if each in retyped else each for each in operands]
    kept = back.clone(op)
    for position, operand in enumerate(operands):
        kept.operands[position] = operand
    if result not in retyped:
        return kept.results[0]
    _retype(kept.results[0], "bf16")
    return _cast(kept.results[0], "bitcast", "i16")


def _widened(bits: Value) -> Value:
    return _cast(_with_constant(_cast(bits, "extui", "i32"), "shli", 16), "bitcast", "f32")


def _rounded(number: Value) -> Value:
    """Return the bits of the bf16 nearest to an f32, with ties to even."""
    bits = _cast(number, "bitcast", "i32")
    # Adding just under half a unit, and one more if the bits that stay are odd, sends a tie to the even side.
    biased = _with_constant(bits, "addi", 0x7FFF)
    is_odd = _with_constant(_with_constant(bits, "shrui", 16), "andi", 1)
    nearest = back.value("arith.addi", [biased, is_odd])
    is_nan = back.value("arith.cmpf", [number, number], vector_of("i1", width_of(number)), predicate=_UNORDERED)
    # A NaN is made quiet instead, since rounding or cutting off its payload could turn it into a number.
    chosen = select(is_nan, _with_constant(bits, "ori", _QUIET), nearest)
    return _cast(_with_constant(chosen, "shrui", 16), "trunci", "i16")


def _with_constant(value: Value, name: str, number: int) -> Value:
    """Emit an integer op of a value, which may be a vector, and a constant."""
    return back.value(f"arith.{name}", [value, filled(number, scalar_type(value), width_of(value))])


def _cast(value: Value, name: str, type_: str) -> Value:
    return back.value(f"arith.{name}", [value], vector_of(type_, width_of(value)))


def _retype(value: Value, type_: str) -> None:
    value.set_type(back.type(vector_of(type_, width_of(value))))
