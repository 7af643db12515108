"""Emits the kernels of a reduction, for reduces, dots, convolutions, pooling and Fourier transforms.

A `ReductionSpec` goes in, and usually one kernel comes out, with a marked loop that a schedule shares among lanes:

    for each result index:  out[index] = reduce(initial(index), term(index, k) for k in range(length))

A long reduction with few results would leave most of a device idle, so it is split. A first kernel reduces parts of
adjacent terms, and a second one reduces the parts. With dynamic sizes, the host program chooses at run time.
`settings.py` has the thresholds. A `MATMUL` is never split.

Lanes take interleaved terms, which reorders them. So where the combiner may not commute, one lane takes a whole part,
and a long reduction becomes a tree of parts. A short one is a plain loop inside a map.

A row reduction that fuses into its readers is emitted by `fusion/row_reductions.py` instead.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Combine, Values, for_loop
from workers.compiler.frontend.graph.loop_nest import reduction_loop
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.settings import Splitting
from workers.compiler.ir.integers import Bit, Index, Int, product
from workers.compiler.ir.marks import NestKind

# Each level of an ordered tree is another kernel to compile, and two levels leave a 16,384th of the terms or fewer.
_ORDERED_LEVELS = 2
# Up to this many terms are not even regrouped, so that a short reducer that is not associative gives XLA's result.
_MAX_SEQUENTIAL_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class ReductionSpec:
    """One or more tensors of one shape, each of whose elements combines `length` terms with an initial value."""

    # The signless element types and the sizes of the results.
    elements: Sequence[str]
    sizes: Index
    length: Int
    # Emits the values of one term, given a result's index and the term's number.
    term: Callable[[Index, Int], Values]
    initial: Callable[[Index], Values]
    combine: Combine
    # The terms may be reordered only if the combiner commutes.
    commutes: bool
    # True if the combiner may not even be associative, so that one thread must take all the terms in order.
    is_sequential: bool = False
    # How the terms lie in memory: `ROWS`, `COLUMNS`, `STRIDED` or `MATMUL`.
    kind: NestKind = NestKind.STRIDED


def reduce(graph: GraphBuilder, reduction: ReductionSpec) -> list[Node]:
    """Emit a reduction's kernels now, and return its results."""
    if reduction.kind is NestKind.MATMUL:
        return _unsplit(graph, reduction)
    if not graph.settings.fuse_fill:
        filled = graph.compute(reduction.elements, reduction.sizes, reduction.initial)
        reduction = replace(reduction, initial=lambda index: graph.read_all(filled, index))
    if reduction.commutes:
        return _tree(graph, reduction, levels=1)
    return host_flow.either(
        graph,
        Bit(reduction.is_sequential) | (reduction.length <= _MAX_SEQUENTIAL_LENGTH),
        reduction.elements,
        reduction.sizes,
        lambda: _sequential(graph, reduction),
        lambda: _tree(graph, reduction, _ORDERED_LEVELS),
    )


def is_split(graph: GraphBuilder, reduction: ReductionSpec) -> Bit:
    """Return the condition under which a reduction is first split into parts."""
    rule, results = _splitting(graph, reduction), product(reduction.sizes)
    is_long = (results < rule.results_below) & (reduction.length > rule.length_above)
    return is_long & (results * reduction.length > rule.elements_above) if rule.elements_above else is_long


def _splitting(graph: GraphBuilder, reduction: ReductionSpec) -> Splitting:
    if not reduction.commutes:
        return graph.settings.ordered
    return graph.settings.columns if reduction.kind is NestKind.COLUMNS else graph.settings.rows


def _sequential(graph: GraphBuilder, reduction: ReductionSpec) -> list[Node]:
    """Emit a map with an unmarked loop in its body, which no schedule will regroup."""

    def elements_at(index: Index) -> Values:
        def step(number: Int, totals: Values) -> Values:
            return reduction.combine(totals, reduction.term(index, number))

        return for_loop(0, reduction.length, 1, reduction.initial(index), step)

    return graph.compute(reduction.elements, reduction.sizes, elements_at)


def _tree(graph: GraphBuilder, reduction: ReductionSpec, levels: int) -> list[Node]:
    """Split a reduction for as long as it is worth splitting, up to `levels` times."""
    if not levels:
        return _unsplit(graph, reduction)
    return host_flow.either(
        graph,
        is_split(graph, reduction),
        reduction.elements,
        reduction.sizes,
        lambda: _tree(graph, _reduce_parts(graph, reduction), levels - 1),
        lambda: _unsplit(graph, reduction),
    )


def _unsplit(graph: GraphBuilder, reduction: ReductionSpec) -> list[Node]:
    def elements_at(index: Index) -> Values:
        term = functools.partial(reduction.term, index)
        return reduction_loop(reduction.length, reduction.initial(index), term, reduction.combine)

    kind = reduction.kind if reduction.commutes else NestKind.ORDERED
    return graph.compute(reduction.elements, reduction.sizes, elements_at, kind)


def _reduce_parts(graph: GraphBuilder, whole: ReductionSpec) -> ReductionSpec:
    """Emit the kernel that reduces each part, and return the reduction over the parts, which has the initial value."""
    is_columns, part_length = whole.kind is NestKind.COLUMNS, _splitting(graph, whole).part_length
    part_count, rank = whole.length.divided_up(part_length), len(whole.sizes)
    # An ordered kernel's lanes run along its last loop, and parts of unequal lengths cannot share a vector. So the
    # parts get a last dimension of size 1 behind their own.
    unit_dimensions = 0 if whole.commutes else 1

    def with_part(index: Index, part: Int, unit_entry: int) -> Index:
        """Extend a result's sizes or index to those of the parts. `unit_entry` is that of the dimension of size 1."""
        return [part, *index] if is_columns else [*index, part, *[Int(unit_entry)] * unit_dimensions]

    def reduce_part(loops: Index) -> Values:
        index, part = (loops[1:], loops[0]) if is_columns else (loops[:rank], loops[rank])
        start = part * part_length
        are_parts_equal = (whole.length % part_length).is_exactly(0)
        length = Int(part_length) if are_parts_equal else (whole.length - start).at_most(part_length)
        return reduction_loop(
            length, whole.initial(index), lambda number: whole.term(index, start + number), whole.combine, is_part=True
        )

    kind = NestKind.COLUMNS if is_columns else NestKind.ROWS
    sizes = with_part(whole.sizes, part_count, unit_entry=1)
    parts = graph.compute(whole.elements, sizes, reduce_part, kind if whole.commutes else NestKind.ORDERED)

    def term(index: Index, number: Int) -> Values:
        return graph.read_all(parts, with_part(index, number, unit_entry=0))

    return replace(whole, length=part_count, term=term, kind=kind)
