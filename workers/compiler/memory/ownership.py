"""Gives each buffer of the host program one owner, which frees it after its last use.

A block owns what it allocates, what its branches and loops give it, and a loop's arguments. What it yields it hands
on, so it copies anything that is not its own to give. MLIR's deallocation passes would instead track owners at run
time, in tables that they allocate, and here every allocation is on the device.
"""

from collections.abc import Iterable, Sequence

from workers.compiler.ir.buffers import RESULT, allocate_like, root_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, captured_by, defining_op, ops_in, producer_of, replace

_FLOW = ("scf.if", "scf.while")


def copy_of(buffer: Value) -> Value:
    copy = allocate_like(buffer)
    back.op("memref.copy", [buffer, copy])
    return copy


def _buffers(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if isinstance(value.type, back.ir.MemRefType)]


def _made_by(op: Op) -> list[Value]:
    return _buffers(op.results) if op.name in ("memref.alloc", *_FLOW) else []


def _written_by(op: Op) -> list[Value] | None:
    """For an op that does nothing else."""
    if op.name == "linalg.generic":
        return list(op.operands)[op.attributes["operandSegmentSizes"][0] :]
    return [op.operands[1]] if op.name == "memref.copy" else None


def free_buffers(block: Block, arguments: Sequence[Value] = ()) -> None:
    """Also drops kernels whose results nothing reads. `arguments` are those of the block's that it owns."""
    ops = ops_in(block)
    owned = {*arguments, *(buffer for op in ops for buffer in _made_by(op))}
    # Going backwards: those that are used later, are freed later, or have a new owner by then.
    settled: set[Value] = set()

    def free(buffers: Iterable[Value], before: Op) -> None:
        for buffer in buffers:
            if buffer in owned and buffer not in settled:
                with back.at(before):
                    back.op("memref.dealloc", [buffer])
            settled.add(buffer)

    following = ops[-1]
    for op in reversed(ops):
        if (written := _written_by(op)) is not None and settled.isdisjoint(map(root_of, written)):
            op.erase()
            continue
        for inner in _blocks_of(op):
            free_buffers(inner, _buffers(inner.arguments))
        free(map(root_of, _buffers(captured_by(op) if len(op.regions) else ())), following)
        free(_made_by(op), following)
        first = op
        if op.name == "scf.while" or op == ops[-1]:
            first = _hand_on(op, owned, settled)
        elif not op.name.startswith("memref.") or op.name == "memref.copy":
            free(map(root_of, _buffers(op.operands)), following)
        following = first
    free(arguments, following)


def _hand_on(op: Op, owned: set[Value], settled: set[Value]) -> Op:
    """Makes each buffer among its operands one that it may keep. Gives the first op that this takes."""
    with back.at(op):
        # It only marks the place.
        first = producer_of(back.constant(0))
        for position, operand in enumerate(op.operands):
            for root in map(root_of, _buffers([operand])):
                if root not in owned or root in settled:
                    op.operands[position] = copy_of(operand)
                settled.add(root)
    return first


def _blocks_of(op: Op) -> list[Block]:
    return [block for region in op.regions for block in region.blocks] if op.name in _FLOW else []


def reuse_buffers(block: Block) -> None:
    """Where a buffer is freed and one of the same size is allocated later, keep the first."""
    freed: dict[tuple[object, ...], list[Op]] = {}
    for op in ops_in(block):
        if op.name == "memref.dealloc":
            if (allocation := defining_op(root_of(op.operands[0]))) is not None and allocation.name == "memref.alloc":
                freed.setdefault((allocation.results[0].type, *allocation.operands), []).append(op)
        elif op.name == "memref.alloc":
            if RESULT not in op.attributes and (twins := freed.get((op.results[0].type, *op.operands))):
                release = twins.pop()
                replace(op, [root_of(release.operands[0])])
                release.erase()
        else:
            for inner in _blocks_of(op):
                reuse_buffers(inner)
