"""`farm.map`: a scalar function applied to every element of its operands.

Attributes:
  body    the function, which takes and gives plain signless scalars
  reads   the operands that it takes; the others only lend their shape
  origin  the op in the source, for messages
  shapes  "broadcast" for NumPy's rule, "equal" for equal shapes or scalars
  dims    optional: for each operand, the result dimension that each of its own runs along, or -1 for a unit one
"""

from collections.abc import Callable, Hashable, Sequence

from workers.compiler.contexts import front
from workers.compiler.elements import ELEMENTS
from workers.compiler.ir import Op, TensorType, Value, body_of, integer_array, is_used
from workers.compiler.legalize.scalar import Scalar

Dims = Sequence[Sequence[int]]


class Maps:
    """Makes `farm.map` ops. Equal ops share a body, so a long program expands each kind of op once."""

    def __init__(self, module: Op) -> None:
        self._module = module
        self._bodies: dict[Hashable, tuple[str, list[int]]] = {}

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
        key = (origin, variant, elements, result.element)
        if key not in self._bodies:
            self._bodies[key] = self._define(origin, build, elements)
        body, reads = self._bodies[key]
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

        def build(*values: Value) -> Value:
            elements = [ELEMENTS[TensorType.of(operand.type).element] for operand in operands]
            return lower(*map(Scalar.wrap, values, elements)).unwrap()

        return self.of_values(origin, variant, build, operands, result, broadcasts=broadcasts, dims=dims)

    def _define(self, origin: str, build: Callable[..., Value], elements: Sequence[str]) -> tuple[str, list[int]]:
        name = f"{origin.replace('.', '_')}_{len(self._bodies)}"
        with front.at(body_of(self._module)):
            function = front.function(name, [ELEMENTS[element].signless for element in elements])
        block = body_of(function)
        with front.at(block):
            result = build(*block.arguments)
        reads = [index for index, argument in enumerate(block.arguments) if is_used(argument) or argument == result]
        for unread in sorted(set(range(len(elements))) - set(reads), reverse=True):
            block.erase_argument(unread)
        front.finish(function, [result])
        return name, reads
