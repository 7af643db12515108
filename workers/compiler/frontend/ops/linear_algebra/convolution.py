"""Lowers `convolution`, usually to an implicit matmul: the image's windows are its rows, read where they lie.

    for group, (sample, position), output:
        out[...] = sum(image[sample, feature, position * stride + offset] * filter[output, feature, offset]
                       for (offset, feature) in K)

The image is padded beforehand, so that the matmul has no branches. The result has its features last in memory, whatever
layout the op names: see `graph/layouts.py`. Three kinds of convolution go another way:

    transposed  A matmul multiplies each pixel by every tap, and a second kernel adds up the products that land on each
                result. No hole of the dilated image is ever multiplied.
    depthwise   No matmul fits. Each result is a direct sum, with the features along the lanes.
    tiny        Each result is a direct sum, in one kernel that skips the padding by a branch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import Values, if_else
from workers.compiler.frontend.graph.layouts import Order, in_order, inverse_of, laid_out, natural_order
from workers.compiler.frontend.graph.nodes import Node, Splat
from workers.compiler.frontend.ops.linear_algebra import packing
from workers.compiler.frontend.ops.linear_algebra.contraction import MIN_TILED_WORK, full_precision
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
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, all_of, product, unflatten

# Groups with fewer outputs than this would leave most of a matmul's lanes idle.
_MIN_GROUP_OUTPUTS = 4
# With dynamic sizes, a larger window is taken for a gradient's, whose products would far outnumber its results.
_MAX_TRANSPOSED_TAPS = 1024


@dataclass(frozen=True)
class _Convolution:
    """The image's dimensions are (sample, feature, *spatial), and the filter's are (output, feature, *offsets)."""

    graph: GraphBuilder
    image: Node
    filter: Node
    # These are the source's types of the image and of the filter, and the type of the sums.
    elements: Sequence[str]
    accumulator: str
    axes: Sequence[WindowAxis]
    # The group of an output chooses a range of the features or of the samples. At most one of these exceeds 1.
    feature_groups: int
    batch_groups: int
    # The type to which a GPU may round f32 operands, if any.
    rounding: str | None

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    @property
    def sizes(self) -> dict[Hashable, Int]:
        """The size of each label. `sample`, `feature` and `output` count within one group."""
        (samples, *_), (outputs, features, *_) = map(self.graph.sizes, (self.image, self.filter))
        sizes: dict[Hashable, Int] = {"sample": samples // self.batch_groups, "feature": features}
        sizes |= {"group": Int(self.groups), "output": outputs // self.groups}
        for dim, axis in enumerate(self.axes):
            sizes |= {("position", dim): axis.count_positions(), ("offset", dim): axis.window}
        return sizes

    def labels(self, name: str) -> list[Hashable]:
        return [(name, dim) for dim in range(len(self.axes))]

    def pixel_index(self, sizes: Coordinates, at: Coordinates, spatial: Index) -> Index:
        # Multiplying by a false comparison drops the offset of the kind of group that is not in use.
        sample = at["sample"] + at["group"] * (sizes["sample"] * (self.batch_groups > 1))
        return [sample, at["feature"] + at["group"] * (sizes["feature"] * (self.feature_groups > 1)), *spatial]

    def filter_factor(self, sizes: Coordinates) -> Factor:
        offsets = self.labels("offset")

        def index_at(at: Coordinates) -> Index:
            return [at["output"] + at["group"] * sizes["output"], at["feature"], *(at[each] for each in offsets)]

        return Factor(self.filter, self.elements[1], ["output", "feature", *offsets], index_at)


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
    filter_ = _reversed(graph, filter_, op.integers("window_reversal", [0] * len(spatial)))

    accumulator = full_precision(op)
    conv = _Convolution(
        graph, image, filter_, op.elements[:2], accumulator, axes, feature_groups, batch_groups, allowed_rounding(op)
    )
    result = in_order(graph, _algorithm_for(conv)(conv), inverse_of(layout))
    return [graph.converted(result, accumulator, op.results[0].element)]


def _reversed(graph: GraphBuilder, filter_: Node, flips: Sequence[int]) -> Node:
    if not any(flips):
        return filter_
    sizes = graph.sizes(filter_)

    def source_index(index: Index) -> Index:
        return [size - 1 - at if flip else at for size, at, flip in zip(sizes, index, [0, 0, *flips], strict=True)]

    return graph.reindexed(filter_, sizes, source_index, is_static=all(each.is_known for each in sizes), is_affine=True)


def _algorithm_for(conv: _Convolution) -> Callable[[_Convolution], Node]:
    """Choose how to compute a convolution. Each algorithm gives the dimensions (sample, output, *positions)."""
    sizes = {label: size.known for label, size in conv.sizes.items()}

    def count(known: Sequence[int | None]) -> float:
        """A dynamic size is taken to be large."""
        return 0 if 0 in known else math.prod(math.inf if size is None else size for size in known)

    if count(list(sizes.values())) < MIN_TILED_WORK or conv.accumulator not in TILED_ELEMENTS:
        return _direct
    if conv.groups > 1 and count([sizes["output"]]) < _MIN_GROUP_OUTPUTS:
        return _depthwise
    if not all(axis.base_dilation.is_exactly(1) for axis in conv.axes):
        pixels = count([axis.size.known for axis in conv.axes])
        positions, taps = (count([sizes[label] for label in conv.labels(name)]) for name in ("position", "offset"))
        if pixels < positions or (pixels == math.inf and taps <= _MAX_TRANSPOSED_TAPS):
            return _transposed
    return _implicit_matmul


def _with_padding(conv: _Convolution) -> _Convolution:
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


def _implicit_matmul(conv: _Convolution) -> Node:
    graph, sizes = conv.graph, conv.sizes
    positions, offsets = conv.labels("position"), conv.labels("offset")
    conv = _with_padding(conv)

    def index_at(at: Coordinates) -> Index:
        spatial = window_source(conv.axes, [at[each] for each in positions], [at[each] for each in offsets])[1]
        return conv.pixel_index(sizes, at, spatial)

    # A CPU's matmul stores its left operand anyway, in the type that it multiplies.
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


def _transposed(conv: _Convolution) -> Node:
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
        return _zero_unless(conv, is_inside, lambda: graph.read(products, [group, sample, *pixel, *taps, output]))

    return _summed_with_outputs_last(conv, product(counts), term)


def _remainder(number: Int, step: Int) -> Int:
    """Return a remainder that is not negative, of a number that may be."""
    return Int(0) if step.is_exactly(1) else (number < 0).select((step - (0 - number) % step) % step, number % step)


def _depthwise(conv: _Convolution) -> Node:
    """Store the dimension that the groups walk last, in both operands, so that the lanes read neighbours."""

    def with_last(node: Node, dimension: int) -> Node:
        order: Order = (*(dim for dim in natural_order(conv.graph, node) if dim != dimension), dimension)
        return in_order(conv.graph, laid_out(conv.graph, node, order), inverse_of(order))

    conv = _with_padding(replace(conv, image=with_last(conv.image, grouped := 0 if conv.batch_groups > 1 else 1)))
    return _direct(replace(conv, image=with_last(conv.image, grouped), filter=with_last(conv.filter, 0)))


def _direct(conv: _Convolution) -> Node:
    graph, sizes, offsets = conv.graph, conv.sizes, conv.labels("offset")
    filter_, k = conv.filter_factor(sizes), ["feature", *offsets] if conv.batch_groups > 1 else [*offsets, "feature"]

    def term(index: Index, number: Int) -> Value:
        sample, *position, output = index
        at = dict(zip(k, unflatten(number, [sizes[label] for label in k]), strict=True))
        at["group"], at["output"] = unflatten(output, [sizes["group"], sizes["output"]])
        at["sample"] = sample
        is_inside, source = window_source(conv.axes, position, [at[each] for each in offsets])

        def multiplied() -> Value:
            factors = graph.read(conv.image, conv.pixel_index(sizes, at, source)), filter_.read(graph, at)
            return multiply(
                graph, conv.accumulator, *map(graph.convert, factors, conv.elements, [conv.accumulator] * 2)
            )

        return _zero_unless(conv, is_inside, multiplied)

    return _summed_with_outputs_last(conv, product(sizes[label] for label in k), term)


def _zero_unless(conv: _Convolution, condition: Bit, emit: Callable[[], Value]) -> Value:
    def zero() -> Values:
        return [conv.graph.constant(0, conv.accumulator)]

    return if_else(condition, [ELEMENTS[conv.accumulator].signless], lambda: [emit()], zero)[0]


def _summed_with_outputs_last(conv: _Convolution, length: Int, term: Callable[[Index, Int], Value]) -> Node:
    sizes, rank = conv.sizes, len(conv.axes)
    extents = [sizes["sample"], *(sizes[each] for each in conv.labels("position")), conv.graph.sizes(conv.filter)[0]]
    total = summed(conv.graph, conv.accumulator, extents, length, term)
    return in_order(conv.graph, total, (0, rank + 1, *range(1, rank + 1)))
