"""Makes the buffers that hold tensors, and views of them. A view copies nothing: a broadcast is a stride of 0."""

from collections.abc import Sequence

from workers.compiler.frontend.graph.shapes import Size, Sizes, type_of
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import DYNAMIC, TensorType, Value, integer_array
from workers.compiler.ir.integers import Int


def allocate(sizes: Sizes, element: str) -> Value:
    """Emit a `memref.alloc`. The `loops` stage decides later where the buffer is freed or reused."""
    dynamic = [size for size in sizes if not isinstance(size, int)]
    segments = integer_array([len(dynamic), 0], "i32")
    return front.value("memref.alloc", dynamic, memref_type(sizes, element), operandSegmentSizes=segments)


def data_buffer(data: bytes, element: str, sizes: Sizes) -> Value:
    """Emit a constant buffer with these bytes."""
    return front.value("farm.data", [], memref_type(sizes, element), bytes=front.string(data))


def memref_type(sizes: Sizes, element: str) -> str:
    return f"memref<{type_of(sizes, element).body}>"


def contiguous_strides(sizes: Sequence[Size]) -> list[Size]:
    """Return the row-major strides, in elements. As in a memref's type, those left of a dynamic size are dynamic."""
    strides: list[Size] = [1] * len(sizes)
    for dimension in reversed(range(len(sizes) - 1)):
        stride, size = strides[dimension + 1], sizes[dimension + 1]
        if isinstance(stride, int) and isinstance(size, int):
            strides[dimension] = stride * size
        else:
            strides[dimension] = front.value("arith.muli", [Int(stride).value, Int(size).value])
    return strides


def view(buffer: Value, sizes: Sequence[Size], strides: Sequence[Size] | None = None) -> Value:
    """Reinterpret a contiguous buffer with other sizes. The view is contiguous too, unless strides are given."""
    result = type_of(sizes, TensorType.of(buffer.type).element)
    if strides is None:
        strides, layout = contiguous_strides(sizes), ""
        # A stride left of an empty dimension is 0, which an identity layout can only express as a dynamic value.
        strides = [front.constant(0, "index") if stride == 0 else stride for stride in strides]
    else:
        layout = f", strided<[{', '.join(str(stride) if isinstance(stride, int) else '?' for stride in strides)}]>"
    dynamic_sizes = [size for size in sizes if not isinstance(size, int)]
    dynamic_strides = [stride for stride in strides if not isinstance(stride, int)]
    return front.value(
        "memref.reinterpret_cast",
        [buffer, *dynamic_sizes, *dynamic_strides],
        f"memref<{result.body}{layout}>",
        operandSegmentSizes=integer_array([1, 0, len(dynamic_sizes), len(dynamic_strides)], "i32"),
        static_offsets=integer_array([0]),
        static_sizes=_static_part(sizes),
        static_strides=_static_part(strides),
    )


def _static_part(sizes: Sequence[Size]) -> str:
    return integer_array([size if isinstance(size, int) else DYNAMIC for size in sizes])
