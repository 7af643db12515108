"""Evaluates the expanded operand of an `#if`, in which some values are unknown. None stands for such a value.

`0 && X` is 0 and `1 || X` is 1 whatever X is. Any other operation on an unknown value is unknown.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from farm.frontends.cuda.macros import Unexpandable

Value = int | None


def _quotient(left: int, right: int) -> Value:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1) if right else None


# These go from the loosest binding to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], Value]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {
        "<<": lambda left, right: left << right if 0 <= right < 64 else None,
        ">>": lambda left, right: left >> right if 0 <= right < 64 else None,
    },
    {"+": operator.add, "-": operator.sub},
    {
        "*": operator.mul,
        "/": _quotient,
        "%": lambda left, right: left - right * (_quotient(left, right) or 0) if right else None,
    },
]
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
_UNARY: dict[str, Callable[[int], int]] = {"!": operator.not_, "-": operator.neg, "+": operator.pos, "~": operator.inv}
_SPELLINGS = {
    "and": "&&",
    "or": "||",
    "not": "!",
    "not_eq": "!=",
    "true": "1",
    "false": "0",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "compl": "~",
}
_INTEGER = re.compile(r"(0x[0-9a-f]+|0b[01]+|0[0-7]*|[1-9]\d{0,20})[ul]*")


class Context(Protocol):
    def is_defined(self, name: str) -> bool | None: ...

    def has_include(self, operand: str, *, is_next: bool) -> bool | None: ...


def evaluate(tokens: Sequence[str], context: Context) -> Value:
    """Raise `Unexpandable` if the tokens are not an expression."""
    parser = _Parser(tokens, context)
    value = parser.conditional()
    parser.expect("")
    return value


class _Parser:
    def __init__(self, tokens: Sequence[str], context: Context) -> None:
        # The next token is the last of these, and the empty one marks the end.
        self._pending = ["", *reversed(tokens)]
        self._context = context
        self._has_unsigned = any(re.fullmatch(r"\d\w*u\w*", each.lower()) for each in tokens)

    def expect(self, token: str) -> None:
        if self._take() != token:
            raise Unexpandable

    def conditional(self) -> Value:
        condition = self._binary(0)
        if self._next() != "?":
            return condition
        self._take()
        if_true = self.conditional()
        self.expect(":")
        if_false = self.conditional()
        return None if condition is None else if_true if condition else if_false

    def _next(self) -> str:
        return _SPELLINGS.get(self._pending[-1], self._pending[-1]) if self._pending else ""

    def _take(self) -> str:
        if not self._pending:
            raise Unexpandable
        return self._pending.pop()

    def _binary(self, lowest: int) -> Value:
        left = self._unary()
        while (level := _PRECEDENCE.get(symbol := self._next(), -1)) >= lowest:
            self._take()
            right = self._binary(level + 1)
            if left is not None and right is not None:
                left = self._exact(_LEVELS[level][symbol](left, right))
            elif symbol == "||" and (left or right):
                left = 1
            else:
                left = 0 if symbol == "&&" and 0 in (left, right) else None
        return left

    def _exact(self, value: Value) -> Value:
        """Give up on a value that would wrap around in 64 bits."""
        return value if value is not None and (0 if self._has_unsigned else -(2**63)) <= value < 2**63 else None

    def _unary(self) -> Value:
        token = self._next()
        self._take()
        if token in _UNARY:
            return None if (operand := self._unary()) is None else self._exact(_UNARY[token](operand))
        if token == "(":
            value = self.conditional()
            self.expect(")")
            return value
        if token == "defined":
            return self._context.is_defined(self._operand() if self._next() == "(" else self._take())
        if token in ("__has_include", "__has_include_next"):
            return self._context.has_include(self._operand(), is_next=token.endswith("next"))
        if number := _INTEGER.fullmatch(token.lower().replace("'", "")):
            return self._exact(int(number[1], 8 if re.fullmatch(r"0\d+", number[1]) else 0))
        if self._next() == "(":
            # This is a macro of the toolchain's, or a test such as `__has_builtin`.
            self._operand()
            return None
        # A name that is left after expansion counts as 0, unless it is a macro of the toolchain's.
        return 0 if token.isidentifier() and self._context.is_defined(token) is False else None

    def _operand(self) -> str:
        """Take a parenthesized operand, and return its text."""
        self.expect("(")
        text, depth = "", 1
        while depth := depth + ((token := self._take()) == "(") - (token == ")"):
            text += token
        return text
