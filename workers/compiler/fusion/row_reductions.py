"""Fuses reductions over rows into the kernel that uses their totals along the same rows, as softmax and layer norm do.

    for row, column:                                    # One nest, of kind FUSED_ROWS.
        top = max(x[row, k] for k in columns)           # These loops do not depend on `column`,
        total = sum(exp(x[row, k] - top) for k in ...)  # so a schedule runs them once for each row.
        out[row, column] = exp(x[row, column] - top) / total

Whether every reader will fuse a reduction is known only at the end of the program. So its results start out as buffers
that any kernel may read, and the kernel that fills them is left out if none does.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.buffers import memref_type
from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.fuser import RowReductionSpec
from workers.compiler.frontend.graph.loop_nest import emit_nest, reduction_loop
from workers.compiler.frontend.graph.nodes import (
    Dims,
    Node,
    Stored,
    Use,
    identity,
    is_static_throughout,
    leaves_of,
    weight_of,
)
from workers.compiler.frontend.graph.origins import note_origin
from workers.compiler.frontend.graph.reading import evaluate, post_order
from workers.compiler.frontend.graph.shapes import Shapes, Sizes
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value, is_used, producer_of, replace
from workers.compiler.ir.integers import Int
from workers.compiler.ir.marks import MAX_ARGUMENTS, OWN_ELEMENT, NestKind

# Each fused reduction has its own copy of all the ops that lead up to it.
_MAX_REDUCTIONS = 4


@dataclass(eq=False, kw_only=True)
class RowTotal(Stored):
    """A result of a row reduction. A kernel over the same rows may recompute it, and any other reads its buffer."""

    reduction: RowReductionSpec
    # Which of the reduction's results this is.
    number: int


def emit_fused_rows(outputs: Sequence[Node], extents: Sizes, shapes: Shapes) -> list[Value] | None:
    """Emit one kernel for `outputs` and the reductions of their rows, and return its buffers.

    Return None, with nothing emitted, if they use no such reduction or if the kernel would be too large.
    """
    if not any(isinstance(leaf, RowTotal) for node in outputs for leaf, _ in leaves_of(node)):
        return None
    unmoved = identity(extents)

    def stays_put(dims: Dims) -> bool:
        return all(loop == dim or extents[dim] == 1 for dim, loop in enumerate(dims or ()))

    def totals_in(nodes: Sequence[Node]) -> list[tuple[RowTotal, Dims]]:
        """List the totals that reduce a tensor of this kernel's shape, and are broadcast back along the same rows."""
        return [
            (node, dims)
            for node, dims in post_order([(each, unmoved) for each in nodes])
            if isinstance(node, RowTotal)
            and shapes.canonical(node.reduction.sources[0].shape) == extents
            and stays_put(dims)
        ]

    # Each reduction comes after those that its sources use.
    reductions: dict[RowReductionSpec, None] = {}

    def collect(nodes: Sequence[Node], depth: int) -> None:
        for total, _ in totals_in(nodes) if depth < _MAX_REDUCTIONS else ():
            if total.reduction not in reductions:
                collect(total.reduction.sources, depth + 1)
                reductions[total.reduction] = None

    collect(outputs, 0)
    computed = [*outputs, *(node for each in reductions for node in (*each.sources, *each.initial))]
    weight = sum(map(weight_of, {leaf for node in computed for leaf, _ in leaves_of(node)}))
    # Besides what its leaves weigh, the kernel takes an element count, its extents and its outputs. One is to spare.
    argument_count = 2 + len(extents) + len(outputs) + weight
    if not 0 < len(reductions) <= _MAX_REDUCTIONS or argument_count > MAX_ARGUMENTS:
        return None

    def body(_: Values, counter: Callable[[int], Int]) -> Values:
        totals: dict[RowReductionSpec, Values] = {}
        row = [counter(loop) for loop in range(len(extents) - 1)]

        def elements(nodes: Sequence[Node], column: Int) -> Values:
            known: dict[Use, Value] = {
                (total, dims): totals[total.reduction][total.number]
                for total, dims in totals_in(nodes)
                if total.reduction in totals
            }
            for total, _ in known:
                note_origin(total.origin)
            results = evaluate([(node, unmoved) for node in nodes], known, [*row, column].__getitem__, extents, shapes)
            for (node, dims), value in known.items():
                if type(node) is Stored and shapes.canonical(node.shape) == extents and stays_put(dims):
                    producer_of(value).attributes[OWN_ELEMENT] = front.attribute("unit")
            return results

        for reduction in reductions:
            initial = evaluate([(node, ()) for node in reduction.initial], {}, counter, (), shapes)
            term = functools.partial(elements, reduction.sources)
            totals[reduction] = reduction_loop(Int(extents[-1]), initial, term, reduction.combine)
        return elements(outputs, counter(len(extents) - 1))

    return emit_nest([node.element for node in outputs], extents, [], body, NestKind.FUSED_ROWS)


@dataclass(frozen=True)
class RowBuffers:
    """The buffers of a row reduction, which are needed only if some reader does not fuse it."""

    buffers: Sequence[Value]
    # Emits the reduction, if that was put off. Until then, the buffers are the results of a placeholder op.
    emit: Callable[[], Sequence[Value]] | None = None

    @staticmethod
    def of(reduction: RowReductionSpec, sizes: Sizes, emit: Callable[[], Sequence[Value]]) -> "RowBuffers":
        """Put off emitting a reduction if its shapes are static, and otherwise emit it now.

        Later checks may equate a dynamic size with a value that does not exist yet at this point of the host program.
        """
        if not all(map(is_static_throughout, (*reduction.sources, *reduction.initial))):
            return RowBuffers(emit())
        types = [memref_type(sizes, node.element) for node in reduction.sources]
        return RowBuffers(list(front.op("farm.later", [], types).results), emit)

    def resolve(self) -> None:
        """Make sure that the reduction is in the program if something reads its buffers, and is not otherwise."""
        # Unpacking a host branch's results asks for their sizes, which must not count as reading them.
        for user in [use.owner.operation for buffer in self.buffers for use in buffer.uses]:
            if user.name == "memref.dim" and not is_used(user.results[0]):
                user.erase()
        users = {use.owner.operation for buffer in self.buffers for use in buffer.uses}
        origin = producer_of(self.buffers[0])
        # An allocation has the kernel that fills it as a user. A placeholder or a host branch has only readers.
        writer_count = 1 if origin.name == "memref.alloc" else 0
        if self.emit and users:
            with front.at(origin), front.located(origin.location):
                filled = self.emit()
            replace(origin, filled)
        elif len(users) == writer_count:
            # Nothing reads the buffers, so this erases the kernel, or else the placeholder or the branch.
            for op in users or [origin]:
                op.erase()
