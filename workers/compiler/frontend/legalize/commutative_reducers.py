"""Recognizes the bodies of `reduce` and `reduce_window` that allow their inputs to be combined in any order.

A body goes in, and one name for each of its results comes out: the commutative op that computes it, or `argmax` or
`argmin` for the body that JAX writes for those. Any other body gets no names. Its inputs then keep their order,
but a schedule may still regroup them.

    ^bb0(%a, %b): stablehlo.add %b, %a         ["add"]
    ^bb0(%a, %b): stablehlo.subtract %a, %b    []

Float `add` and `multiply` are named too, although another order may round differently.
"""

from collections.abc import Hashable, Mapping, Sequence

from workers.compiler.ir.core import Block, Op, TensorType, body_of, ops_in
from workers.compiler.ir.elements import ELEMENTS

_COMMUTATIVE = ("add", "and", "maximum", "minimum", "multiply", "or", "xor")
# These do not commute on complex numbers. When a NaN or a signed zero makes two of them tie, the left one wins.
_NOT_ON_COMPLEX = ("maximum", "minimum")


class _ValueNumbering:
    """Gives equal numbers to expressions that differ only in calls and in the order of commutative operands."""

    def __init__(self, functions: Mapping[str, Op]) -> None:
        self._functions = functions
        self._numbers: dict[Hashable, int] = {}

    def number(self, name: Hashable, *operands: int) -> int:
        """The number of an op on numbered operands. With a value for `name`, it is the number of that opaque value."""
        key = name, *(sorted(operands) if name in (*_COMMUTATIVE, "EQ", "NE") else operands)
        return self._numbers.setdefault(key, len(self._numbers))

    def results_of(self, block: Block, arguments: Sequence[int]) -> list[int]:
        """The numbers of what the block returns, given the numbers of its arguments."""
        *ops, end = ops_in(block)
        numbers = dict(zip(block.arguments, arguments, strict=True))
        for op in ops:
            operands = [numbers[each] if each in numbers else self.number(each) for each in op.operands]
            if op.name == "func.call":
                results = self.results_of(body_of(self._functions[op.attributes["callee"].value]), operands)
            else:
                # An unknown op is named by its own result, so that it equals nothing else.
                results = [self.number(_name_of(op) or result, *operands) for result in op.results]
            numbers.update(zip(op.results, results, strict=True))
        return [numbers[each] if each in numbers else self.number(each) for each in end.operands]

    def arg_extreme(self, direction: str, arguments: Sequence[int]) -> list[int]:
        """The numbers of the results of JAX's body for `argmax` (GT) or `argmin` (LT)."""
        value, index, other_value, other_index = arguments
        wins = self.number("or", self.number(direction, value, other_value), self.number("NE", value, value))
        wins_tie = self.number("and", self.number("EQ", value, other_value), self.number("LT", index, other_index))
        return [
            self.number("select", wins, value, other_value),
            self.number("select", self.number("or", wins, wins_tie), index, other_index),
        ]


def _name_of(op: Op) -> str | None:
    """The op's name without its dialect, or a comparison's direction. None for an op that no known body has."""
    dialect, _, name = str(op.name).partition(".")
    if dialect not in ("stablehlo", "mhlo") or name not in (*_COMMUTATIVE, "compare", "select"):
        return None
    element = ELEMENTS.get(TensorType.of(op.operands[0].type).element)
    if element is None or (element.kind == "c" and name in (*_NOT_ON_COMPLEX, "compare")):
        return None
    if name != "compare":
        return name
    is_total_order = "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"])
    # The direction is printed as `#stablehlo<comparison_direction GT>`.
    return None if is_total_order else str(op.attributes["comparison_direction"]).removesuffix(">").split()[-1]


def reducer_names(body: Block, functions: Mapping[str, Op]) -> list[str]:
    """One name for each result of the body, or an empty list if any result is not recognized."""
    numbering = _ValueNumbering(functions)
    arguments = [numbering.number(argument) for argument in body.arguments]
    results = numbering.results_of(body, arguments)
    # A body takes the left operand of every result, and then the right operand of every result.
    if len(arguments) != 2 * len(results):
        return []
    # JAX's `argmax` and `argmin` reduce pairs of a value and an integer index.
    if len(results) == 2 and TensorType.of(body.arguments[1].type).element.startswith(("i", "ui")):
        for name, direction in (("argmax", "GT"), ("argmin", "LT")):
            if results == numbering.arg_extreme(direction, arguments):
                return [name, name]
    lefts, rights = arguments[: len(results)], arguments[len(results) :]
    names = [
        name
        for result, left, right in zip(results, lefts, rights, strict=True)
        for name in _COMMUTATIVE
        if result == numbering.number(name, left, right)
    ]
    return names if len(names) == len(results) else []
