"""Keeps a program right when the storage for a result turns out to be the argument that was donated to it.

Only the caller knows whether it will be, so the host program compares the two addresses. Where the argument is still
needed once the writing starts, the result takes a detour through a temporary.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workers.compiler.ir.buffers import RESULT, address_of, allocate_like, count_of, root_of, viewed_like
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, defining_op, ops_in, parent_of, walk
from workers.compiler.memory.in_place import Reading, read_from_outputs, reading_of

_VIEWS = ("memref.cast", "memref.reinterpret_cast")
_CHECKS = ("farm_check", "farm_merge_dimensions")


@dataclass(frozen=True)
class _Donation:
    argument: Value
    allocation: Op
    # The first op to touch the result, and its place in the function.
    writer: Op
    place: int
    # How that op reads the argument, or None if the argument is done with by then.
    reading: Reading | None

    @property
    def storage(self) -> Value:
        return self.allocation.results[0]


def donate(function: Op, donations: Sequence[tuple[int, int]]) -> dict[int, bool]:
    """Gives, for each donated result, whether it now has its storage. One from a loop or a branch does not."""
    if not donations:
        return {}
    ops = ops_in(block := body_of(function))
    # An op's hash follows its contents, so no op that changes is a key.
    places = {op: place for place, op in enumerate(ops) if op.name != "memref.alloc"}
    found: dict[int, _Donation] = {}
    for argument, result in donations:
        allocation = defining_op(root_of(ops[-1].operands[result]))
        if allocation is not None and allocation.name == "memref.alloc":
            allocation.attributes[RESULT] = back.attribute(result)
            # The state of the run comes before the arguments.
            found[result] = _study(block.arguments[1 + argument], allocation, ops, places)

    # A call that is refused must leave the arguments as they were.
    bounded = {each.allocation for each in found.values() if each.reading is Reading.IN_STEP}
    last_refusal = max((place for place, op in enumerate(ops) if op not in bounded and _may_refuse(op)), default=-1)
    in_step: dict[int, list[_Donation]] = {}
    for each in found.values():
        if each.reading is Reading.ANYWHERE or each.place <= last_refusal:
            with back.at(each.writer):
                _detour(each, _is_in_place(each), ops[-1])
        elif each.reading:
            in_step.setdefault(each.place, []).append(each)
    for place, group in in_step.items():
        with back.at(ops[place]):
            _write_in_place(ops[place], group, ops[-1])
    return {result: result in found for _, result in donations}


def _study(argument: Value, allocation: Op, ops: Sequence[Op], places: dict[Op, int]) -> _Donation:
    def place_of(op: Op) -> int:
        while op not in places:
            op = parent_of(op)
        return places[op]

    place = min(map(place_of, _accesses(allocation.results[0])))
    last_read, writer = max(map(place_of, _accesses(argument)), default=-1), ops[place]
    reading: Reading | None = Reading.ANYWHERE
    # A copy of a buffer onto itself is skipped.
    if last_read < place or (last_read == place and writer.name == "memref.copy"):
        reading = None
    elif last_read == place and writer.name == "linalg.generic":
        reading = reading_of(writer, argument)
    return _Donation(argument, allocation, writer, place, reading)


def _accesses(buffer: Value) -> Iterator[Op]:
    for user in (use.owner.operation for use in buffer.uses):
        if user.name in _VIEWS:
            yield from _accesses(user.results[0])
        elif user.name != "memref.dim":
            yield user


def _may_refuse(op: Op) -> bool:
    """A check may fail, and a size that is not static may be too large."""
    return any(
        (each.name == "func.call" and each.attributes["callee"].value in _CHECKS)
        or (each.name == "memref.alloc" and len(each.operands) > 0)
        for each in (op, *(walk(op) if op.name.startswith("scf.") else ()))
    )


def _is_in_place(donation: _Donation) -> Value:
    return back.compare("eq", address_of(donation.storage), address_of(donation.argument))


def _combined(name: str, conditions: Sequence[Value]) -> Value:
    return functools.reduce(lambda *pair: back.value(f"arith.{name}", pair), conditions)


def _detour(donation: _Donation, is_needed: Value, terminator: Op) -> Value:
    """Gives the buffer that the program now works on. The storage gets its contents last of all."""
    storage = donation.storage
    accesses = [(use.owner.operation, use.operand_number) for use in storage.uses]
    (buffer,) = back.branch(is_needed, lambda: [allocate_like(storage)], lambda: [storage], [storage.type])
    for user, position in accesses:
        if user.name not in ("memref.dim", "memref.extract_aligned_pointer_as_index"):
            user.operands[position] = buffer

    def move() -> None:
        back.op("memref.copy", [buffer, storage])
        back.op("memref.dealloc", [buffer])

    with back.at(terminator):
        back.branch(is_needed, move)
    terminator.operands[donation.allocation.attributes[RESULT].value] = storage
    return buffer


def _write_in_place(generic: Op, group: Sequence[_Donation], terminator: Op) -> None:
    """One more kernel serves any choice of donations: the arguments that were held back are first copied over."""
    in_place = [_is_in_place(each) for each in group]
    sizes_agree = [
        back.compare("eq", count_of(each.argument), count_of(each.storage))
        for each in group
        if each.reading is Reading.IN_STEP_IF_AS_LARGE
    ]
    outputs = {each.argument: each.storage for each in group}
    condition = _combined("ori", in_place)
    if sizes_agree:
        fits = _combined("andi", sizes_agree)
        condition, misfits = back.value("arith.andi", [condition, fits]), back.compare("eq", fits, 0)
        for each, is_in_place in zip(group, in_place, strict=True):
            outputs[each.argument] = _detour(each, back.value("arith.andi", [is_in_place, misfits]), terminator)

    def overwrite() -> None:
        for each in group if len(group) > 1 else ():
            back.op("memref.copy", [viewed_like(each.argument, each.allocation), outputs[each.argument]])
        read_from_outputs(back.clone(generic), outputs)

    def write_apart() -> None:
        back.clone(generic)

    back.branch(condition, overwrite, write_apart)
    generic.erase()
