"""The ops of the module that is being built, and how they are printed.

An op that repeats an earlier one in scope is not added again, and an op whose results go unused is not printed. So the
functions of this package may compute a size or a mask wherever they need it.
"""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from farm.frontends.stablehlo.text import quoted


@dataclass(frozen=True, eq=False)
class Value:
    type: str


@dataclass(frozen=True)
class Line:
    """A place in the user's own source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: str
    regions: tuple[Block, ...]
    line: Line | None


class Program:
    """The entry's block, the block that ops now go into, and the values that are in scope there."""

    def __init__(self) -> None:
        self.entry = self.block = Block()
        # These are the private functions, by their names.
        self.functions: dict[str, Block] = {}
        self.line: Line | None = None
        # This has the results of each op by what it computes, and the value of each symbolic size.
        self.known: ChainMap[Hashable, tuple[Value, ...]] = ChainMap()
        self.symbol_numbers = itertools.count()
        # Whether a matmul may round f32 operands to TF32.
        self.allows_tf32 = False

    def add(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[str],
        attributes: Mapping[str, object] | None = None,
        regions: Sequence[Block] = (),
    ) -> tuple[Value, ...]:
        """Add an op, unless an equal one is in scope, and return its results. A name without a dot is StableHLO's."""
        name = name if "." in name else f"stablehlo.{name}"
        spelled = ", ".join(f"{key} = {value}" for key, value in (attributes or {}).items())
        key = (name, tuple(operands), tuple(types), spelled, tuple(regions))
        if key not in self.known or name.endswith(".return"):
            self.known[key] = results = tuple(map(Value, types))
            self.block.ops.append(Op(name, tuple(operands), results, spelled, tuple(regions), self.line))
        return self.known[key]

    @contextlib.contextmanager
    def inside(self, block: Block, *, is_isolated: bool) -> Iterator[None]:
        """Add ops to another block. An isolated one, such as a reducer, uses no value from outside."""
        outer = self.block, self.known
        self.block, self.known = block, ChainMap() if is_isolated else self.known.new_child()
        try:
            yield
        finally:
            self.block, self.known = outer


CURRENT: ContextVar[Program] = ContextVar("the program of the enclosing `with Module()`")


def current() -> Program:
    return CURRENT.get()


def remove_dead_ops(block: Block, used: set[Value]) -> None:
    """Keep the ops that have no results, which are assertions and returns, and all that those need."""
    kept = []
    for op in reversed(block.ops):
        if not op.results or not used.isdisjoint(op.results):
            kept.append(op)
            used.update(op.operands)
            for region in op.regions:
                remove_dead_ops(region, used)
    block.ops = kept[::-1]


class Printer:
    """Prints blocks in MLIR's generic form, and numbers their values in order."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def parameters(self, block: Block) -> list[str]:
        return [f"{self.name(value)}: {value.type}" for value in block.arguments]

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            results = ", ".join(map(self.name, op.results)) + " = " if op.results else ""
            text = f'{indent}{results}"{op.name}"({", ".join(map(self.name, op.operands))})'
            for number, region in enumerate(op.regions):
                yield text + (", {" if number else " ({")
                yield f"{indent}^bb0({', '.join(self.parameters(region))}):"
                yield from self.lines(region, indent + "  ")
                text = indent + ("})" if region is op.regions[-1] else "}")
            attributes = f" {{{op.attributes}}}" if op.attributes else ""
            location = f" loc({quoted(op.line.file)}:{op.line.number}:1)" if op.line else ""
            yield f"{text}{attributes} : ({types_of(op.operands)}) -> ({types_of(op.results)}){location}"


def types_of(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)
