"""Works out, in the host program, how a `linalg.generic` walks each of its buffers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.compiler.ir.buffers import element_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Attribute, Value
from workers.compiler.ir.elements import Element
from workers.compiler.ir.integers import Bit, Int, all_of
from workers.compiler.kernels.kernel import Layout

# A number, or a value of type `index` in the host program.
HostSize: TypeAlias = "int | Value"


@dataclass(frozen=True)
class Operand:
    """An `Access` whose buffer and strides are still host values, not yet kernel parameters."""

    buffer: Value
    element: Element
    layout: Layout
    strides: Sequence[HostSize] = ()
    # It follows every loop in order, with run-time strides: a broadcast that may turn out to repeat nothing.
    may_be_flat: bool = False


def element_count(sizes: Sequence[HostSize]) -> HostSize:
    """Multiply the sizes. A dynamic product is always a new value, so it never shares a parameter with a size."""
    static = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [size for size in sizes if not isinstance(size, int)]
    if not dynamic or static == 0:
        return static
    return functools.reduce(lambda *pair: back.value("arith.muli", pair), dynamic, Int(static).value)


def describe_input(buffer: Value, indexing_map: Attribute, extents: Sequence[HostSize]) -> Operand:
    """Find the simplest layout that describes how loops of these extents read `buffer` through its affine map."""
    element, type_ = element_of(buffer), buffer.type
    # Each dimension of the buffer follows one loop, which prints as `d0`, `d1` and so on. Otherwise it has a constant
    # subscript, which is taken to be 0, and gets None here.
    loops = [int(text[1:]) if text.startswith("d") else None for text in map(str, indexing_map.value.results)]
    followed = [loop for loop in loops if loop is not None and extents[loop] != 1]
    follows_every_loop = followed == [loop for loop, extent in enumerate(extents) if extent != 1]
    is_view = isinstance(type_.layout, back.ir.StridedLayoutAttr)
    unfollowed_sizes = {size for loop, size in zip(loops, type_.shape, strict=True) if loop is None}
    if not followed:
        return Operand(buffer, element, "uniform")
    if follows_every_loop and not is_view and unfollowed_sizes <= {1}:
        return Operand(buffer, element, "contiguous")

    base_type = f"memref<{type_.element_type}>"
    metadata = back.op("memref.extract_strided_metadata", [buffer], [base_type, *["index"] * (1 + 2 * type_.rank)])
    # The op's results are the base, the offset, the sizes and then the strides. In the type, a dynamic one is negative.
    static_strides, dynamic_strides = type_.get_strides_and_offset()[0], list(metadata.results)[2 + type_.rank :]
    strides = [Int(0)] * len(extents)
    for loop, static, dynamic in zip(loops, static_strides, dynamic_strides, strict=True):
        if loop is not None:
            strides[loop] += Int(static if static >= 0 else dynamic)
    return Operand(buffer, element, "strided", [each.size for each in strides], follows_every_loop and is_view)


def flat_variant(inputs: Sequence[Operand], extents: Sequence[HostSize]) -> tuple[Bit, list[Operand]]:
    """Describe the fast path of a run-time broadcast, for calls in which each input has the full shape or one element.

    Return the condition under which it applies, and the inputs as a kernel with a single loop reads them.
    """
    is_unit_loop = [Int(extent).equals(1) for extent in extents]

    def has_strides(operand: Operand, wanted: Sequence[HostSize]) -> Bit:
        # A loop of one iteration never takes a step, so its stride may be anything.
        triples = zip(operand.strides, wanted, is_unit_loop, strict=True)
        return all_of([Int(stride).equals(Int(want)) | is_unit for stride, want, is_unit in triples])

    row_major: list[HostSize] = [1]
    for extent in reversed(extents[1:]):
        row_major.insert(0, element_count([extent, row_major[0]]))
    conditions, flat_inputs = [], []
    for operand in inputs:
        if operand.layout == "strided":
            is_contiguous = has_strides(operand, row_major)
            conditions.append(is_contiguous | has_strides(operand, [0] * len(extents)))
            operand = Operand(operand.buffer, operand.element, "either", [back.resize(is_contiguous.value, "index")])
        flat_inputs.append(operand)
    return all_of(conditions), flat_inputs
