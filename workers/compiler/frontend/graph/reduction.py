"""Reductions, which dots, convolutions, windows and Fourier sums share.

Each becomes a kernel with one marked loop, which the back end shares among lanes. This module decides only what the
host program must know: whether a long reduction is first split into parts.

Lanes take terms in turn, which reorders them. So where the reducer may not commute, one lane takes a whole run of
neighbouring terms, and a long reduction becomes a tree of such runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.flow import Values, fold
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.settings import Splitting
from workers.compiler.frontend.graph.shapes import type_of
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.fusion.row_reductions import marked_fold
from workers.compiler.ir.integers import Bit, Index, Int, product
from workers.compiler.ir.marks import NestKind

# Each level of a tree of runs is a kernel to compile, and two leave a 16,384th of the terms or fewer.
_LEVELS_IN_ORDER = 2
# So few terms are not even regrouped, which gives XLA's result for a short reducer that is not associative.
_SHORT_IN_ORDER = 256


@dataclass(frozen=True)
class Reduction:
    elements: Sequence[str]
    # Of the result.
    sizes: Index
    terms: Int
    # The values for a result's index and a term's number.
    term: Callable[[Index, Int], Values]
    initial: Callable[[Index], Values]
    combine: Callable[[Values, Values], Values]
    # Only then may the terms be reordered.
    commutes: bool
    # Neighbouring terms are neighbours in memory, so a team reads them together.
    is_along_rows: bool = False
    # Such a body may not even be associative, so one thread takes all the terms in order.
    is_sequential: bool = False
    # Neighbouring results read neighbours, and each element once, so memory bounds it.
    is_down_columns: bool = False
    # Its results are a batch, rows and columns, and each term is marked as the product of a row's and a column's.
    is_product: bool = False


def reduce(t: Tensors, reduction: Reduction) -> list[Node]:
    if reduction.is_product:
        return _whole(t, reduction)
    if not t.settings.fuse_fill:
        filled = t.compute(reduction.elements, reduction.sizes, reduction.initial)
        reduction = replace(reduction, initial=lambda index: t.read_all(filled, index))
    if reduction.commutes:
        return _tree(t, reduction, levels=1)
    is_sequential = Bit(reduction.is_sequential) | (reduction.terms <= _SHORT_IN_ORDER)
    return _either(
        t, is_sequential, reduction, lambda: _sequential(t, reduction), lambda: _tree(t, reduction, _LEVELS_IN_ORDER)
    )


def _either(t: Tensors, condition: Bit, reduction: Reduction, *ways: Callable[[], list[Node]]) -> list[Node]:
    types = [type_of(t.shape(reduction.sizes), element) for element in reduction.elements]
    return host_flow.with_sizes(t, host_flow.branch(t, condition, types, *ways), reduction.sizes)


def _splitting(t: Tensors, reduction: Reduction) -> Splitting:
    if not reduction.commutes:
        return t.settings.in_order
    return t.settings.columns if reduction.is_down_columns else t.settings.rows


def is_split(t: Tensors, reduction: Reduction) -> Bit:
    rule, results = _splitting(t, reduction), product(reduction.sizes)
    is_long = (results < rule.results) & (reduction.terms > rule.terms)
    return is_long & (results * reduction.terms > rule.elements) if rule.elements else is_long


def _sequential(t: Tensors, reduction: Reduction) -> list[Node]:
    def at(index: Index) -> Values:
        def add(number: Int, so_far: Values) -> Values:
            return reduction.combine(so_far, reduction.term(index, number))

        return fold(0, reduction.terms, 1, reduction.initial(index), add)

    return t.compute(reduction.elements, reduction.sizes, at)


def _tree(t: Tensors, reduction: Reduction, levels: int) -> list[Node]:
    """Cut a long reduction into parts, up to `levels` times."""
    if not levels:
        return _whole(t, reduction)
    return _either(
        t,
        is_split(t, reduction),
        reduction,
        lambda: _tree(t, _parts_of(t, reduction), levels - 1),
        lambda: _whole(t, reduction),
    )


def _whole(t: Tensors, reduction: Reduction) -> list[Node]:
    def at(index: Index) -> Values:
        initial = reduction.initial(index)
        return marked_fold(reduction.terms, initial, lambda number: reduction.term(index, number), reduction.combine)

    return t.compute(reduction.elements, reduction.sizes, at, _kind_of(reduction))


def _parts_of(t: Tensors, whole: Reduction) -> Reduction:
    """Reduce each run of neighbouring terms, and give what is left to do. The initial value counts once, in that."""
    is_down, length = whole.is_down_columns, _splitting(t, whole).part
    count = whole.terms.divided_up(length)

    # Lanes run along the last loop in this form, and parts of unequal lengths cannot share a vector.
    unit = [] if whole.commutes else [Int(1)]

    def placed(index: Index, part: Int, *unit: Int) -> Index:
        return [part, *index] if is_down else [*index, part, *unit]

    def part(place: Index) -> Values:
        rank = len(whole.sizes)
        index, start = (place[1:], place[0] * length) if is_down else (place[:rank], place[rank] * length)
        terms = Int(length) if (whole.terms % length).is_exactly(0) else (whole.terms - start).at_most(length)
        unused = whole.initial(index)
        return marked_fold(terms, unused, lambda number: whole.term(index, start + number), whole.combine, is_part=True)

    kind = NestKind.ORDERED if not whole.commutes else NestKind.COLUMNS if is_down else NestKind.ROWS
    parts = t.compute(whole.elements, placed(whole.sizes, count, *unit), part, kind)
    rest = replace(
        whole, terms=count, term=lambda at, number: t.read_all(parts, placed(at, number, *[Int(0)] * len(unit)))
    )
    return replace(rest, is_along_rows=not is_down)


def _kind_of(reduction: Reduction) -> NestKind:
    if reduction.is_product:
        return NestKind.MATMUL
    if not reduction.commutes:
        return NestKind.ORDERED
    if reduction.is_along_rows:
        return NestKind.ROWS
    return NestKind.COLUMNS if reduction.is_down_columns else NestKind.STRIDED
