"""Finds what a fused row reduction on a GPU keeps from each pass over a row for the later ones.

It keeps enough that no element is loaded twice, and among such choices it takes the one with the fewest bytes:

    softmax of f32                   x, and then exp(x - top) in its place
    layer norm of f16, of x + skip   x + skip, as f16. Each pass converts that again, and subtracts the mean again
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.ir.core import Value, type_text
from workers.compiler.kernels.body import Subgraph
from workers.compiler.kernels.kernel import FusedRowReduction
from workers.compiler.schedules.vectorize.column_values import ColumnValues, op_name

# Only values of these types are kept. A condition, a position or a complex number is made again from such values.
_BYTES = {"i8": 1, "i16": 2, "f16": 2, "bf16": 2, "i32": 4, "f32": 4, "i64": 8, "f64": 8}
_CHEAP_MATH = ("math.absf", "math.absi", "math.copysign", "math.ceil", "math.floor", "math.roundeven", "math.fma")


@dataclass(frozen=True)
class Kept:
    """One value for each column. `number` is the same for its copies in all passes."""

    number: int
    bytes: int


@dataclass(frozen=True)
class Pass:
    # A reduction's prologue, or the epilogue.
    ops: Subgraph
    # Its values that an earlier pass has kept, and those that it must keep.
    reads: Mapping[Value, Kept]
    writes: Mapping[Value, Kept]
    # All that is kept once it has run, including what it does not touch.
    live: Sequence[Kept]
    # Its loads from the row. A branch or a loop counts as one, since it may hold some.
    loads: Sequence[Value]
    # The values that it needs and that are the same in every column.
    invariants: Sequence[Value]
    has_costly_ops: bool

    @property
    def fetched(self) -> list[Value]:
        return [*self.reads, *self.loads]


def bytes_of(value: Value) -> int:
    """Return the size of a value, or an upper bound if it is not of a type that is kept."""
    return _BYTES.get(type_text(value.type), 16)


def plan_passes(kernel: FusedRowReduction, *, keeps_costly_values: bool) -> list[Pass]:
    """Return a pass for each reduction, and one for the epilogue.

    With `keeps_costly_values`, nothing like an exponential is computed twice either, even if that takes more bytes.
    """
    values, body = ColumnValues(kernel), kernel.body
    subgraphs = [*(loop.prologue for loop in body.reductions), body.outputs]
    passes: list[Pass] = []
    kept: dict[int, Kept] = {}
    for at, ops in enumerate(subgraphs):
        needed = values.behind(ops.values, kept)
        computed = [value for value in needed if values.of(value) not in kept]
        stand_ins = _stand_ins(values, computed, kept.values(), keeps_costly_values)
        later = values.behind([value for each in subgraphs[at + 1 :] for value in each.values], stand_ins)
        live = {each.number: each for value in later for each in stand_ins.get(values.of(value), ())}
        inputs = (each for value in computed for each in values.inputs_of(value))
        passes.append(
            Pass(
                ops,
                reads={value: kept[values.of(value)] for value in needed if values.of(value) in kept},
                writes={value: live[values.of(value)] for value in computed if values.of(value) in live},
                live=sorted(live.values(), key=lambda each: each.number),
                loads=list(filter(_may_load, computed)),
                invariants=[each for each in dict.fromkeys(inputs) if not values.varies(each)],
                has_costly_ops=any(map(_is_costly, computed)),
            )
        )
        kept = live
    return passes


def _stand_ins(
    values: ColumnValues, computed: Sequence[Value], kept: Iterable[Kept], keeps_costly_values: bool
) -> dict[int, frozenset[Kept]]:
    """For each value that a pass has, by its number, return what must be kept for a later pass to have it too."""
    stand_ins = {each.number: frozenset([each]) for each in kept}
    for value in computed:
        number = values.of(value)
        best = frozenset(each for input_ in values.inputs_of(value) for each in stand_ins.get(values.of(input_), ()))
        if size := _BYTES.get(type_text(value.type)):
            must_keep = _may_load(value) or (keeps_costly_values and _is_costly(value))
            if must_keep or size < sum(each.bytes for each in best):
                best = frozenset([Kept(number, size)])
        stand_ins[number] = best
    return stand_ins


def _may_load(value: Value) -> bool:
    return op_name(value).startswith(("llvm.load", "scf."))


def _is_costly(value: Value) -> bool:
    return (name := op_name(value)).startswith(("math.", "arith.divf", "arith.remf")) and name not in _CHEAP_MATH
