"""Lets a kernel write over a buffer that it reads.

    %y = memref.alloc()
    linalg.generic ins(%t) outs(%y)        ->        linalg.generic ins(%t) outs(%t)
    memref.dealloc %t

That is safe where each iteration reads only the element that it writes. The kernel then takes the buffer as one
parameter, since no two of its parameters may alias.
"""

from collections.abc import Mapping
from enum import Enum, auto

from workers.compiler.ir.buffers import RESULT, inputs_of, outputs_of, root_of, viewed_like
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import AffineMap, Block, Op, Value, body_of, defining_op, ops_in, parent_of, replace
from workers.compiler.ir.generic_bodies import call_in
from workers.compiler.ir.marks import LAUNCH, NEST_KIND, OWN_ELEMENT, NestKind
from workers.compiler.ir.signature import functions_in
from workers.compiler.memory.accesses import accesses_in, blocks_of


class ReadPattern(Enum):
    """Which elements of a buffer each iteration of a kernel reads, from the safest case to the least safe."""

    # Each iteration reads only the element at the position that it writes.
    ELEMENTWISE = auto()
    # The read goes through a broadcast that is decided at run time. It is elementwise if that repeats nothing.
    ELEMENTWISE_IF_SAME_SIZE = auto()
    ANYWHERE = auto()


def read_pattern_of(generic: Op, root: Value) -> ReadPattern:
    """Return the least safe way in which a kernel reads the buffer `root`, through any view of it."""
    # A body that is passed a whole buffer loads from it at any index.
    if root in map(root_of, call_in(generic).operands):
        return ReadPattern.ANYWHERE
    extents, maps = outputs_of(generic)[0].type.shape, generic.attributes["indexing_maps"]
    patterns = {
        _read_pattern(buffer, maps[position].value, extents)
        for position, buffer in enumerate(inputs_of(generic))
        if root_of(buffer) == root
    }
    return max(patterns, key=lambda pattern: pattern.value, default=ReadPattern.ANYWHERE)


def _read_pattern(buffer: Value, indexing: AffineMap, extents: list[int]) -> ReadPattern:
    """Classify one input, from its indexing map and the extents of the kernel's loops."""
    # Apart from sizes of 1, the subscripts must be the loops' counters, in their order.
    walked = [str(subscript) for subscript, size in zip(indexing.results, buffer.type.shape, strict=True) if size != 1]
    if indexing.n_dims != len(extents) or walked != [f"d{loop}" for loop, size in enumerate(extents) if size != 1]:
        return ReadPattern.ANYWHERE
    is_strided = isinstance(buffer.type.layout, back.ir.StridedLayoutAttr)
    return ReadPattern.ELEMENTWISE_IF_SAME_SIZE if is_strided else ReadPattern.ELEMENTWISE


def is_read_by_own_columns(generic: Op, root: Value) -> bool:
    """Return whether a fused row reduction loads from the buffer `root` only at the row and column that it is at.

    Its schedules write a column only once they have read it for the last time, so it can then overwrite that buffer.
    """
    if generic.attributes[NEST_KIND].value != NestKind.FUSED_ROWS:
        return False
    call, module = call_in(generic), generic
    while module.name != "builtin.module":
        module = parent_of(module)
    parameters = body_of(functions_in(module)[call.attributes["callee"].value]).arguments
    return all(
        table.type.shape == outputs_of(generic)[0].type.shape
        and all(OWN_ELEMENT in use.owner.attributes for use in parameter.uses)
        for table, parameter in zip(call.operands, parameters, strict=True)
        if root_of(table) == root
    )


def read_from_outputs(generic: Op, outputs: Mapping[Value, Value]) -> None:
    """Make a kernel read each buffer among the keys of `outputs` from the output that now holds its contents."""
    maps = list(generic.attributes["indexing_maps"])
    for position, buffer in enumerate(inputs_of(generic)):
        if (output := outputs.get(root_of(buffer))) is not None:
            # The last map is an output's, and every output has the same one.
            generic.operands[position], maps[position] = output, maps[-1]
    generic.attributes["indexing_maps"] = back.ir.ArrayAttr.get(maps, back.context)
    for position, table in enumerate((call := call_in(generic)).operands):
        call.operands[position] = outputs.get(root_of(table), table)


