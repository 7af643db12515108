"""`farm.map`: a scalar function applied to every element of its operands.

Attributes:
  body    the function, which takes and gives plain signless scalars
  reads   the operands that it takes; the others only lend their shape
  origin  the op in the source, for messages
  shapes  "broadcast" for NumPy's rule, "equal" for equal shapes or scalars
  dims    optional: for each operand, the result dimension that each of its own runs along, or -1 for a unit one
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from workers.compiler.frontend.scalar.defined_arithmetic import define_arithmetic
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, TensorType, Value, body_of, integer_array, is_used, ops_in
from workers.compiler.ir.elements import ELEMENTS

Dims = Sequence[Sequence[int]]


class Function(NamedTuple):
    name: str
    # The operands that it takes, and the type that it gives.
    reads: list[int]
    result: str


class Maps:
    """Makes `farm.map` ops. Equal ops share a body, so a long program expands each kind of op once."""

    def __init__(self, module: Op) -> None:
        self._module = module
        self._bodies: dict[Hashable, Function] = {}

    def of_values(
        self,
        origin: str,
        variant: Hashable,
        build: Callable[..., Value],
        operands: Sequence[Value],
        result: TensorType,
        *,
        broadcasts: bool = False,
        dims: Dims | None = None,
    ) -> Value:
        """`build` works on plain values. `variant` tells apart the bodies of one op with equal types."""
        elements = tuple(TensorType.of(operand.type).element for operand in operands)
        body, reads, _ = self._function(origin, (variant, result.element), build, elements)
        placement = {} if dims is None else {"dims": f"[{', '.join(map(integer_array, dims))}]"}
        return front.value(
            "farm.map",
            operands,
            str(result),
            body=f"@{body}",
            reads=integer_array(reads),
            origin=front.string(origin),
            shapes='"broadcast"' if broadcasts else '"equal"',
            **placement,
        )

    def of_scalars(
        self,
        origin: str,
        variant: Hashable,
        lower: Callable[..., Scalar],
        operands: Sequence[Value],
        result: TensorType,
        *,
        broadcasts: bool = False,
        dims: Dims | None = None,
    ) -> Value:
        """Like `of_values`, for a rule written in `Scalar`."""
        build = _on_values(lower, [TensorType.of(operand.type).element for operand in operands])
        return self.of_values(origin, variant, build, operands, result, broadcasts=broadcasts, dims=dims)

    def scalar_function(self, name: str, lower: Callable[..., Scalar], elements: Sequence[str]) -> Function:
        """For a kernel that is not a map to call."""
        return self._function(name, None, _on_values(lower, elements), tuple(elements))

    def resizing(self, element: str) -> Function:
        return self._function("scalar.resize", element, lambda index: front.resize(index, element), ("index",))

    def _function(
        self, origin: str, variant: Hashable, build: Callable[..., Value], elements: tuple[str, ...]
    ) -> Function:
        if (key := (origin, variant, elements)) not in self._bodies:
            self._bodies[key] = self._define(origin, build, elements)
        return self._bodies[key]

    def _define(self, origin: str, build: Callable[..., Value], elements: Sequence[str]) -> Function:
        name = f"{re.sub(r'[^A-Za-z0-9]+', '_', origin)}_{len(self._bodies)}"
        with front.at(body_of(self._module)):
            function = front.function(name, [ELEMENTS[element].signless for element in elements])
        block = body_of(function)
        with front.at(block):
            result = build(*block.arguments)
            _drop_dead_ops(block, result)
        reads = [index for index, argument in enumerate(block.arguments) if is_used(argument) or argument == result]
        for unread in sorted(set(range(len(elements))) - set(reads), reverse=True):
            block.erase_argument(unread)
        front.finish(function, [result])
        element = str(result.type)
        if origin.startswith(("arith.", "linalg.")):
            define_arithmetic(function)
        return Function(name, reads, element)


def _on_values(lower: Callable[..., Scalar], elements: Sequence[str]) -> Callable[..., Value]:
    return lambda *values: lower(
        *(Scalar.wrap(*pair) for pair in zip(values, map(ELEMENTS.__getitem__, elements), strict=True))
    ).unwrap()


def _drop_dead_ops(block: Block, result: Value) -> None:
    """So that an operand which only lends its type is not read."""
    for op in reversed(ops_in(block)):
        if not any(is_used(each) or each == result for each in op.results):
            op.erase()
