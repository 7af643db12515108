"""Works out which storage an op of the host program reads and writes, to tell whether two ops may change places."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from workers.compiler.ir.buffers import RESULT, inputs_of, outputs_of, root_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, body_of, captured_by, defining_op, ops_in, parent_of
from workers.compiler.ir.generic_bodies import call_in
from workers.compiler.ir.program import Program
from workers.compiler.memory.accesses import blocks_of

# These ops take a buffer, but do not touch its elements.
_VIEWS = ("memref.cast", "memref.reinterpret_cast", "memref.dim")


@dataclass(frozen=True)
class Effects:
    """The buffers that some ops may read and write. A free counts as a write."""

    reads: frozenset[Value] = frozenset()
    writes: frozenset[Value] = frozenset()

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(self.reads | other.reads, self.writes | other.writes)

    def conflicts_with(self, other: "Effects") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def buffers_in(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if isinstance(value.type, back.ir.MemRefType)]


def read_by(generic: Op) -> list[Value]:
    """Return a kernel's inputs, and the buffers that its body loads from."""
    return [*inputs_of(generic), *buffers_in(call_in(generic).operands)]


class Storage:
    """Knows which buffers may be the same memory. That holds until `hoisting.py` gives temporaries their slots."""

    def __init__(self, program: Program) -> None:
        # The function's first parameter is the runtime's state, and the program's arguments follow it.
        arguments = body_of(program.function).arguments
        self._donated = {each.result: arguments[1 + each.argument] for each in program.signature.donations}

    def effects_of(self, op: Op) -> Effects:
        if op.name in _VIEWS:
            return Effects()
        if op.name == "linalg.generic":
            return Effects(self.behind(read_by(op)), self.behind(outputs_of(op)))
        if op.name == "memref.copy":
            return Effects(self.behind([op.operands[0]]), self.behind([op.operands[1]]))
        # Any other op is taken to write whatever it is given.
        return Effects(writes=self.behind(buffers_in([*op.operands, *(captured_by(op) if len(op.regions) else ())])))

    def behind(self, buffers: Iterable[Value]) -> frozenset[Value]:
        """Return the buffers that these are views of, and every other buffer that those may turn out to be."""
        found: set[Value] = set()
        waiting = list(buffers)
        while waiting:
            if (root := root_of(waiting.pop())) not in found:
                found.add(root)
                waiting += buffers_in(self._alternatives(root))
        return frozenset(found)

    def _alternatives(self, root: Value) -> Iterator[Value]:
        op = defining_op(root)
        if op is None:
            # What a loop carries starts as one of its operands. The entry function has no operands.
            yield from parent_of(cast(Block, root.owner).operations[0].operation).operands
        elif op.name == "memref.alloc":
            if RESULT in op.attributes and op.attributes[RESULT].value in self._donated:
                yield self._donated[op.attributes[RESULT].value]
        else:
            yield from op.operands
            yield from (value for block in blocks_of(op) for value in ops_in(block)[-1].operands)
