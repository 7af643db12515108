"""The implicit matmul of a GPU. Its left operand is the matrix of the image's windows, which never lies in memory:

    windows[m, k] = image[row_start(m) + tap_start(k)] if the tap lies inside the image else 0

The part for a row does not change along K, so LLVM moves it out of the main loop. The part for a tap is shared by all
of a thread's rows. Both count whole chunks, in 32 bits. The schedule turns the branch into the condition of a copy that
fills with zeros, so no padded image is stored.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.layouts import in_order, laid_out
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.linear_algebra.convolution import alignment
from workers.compiler.frontend.ops.linear_algebra.convolution.description import FEATURE, SAMPLE, Convolution, count
from workers.compiler.frontend.ops.linear_algebra.matmul import Coordinates, Factor, Loops, matmul
from workers.compiler.frontend.ops.movement.slices import dilated_size, undilated
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis, window_source
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Index, Int, all_of, flatten, product, unflatten

_LIMIT_32_BIT = 2**31
_MASK_BITS = 31
# A dynamic batch is taken to have about this many samples, and a result of dynamic size this many positions.
_TYPICAL_SAMPLES, _TYPICAL_POSITIONS = 8, 4096


def implicit_matmul(conv: Convolution) -> Node:
    """Return the result in its own type, with the dimensions (sample, output, *positions)."""
    graph, last = conv.graph, SAMPLE if alignment.is_filter_gradient(conv) else FEATURE
    total, labels, sizes = sums(conv, last), [*_rows(conv, last), "output"], conv.sizes
    *middle, outputs = [sizes[label] for label in labels]

    def source_index(index: Index) -> Index:
        group, output = unflatten(index[-1], [sizes["group"], outputs])
        return [group, *index[:-1], output]

    # Any samples and outputs that were added to fill up chunks must be left out.
    are_whole = all(sizes[each].is_multiple_of(alignment.chunk_length(conv)) for each in ("sample", "output"))
    if conv.groups == 1 and (last == FEATURE or are_whole):
        result = graph.converted(graph.reshaped(total, graph.sizes(total)[1:]), conv.accumulator, conv.result)
    else:
        result = graph.reindexed(stored_results(conv, total), [*middle, outputs * conv.groups], source_index)
    return in_order(graph, result, tuple(map(labels.index, ["sample", "output", *conv.labels("position")])))


def stored_results(conv: Convolution, total: Node) -> Node:
    """Convert the sums in the matmul's own kernel, so that a kernel which then moves them reads narrow elements."""
    return conv.graph.materialize(conv.graph.converted(total, conv.accumulator, conv.result))


def _rows(conv: Convolution, last: int) -> list[Hashable]:
    return [*conv.labels("position"), "sample"] if last == SAMPLE else ["sample", *conv.labels("position")]


def sums(conv: Convolution, last: int) -> Node:
    """Emit the matmul, with `last` as the image's last dimension in memory. It gives (group, *rows, output)."""
    conv = alignment.with_samples_last(conv) if last == SAMPLE else alignment.with_features_last(conv)
    sizes, positions, offsets = conv.sizes, conv.labels("position"), conv.labels("offset")
    m, k = _rows(conv, last), ["feature", *offsets] if last == SAMPLE else [*offsets, "feature"]
    loops = Loops(
        ["group"], m, ["output"], k, sizes, typical_rows=_typical_rows([sizes[each] for each in ("sample", *positions)])
    )

    def pixel_at(at: Coordinates) -> Index:
        spatial = window_source(conv.axes, [at[each] for each in positions], [at[each] for each in offsets])[1]
        return conv.pixel_index(sizes, at, spatial)

    def entry_at(at: Coordinates) -> Index:
        return [flatten([at[each] for each in group], [sizes[each] for each in group]) for group in (["group"], m, k)]

    if all(map(_is_plain, conv.axes)) and not conv.phases:
        lhs = Factor(conv.image, conv.elements[0], ["sample", "feature", *offsets], pixel_at)
    else:
        lhs = Factor(_windows(conv, loops, last), conv.elements[0], ["group", "m", "k"], entry_at)
    return matmul(conv.graph, lhs, conv.filter_factor(sizes), loops, conv.accumulator, conv.rounding)


