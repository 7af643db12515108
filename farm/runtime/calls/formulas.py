"""Evaluates the integer formulas that give a grid or a shape, such as `cdiv(M, BLOCK_M) * 2`. Nothing is executed."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "cdiv": lambda count, size: -(-count // size),
    "next_power_of_2": lambda count: 1 << max(count - 1, 0).bit_length(),
    "min": min,
    "max": max,
}
_MAX_LENGTH = 1024


def evaluate(formulas: str, values: Mapping[str, Any]) -> list[int]:
    """Return the value of each formula in a list with commas. Raise `ValueError` with the reason if one has none."""

    def value_of(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if hasattr(values.get(name), "__index__"):
                return operator.index(values[name])
            case ast.Name(name):
                raise ValueError(f"{name} is not a constant or an argument whose value is a known integer")
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value_of(left), value_of(right))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value_of, arguments))
        raise ValueError(f"a formula has only integers, names, + - * // % and {', '.join(_FUNCTIONS)}")

    try:
        if len(formulas) > _MAX_LENGTH:
            raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
        listed = ast.parse(f"[{formulas}]", mode="eval").body
        return list(map(value_of, listed.elts if isinstance(listed, ast.List) else [listed]))
    except (ValueError, SyntaxError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(f"{formulas[:200]!a}: {error.args[0]}") from None
