"""Says which allocations are the results' storage, so that the caller can supply it."""

from collections.abc import Mapping

from workers.compiler.ir.buffers import RESULT, root_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, body_of, defining_op, ops_in

# Takes a temporary and gives the result, which is a copy if the caller has storage for it.
DELIVER = "farm.deliver"


def place_results(function: Op, donated: Mapping[int, bool]) -> None:
    """`donated` says of each donated result whether it has its storage already."""
    terminator = ops_in(body := body_of(function))[-1]
    for number, result in enumerate(terminator.operands):
        if donated.get(number):
            continue
        # A donated argument may be read until the end.
        allocations = None if number in donated else _allocations_of(result, body)
        for allocation in allocations or ():
            allocation.attributes[RESULT] = back.attribute(number)
        if not allocations:
            with back.at(terminator):
                terminator.operands[number] = back.value(DELIVER, [result], **{RESULT: number})
    types = ([each.type for each in values] for values in (body.arguments, terminator.operands))
    function.attributes["function_type"] = back.function_type(*types)


def _allocations_of(buffer: Value, block: Block) -> list[Op] | None:
    """Those that it may come from, if exactly one of them runs, and once."""
    root = root_of(buffer)
    if (op := defining_op(root)) is None or op.block != block:
        return None
    if op.name != "scf.if":
        return [op] if op.name == "memref.alloc" else None
    position = list(op.results).index(root)
    sides = [
        _allocations_of(ops_in(side)[-1].operands[position], side) for side in (each.blocks[0] for each in op.regions)
    ]
    return [allocation for side in sides for allocation in side or ()] if all(sides) else None
