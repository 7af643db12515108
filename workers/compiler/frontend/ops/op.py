"""An op that is not elementwise, as its lowering sees it: with tensors for operands, whose shapes are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir._mlir_libs import _mlirHlo, _stablehlo

from workers.compiler.frontend.graph.nodes import Given, Node
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.ir.core import Block, Op, TensorType, Value, integers, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS

PREFIX = "farm."
_IN_A_KERNEL = {PREFIX + name for name in ("broadcast", "cast", "map", "reshape", "splat", "yield")}


@dataclass(frozen=True)
class TensorOp:
    op: Op
    operands: Sequence[Node]
    t: Tensors
    # The tensor for each value so far, and what lowers one of the op's blocks for some arguments.
    nodes: dict[Value, Node]
    lower_block: Callable[[Block, Sequence[Node]], list[Node]]

    @property
    def name(self) -> str:
        """In the source."""
        return str(self.op.name).removeprefix(PREFIX)

    @property
    def elements(self) -> list[str]:
        """Of the operands, with the signs that their nodes have lost."""
        return [TensorType.of(operand.type).element for operand in self.op.operands]

    @property
    def results(self) -> list[TensorType]:
        return [TensorType.of(result.type) for result in self.op.results]

    def has(self, name: str) -> bool:
        return name in self.op.attributes

    def value(self, name: str, default: Any = None) -> Any:
        """Of a number, a boolean or a string."""
        return getattr(self.op.attributes[name], "value", default) if self.has(name) else default

    def integers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return (integers(self.op.attributes[name]) if self.has(name) else []) or list(default)

    def case(self, name: str) -> str:
        """Of an enum, which each dialect has its own copy of."""
        return str(self.op.attributes[name]).removesuffix(">").replace("<", " ").split()[-1]

    def numbers(self, kind: str, name: str) -> Any:
        """An attribute of dimension numbers."""
        dialect = _mlirHlo if self.name.startswith("mhlo.") else _stablehlo
        return getattr(dialect, f"{kind}DimensionNumbers")(self.op.attributes[name])

    def error(self, problem: str, hint: str) -> Diagnostic:
        return Diagnostic(f"'{self.name}' {problem}", hint, self.op.location)

    def block(self, number: int) -> Block:
        return self.op.regions[number].blocks[0]

    def argument_elements(self, number: int = 0) -> list[str]:
        return [TensorType.of(argument.type).element for argument in self.block(number).arguments]

    def function(self, number: int = 0) -> Callable[..., list[Value]]:
        """A region as a function of scalars, to call inside a kernel."""
        for inner in walk(self.op):
            if inner.name not in _IN_A_KERNEL or any(TensorType.of(each.type).sizes for each in inner.results):
                hint = "Its body may hold elementwise ops on scalars."
                raise Diagnostic(f"this op is not supported inside '{self.name}'", hint, inner.location)
        elements = [ELEMENTS[element].signless for element in self.argument_elements(number)]

        def call(*values: Value) -> list[Value]:
            given = [Given(element, (), value) for element, value in zip(elements, values, strict=True)]
            return self.t.read_all(self.lower_block(self.block(number), given), ())

        return call


Lowering = Callable[[TensorOp], Sequence[Node]]


def accumulator_for(element: str) -> str:
    """Narrow floats are summed in f32, and rounded once."""
    return "f32" if ELEMENTS[element].kind == "f" and ELEMENTS[element].bits < 32 else element
