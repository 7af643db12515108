"""An op of the user's program, as the lowering of each dialect sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workers.compiler.frontend.scalar.maps import Maps
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, TensorType, Value, body_of, integers, ops_in
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import checked_type


def is_buffer(value: Value) -> bool:
    return isinstance(value.type, front.ir.MemRefType | front.ir.UnrankedMemRefType)


@dataclass(frozen=True)
class SourceOp:
    op: Op
    maps: Maps
    # From each value of the source so far to the legalized value that stands for it.
    values: dict[Value, Any]
    # Lowers a block for some arguments, and gives what it returns.
    inline: Callable[[Block, Sequence[Any]], list[Any]]
    functions: Mapping[str, Op]

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def operands(self) -> list[Any]:
        return [self.values[operand] for operand in self.op.operands]

    @property
    def result(self) -> TensorType:
        if len(self.op.results) != 1:
            raise self.error(f"has {len(self.op.results)} results", "Give it exactly one.")
        return checked_type(self.op.results[0].type, self.op.location)

    @property
    def outputs(self) -> list[Value]:
        """Of a linalg op: its results, or the buffers that it writes."""
        count = len(ops_in(body_of(self.op))[-1].operands)
        return list(self.op.results) or list(self.op.operands)[-count:]

    def attribute(self, name: str) -> Any:
        return self.op.attributes[name] if name in self.op.attributes else None  # noqa: SIM401

    def integers(self, name: str) -> list[int]:
        return integers(self.op.attributes[name])

    def error(self, problem: str, hint: str) -> Diagnostic:
        return Diagnostic(f"'{self.name}' {problem}", hint, self.op.location)


# Gives what stands for each result.
Lowering = Callable[[SourceOp], list[Any]]
