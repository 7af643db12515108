"""`SourceOp`: an op of the user's program, with all that its lowering needs. The lowerings in `dialects/` take one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from workers.compiler.frontend.legalize.tuples import Legalized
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
    # This maps each value of the source so far to its replacement. A write to a memref updates the memref's entry.
    values: dict[Value, Legalized]
    # This emits a block's ops for the given arguments, and returns the operands of its terminator.
    inline: Callable[[Block, Sequence[Legalized]], list[Legalized]]
    # These are the source's functions, by name.
    functions: Mapping[str, Op]

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def operands(self) -> list[Value]:
        """The replacements of the op's operands. `self.op.operands` has the source's own values."""
        return [self.legalized(operand) for operand in self.op.operands]

    @property
    def result(self) -> TensorType:
        """The type of the op's only result."""
        if len(self.op.results) != 1:
            raise self.error(f"has {len(self.op.results)} results", "Give it exactly one.")
        return checked_type(self.op.results[0].type, self.op.location)

    @property
    def outputs(self) -> list[Value]:
        """A linalg op's results, or the memrefs that it writes if it has none. These are values of the source."""
        # The outputs are the last operands, and the body yields one value for each.
        count = len(ops_in(body_of(self.op))[-1].operands)
        return list(self.op.results) or list(self.op.operands)[-count:]

    def legalized(self, value: Value) -> Value:
        """The replacement of a value of the source. Despite the cast, a tuple's is a tuple, and a witness's is None."""
        return cast(Value, self.values[value])

    def attribute(self, name: str) -> Any:
        """The op's attribute of this name, or None."""
        return self.op.attributes[name] if name in self.op.attributes else None  # noqa: SIM401

    def integers(self, name: str) -> list[int]:
        """The numbers in an array attribute that the op is known to have."""
        return integers(self.op.attributes[name])

    def error(self, problem: str, hint: str) -> Diagnostic:
        """A diagnostic at this op. `problem` continues a sentence whose subject is the op's name."""
        return Diagnostic(f"'{self.name}' {problem}", hint, self.op.location)


# A lowering emits ops at the insertion point, and returns the replacement of each of the op's results.
Lowering = Callable[[SourceOp], Sequence[Legalized]]
