"""Recognizes the reducers that may take their terms in any order.

The body of a `reduce` or a `reduce_window` goes in, and a name for each of its results comes out: the commutative op
that gives it, or `argmax` or `argmin`. Any other body gets no names, and its terms keep their order.
"""

from collections.abc import Hashable, Mapping, Sequence

from workers.compiler.ir.core import Block, Op, TensorType, body_of, ops_in
from workers.compiler.ir.elements import ELEMENTS

_COMMUTATIVE = ("add", "and", "maximum", "minimum", "multiply", "or", "xor")
# Complex numbers with a NaN or a signed zero compare as equal, so of two such the left one wins.
_NOT_ON_COMPLEX = ("maximum", "minimum")


class _Expressions:
    """Numbers expressions, so that two get the same number if they differ only in how they are written."""

    def __init__(self, functions: Mapping[str, Op]) -> None:
        self._functions = functions
        self._numbers: dict[Hashable, int] = {}

    def of(self, name: Hashable, *operands: int) -> int:
        key = name, *(sorted(operands) if name in (*_COMMUTATIVE, "EQ", "NE") else operands)
        return self._numbers.setdefault(key, len(self._numbers))

    def results_of(self, block: Block, arguments: Sequence[int]) -> list[int]:
        *ops, end = ops_in(block)
        numbers = dict(zip(block.arguments, arguments, strict=True))
        for op in ops:
            operands = [numbers[each] if each in numbers else self.of(each) for each in op.operands]
            if op.name == "func.call":
                results = self.results_of(body_of(self._functions[op.attributes["callee"].value]), operands)
            else:
                results = [self.of(_name_of(op) or result, *operands) for result in op.results]
            numbers.update(zip(op.results, results, strict=True))
        return [numbers[each] if each in numbers else self.of(each) for each in end.operands]

    def arg_extreme(self, direction: str, arguments: Sequence[int]) -> list[int]:
        """The body of JAX's `argmax` or `argmin`."""
        value, index, other_value, other_index = arguments
        wins = self.of("or", self.of(direction, value, other_value), self.of("NE", value, value))
        wins_tie = self.of("and", self.of("EQ", value, other_value), self.of("LT", index, other_index))
        return [
            self.of("select", wins, value, other_value),
            self.of("select", self.of("or", wins, wins_tie), index, other_index),
        ]


def _name_of(op: Op) -> str | None:
    """For a comparison, its direction. An op that no known reducer holds has none."""
    dialect, _, name = str(op.name).partition(".")
    if dialect not in ("stablehlo", "mhlo") or name not in (*_COMMUTATIVE, "compare", "select"):
        return None
    element = ELEMENTS.get(TensorType.of(op.operands[0].type).element)
    if element is None or (element.kind == "c" and name in (*_NOT_ON_COMPLEX, "compare")):
        return None
    if name != "compare":
        return name
    is_total = "compare_type" in op.attributes and "TOTALORDER" in str(op.attributes["compare_type"])
    return None if is_total else str(op.attributes["comparison_direction"]).removesuffix(">").split()[-1]


def reducer_names(body: Block, functions: Mapping[str, Op]) -> list[str]:
    expressions = _Expressions(functions)
    arguments = [expressions.of(argument) for argument in body.arguments]
    results = expressions.results_of(body, arguments)
    if len(arguments) != 2 * len(results):
        return []
    if len(results) == 2 and TensorType.of(body.arguments[1].type).element.startswith(("i", "ui")):
        for name, direction in (("argmax", "GT"), ("argmin", "LT")):
            if results == expressions.arg_extreme(direction, arguments):
                return [name, name]
    names = [
        name
        for result, left, right in zip(results, arguments, arguments[len(results) :], strict=False)
        for name in _COMMUTATIVE
        if result == expressions.of(name, left, right)
    ]
    return names if len(names) == len(results) else []
