"""Other ways to look at a contiguous buffer. A broadcast is a stride of 0, so it copies nothing."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.shapes import Size, product, type_of
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import DYNAMIC, TensorType, Value, integer_array


def contiguous_strides(sizes: Sequence[Size]) -> list[Size]:
    strides: list[Size] = [1] * len(sizes)
    for dimension in reversed(range(len(sizes) - 1)):
        strides[dimension] = product([strides[dimension + 1], sizes[dimension + 1]])
    return strides


def view(buffer: Value, sizes: Sequence[Size], strides: Sequence[Size] | None = None) -> Value:
    """`buffer` with other sizes, contiguous unless strides are given."""
    source = TensorType.of(buffer.type)
    result = type_of(sizes, source.element)
    if strides is None:
        strides, layout = contiguous_strides(sizes), ""
        # An identity layout cannot say that a stride is 0, which it is next to an empty dimension.
        strides = [front.constant(0, "index") if stride == 0 else stride for stride in strides]
    else:
        layout = f", strided<[{', '.join(str(stride) if isinstance(stride, int) else '?' for stride in strides)}]>"
    dynamic = [[each for each in group if not isinstance(each, int)] for group in (sizes, strides)]
    return front.value(
        "memref.reinterpret_cast",
        [buffer, *dynamic[0], *dynamic[1]],
        f"memref<{result.body}{layout}>",
        operandSegmentSizes=integer_array([1, 0, len(dynamic[0]), len(dynamic[1])], "i32"),
        static_offsets=integer_array([0]),
        static_sizes=_static(sizes),
        static_strides=_static(strides),
    )


def _static(sizes: Sequence[Size]) -> str:
    return integer_array([size if isinstance(size, int) else DYNAMIC for size in sizes])
