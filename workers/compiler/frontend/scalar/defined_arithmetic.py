"""Rewrites integer divisions, shifts and float-to-integer conversions, so that they give XLA's value in every case.

MLIR leaves some cases undefined. A CPU traps on a division by zero, and LLVM may turn code that depends on an undefined
value into a crash. Integer flags such as `nsw` are dropped for the same reason, but `fastmath` flags are kept.

    %q = arith.divui %x, %y    becomes    %q = select(%y == 0, -1, %x / select(%y == 0, 1, %y))
"""

import functools
from collections.abc import Callable

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, Type, Value, defining_op, replace, walk

# Each of these flags promises that some case never comes up, and makes the result undefined if it does.
_PROMISES = ("isExact", "nonNeg")
# These are the predicates `oge`, `ole` and `uno` of `arith.cmpf`.
_AT_LEAST, _AT_MOST, _UNORDERED = 3, 5, 14


def define_arithmetic(function: Op) -> None:
    """Rewrite the `arith` ops of a function in place. Use it on functions whose ops were copied from the source."""
    for op in [op for op in walk(function) if op.name.startswith("arith.")]:
        for promise in _PROMISES:
            if promise in op.attributes:
                del op.attributes[promise]
        if "overflowFlags" in op.attributes:
            op.attributes["overflowFlags"] = front.attribute("#arith.overflow<none>")
        # Ops on vectors are left alone: no op that a source may use here can take an element out of one.
        if (rule := _RULES.get(op.name.removeprefix("arith."))) and not hasattr(op.results[0].type, "has_rank"):
            with front.at(op), front.located(op.location):
                replace(op, [rule(op.name, op.results[0].type, *op.operands)])


def _is_constant_below(value: Value, bound: int) -> bool:
    """Whether the value is a constant in the range 0 < value < bound, which needs no test at run time."""
    op = defining_op(value)
    return op is not None and op.name == "arith.constant" and bool(0 < op.attributes["value"].value < bound)


def _select(condition: Value, then: Value | int, otherwise: Value) -> Value:
    chosen = front.constant(then, otherwise.type) if isinstance(then, int) else then
    return front.value("arith.select", [condition, chosen, otherwise])


def _division(name: str, type_: Type, x: Value, y: Value) -> Value:
    """Emit a division or a remainder. x / 0 is -1, x % 0 is x, and the smallest integer divided by -1 wraps."""
    # Any positive constant is a safe divisor.
    if _is_constant_below(y, 2**63):
        return front.value(name, [x, y])
    is_remainder, is_signed = name.startswith("arith.rem"), name.endswith("si")
    is_zero = front.compare("eq", y, 0)
    divisor = _select(is_zero, 1, y)
    if is_signed:
        is_minus_one = front.compare("eq", y, -1)
        divisor = _select(is_minus_one, 1, divisor)
    result = front.value(name, [x, divisor])
    if is_signed and not is_remainder:
        result = _select(is_minus_one, front.value("arith.subi", [front.constant(0, type_), x]), result)
    return _select(is_zero, x if is_remainder else -1, result)


def _shift(name: str, type_: Type, x: Value, count: Value) -> Value:
    """Emit a shift in which a count of the type's width or more shifts every bit out."""
    # An index has no `width`, and at least 32 bits.
    if _is_constant_below(count, getattr(type_, "width", 32)):
        return front.value(name, [x, count])
    if str(type_) == "index":
        # An index has 32 bits on some targets and 64 on others, so it is shifted as an i64 on all of them.
        i64, cast = front.type("i64"), "arith.index_castui" if name == "arith.shrui" else "arith.index_cast"
        as_i64 = [front.value(cast, [each], i64) for each in (x, count)]
        return front.value(cast, [_shift(name, i64, *as_i64)], type_)
    max_count = front.constant(type_.width - 1, type_)
    if name == "arith.shrsi":
        return front.value(name, [x, front.value("arith.minui", [count, max_count])])
    return _select(front.compare("ugt", count, max_count), 0, front.value(name, [x, count]))


def _float_to_integer(name: str, type_: Type, x: Value) -> Value:
    """Emit a conversion that saturates when the float is out of range, and gives 0 for NaN."""
    bits, compare = type_.width, functools.partial(_compare_floats, x)
    # `high` is one more than the largest integer, because that power of two needs no rounding as a float.
    low, high = (0, 2**bits) if name.endswith("ui") else (-(2 ** (bits - 1)), 2 ** (bits - 1))
    result = _select(compare(_AT_MOST, low), low, front.value(name, [x], type_))
    return _select(compare(_UNORDERED, 0), 0, _select(compare(_AT_LEAST, high), high - 1, result))


def _compare_floats(x: Value, predicate: int, bound: int) -> Value:
    limit = front.value(
        "arith.constant", [], x.type, value=front.ir.FloatAttr.get(x.type, float(bound), front.location)
    )
    return front.value("arith.cmpf", [x, limit], "i1", predicate=predicate)


_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("ceildivsi", "ceildivui", "divsi", "divui", "floordivsi", "remsi", "remui"), _division),
    **dict.fromkeys(("shli", "shrsi", "shrui"), _shift),
    **dict.fromkeys(("fptosi", "fptoui"), _float_to_integer),
}
