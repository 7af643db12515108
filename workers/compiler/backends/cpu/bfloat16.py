"""Rewrites bf16 values as i16, and computes on them in f32.

Left alone, LLVM would take a vector of bf16 apart, and call a library function to round each lane.

    %sum = arith.addf %a, %b : vector<8xbf16>

becomes shifts that widen `%a` and `%b` to f32, an f32 addition, and integer arithmetic that rounds the sum.
"""

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, replace, walk
from workers.compiler.ir.vectors import filled, scalar_type, select, vector_of, width_of

# These ops only move values, so they work on i16 as they are.
_MOVING = ("arith.select", "llvm.intr.masked.", "llvm.load", "llvm.store", "scf.", "vector.")
# These compute in f32 and round their result, and the next only read their operands as f32.
_ROUNDING = {f"arith.{name}" for name in ("addf", "subf", "mulf", "divf", "maximumf", "minimumf")}
_READING = ("arith.cmpf", "arith.fptosi", "arith.fptoui")
_SIGN, _MAGNITUDE = -0x8000, 0x7FFF
# These touch only the sign bit.
_ON_SIGN = {"arith.negf": ("xori", _SIGN), "math.absf": ("andi", _MAGNITUDE)}
# These are `arith.cmpf`'s predicate that tests for NaN, and the bit that makes an f32 NaN quiet.
_UNORDERED, _QUIET = 14, 1 << 22


def keep_as_bits(module: Op) -> None:
    """Turn every bf16 in a module into an i16, in vectors too."""
    ops = list(walk(module))
    blocks = [block for op in ops for region in op.regions for block in region.blocks]
    values = [*(each for op in ops for each in op.results), *(each for block in blocks for each in block.arguments)]
    narrow = {value for value in values if scalar_type(value) == "bf16"}
    for value in narrow:
        _retype(value, "i16")
    for op in ops:
        if not op.name.startswith(_MOVING) and not narrow.isdisjoint((*op.operands, *op.results)):
            with back.at(op):
                result, gives_bf16 = _on_bits(op, narrow), op.results[0] in narrow
                narrow.discard(op.results[0])
                replace(op, [result])
                if gives_bf16:
                    narrow.add(result)


def _on_bits(op: Op, narrow: set[Value]) -> Value:
    """Emit what replaces an op. `narrow` holds the values that were bf16, and are now typed as i16."""
    operands, (result,) = list(op.operands), op.results
    if op.name in _ON_SIGN:
        return _with(operands[0], *_ON_SIGN[op.name])
    if op.name == "math.copysign":
        return back.value("arith.ori", [_with(operands[0], "andi", _MAGNITUDE), _with(operands[1], "andi", _SIGN)])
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
    operands = [read(each) if each in narrow else each for each in operands]
    twin = back.clone(op)
    for position, operand in enumerate(operands):
        twin.operands[position] = operand
    if result not in narrow:
        return twin.results[0]
    _retype(twin.results[0], "bf16")
    return _cast(twin.results[0], "bitcast", "i16")


def _widened(bits: Value) -> Value:
    return _cast(_with(_cast(bits, "extui", "i32"), "shli", 16), "bitcast", "f32")


def _rounded(number: Value) -> Value:
    """Return the bits of the bf16 nearest to an f32, with ties to even."""
    bits = _cast(number, "bitcast", "i32")
    nearest = back.value("arith.addi", [_with(bits, "addi", 0x7FFF), _with(_with(bits, "shrui", 16), "andi", 1)])
    is_nan = back.value("arith.cmpf", [number, number], vector_of("i1", width_of(number)), predicate=_UNORDERED)
    return _cast(_with(select(is_nan, _with(bits, "ori", _QUIET), nearest), "shrui", 16), "trunci", "i16")


def _with(value: Value, name: str, number: int) -> Value:
    """Emit an integer op of a value, which may be a vector, and a constant."""
    return back.value(f"arith.{name}", [value, filled(number, scalar_type(value), width_of(value))])


def _cast(value: Value, name: str, type_: str) -> Value:
    return back.value(f"arith.{name}", [value], vector_of(type_, width_of(value)))


def _retype(value: Value, type_: str) -> None:
    value.set_type(back.type(vector_of(type_, width_of(value))))
