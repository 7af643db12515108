"""A kernel's scalar function, and the parts of it that schedules emit separately.

The function computes one element of each output, with everything that has fused into the kernel. A schedule does not
look at its ops. It asks the vectorizer to emit a `Subgraph`: a reduction's prologue, its combiner, or the epilogue.
`ir/marks.py` shows how those parts are marked in the IR.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workers.compiler.ir.core import Block, Op, Value, body_of, defining_op, ops_in, walk
from workers.compiler.ir.marks import FACTORS, IN_ORDER, TERM, TYPICAL_ROWS


@dataclass(frozen=True)
class Subgraph:
    """The ops that compute `values`. They lie in `blocks`, which are nested and listed outermost first."""

    values: Sequence[Value]
    blocks: Sequence[Block]


@dataclass(frozen=True)
class ReductionLoop:
    """An `scf.for` that reduces terms, which a schedule may regroup.

    It counts from 0 in steps of 1. Its operands are the lower bound, the upper bound, the step and the initial values.
    """

    op: Op
    # The `farm.term` op, which separates the prologue from the combiner.
    mark: Op

    @staticmethod
    def of(op: Op) -> "ReductionLoop | None":
        """Return `op` as a reduction loop, or None if it is any other op."""
        inner_ops = ops_in(body_of(op)) if op.name == "scf.for" else ()
        return next((ReductionLoop(op, inner) for inner in inner_ops if inner.name == TERM), None)

    @property
    def block(self) -> Block:
        return body_of(self.op)

    @property
    def counter(self) -> Value:
        return self.block.arguments[0]

    @property
    def length(self) -> Value:
        """The number of terms."""
        return self.op.operands[1]

    @property
    def static_length(self) -> int | None:
        op = defining_op(self.length)
        return int(op.attributes["value"].value) if op is not None and op.name == "arith.constant" else None

    @property
    def initial(self) -> list[Value]:
        return list(self.op.operands)[3:]

    @property
    def totals(self) -> list[Value]:
        return list(self.op.results)

    @property
    def is_partial(self) -> bool:
        """Whether it reduces one part of a split reduction. A part is never empty, and ignores the initial value."""
        return bool(self.mark.attributes["is_part"].value)

    @property
    def prologue(self) -> Subgraph:
        """The ops that compute one term from `counter`."""
        return Subgraph(list(self.mark.operands)[len(self.op.results) :], [self.block])

    @property
    def combiner(self) -> Subgraph:
        """The ops that compute the new accumulators from `combiner_arguments`."""
        return Subgraph(list(ops_in(self.block)[-1].operands), [self.block])

    @property
    def combiner_arguments(self) -> list[Value]:
        """The accumulators, followed by one term's values."""
        return list(self.mark.results)

    @property
    def in_order_flags(self) -> list[Value]:
        """The values by which the combiner asks whether all of its left terms precede its right ones."""
        return [op.results[0] for op in ops_in(self.block) if op.name == IN_ORDER]


@dataclass(frozen=True)
class Body:
    """A `func.func` on scalars. Equal functions have one name, so comparisons leave the function itself out."""

    name: str
    function: Op = field(compare=False, repr=False)
    # An estimate of its machine instructions, in which a loop's body counts once.
    instructions: int
    # Whether it has an `scf.for`, which a reduction is too. An `scf.while` counts only in `instructions`.
    has_loops: bool
    # This is the function as it was printed before it got its name.
    text: str = field(default="", compare=False, repr=False)
    # The CPU backend sets this if the body still calls libm for every element, once it has approximated what it can.
    calls_libm: bool = False

    @property
    def block(self) -> Block:
        return body_of(self.function)

    @cached_property
    def ops(self) -> list[Op]:
        """All of its ops, nested ones too."""
        return list(walk(self.function))

    @cached_property
    def outputs(self) -> Subgraph:
        """The ops that compute what the function's last op returns."""
        return Subgraph(list(self.ops[-1].operands), [self.block])

    @cached_property
    def reductions(self) -> list[ReductionLoop]:
        """The reduction loops at the function's top level. One that is nested in another op is not listed."""
        return [loop for op in ops_in(self.block) if (loop := ReductionLoop.of(op))]

    @cached_property
    def factors(self) -> Op | None:
        """The `farm.factors` op of a matmul."""
        return next((op for op in self.ops if op.name == FACTORS), None)

    @property
    def typical_rows(self) -> int | None:
        """The front end's guess at a matmul's dynamic M, if it made one."""
        if self.factors is None or TYPICAL_ROWS not in self.factors.attributes:
            return None
        return int(self.factors.attributes[TYPICAL_ROWS].value)

    @cached_property
    def max_terms(self) -> int | None:
        """The length of its longest reduction: 1 if it has none, and None if any length is dynamic."""
        lengths = [reduction.static_length for reduction in self.reductions]
        return None if None in lengths else max((length or 0 for length in lengths), default=1)

    @cached_property
    def table_load_bytes(self) -> list[int]:
        """The size of each load from a table. A complex element takes two, one for each part."""
        return [op.results[0].type.width // 8 for op in self.ops if op.name == "llvm.load"]

    @cached_property
    def is_complex(self) -> bool:
        """Whether it computes with complex numbers, which no vector type holds."""
        return any(op.name.startswith("complex.") for op in self.ops)

    @cached_property
    def is_straight_line(self) -> bool:
        """Whether it is real-valued and has no control flow except its reductions, so that lanes never diverge."""
        # Each reduction loop has one region, so any further region is other control flow.
        return not self.is_complex and sum(len(op.regions) for op in self.ops) == len(self.reductions)
