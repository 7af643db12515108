"""The body of a reduction, with what is known of it: whether it commutes, and which values change nothing."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Applied, Counter, Node, Splat
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import is_used
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit
from workers.compiler.ir.marks import IN_ORDER

Combine = Callable[[Values, Values], Values]
# The attribute in which the legalize stage lists the names that `legalize/reducers.py` gives a body.
NAMES = "farm.reducer"
_ARG_EXTREMES = {"argmax": "GE", "argmin": "LE"}
_IDEMPOTENT = ("and", "maximum", "minimum", "or")
_IDENTITIES = {"add": 0, "multiply": 1, "xor": 0}


@dataclass(frozen=True)
class Reducer:
    combine: Combine
    # Only then may a schedule reorder the terms. Any reducer's terms may be regrouped.
    commutes: bool
    # Combining the initial values in again changes no result, so they may stand in for a window's padding.
    absorbs_initial: bool = False


def reducer_of(op: TensorOp, inputs: Sequence[Node], initial: Sequence[Node]) -> Reducer:
    function, names = op.function(), op.value(NAMES).split()

    def as_written(left: Values, right: Values) -> Values:
        return function(*left, *right)

    if names and names[0] in _ARG_EXTREMES:
        if ELEMENTS[op.argument_elements()[0]].kind != "f":
            return Reducer(as_written, commutes=True)
        # Its index commutes but for NaNs, and its value but for those and for the sign of a zero.
        gives_first_place = (
            not is_used(op.op.results[0])
            and op.integers("dimensions") == [_counted_dimension(inputs[1])]
            and _is_constant(initial[1], 0)
        )
        if not gives_first_place:
            return Reducer(as_written, commutes=False)
        return Reducer(_lowest_index_wins(op, _ARG_EXTREMES[names[0]]), commutes=True)
    absorbed = [
        name in _IDEMPOTENT or _is_constant(node, _IDENTITIES[name]) for name, node in zip(names, initial, strict=False)
    ]
    return Reducer(as_written, commutes=bool(names), absorbs_initial=bool(names) and all(absorbed))


def _lowest_index_wins(op: TensorOp, direction: str) -> Combine:
    """JAX's reducer gives the left one of two NaNs. This gives the one of lower index, which is the same in order.

    Each lane meets its own terms in order, so indices are compared only where the lanes' results are merged.
    """

    def is_as_good(one: Values, other: Values) -> Bit:
        def rule(value: Scalar, other_value: Scalar) -> Scalar:
            return value.compare(direction, other_value) | value.differs(value)

        return Bit(op.t.scalar(f"{direction} or NaN", rule, op.argument_elements()[::2], one[0], other[0]))

    def combine(left: Values, right: Values) -> Values:
        is_in_order = Bit(front.value(IN_ORDER, [Bit(True).value]))
        is_lower = Bit(op.t.scalar("less", operator.lt, op.argument_elements()[1::2], left[1], right[1]))
        wins = is_as_good(left, right) & (is_in_order | is_lower | ~is_as_good(right, left))
        return list(map(wins.pick, left, right))

    return combine


def _counted_dimension(node: Node) -> int | None:
    """The dimension along which each element is its own index, if the node is such an iota."""
    if isinstance(node, Applied) and (node.body is None or node.keeps_sizes):
        ((source, dims),) = node.inputs
        inner = _counted_dimension(source)
        return None if inner is None or dims is None else dims[inner]
    return node.dimension if isinstance(node, Counter) else None


def _is_constant(node: Node, number: int) -> bool:
    if isinstance(node, Applied) and node.body is None:
        return _is_constant(node.inputs[0][0], number)
    return isinstance(node, Splat) and node.number in (str(number), f"{number:e}")
