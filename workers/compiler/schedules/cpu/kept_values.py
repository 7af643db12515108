"""Finds what a fused row reduction should keep from one pass over a row for the next, and not compute again.

There is room for one value for each column. So in a softmax the first pass keeps the scores, if those are costly, and
the second puts the exponentials in their place.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.core import Value
from workers.compiler.kernels.body import Subgraph
from workers.compiler.kernels.kernel import FusedRowReduction
from workers.compiler.schedules.vectorize.column_values import ColumnValues, op_name

# A value is kept if it costs at least this many ops, where a load counts as `_LOAD_COST` and addressing as nothing.
_MIN_KEPT_COST, _LOAD_COST = 8, 2


@dataclass(frozen=True)
class Pass:
    # A reduction's prologue, or the epilogue.
    ops: Subgraph
    # The pass loads this one of its values in place of computing it, and stores that one.
    loads: Sequence[Value] = ()
    stores: Value | None = None
    # This estimates the ops that remain for each column.
    cost: int = 0


def plan_passes(kernel: FusedRowReduction, can_keep: Callable[[str], bool]) -> list[Pass]:
    """Return a pass for each reduction, and one for the epilogue. `can_keep` tells which types there is room for."""
    numbering, body = ColumnValues(kernel), kernel.body
    subgraphs = [*(loop.prologue for loop in body.reductions), body.outputs]
    passes, kept = [], None
    for ops, following in itertools.zip_longest(subgraphs, subgraphs[1:]):
        values = numbering.behind(ops.values, [kept])
        loads, stores = [value for value in values if numbering.of(value) == kept], None
        cost = _cost(numbering, ops.values, kept)
        wanted = set(map(numbering.of, numbering.behind(following.values, [kept]))) if following else set()
        shared = [value for value in values if numbering.of(value) in wanted and can_keep(str(value.type))]
        # A value comes after those that it is computed from, so the last that is shared is among the costliest.
        if shared and _cost(numbering, shared[-1:], kept) >= _MIN_KEPT_COST:
            stores, kept = shared[-1], numbering.of(shared[-1])
        passes.append(Pass(ops, loads, stores, cost))
    return passes


def _cost(numbering: ColumnValues, roots: Sequence[Value], kept: int | None) -> int:
    return sum(
        _LOAD_COST if op_name(value) == "llvm.load" else 1
        for value in numbering.behind(roots, [kept])
        if numbering.of(value) != kept
        and str(value.type) not in ("index", "i64")
        and op_name(value) != "llvm.getelementptr"
    )
