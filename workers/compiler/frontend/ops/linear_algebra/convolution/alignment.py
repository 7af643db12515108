"""Stores a convolution's operands so that a GPU's matmul can copy them in aligned chunks of 16 bytes.

Each function returns an equal convolution whose operands are buffers, with a whole number of chunks along the last
dimension in memory. An operand that already lies that way is not copied, which is true of every convolution's result.

                    image in memory                 filter in memory
    features last   (sample, *spatial, feature)     (output, *offsets, feature), or (*offsets, feature, output)
    samples last    (feature, *spatial, sample)     (feature, *offsets, output)

The second suits a filter's gradient, whose "samples" are the network's features and whose "features" are its batch.
"""

import math
from dataclasses import replace

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.layouts import Order, as_buffer, in_order, inverse_of, laid_out, natural_order
from workers.compiler.frontend.graph.nodes import Elementwise, Node
from workers.compiler.frontend.ops.linear_algebra.convolution.description import FEATURE, SAMPLE, Convolution, count
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, replaced, unflatten

_CHUNK_BYTES = 16
# An image with few features is unfolded only if that gives at most this many chunks for each of its pixels.
_MAX_UNFOLDED_CHUNKS = 4


def chunk_length(conv: Convolution) -> int:
    """Return the number of elements in a chunk, which suits both operands in any type that they are converted to."""
    return _CHUNK_BYTES // min(ELEMENTS[each].bytes for each in conv.elements)


def image_order(conv: Convolution, last: int) -> Order:
    return FEATURE if last == SAMPLE else SAMPLE, *range(2, 2 + len(conv.axes)), last


def is_filter_gradient(conv: Convolution) -> bool:
    """Guess from the image's layout, or else from a window that is larger than the distance that it slides."""
    graph, sizes = conv.graph, conv.sizes
    walked = [dim for dim in natural_order(graph, conv.image) if not graph.sizes(conv.image)[dim].is_exactly(1)]
    if walked[-1:] == [SAMPLE] or conv.batch_groups > 1:
        return True
    if sizes["feature"].is_multiple_of(chunk_length(conv)) or not sizes["sample"].is_known:
        return False
    taps, positions = (count(sizes[label] for label in conv.labels(name)) for name in ("offset", "position"))
    return taps == math.inf or taps > positions * count(axis.stride for axis in conv.axes)


def with_features_last(conv: Convolution) -> Convolution:
    """Zeros fill up the last chunk of each group's features, in both operands."""
    graph, width = conv.graph, chunk_length(conv)
    conv = _unfolded(conv) if _is_worth_unfolding(conv) else conv
    features, order = conv.sizes["feature"], image_order(conv, FEATURE)
    filled = features.divided_up(width) * width
    image = _filled_up(conv, 0, FEATURE, conv.feature_groups, features, filled)
    filter_ = _filled_up(conv, 1, FEATURE, 1, features, filled)
    outputs_last = (*order[1:], 0)
    stays = conv.sizes["output"].is_multiple_of(width) and as_buffer(graph, in_order(graph, filter_, outputs_last))
    filter_ = _stored(graph, filter_, outputs_last if stays else order)
    return replace(conv, image=_stored(graph, image, order), filter=filter_)


def with_samples_last(conv: Convolution) -> Convolution:
    """Zeros fill up each group's samples and outputs, so the result has more of those than the original's."""
    sizes, width, order = conv.sizes, chunk_length(conv), image_order(conv, SAMPLE)
    image, filter_ = (
        _stored(conv.graph, _filled_up(conv, side, 0, groups, size, size.divided_up(width) * width), order)
        for side, groups, size in ((0, conv.batch_groups, sizes["sample"]), (1, conv.groups, sizes["output"]))
    )
    return replace(conv, image=image, filter=filter_)


def _stored(graph: GraphBuilder, node: Node, order: Order) -> Node:
    """Put a node in memory in this order. It stores what lies under the transposes, whose other readers gain."""
    source, source_order = graph.fuser.latest(node), order
    while isinstance(source, Elementwise) and source.body is None:
        inner, dims = source.inputs[0]
        if dims is None or sorted(dims) != list(range(len(order))):
            break
        # A broadcast may keep the order of the dimensions too.
        if graph.shape(graph.sizes(inner)) != graph.shape([graph.sizes(source)[dim] for dim in dims]):
            break
        source, source_order = graph.fuser.latest(inner), tuple(map(dims.index, source_order))
    return in_order(graph, laid_out(graph, source, source_order), inverse_of(order))


def _filled_up(conv: Convolution, side: int, dim: int, groups: int, size: Int, filled: Int) -> Node:
    """Describe the image, which is side 0, or the filter, with each group along `dim` grown from `size` to `filled`."""
    graph, node = conv.graph, (conv.image, conv.filter)[side]
    if size.is_known and size.known == filled.known:
        return node

    def element_at(index: Index) -> Value:
        group, within = unflatten(index[dim], [Int(groups), filled])
        source = replaced(index, dim, group * size + within)
        return conv.zero_unless(within < size, conv.elements[side], lambda: graph.read(node, source))

    return graph.indexed(node.element, replaced(graph.sizes(node), dim, filled * groups), [node], element_at)


def _is_worth_unfolding(conv: Convolution) -> bool:
    if not conv.axes or conv.feature_groups > 1 or conv.phases or not conv.axes[-1].base_dilation.is_exactly(1):
        return False
    width, axis = chunk_length(conv), conv.axes[-1]
    features, window, stride = (count([each]) for each in (conv.sizes["feature"], axis.window, axis.stride))
    return features < width and window > 1 and features * window <= _MAX_UNFOLDED_CHUNKS * width * stride


def _unfolded(conv: Convolution) -> Convolution:
    """Make features of the taps along the last axis, so that a few features need not be filled up tap by tap.

    A 7 by 7 window on 3 features becomes a 7 by 1 window on 21. In f16, K is then 7 * 24 where it would be 49 * 8.
    """
    graph, (*others, axis) = conv.graph, conv.axes
    merged, positions = [axis.window, conv.sizes["feature"]], axis.count_positions()
    features = merged[0] * merged[1]

    def pixel_at(index: Index) -> Value:
        offset, feature = unflatten(index[FEATURE], merged)
        is_inside, coordinate = axis.source(index[-1], offset)
        source = [index[SAMPLE], feature, *index[2:-1], coordinate]
        return conv.zero_unless(is_inside, conv.elements[0], lambda: graph.read(conv.image, source))

    def weight_at(index: Index) -> Value:
        offset, feature = unflatten(index[FEATURE], merged)
        return graph.read(conv.filter, [index[0], feature, *index[2:-1], offset])

    image, filter_ = (
        graph.indexed(node.element, [graph.sizes(node)[0], features, *graph.sizes(node)[2:-1], last], [node], read)
        for node, last, read in ((conv.image, positions, pixel_at), (conv.filter, Int(1), weight_at))
    )
    one, zero = Int(1), Int(0)
    return replace(
        conv, image=image, filter=filter_, axes=[*others, WindowAxis(positions, one, one, zero, zero, one, one)]
    )