def _typical_rows(sizes: Index) -> int | None:
    """Guess at M from the number of samples and of positions along each axis, unless it is known."""
    samples, *positions = (each.known for each in sizes)
    guesses = [each or round(_TYPICAL_POSITIONS ** (1 / len(positions))) for each in positions]
    return None if all(each.is_known for each in sizes) else math.prod([samples or _TYPICAL_SAMPLES, *guesses])


def _is_plain(axis: WindowAxis) -> bool:
    """Return whether an axis runs only along M or only along K, as in a 1 by 1 convolution and in its gradient."""
    amounts = (axis.low + 1, axis.high + 1, axis.base_dilation, axis.window_dilation)
    is_whole = axis.window.size == axis.size.size and all(each.is_exactly(1) for each in amounts)
    return axis.is_trivial or is_whole


def _windows(conv: Convolution, loops: Loops, last: int) -> Node:
    """Describe the matrices [group, m, k]. `last` is the image's last dimension in memory, which holds the chunks."""
    graph, width, order = conv.graph, alignment.chunk_length(conv), alignment.image_order(conv, last)
    image, chunked = laid_out(graph, conv.image, order), "sample" if last == SAMPLE else "feature"
    sizes = {**loops.sizes, chunked: loops.sizes[chunked] // width}
    in_memory = [*graph.sizes(image)[:-1], graph.sizes(image)[-1] // width]
    strides = {dim: product(in_memory[at + 1 :]) for at, dim in enumerate(order)}
    extents = [loops.extent(group) for group in (loops.batch, loops.m, loops.k)]
    type_ = _index_type(conv, [in_memory[0], in_memory[-1]], extents)
    # The outermost label of M or of K is what remains after the divisions by the others.
    divisors = {label: _Divisor(sizes[label], type_) for label in (*loops.m[1:], *loops.k[1:])}

    def narrow(number: Int) -> Int:
        return number if number.is_known else Int(number.typed(type_))

    def split(counter: Int, labels: Sequence[Hashable]) -> dict[Hashable, Int]:
        rest, coordinates = narrow(counter // width if chunked in labels else counter), {}
        for label in reversed(labels[1:]):
            rest, coordinates[label] = divisors[label].divide(rest)
        return {labels[0]: rest, **coordinates}

    def element_at(index: Index) -> Value:
        group, m, k = index
        at = {"group": narrow(group), **split(m, loops.m), **split(k, loops.k)}
        group_sizes: Coordinates = {label: narrow(sizes[label]) for label in ("sample", "feature")}
        sample, feature = conv.pixel_index(group_sizes, at, [])
        row, tap, slides = sample * narrow(strides[SAMPLE]), feature * narrow(strides[FEATURE]), []
        for dim, wide_axis in enumerate(conv.axes):
            axis, stride = wide_axis.with_numbers(narrow), narrow(strides[2 + dim])
            slides.append(slide := _Slide(axis, at["position", dim] * axis.stride - axis.low, at["offset", dim]))
            if axis.base_dilation.is_exactly(1):
                row, tap = row + slide.start * stride, tap + slide.offset * axis.window_dilation * stride
            else:
                tap += slide.coordinate() // axis.base_dilation * stride
        padded = [each for each in slides if not each.axis.is_always_inside]
        # Where the chunks run along M, a thread has several taps and one row, so a mask would save nothing.
        if last == FEATURE and _fits_a_mask([each.axis for each in padded]):
            is_inside = _is_inside_by_mask(padded, type_)
        else:
            is_inside = all_of(
                undilated(each.coordinate(), each.axis.size, each.axis.base_dilation)[0] for each in padded
            )
        if conv.phases:
            is_inside &= conv.phases.taps(unflatten(at["group"], conv.phases.steps), [each.offset for each in slides])[
                0
            ]

        def load() -> Value:
            position = Int((row + tap).typed("index")) * width + (m if last == SAMPLE else k) % width
            return front.value("farm.load", [image.buffer, position.value], image.element)

        return conv.zero_unless(is_inside, conv.elements[0], load)

    return graph.indexed(image.element, extents, [image], element_at)


@dataclass(frozen=True)
class _Slide:
    """Where a window starts along one axis of the image, which may be before 0, and a tap's offset in the window."""

    axis: WindowAxis
    start: Int
    offset: Int

    def coordinate(self) -> Int:
        return self.start + self.offset * self.axis.window_dilation


def _fits_a_mask(axes: Sequence[WindowAxis]) -> bool:
    bits = sum(count([axis.window]) for axis in axes)
    return len(axes) > 1 and bits <= _MASK_BITS and all(axis.base_dilation.is_exactly(1) for axis in axes)


def _is_inside_by_mask(slides: Sequence[_Slide], type_: str) -> Bit:
    """Test all the axes at once. Each offset along each axis has a bit, which a row's mask sets if it lies outside."""

    def bit(number: Int) -> Int:
        return Int(front.value("arith.shli", [front.constant(1, type_), number.typed(type_)]))

    outside, taken, first = Int(-1), Int(0), Int(0)
    for each in slides:
        axis = each.axis
        # The offsets from `low` up to `high` lie inside.
        low, high = (
            (edge - each.start).at_least(0).divided_up(axis.window_dilation).at_most(axis.window)
            for edge in (Int(0), axis.size)
        )
        outside -= bit(first + high) - bit(first + low)
        # A copy also computes addresses past the end of K, where a shift by the whole offset would be undefined.
        taken, first = taken + bit((first + each.offset) & 31), first + axis.window
    return (outside & taken).equals(0)


def _index_type(conv: Convolution, other_sizes: Index, extents: Index) -> str:
    """Return i32 if it can count through M, K and the padded image. For dynamic sizes, the host checks that."""

    def span(axis: WindowAxis) -> Int:
        low, high = (each.at_least(0 - each) for each in (axis.low, axis.high))
        return dilated_size(axis.size, axis.base_dilation) + low + high

    spans = list(map(span, conv.axes))
    steps = [each for axis in conv.axes for each in (axis.stride, axis.window_dilation, axis.base_dilation)]
    bounds = [*extents, *spans, *steps, product(each.at_least(1) for each in (*other_sizes, *spans))]
    are_too_large = [each.known is not None and each.known >= _LIMIT_32_BIT for each in bounds]
    if conv.graph.settings.index_64bit or any(are_too_large):
        return "index"
    message = "a convolution's image of shape %s is too large for 32-bit indices once it is padded: set `index_64bit`"
    conv.graph.check(message, [each.is_within(_LIMIT_32_BIT) for each in bounds], conv.graph.sizes(conv.image))
    return "i32"


class _Divisor:
    """A size that a kernel divides by. It must be made in the host program, which finds a dynamic one's reciprocal.

    A GPU has no instruction that divides. LLVM multiplies by the reciprocal only for a constant, and it does not move a
    division that might be by 0 out of a loop.
    """

    def __init__(self, size: Int, type_: str) -> None:
        self._size, self._reciprocal = size, None
        if not size.is_known and type_ == "i32":
            # This is 2^63 / size, rounded up. Its error times a number under 2^31 is too small to change a quotient.
            self._reciprocal = Int(2**63 - 1) // size.at_least(1) + 1

    def divide(self, number: Int) -> tuple[Int, Int]:
        """Return the quotient and the remainder."""
        if number.is_exactly(0):
            return number, number
        if self._reciprocal is None:
            return number // self._size, number % self._size
        wide, high, low = Int(number.typed("index")), self._reciprocal // 2**32, self._reciprocal % 2**32
        quotient = Int(((wide * high + wide * low // 2**32) // 2**31).typed("i32"))
        return quotient, number - quotient * Int(self._size.typed("i32"))
