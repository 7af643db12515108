"""Builds `farm.map`, the op that applies a scalar function to every element of its operands.

    %0 = "farm.map"(%x, %y) {body = @tf_AddV2_0, origin = "tf.AddV2", reads = array<i64: 0, 1>, shapes = "broadcast"}

    func.func private @tf_AddV2_0(%arg0: f32, %arg1: f32) -> f32 { ... stablehlo.add ... }

Its attributes are:

    body    the function, which takes and returns plain scalars with signless integers
    reads   the positions of the operands that the function takes; the others affect only the result's shape
    origin  the name of the op in the source, for messages; `ops/elementwise.py` also knows size arithmetic by it
    shapes  "broadcast" for NumPy's rule, or "equal" if the operands must have equal shapes or be scalars
    dims    optional: for each dimension of each operand, the result's dimension that it runs along, or -1 for
            a dimension of size 1 that runs along none
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from workers.compiler.frontend.scalar.defined_arithmetic import define_arithmetic
from workers.compiler.frontend.scalar.expressions import Scalar
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, TensorType, Value, body_of, integer_array, is_used, ops_in
from workers.compiler.ir.elements import ELEMENTS

# This is the value of the `dims` attribute.
Dims = Sequence[Sequence[int]]


class Function(NamedTuple):
    """A scalar function in the module, with what a caller needs to know."""

    name: str
    # Unused parameters are removed. These are the positions of the operands that are still passed.
    reads: list[int]
    # This is the type that it returns.
    result: str


class Maps:
    """Builds the `farm.map` ops of one module. Equal ops share a body, so each kind of op is expanded only once."""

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
        """Emit a `farm.map` whose body is what `build` emits, given one plain value for each operand.

        Bodies are cached by `origin`, `variant` and the element types. So `variant` must cover everything else that
        `build` depends on, such as the op's attributes. If `origin` is an `arith` or `linalg` op, the body also goes
        through `define_arithmetic`.
        """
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
        """Like `of_values`, for a rule that takes and returns `Scalar`s."""
        build = _on_values(lower, [TensorType.of(operand.type).element for operand in operands])
        return self.of_values(origin, variant, build, operands, result, broadcasts=broadcasts, dims=dims)

    def scalar_function(self, name: str, lower: Callable[..., Scalar], elements: Sequence[str]) -> Function:
        """Define a rule as a function, without a `farm.map`, for any kernel to call. `name` must identify the rule."""
        return self._function(name, None, _on_values(lower, elements), tuple(elements))

    def resizing(self, element: str) -> Function:
        """Define the function that converts an index to a signless integer type."""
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
        # The type is read first, since `define_arithmetic` may erase the op that gives the result.
        element = str(result.type)
        # These bodies hold `arith` ops that were copied from the source.
        if origin.startswith(("arith.", "linalg.")):
            define_arithmetic(function)
        return Function(name, reads, element)


def _on_values(lower: Callable[..., Scalar], elements: Sequence[str]) -> Callable[..., Value]:
    """Adapt a rule on `Scalar`s to take and return plain values."""

    def build(*values: Value) -> Value:
        scalars = [Scalar.wrap(value, ELEMENTS[element]) for value, element in zip(values, elements, strict=True)]
        return lower(*scalars).unwrap()

    return build


def _drop_dead_ops(block: Block, result: Value) -> None:
    """Erase unused ops, so that an operand that the result does not depend on is never loaded."""
    for op in reversed(ops_in(block)):
        if not any(is_used(each) or each == result for each in op.results):
            op.erase()
