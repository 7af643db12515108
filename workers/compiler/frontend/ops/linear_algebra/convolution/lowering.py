"""Lowers `convolution`, usually to an implicit matmul: the image's windows are its rows, read where they lie.

    for group, (sample, position), output:
        out[...] = sum(image[sample, feature, position * stride + offset] * filter[output, feature, offset]
                       for (offset, feature) in K)

For a CPU the image is padded beforehand, so that the matmul has no branches. `windows.py` has a GPU's way. The result
has its features last in memory, whatever layout the op names: see `graph/layouts.py`. Three kinds of convolution go
another way:

    transposed  A matmul multiplies each pixel by every tap, and a second kernel adds up the products that land on each
                result. No hole of the dilated image is ever multiplied. A GPU prefers `phases.py`.
    depthwise   No matmul fits. Each result is a direct sum, with the features along the lanes.
    tiny        Each result is a direct sum, in one kernel that skips the padding by a branch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import Order, in_order, inverse_of, laid_out, natural_order
from workers.compiler.frontend.graph.nodes import Node, Splat
from workers.compiler.frontend.ops.linear_algebra import packing
from workers.compiler.frontend.ops.linear_algebra.contraction import MIN_TILED_WORK, full_precision
from workers.compiler.frontend.ops.linear_algebra.convolution import alignment, phases, windows
from workers.compiler.frontend.ops.linear_algebra.convolution.description import FEATURE, SAMPLE, Convolution, count
from workers.compiler.frontend.ops.linear_algebra.matmul import (
    TILED_ELEMENTS,
    Coordinates,
    Factor,
    Loops,
    matmul,
    rereadable,
)
from workers.compiler.frontend.ops.linear_algebra.operand_types import allowed_rounding
from workers.compiler.frontend.ops.linear_algebra.sums import multiply, summed
from workers.compiler.frontend.ops.movement.slices import padded
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis, window_axes, window_source
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Index, Int, all_of, product, unflatten

# Groups with fewer outputs than this would leave most of a matmul's lanes idle.
_MIN_GROUP_OUTPUTS = 4
# With dynamic sizes, a larger window is taken for a gradient's, whose products would far outnumber its results.
_MAX_TRANSPOSED_TAPS = 1024


def convolution(op: TensorOp) -> list[Node]:
    graph, numbers = op.graph, op.dimension_numbers("Conv", "dimension_numbers")
    image_layout = (numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions)
    filter_layout = (
        numbers.kernel_output_feature_dimension,
        numbers.kernel_input_feature_dimension,
        *numbers.kernel_spatial_dimensions,
    )
    layout = (numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions)
    operands = [rereadable(graph, each) for each in op.operands[:2]]
    image, filter_ = map(in_order, [graph] * 2, operands, (image_layout, filter_layout))
    (samples, features, *spatial), (outputs, group_features, *window) = map(graph.sizes, (image, filter_))
    feature_groups, batch_groups = op.attribute("feature_group_count"), op.attribute("batch_group_count")
    suits = [
        features.equals(group_features * feature_groups),
        (outputs % (feature_groups * batch_groups)).equals(0),
        (samples % batch_groups).equals(0),
    ]
    graph.check(f"{op.name}: a kernel of shape %s does not suit %s", suits, *map(graph.sizes, reversed(operands)))
    # `dynamic_conv` has its padding as a third operand.
    entries = [(dim, side) for dim in range(len(spatial)) for side in (0, 1)] if op.operands[2:] else []
    padding = [Int(graph.host_values.element(op.operands[2], entry)) for entry in entries]
    axes = window_axes(op, spatial, window, padding, "lhs_dilation", "rhs_dilation")
    if not graph.settings.has_few_threads and (declared := op.results[0].sizes):
        axes = [_as_declared(op, axis, declared[dim]) for axis, dim in zip(axes, layout[2:], strict=True)]
    filter_ = _reversed(graph, filter_, op.integers("window_reversal", [0] * len(spatial)))

    accumulator, rounding, element = full_precision(op), allowed_rounding(op), op.results[0].element
    conv = Convolution(
        graph, image, filter_, op.elements[:2], accumulator, axes, feature_groups, batch_groups, rounding, element
    )
    algorithm = _algorithm_for(conv)
    result = in_order(graph, algorithm(conv), inverse_of(layout))
    is_converted = algorithm in (windows.implicit_matmul, phases.by_phases)
    return [result if is_converted else graph.converted(result, accumulator, element)]


def _as_declared(op: TensorOp, axis: WindowAxis, positions: int | None) -> WindowAxis:
    """Take a static size from the result's type. A filter's gradient has one even for images of dynamic size."""
    if positions is None or (computed := axis.count_positions()).is_known:
        return axis
    message = f"{op.name}: the window takes %s positions along an axis, but the result's type has {positions}"
    op.graph.check(message, [computed.equals(positions)], [computed])
    return replace(axis, positions=positions)


def _reversed(graph: GraphBuilder, filter_: Node, flips: Sequence[int]) -> Node:
    if not any(flips):
        return filter_
    sizes = graph.sizes(filter_)

    def source_index(index: Index) -> Index:
        return [size - 1 - at if flip else at for size, at, flip in zip(sizes, index, [0, 0, *flips], strict=True)]

    return graph.reindexed(filter_, sizes, source_index, is_static=all(each.is_known for each in sizes), is_affine=True)


def _algorithm_for(conv: Convolution) -> Callable[[Convolution], Node]:
    """Choose how to compute a convolution. Each algorithm gives the dimensions (sample, output, *positions).

    Its elements are the sums, except that a GPU's implicit matmuls convert them to the result's type themselves.
    """
    sizes, is_for_gpu = conv.sizes, not conv.graph.settings.has_few_threads
    if count(sizes.values()) < MIN_TILED_WORK or conv.accumulator not in TILED_ELEMENTS:
        return _direct
    has_few_outputs = count([sizes["output"]]) < _MIN_GROUP_OUTPUTS
    if conv.groups > 1 and has_few_outputs:
        return _depthwise
    if not all(axis.base_dilation.is_exactly(1) for axis in conv.axes):
        pixels = count(axis.size for axis in conv.axes)
        positions, taps = (count(sizes[label] for label in conv.labels(name)) for name in ("position", "offset"))
        if pixels < positions or (pixels == math.inf and taps <= _MAX_TRANSPOSED_TAPS):
            return phases.by_phases if is_for_gpu and phases.has_phases(conv) else _transposed
    if not is_for_gpu:
        return _implicit_matmul
    # A GPU's tile would be nearly all padding for a blur of one plane, say.
    return _direct if has_few_outputs and count([sizes["feature"]]) < _MIN_GROUP_OUTPUTS else windows.implicit_matmul


def _with_padding(conv: Convolution) -> Convolution:
    """Return the same convolution, with its padding and its holes made part of the image."""
    if all(axis.is_always_inside for axis in conv.axes):
        return conv
    graph, none = conv.graph, [Int(0)] * 2
    # Negative padding only moves the windows, so it stays with the axis.
    lows, highs = ([getattr(axis, side).at_least(0) for axis in conv.axes] for side in ("low", "high"))
    gaps = [axis.base_dilation - 1 for axis in conv.axes]
    zero = Splat(conv.image.element, (), "0.0" if "f" in conv.image.element else "0")
    image = padded(graph, graph.fusible(conv.image), zero, [*none, *lows], [*none, *highs], [*none, *gaps])
    axes = [
        replace(axis, size=size, low=axis.low - low, high=axis.high - high, base_dilation=Int(1), is_padded=True)
        for axis, size, low, high in zip(conv.axes, graph.sizes(image)[2:], lows, highs, strict=True)
    ]
    return replace(conv, image=image, axes=axes)


def _implicit_matmul(conv: Convolution) -> Node:
    """This is a CPU's, which reads a padded image."""
    graph, sizes = conv.graph, conv.sizes
    positions, offsets = conv.labels("position"), conv.labels("offset")
    conv = _with_padding(conv)

    def index_at(at: Coordinates) -> Index:
        spatial = window_source(conv.axes, [at[each] for each in positions], [at[each] for each in offsets])[1]
        return conv.pixel_index(sizes, at, spatial)

    # A CPU's microkernel stores its left operand anyway, in the type that it multiplies.
    image = conv.image if graph.settings.cpu else rereadable(graph, conv.image)
    lhs, rhs = Factor(image, conv.elements[0], ["sample", "feature", *offsets], index_at), conv.filter_factor(sizes)
    # M and K follow the image through memory, unless the filter will be read in every run, and so has more say in K.
    leader = lhs if packing.is_packed_once(graph, rhs.node) else rhs
    k = [leader.labels[dim] for dim in natural_order(graph, leader.node) if dim != 0]
    m = [["sample", None, *positions][dim] for dim in natural_order(graph, image) if dim != 1]
    loops = Loops(["group"], m, ["output"], k, sizes, paired="feature" if conv.groups == 1 else None)
    total = _with_groups_joined(graph, matmul(graph, lhs, rhs, loops, conv.accumulator, conv.rounding))
    return in_order(graph, total, tuple(map([*m, "output"].index, ["sample", "output", *positions])))


