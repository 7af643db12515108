"""Keeps a program correct when the caller passes a donated argument as the storage for a result.

Only the caller knows whether it will, so the host program compares the two addresses at run time. If the kernel that
writes the result reads the argument elementwise, it gets a second version that works in place:

    %y = memref.alloc()                       scf.if (address of %y == address of %x) {
    linalg.generic ins(%x) outs(%y)    ->       linalg.generic ins(%y) outs(%y)
                                              } else {
                                                linalg.generic ins(%x) outs(%y)
                                              }

An update, or a loop, starts from a copy of the argument, and the support library skips a copy of a buffer to itself.

If the argument is needed in any other way once the writing starts, the program writes a temporary instead, and copies
that to the result at the end. So it does if the call could still be rejected then, by a check that `checks.py` cannot
move ahead. Such a check does not count for an argument that is marked `farm.mutable`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.buffers import RESULT, address_of, allocate_like, count_of, root_of, viewed_like
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, defining_op, ops_in
from workers.compiler.ir.signature import Donation
from workers.compiler.memory.accesses import accesses_in, in_order, next_after
from workers.compiler.memory.checks import last_rejection
from workers.compiler.memory.in_place import (
    ReadPattern,
    is_read_by_own_columns,
    overwriters,
    read_from_outputs,
    read_pattern_of,
)


@dataclass(frozen=True)
class _DonatedBuffer:
    """A donated argument, the allocation of the result that may replace it, and how their uses overlap."""

    argument: Value
    allocation: Op
    # This is the first op to access the result.
    writer: Op
    # This is the first op that may change the argument, if the two coincide. Copying it to the result does not.
    first_change: Op
    # This says how the writer reads the argument. It is None if the argument is dead by then, or is only copied.
    pattern: ReadPattern | None

    @property
    def storage(self) -> Value:
        return self.allocation.results[0]


def donate(function: Op, donations: Sequence[Donation]) -> dict[int, bool]:
    """Rewrite a function for its donations, and say for each donated result whether it now has its storage.

    A result whose sizes a loop or a branch decides does not, and is left to `place_results`.
    """
    if not donations:
        return {}
    terminator = ops_in(block := body_of(function))[-1]
    by_result: dict[int, _DonatedBuffer] = {}
    for donation in donations:
        result = donation.result
        allocation = defining_op(root_of(terminator.operands[result]))
        if allocation is not None and allocation.name == "memref.alloc":
            allocation.attributes[RESULT] = back.attribute(result)
            # The function's first parameter is the runtime's state, and the program's arguments follow it.
            by_result[result] = _analyze(block.arguments[1 + donation.argument], allocation)

    # A call that is rejected must leave its arguments unchanged, so nothing is written in place before the last check.
    changes = in_order(each.first_change for each in by_result.values())
    last_check = last_rejection(changes[0]) if changes else None
    mutable = {donation.result for donation in donations if donation.is_mutable}
    in_place = []
    for result, each in by_result.items():
        is_checked = last_check is None or result in mutable or last_check.is_before_in_block(each.first_change)
        if each.pattern is ReadPattern.ANYWHERE or not is_checked:
            # Views of the storage may come before the writer.
            with back.at(next_after(each.allocation)):
                _write_through_temporary(each, _is_in_place(each), terminator)
        elif each.pattern:
            in_place.append(each)
    by_writer: dict[Op, list[_DonatedBuffer]] = {}
    for each in in_place:
        by_writer.setdefault(each.writer, []).append(each)
    for writer, group in by_writer.items():
        with back.at(writer):
            _write_in_place(writer, group, terminator)
    return {donation.result: donation.result in by_result for donation in donations}


def _analyze(argument: Value, allocation: Op) -> _DonatedBuffer:
    """Find the first access to a result, and how the argument is read from there on."""
    block, storage = allocation.block, allocation.results[0]
    writer, *later = accesses_in(block, storage)
    pattern: ReadPattern | None = ReadPattern.ANYWHERE
    if overwriters(block, argument, storage) == []:
        pattern = None
    elif writer.name == "linalg.generic" and accesses_in(block, argument)[-1] == writer:
        is_own = is_read_by_own_columns(writer, argument)
        pattern = ReadPattern.ELEMENTWISE if is_own else read_pattern_of(writer, argument)
    is_copy = writer.name == "memref.copy" and root_of(writer.operands[0]) == argument
    return _DonatedBuffer(argument, allocation, writer, later[0] if is_copy else writer, pattern)


def _is_in_place(donation: _DonatedBuffer) -> Value:
    """Emit a test of whether the caller passed the argument as the result's storage."""
    return back.compare("eq", address_of(donation.storage), address_of(donation.argument))


def _combined(name: str, conditions: Sequence[Value]) -> Value:
    return functools.reduce(lambda *pair: back.value(f"arith.{name}", pair), conditions)


def _write_through_temporary(donation: _DonatedBuffer, is_needed: Value, terminator: Op) -> Value:
    """Make the program write a temporary if `is_needed`, and copy it to the result's storage at the very end.

    Return the buffer that the program now writes, which is the temporary or else the storage.
    """
    storage = donation.storage
    # The uses are listed first, so that those which the branch below adds keep the storage.
    accesses = [(use.owner.operation, use.operand_number) for use in storage.uses]
    (buffer,) = back.branch(is_needed, lambda: [allocate_like(storage)], lambda: [storage], [storage.type])
    for user, number in accesses:
        # The test for a shared address must still see the caller's storage, and the sizes are the same in both.
        if user.name not in ("memref.dim", "memref.extract_aligned_pointer_as_index"):
            user.operands[number] = buffer

    def move() -> None:
        back.op("memref.copy", [buffer, storage])
        back.op("memref.dealloc", [buffer])

    with back.at(terminator):
        back.branch(is_needed, move)
    terminator.operands[donation.allocation.attributes[RESULT].value] = storage
    return buffer


def _write_in_place(generic: Op, group: Sequence[_DonatedBuffer], terminator: Op) -> None:
    """Add a version of a kernel that reads its donated arguments from its outputs, and choose between them at run time.

    That one version serves any subset of the donations: an argument that the caller kept is first copied to its output.
    """
    in_place = [_is_in_place(each) for each in group]
    sizes_agree = [
        back.compare("eq", count_of(each.argument), count_of(each.storage))
        for each in group
        if each.pattern is ReadPattern.ELEMENTWISE_IF_SAME_SIZE
    ]
    outputs = {each.argument: each.storage for each in group}
    condition = _combined("ori", in_place)
    if sizes_agree:
        # An argument that turns out to be broadcast cannot be overwritten, so then the results go through temporaries.
        fits = _combined("andi", sizes_agree)
        condition, sizes_differ = back.value("arith.andi", [condition, fits]), back.compare("eq", fits, 0)
        for each, is_in_place in zip(group, in_place, strict=True):
            outputs[each.argument] = _write_through_temporary(
                each, back.value("arith.andi", [is_in_place, sizes_differ]), terminator
            )

    def overwrite() -> None:
        # A lone donation gets here only if it is in place. Of several, those that are in place skip their copy.
        if len(group) > 1:
            for each in group:
                back.op("memref.copy", [viewed_like(each.argument, each.allocation), outputs[each.argument]])
        read_from_outputs(back.clone(generic), outputs)

    def write_separately() -> None:
        back.clone(generic)

    back.branch(condition, overwrite, write_separately)
    generic.erase()
