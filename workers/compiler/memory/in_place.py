"""Kernels that write over what they read.

That is safe where each iteration reads only the element that it writes. The kernel then takes the buffer as one
parameter, since no two of its parameters may alias.
"""

from collections.abc import Mapping
from enum import Enum, auto

from workers.compiler.ir.buffers import RESULT, root_of, viewed_like
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import AffineMap, Block, Op, Value, defining_op, ops_in, replace
from workers.compiler.ir.generic_bodies import call_in


class Reading(Enum):
    IN_STEP = auto()
    # Through a broadcast that is decided at run time. It is in step if it turns out to repeat nothing.
    IN_STEP_IF_AS_LARGE = auto()
    ANYWHERE = auto()


def inputs_of(generic: Op) -> list[Value]:
    return list(generic.operands)[: generic.attributes["operandSegmentSizes"][0]]


def outputs_of(generic: Op) -> list[Value]:
    return list(generic.operands)[generic.attributes["operandSegmentSizes"][0] :]


def reading_of(generic: Op, root: Value) -> Reading:
    """How a kernel reads a buffer that it does read, by any view of it."""
    reads_tables = any(isinstance(value.type, back.ir.MemRefType) for value in call_in(generic).operands)
    if reads_tables or generic.attributes["farm.team"].value != 1:
        return Reading.ANYWHERE
    extents, maps = outputs_of(generic)[0].type.shape, generic.attributes["indexing_maps"]
    found = {
        _reading(buffer, maps[position].value, extents)
        for position, buffer in enumerate(inputs_of(generic))
        if root_of(buffer) == root
    }
    return max(found, key=lambda reading: reading.value, default=Reading.ANYWHERE)


def _reading(buffer: Value, indexing: AffineMap, extents: list[int]) -> Reading:
    walked = [str(subscript) for subscript, size in zip(indexing.results, buffer.type.shape, strict=True) if size != 1]
    if indexing.n_dims != len(extents) or walked != [f"d{loop}" for loop, size in enumerate(extents) if size != 1]:
        return Reading.ANYWHERE
    is_strided = isinstance(buffer.type.layout, back.ir.StridedLayoutAttr)
    return Reading.IN_STEP_IF_AS_LARGE if is_strided else Reading.IN_STEP


def read_from_outputs(generic: Op, outputs: Mapping[Value, Value]) -> None:
    """Each of these buffers is now held by an output, and is read there."""
    maps = list(generic.attributes["indexing_maps"])
    for position, buffer in enumerate(inputs_of(generic)):
        if (output := outputs.get(root_of(buffer))) is not None:
            generic.operands[position], maps[position] = output, maps[-1]
    generic.attributes["indexing_maps"] = back.ir.ArrayAttr.get(maps, back.context)


def forward_buffers(block: Block) -> None:
    """A kernel writes into a temporary that it is the last to read, in place of a new buffer."""
    kernels: list[tuple[Op, list[Op], list[Op]]] = []
    # A kernel's allocations stand right before it, and the frees of what it is the last to read right after.
    allocations: list[Op] = []
    frees: list[Op] = []
    for op in ops_in(block):
        if op.name == "memref.alloc":
            allocations.append(op)
            frees = []
        elif op.name == "memref.dealloc":
            frees.append(op)
        else:
            frees = []
            if op.name == "linalg.generic":
                kernels.append((op, allocations, frees))
            allocations = []
            for region in op.regions if op.name.startswith("scf.") else ():
                for inner in region.blocks:
                    forward_buffers(inner)
    for kernel in kernels:
        _forward(*kernel)


def _forward(generic: Op, allocations: list[Op], frees: list[Op]) -> None:
    outputs = outputs_of(generic)
    fresh = [each for each in allocations if each.results[0] in outputs and RESULT not in each.attributes]
    for free in frees:
        dead = root_of(free.operands[0])
        twins = [each for each in fresh if each.results[0].type.element_type == dead.type.element_type]
        # What a branch or a loop gives cannot be made in the caller's storage, should the output be a result.
        is_plain = (origin := defining_op(dead)) is None or origin.name == "memref.alloc"
        if twins and is_plain and reading_of(generic, dead) is Reading.IN_STEP:
            fresh.remove(allocation := twins[0])
            with back.at(generic):
                output = viewed_like(dead, allocation)
            replace(allocation, [output])
            read_from_outputs(generic, {dead: output})
            free.erase()