def _with_groups_joined(graph: GraphBuilder, node: Node) -> Node:
    """Turn the dimensions (group, ..., output in the group) into (..., output)."""
    groups, *middle, outputs = graph.sizes(node)
    if groups.is_exactly(1):
        return graph.viewed(node, [*middle, outputs])
    moved = in_order(graph, node, (*range(1, len(middle) + 1), 0, len(middle) + 1))
    return graph.viewed(moved, [*middle, groups * outputs])


def _transposed(conv: Convolution) -> Node:
    if not conv.graph.settings.has_few_threads:
        conv = alignment.with_features_last(conv)
    graph, sizes = conv.graph, conv.sizes
    pixels, offsets = conv.labels("pixel"), conv.labels("offset")
    sizes |= dict(zip(pixels, (axis.size for axis in conv.axes), strict=True))
    lhs = Factor(
        conv.image,
        conv.elements[0],
        ["sample", "feature", *pixels],
        lambda at: conv.pixel_index(sizes, at, [at[each] for each in pixels]),
    )
    paired = "feature" if conv.groups == 1 else None
    loops = Loops(["group"], ["sample", *pixels], [*offsets, "output"], ["feature"], sizes, paired)
    products = matmul(graph, lhs, conv.filter_factor(sizes), loops, conv.accumulator, conv.rounding)
    # Where the window is dense, only every `step`th tap can fall on a pixel.
    steps = [axis.base_dilation if axis.window_dilation.is_exactly(1) else Int(1) for axis in conv.axes]
    counts = [axis.window.divided_up(step) for axis, step in zip(conv.axes, steps, strict=True)]

    def term(index: Index, number: Int) -> Value:
        sample, *position, output = index
        taps = [
            _remainder(axis.low - at * axis.stride, step) + nth * step
            for axis, at, step, nth in zip(conv.axes, position, steps, unflatten(number, counts), strict=True)
        ]
        is_inside, pixel = window_source(conv.axes, position, taps)
        is_inside &= all_of(tap < axis.window for tap, axis in zip(taps, conv.axes, strict=True))
        group, output = unflatten(output, [sizes["group"], sizes["output"]])
        return conv.zero_unless(
            is_inside, conv.accumulator, lambda: graph.read(products, [group, sample, *pixel, *taps, output])
        )

    return _summed_with_outputs_last(conv, product(counts), term)


