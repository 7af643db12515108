"""Lowers `reduce_window`, which is pooling or a scan, and `select_and_scatter`, the gradient of max pooling."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.compiler.frontend.graph import host_flow
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Combine, Values, for_loop, if_else
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.reduction import ReductionSpec, reduce
from workers.compiler.frontend.ops.movement.slices import undilated
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.ops.reductions.reduce import reduction_operands
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis, window_axes, window_source
from workers.compiler.ir.integers import Bit, Index, Int, all_of, flatten, product, replaced, unflatten

# A scan up to this length stays one kernel, in which each element reduces all those before it.
_MAX_QUADRATIC_SCAN = 256


def reduce_window(op: TensorOp) -> list[Node]:
    """Emit a reduction over each result's window. A window that spells a long scan gets a parallel scan instead."""
    graph, (inputs, initial_nodes, reducer) = op.graph, reduction_operands(op)
    axes, elements = _reduce_window_axes(op, graph.sizes(inputs[0])), [node.element for node in inputs]
    sizes, window = [axis.count_positions() for axis in axes], [axis.window for axis in axes]
    sources = list(map(graph.rereadable, inputs))

    def initial() -> Values:
        return [graph.read(each) for each in initial_nodes]

    def flagged_term(index: Index, number: Int) -> Values:
        """Return whether a term lies on the operand, and then its values. Padding has the initial values."""
        is_inside, source = window_source(axes, index, unflatten(number, window))
        return [is_inside.value, *if_else(is_inside, elements, lambda: graph.read_all(sources, source), initial)]

    def directly() -> list[Node]:
        can_pad_with_initial = reducer.absorbs_initial or all(axis.is_always_inside for axis in axes)
        padded = ReductionSpec(
            elements=elements,
            sizes=sizes,
            length=product(window),
            term=lambda index, number: flagged_term(index, number)[1:],
            initial=lambda _: initial(),
            combine=reducer.combine,
            commutes=reducer.commutes,
        )
        if can_pad_with_initial:
            return reduce(graph, padded)
        flagged = replace(
            padded,
            elements=["i1", *elements],
            term=flagged_term,
            initial=lambda _: [Bit(True).value, *initial()],
            combine=_skipping_padding(reducer.combine),
        )
        return reduce(graph, flagged)[1:]

    spanned = [dim for dim, axis in enumerate(axes) if not axis.window.is_exactly(1)]
    if len(spanned) != 1:
        return directly()
    (dimension,) = spanned
    # Without padding in front, each window reaches from its own element to the end, so the scan runs backwards.
    is_scan, is_reversed = _is_long_scan(axes, dimension), axes[dimension].low.equals(0)

    def by_scan() -> list[Node]:
        return _scan(graph, sources, dimension, is_reversed, initial, reducer.combine)

    return host_flow.either(graph, is_scan, elements, sizes, by_scan, directly)


def _reduce_window_axes(op: TensorOp, sizes: Index) -> list[WindowAxis]:
    if op.has("window_dimensions") or not sizes:
        return window_axes(op, sizes, op.sizes("window_dimensions"))
    # For symbolic shapes, JAX passes the geometry in the last five operands.
    graph, padding = op.graph, op.operands[-1]
    window, strides, *dilations = map(graph.host_integers, op.operands[-5:-1])
    lows, highs = (
        [Int(graph.host_values.element(padding, (dim, side))) for dim in range(len(sizes))] for side in (0, 1)
    )
    are_positive = [each > 0 for group in (strides, *dilations) for each in group]
    graph.check("a window of shape %s has a stride or a dilation under 1", are_positive, window)
    return list(map(WindowAxis, sizes, window, strides, lows, highs, *dilations))


def _skipping_padding(combine: Combine) -> Combine:
    """Make a combiner leave padding out, as XLA does. A leading flag tells whether a side holds anything."""

    def combine_flagged(left: Values, right: Values) -> Values:
        has_left, has_right = Bit(left[0]), Bit(right[0])
        unless_right_is_empty = map(has_left.pick, combine(left[1:], right[1:]), right[1:])
        return [(has_left | has_right).value, *map(has_right.pick, unless_right_is_empty, left[1:])]

    return combine_flagged


