"""Lowers `convolution` to a direct convolution: one reduction for each result, over the window and the input features.

    for sample, output, position:
        out[...] = sum(image[sample, feature, position * stride + offset] * filter[output, feature, offset]
                       for offset in window for feature in input features)

Padding and the holes of a dilated image are skipped by a branch, and never stored.
"""

from collections.abc import Sequence

from workers.compiler.frontend.graph.flow import Values, if_else
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.linear_algebra.contraction import full_precision, multiply, summed
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.frontend.ops.reductions.window_axes import window_axes, window_source
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, product, unflatten


def convolution(op: TensorOp) -> list[Node]:
    graph, numbers, element = op.graph, op.dimension_numbers("Conv", "dimension_numbers"), full_precision(op)
    image, filter_ = map(graph.rereadable, op.operands[:2])
    # Each layout lists a tensor's dimensions in the logical order that the module's docstring uses.
    image_layout = [numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions]
    filter_layout = [
        numbers.kernel_output_feature_dimension,
        numbers.kernel_input_feature_dimension,
        *numbers.kernel_spatial_dimensions,
    ]
    layout = [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions]
    batch, features, *spatial = _logical(image_layout, graph.sizes(image))
    output_features, group_features, *window = _logical(filter_layout, graph.sizes(filter_))
    feature_groups, batch_groups = op.attribute("feature_group_count"), op.attribute("batch_group_count")
    groups = feature_groups * batch_groups
    suits = [
        features.equals(group_features * feature_groups),
        (output_features % groups).equals(0),
        (batch % batch_groups).equals(0),
    ]
    graph.check(f"{op.name}: a kernel of shape %s does not suit %s", suits, graph.sizes(filter_), graph.sizes(image))
    # `dynamic_conv` has its padding as a third operand.
    entries = [(dim, side) for dim in range(len(spatial)) for side in (0, 1)] if op.operands[2:] else []
    padding = [Int(graph.host_values.element(op.operands[2], entry)) for entry in entries]
    axes = window_axes(op, spatial, window, padding, "lhs_dilation", "rhs_dilation")
    flips = op.integers("window_reversal", [0] * len(spatial))

    def term(index: Index, number: Int) -> Value:
        sample, output, *position = _logical(layout, index)
        *offsets, feature = unflatten(number, [*window, group_features])
        is_inside, source = window_source(axes, position, offsets)
        # The output feature's group chooses a range of the batch or of the input features. At most one of the two group
        # counts exceeds 1, and multiplying by a false comparison drops the other's offset.
        group = output // (output_features // groups)
        sample += group * (batch // batch_groups) * (batch_groups > 1)
        taps = [
            size - 1 - offset if flip else offset for size, offset, flip in zip(window, offsets, flips, strict=True)
        ]

        def multiplied() -> Values:
            image_feature = feature + group * group_features * (feature_groups > 1)
            pixel = graph.read(image, _physical(image_layout, [sample, image_feature, *source]))
            weight = graph.read(filter_, _physical(filter_layout, [output, feature, *taps]))
            return [multiply(graph, element, *map(graph.convert, (pixel, weight), op.elements, [element] * 2))]

        return if_else(is_inside, [ELEMENTS[element].signless], multiplied, lambda: [graph.constant(0, element)])[0]

    sizes = _physical(layout, [batch // batch_groups, output_features, *(axis.count_positions() for axis in axes)])
    total = summed(graph, element, sizes, product([*window, group_features]), term)
    return [graph.converted(total, element, op.results[0].element)]


def _logical(layout: Sequence[int], physical: Index) -> list[Int]:
    return [physical[dim] for dim in layout]


def _physical(layout: Sequence[int], logical: Index) -> list[Int]:
    return [logical[layout.index(dim)] for dim in range(len(logical))]