def _remainder(number: Int, step: Int) -> Int:
    """Return a remainder that is not negative, of a number that may be."""
    return Int(0) if step.is_exactly(1) else (number < 0).select((step - (0 - number) % step) % step, number % step)


def _depthwise(conv: Convolution) -> Node:
    """Store the dimension that the groups walk last, in both operands, so that the lanes read neighbours."""

    def with_last(node: Node, dimension: int) -> Node:
        order: Order = (*(dim for dim in natural_order(conv.graph, node) if dim != dimension), dimension)
        return in_order(conv.graph, laid_out(conv.graph, node, order), inverse_of(order))

    conv = replace(conv, image=with_last(conv.image, grouped := SAMPLE if conv.batch_groups > 1 else FEATURE))
    if not conv.graph.settings.has_few_threads and all(axis.size.known for axis in conv.axes):
        return _direct(replace(conv, filter=with_last(conv.filter, 0)), clamps=True)
    conv = _with_padding(conv)
    return _direct(replace(conv, image=with_last(conv.image, grouped), filter=with_last(conv.filter, 0)))


def _direct(conv: Convolution, *, clamps: bool = False) -> Node:
    """With `clamps`, a term in the padding reads some pixel and drops it, which needs no branch. One must exist."""
    graph, sizes, offsets = conv.graph, conv.sizes, conv.labels("offset")
    filter_, k = conv.filter_factor(sizes), ["feature", *offsets] if conv.batch_groups > 1 else [*offsets, "feature"]

    def term(index: Index, number: Int) -> Value:
        sample, *position, output = index
        at = dict(zip(k, unflatten(number, [sizes[label] for label in k]), strict=True))
        at["group"], at["output"] = unflatten(output, [sizes["group"], sizes["output"]])
        at["sample"] = sample
        is_inside, source = window_source(conv.axes, position, [at[each] for each in offsets])

        def multiplied(source: Index, is_kept: Bit) -> Value:
            pixel, weight = graph.read(conv.image, conv.pixel_index(sizes, at, source)), filter_.read(graph, at)
            if not is_kept.is_known:
                pixel = is_kept.pick(pixel, graph.constant(0, conv.elements[0]))
            factors = map(graph.convert, (pixel, weight), conv.elements, [conv.accumulator] * 2)
            return multiply(graph, conv.accumulator, *factors)

        if clamps:
            return multiplied([is_inside.select(each, 0) for each in source], is_inside)
        return conv.zero_unless(is_inside, conv.accumulator, lambda: multiplied(source, Bit(True)))

    return _summed_with_outputs_last(conv, product(sizes[label] for label in k), term)


def _summed_with_outputs_last(conv: Convolution, length: Int, term: Callable[[Index, Int], Value]) -> Node:
    sizes, rank = conv.sizes, len(conv.axes)
    extents = [sizes["sample"], *(sizes[each] for each in conv.labels("position")), conv.graph.sizes(conv.filter)[0]]
    total = summed(conv.graph, conv.accumulator, extents, length, term)
    return in_order(conv.graph, total, (0, rank + 1, *range(1, rank + 1)))
