"""Reports a use of a `wgmma`'s registers before its group has been waited for.

Each register that a `wgmma` of the function names gets a tag: one more register, with the event of the last `wgmma`
that used it. Any other instruction checks the tag first. A `mov` between registers copies the tag instead, because LLVM
writes such moves for a loop's variables, and the assembler removes them.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from workers.compiler.backends.emulation.hopper import ordering
from workers.compiler.backends.emulation.hopper.routines import routine, when, word
from workers.compiler.backends.emulation.hopper.state import Thread, this_thread
from workers.compiler.backends.emulation.ptx_syntax import Instruction, Variable
from workers.compiler.backends.emulation.values import U64, Type, Value


@dataclass(frozen=True)
class Operands:
    """How the translator of a PTX function reads and writes an operand, given its text, and declares a register."""

    read: Callable[[str, Type], Value]
    write: Callable[[str, Value], None]
    declare: Callable[[Variable], object]


def registers_in(operand: str) -> list[str]:
    return re.findall(r"[%$\w]+", operand)


@routine
def check_use(thread: Value, tag: Value) -> None:
    with when(ordering.is_pending(thread, tag)):
        Thread(thread).report("a wgmma's accumulator or A register is used before wgmma.wait_group has completed it")


@routine
def note_write(thread: Value) -> None:
    """Demand a new `wgmma.fence`. LLVM may sink arithmetic below a group's fence, and the assembler allows for that."""
    lane = Thread(thread).lane
    lane.is_fenced.set(lane.is_in_group.get())


def _is_move(instruction: Instruction) -> bool:
    """Say whether an instruction only copies registers, which it may also pack or unpack."""
    names = (name for each in instruction.operands for name in registers_in(each))
    return instruction.opcode.startswith("mov.") and all(name.startswith("%") for name in names)


class RegisterGuard:
    """The tags of one function. Creating it emits their declarations."""

    def __init__(self, instructions: Sequence[Instruction], operands: Operands) -> None:
        self._operands = operands
        multiplies = [each.operands for each in instructions if each.opcode.startswith("wgmma.mma_async")]
        self._accumulators = {name for each in multiplies for name in registers_in(each[0])}
        moves = [
            pair
            for each in instructions
            if _is_move(each)
            for pair in itertools.product(*map(registers_in, each.operands))
        ]
        while copies := {target for target, source in moves if source in self._accumulators} - self._accumulators:
            self._accumulators |= copies
        # A register of A may be read while it is in flight, but not written.
        fragments = {name for each in multiplies if each[1][0] == "{" for name in registers_in(each[1])}
        self._tagged = self._accumulators | fragments
        for name in sorted(self._tagged):
            operands.declare(Variable(f"tag {name}", "reg", element_bits=64, count=1, alignment=8))
        self.tag(sorted(self._tagged), word(0))

    def tag(self, registers: Iterable[str], event: Value) -> None:
        for name in registers:
            self._operands.write(f"tag {name}", event)

    def check_reads(self, registers: Iterable[str]) -> None:
        self._check(name for name in registers if name in self._accumulators)

    def _check(self, registers: Iterable[str]) -> None:
        for name in registers:
            check_use(this_thread(), self._operands.read(f"tag {name}", U64))

    def before(self, instruction: Instruction) -> None:
        """Emit the checks for an instruction that is not a `wgmma`."""
        if not self._tagged or not instruction.operands:
            return
        first, *others = instruction.operands
        if _is_move(instruction) and self._accumulators.issuperset(registers_in(first)):
            sources = [name for name in registers_in(others[0]) if name in self._accumulators]
            tags = [self._operands.read(f"tag {name}", U64) for name in sources]
            self.tag(registers_in(first), functools.reduce(Value.maximum, tags, word(0)))
            return
        self.check_reads(name for each in others for name in registers_in(each))
        if written := [name for name in registers_in(first) if name in self._tagged]:
            self._check(written)
            note_write(this_thread())