def overwriters(block: Block, old: Value, new: Value) -> list[Op] | None:
    """Find out whether a block could keep `new` in the storage of `old`, and return None if not.

    Otherwise return the kernels that would then work in place: those that read `old` while they first write `new`.
    """
    reads, writes = accesses_in(block, old), accesses_in(block, new)
    if not reads or not writes or reads[-1].is_before_in_block(op := writes[0]):
        return []
    if reads[-1] != writes[0]:
        return None
    if op.name == "scf.if":
        sides = [overwriters(side, old, new) for side in blocks_of(op)]
        return None if None in sides else [kernel for side in sides for kernel in side or ()]
    if op.name == "linalg.generic":
        return [op] if read_pattern_of(op, old) is ReadPattern.ELEMENTWISE else None
    # The support library skips a copy of a buffer to itself.
    return [] if op.name == "memref.copy" else None


def overwrite(old: Value, allocation: Op) -> None:
    """Replace an allocation by the storage of `old`, which `overwriters` must allow."""
    new = allocation.results[0]
    for kernel in overwriters(allocation.block, old, new) or ():
        read_from_outputs(kernel, {old: next(each for each in outputs_of(kernel) if root_of(each) == new)})
    with back.at(allocation):
        replace(allocation, [viewed_like(old, allocation)])


def forward_copies(block: Block) -> None:
    """Where a buffer is copied to a new one and then freed, go on using it instead. That makes an update in place."""
    copy = None
    for op in ops_in(block):
        # A buffer is freed right after its last use.
        if op.name == "memref.dealloc" and copy is not None and root_of(op.operands[0]) == root_of(copy.operands[0]):
            source, allocation = copy.operands[0], defining_op(copy.operands[1])
            if allocation is not None and allocation.name == "memref.alloc":
                with back.at(copy):
                    replace(allocation, [viewed_like(source, allocation)])
                copy.erase()
                op.erase()
            copy = None
            continue
        copy = op if op.name == "memref.copy" else None
        for inner in blocks_of(op):
            forward_copies(inner)


def forward_buffers(block: Block) -> None:
    """Make each kernel write into a temporary that it is the last to read, instead of into a new buffer."""
    kernels: list[tuple[Op, list[Op], list[Op]]] = []
    # A kernel's outputs are allocated right before it, and the buffers that it is the last to read are freed right
    # after it. So `frees` is still being filled when it is put into `kernels`.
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
            # Another kernel of a shared launch may still be reading what this one would overwrite.
            if op.name == "linalg.generic" and LAUNCH not in op.attributes:
                kernels.append((op, allocations, frees))
            allocations = []
            for inner in blocks_of(op):
                forward_buffers(inner)
    for kernel in kernels:
        _forward(*kernel)


def _forward(generic: Op, allocations: list[Op], frees: list[Op]) -> None:
    """Pair the buffers that die at a kernel with its new outputs, and let each pair share one buffer."""
    outputs = outputs_of(generic)
    new_temporaries = [each for each in allocations if each.results[0] in outputs and RESULT not in each.attributes]
    for free in frees:
        dead = root_of(free.operands[0])
        matches = [each for each in new_temporaries if each.results[0].type.element_type == dead.type.element_type]
        # The output may still become one of the program's results, and `place_results` could not put a buffer from a
        # branch or a loop in the caller's storage.
        is_allocation_or_argument = (origin := defining_op(dead)) is None or origin.name == "memref.alloc"
        if matches and is_allocation_or_argument and read_pattern_of(generic, dead) is ReadPattern.ELEMENTWISE:
            new_temporaries.remove(allocation := matches[0])
            with back.at(generic):
                output = viewed_like(dead, allocation)
            replace(allocation, [output])
            read_from_outputs(generic, {dead: output})
            free.erase()
