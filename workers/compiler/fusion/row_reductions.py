"""The marked loop of a reduction, and kernels that reduce each row and then use the result all along it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers.compiler.frontend.graph.flow import Values, fold
from workers.compiler.frontend.graph.nodes import Node, Stored, identity, is_static_throughout, leaves_of, weight_of
from workers.compiler.frontend.graph.reading import Use, evaluate, in_order
from workers.compiler.frontend.graph.shapes import Shapes, Sizes, type_of
from workers.compiler.fusion.generic import emit_nest
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value, defining_op, is_used, replace
from workers.compiler.ir.integers import Int
from workers.compiler.ir.marks import MAX_ARGUMENTS, TERM, NestKind

# Each reads the row again, and recomputes what leads up to it.
_MOST_FOLDS = 4


def marked_fold(
    terms: Int,
    initial: Values,
    term: Callable[[Int], Values],
    combine: Callable[[Values, Values], Values],
    *,
    is_part: bool = False,
) -> Values:
    """A plain loop, with a mark between each term and its combining, which lets a schedule regroup them."""

    def add(number: Int, so_far: Values) -> Values:
        values = [*so_far, *term(number)]
        marked = list(front.op(TERM, values, [value.type for value in values], is_part=int(is_part)).results)
        return combine(marked[: len(so_far)], marked[len(so_far) :])

    return fold(0, terms, 1, initial, add)


@dataclass(frozen=True, eq=False)
class RowFold:
    """A reduction of the last dimension."""

    sources: Sequence[Node]
    initial: Sequence[Node]
    combine: Callable[[Values, Values], Values]


@dataclass(eq=False)
class Folded(Stored):
    """One result of such a reduction. A kernel over the same rows works it out again, and needs no buffer."""

    fold: RowFold = field(kw_only=True)
    number: int = field(kw_only=True)


def emit_row_kernel(outputs: Sequence[Node], extents: Sizes, shapes: Shapes) -> list[Value] | None:
    """Gives its buffers, or None if these nodes use no reduction of their own rows, or too much else."""
    whole = identity(extents)

    def folds_in(nodes: Sequence[Node]) -> list[tuple[Use, Folded]]:
        return [
            ((node, dims), node)
            for node, dims in in_order([(each, whole) for each in nodes])
            if isinstance(node, Folded)
            and shapes.normal(node.fold.sources[0].shape) == extents
            and all(loop == at or extents[at] == 1 for at, loop in enumerate(dims or ()))
        ]

    if not any(isinstance(leaf, Folded) for node in outputs for leaf, _ in leaves_of(node)):
        return None
    folds: dict[RowFold, None] = {}

    def gather(nodes: Sequence[Node], depth: int) -> None:
        for _, node in folds_in(nodes) if depth < _MOST_FOLDS else ():
            if node.fold not in folds:
                gather(node.fold.sources, depth + 1)
                folds[node.fold] = None

    gather(outputs, 0)
    read = [*outputs, *(node for each in folds for node in (*each.sources, *each.initial))]
    weight = sum(map(weight_of, {leaf for node in read for leaf, _ in leaves_of(node)}))
    if not 0 < len(folds) <= _MOST_FOLDS or 2 + len(extents) + len(outputs) + weight > MAX_ARGUMENTS:
        return None

    def build(_: Sequence[Value], counter: Callable[[int], Int]) -> Values:
        totals: dict[RowFold, Values] = {}
        row = [counter(loop) for loop in range(len(extents) - 1)]

        def elements(nodes: Sequence[Node], column: Int) -> Values:
            known = {use: totals[node.fold][node.number] for use, node in folds_in(nodes) if node.fold in totals}
            return evaluate([(node, whole) for node in nodes], known, [*row, column].__getitem__, extents, shapes)

        def total(of: RowFold) -> Values:
            initial = evaluate([(node, ()) for node in of.initial], {}, counter, (), shapes)
            return marked_fold(Int(extents[-1]), initial, lambda column: elements(of.sources, column), of.combine)

        for each in folds:
            totals[each] = total(each)
        return elements(outputs, counter(len(extents) - 1))

    return emit_nest([node.element for node in outputs], extents, [], build, NestKind.FUSED_ROWS)


@dataclass(frozen=True)
class StoredFold:
    """The buffers of a `RowFold`, which are not needed if every reader works it out for itself."""

    buffers: Sequence[Value]
    # Fills them, if that has been put off.
    emit: Callable[[], Sequence[Value]] | None = None

    @staticmethod
    def of(fold: RowFold, shape: Sizes, emit: Callable[[], Sequence[Value]]) -> "StoredFold":
        """Only static shapes mean the same later on."""
        if not all(map(is_static_throughout, (*fold.sources, *fold.initial))):
            return StoredFold(emit())
        types = [f"memref<{type_of(shape, node.element).body}>" for node in fold.sources]
        return StoredFold(list(front.op("farm.later", [], types).results), emit)

    def settle(self) -> None:
        """After all its readers have been emitted or dropped."""
        for user in [use.owner.operation for buffer in self.buffers for use in buffer.uses]:
            if user.name == "memref.dim" and not is_used(user.results[0]):
                user.erase()
        users = {use.owner.operation for buffer in self.buffers for use in buffer.uses}
        origin = defining_op(self.buffers[0])
        assert origin
        if self.emit and users:
            with front.at(origin), front.located(origin.location):
                filled = self.emit()
            replace(origin, filled)
        # A branch gives its buffers, and a kernel is the one user of its own.
        elif len(users) == (origin.name == "memref.alloc"):
            for op in users or [origin]:
                op.erase()