def _is_long_scan(axes: Sequence[WindowAxis], dimension: int) -> Bit:
    """Recognize JAX's form of a scan: a window as long as its dimension, with padding on one side only."""
    axis = axes[dimension]
    is_dense = all_of(
        step.equals(1) for each in axes for step in (each.stride, each.base_dilation, each.window_dilation)
    )
    others_unpadded = all_of(side.equals(0) for each in axes if each is not axis for side in (each.low, each.high))
    spans = axis.window.equals(axis.size) & (axis.low + axis.high).equals(axis.size - 1)
    spans_long = spans & (axis.size > _MAX_QUADRATIC_SCAN)
    return is_dense & others_unpadded & spans_long & (axis.low.equals(0) | axis.high.equals(0))


def _scan(
    graph: GraphBuilder,
    nodes: Sequence[Node],
    dimension: int,
    is_reversed: Bit,
    initial: Callable[[], Values],
    combine: Combine,
) -> list[Node]:
    """Emit a Hillis-Steele scan: each launch doubles the number of elements that every total covers."""
    sizes, elements = graph.sizes(nodes[0]), [node.element for node in nodes]

    def double(distance: Int, state: Sequence[Node]) -> list[Node]:
        def elements_at(index: Index) -> Values:
            current = graph.read_all(state, index)
            partner = index[dimension] + is_reversed.select(distance, 0 - distance)

            def extended() -> Values:
                other = graph.read_all(state, replaced(index, dimension, partner))
                # The combiner may not commute, so the total of the lower coordinates goes on the left.
                return combine(list(map(is_reversed.pick, current, other)), list(map(is_reversed.pick, other, current)))

            return if_else(partner.is_within(sizes[dimension]), elements, extended, lambda: current)

        return graph.compute(elements, sizes, elements_at)

    totals = host_flow.counted_loop(
        graph, nodes, double, start=1, stop=sizes[dimension], advance=lambda distance: distance * 2
    )
    return graph.compute(elements, sizes, lambda index: combine(initial(), graph.read_all(totals, index)))


def select_and_scatter(op: TensorOp) -> list[Node]:
    """Emit two kernels, which need no atomics.

    In the first, each window records the offset that it selects. In the second, each element of the result visits the
    windows that cover it, and combines the source values of those that selected it.
    """
    graph, select, scatter = op.graph, op.scalar_function(0), op.scalar_function(1)
    node, element = graph.rereadable(op.operands[0]), op.argument_elements(1)[0]
    source, initial = (graph.fusible(graph.converted(op.operands[n], op.elements[n], element)) for n in (1, 2))
    sizes, counts, window = graph.sizes(node), graph.sizes(source), op.sizes("window_dimensions")
    # This op has no dilations, and an attribute that does not exist gives the default of 1.
    axes = window_axes(op, sizes, window, base_dilations="", window_dilations="")
    for axis, count in zip(axes, counts, strict=True):
        graph.require_equal(axis.count_positions(), count)
    graph.check(f"{op.name}: a source of shape %s does not have one element for each window of %s", [], counts, sizes)

    def selected_offset(position: Index) -> Values:
        # The loop carries the best offset so far, or -1, and the element there.
        def consider(number: Int, best: Values) -> Values:
            is_inside, index = window_source(axes, position, unflatten(number, window))

            def compared() -> Values:
                value = graph.read(node, index)
                stays = (Int(best[0]) >= 0) & Bit(select(best[1], value)[0])
                return list(map(stays.pick, best, [number.value, value]))

            return if_else(is_inside, ["index", node.element], compared, lambda: best)

        return for_loop(0, product(window), 1, [Int(-1).value, graph.constant(0, op.elements[0])], consider)[:1]

    (choices,) = graph.compute(["index"], counts, selected_offset)

    def gathered(index: Index) -> Values:
        def visit(step: Int, total: Values) -> Values:
            # Falling offsets are rising window positions, which is the order in which XLA scatters.
            offsets = unflatten(product(window) - 1 - step, window)
            by_dimension = [
                undilated(coordinate + axis.low - offset, count, axis.stride)
                for coordinate, axis, offset, count in zip(index, axes, offsets, counts, strict=True)
            ]
            position = [coordinate for _, coordinate in by_dimension]

            def if_selected() -> Values:
                is_selected = Int(graph.read(choices, position)).equals(flatten(offsets, window))
                return [is_selected.pick(scatter(total[0], graph.read(source, position))[0], total[0])]

            return if_else(all_of(exists for exists, _ in by_dimension), [source.element], if_selected, lambda: total)

        return for_loop(0, product(window), 1, [graph.read(initial)], visit)

    return graph.compute([source.element], sizes, gathered)
