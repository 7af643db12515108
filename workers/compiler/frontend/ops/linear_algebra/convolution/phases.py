"""Restates a transposed convolution, for a GPU, as an ordinary one of the image without its holes.

If the pixels lie `step` apart, a result meets only every `step`th tap. Which taps those are is its *phase*, which
repeats along the axis. So each phase has a small filter of its own, and their results are interleaved:

    sums[phase, q] = sum(image[q + j - low] * filter[first_tap(phase) + j * step] for j in range(ceil(window / step)))
    out[q * step + phase - shift] = sums[phase, q]

The phases are more outputs of one matmul. If some of them have fewer taps, they are its batches instead, so that a
missing tap reads no pixel. That pixel might be infinite, and a weight of 0 would then give NaN.
"""

from dataclasses import replace

from workers.compiler.frontend.graph.layouts import in_order
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.linear_algebra.convolution import windows
from workers.compiler.frontend.ops.linear_algebra.convolution.description import FEATURE, Convolution, Phases, count
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Index, Int, flatten, product, unflatten

# The phases' filters may together be this many times as large as the original, which allows a window of 3 with a step
# of 2 along three axes.
_MAX_GROWTH = 2.5


def has_phases(conv: Convolution) -> bool:
    """Return whether `by_phases` takes a transposed convolution."""
    for axis in conv.axes:
        is_dense = axis.stride.is_exactly(1) and axis.window_dilation.is_exactly(1) and axis.low.is_known
        if not axis.window.is_known or not (is_dense or axis.base_dilation.is_exactly(1)):
            return False
    taps = count(axis.window.divided_up(axis.base_dilation) * axis.base_dilation for axis in conv.axes)
    growth = taps / count(axis.window for axis in conv.axes)
    return growth == 1 or (growth <= _MAX_GROWTH and conv.groups == 1)


def by_phases(original: Convolution) -> Node:
    """Return the result in its own type, with the dimensions (sample, output, *positions)."""
    graph, sizes = original.graph, original.sizes
    positions, steps = [sizes[each] for each in original.labels("position")], [a.base_dilation for a in original.axes]
    phases, axes = Phases(steps, [axis.window for axis in original.axes]), list(map(_without_holes, original.axes))
    outputs = [sizes["group"], *steps, sizes["output"]]

    def weight_at(index: Index) -> Value:
        group, *phase, output = unflatten(index[0], outputs)
        exists, taps = phases.taps(phase, index[2:])
        source = [group * sizes["output"] + output, index[FEATURE], *taps]
        return original.zero_unless(exists, original.elements[1], lambda: graph.read(original.filter, source))

    filter_sizes = [product(outputs), sizes["feature"], *(axis.window for axis in axes)]
    filter_ = graph.indexed(original.filter.element, filter_sizes, [original.filter], weight_at)
    conv = replace(original, filter=filter_, axes=axes, phases=None if phases.are_equal else phases)
    narrow = windows.stored_results(conv, windows.sums(conv, FEATURE))

    def source_index(index: Index) -> Index:
        sample, *position, output = index
        shifted = [at + _shift(axis) for at, axis in zip(position, original.axes, strict=True)]
        within = [at // step for at, step in zip(shifted, steps, strict=True)]
        phase = flatten([at % step for at, step in zip(shifted, steps, strict=True)], steps)
        if conv.phases:
            return [phase, sample, *within, output]
        group, output = unflatten(output, [sizes["group"], sizes["output"]])
        return [group, sample, *within, phase * sizes["output"] + output]

    result = graph.reindexed(narrow, [sizes["sample"], *positions, graph.sizes(original.filter)[0]], source_index)
    return in_order(graph, result, (0, len(axes) + 1, *range(1, len(axes) + 1)))


def _shift(axis: WindowAxis) -> Int:
    """Return the phase of the first result."""
    return axis.base_dilation - 1 - axis.low % axis.base_dilation


def _without_holes(axis: WindowAxis) -> WindowAxis:
    if (step := axis.base_dilation).is_exactly(1):
        return axis
    # The padding is known, so this rounds a negative one down as well.
    window, low = axis.window.divided_up(step), axis.low // step
    high = (axis.count_positions() + _shift(axis)).divided_up(step) + window - 1 - axis.size - low
    return replace(axis, window=window, low=low, high=high, base_dilation=Int(1), positions=None)
