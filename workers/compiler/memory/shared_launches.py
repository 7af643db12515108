"""Chooses the kernels that share a launch on a GPU, and moves them next to each other.

    %q = memref.alloc()                          %q = memref.alloc()
    linalg.generic outs(%q)                      %k = memref.alloc()
    memref.dealloc %wq                   ->      linalg.generic {launch = 0} outs(%q)
    %k = memref.alloc()                          linalg.generic {launch = 0} outs(%k)
    linalg.generic outs(%k)                      memref.dealloc %wq

This is horizontal fusion. Only *siblings* are joined, since those suit similar schedules. They are matmuls or
reductions of one form whose terms come from the same buffer or launch, as those of Q, K and V do, or else maps that
read the results of one launch, as RoPE and a cache's updates do.

The kernels of a launch run side by side, so none may touch what another writes. The exception is a *chain* of two, in
which the second reads each result of the first only for its own result at that place, as `silu(gate) * up` does.

Ops only ever move down, so no write gets ahead of a check. The pass runs after donation, which knows nothing of shared
launches, and before any buffer is reused. It leaves no allocation or free between the kernels of a launch.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from workers.compiler.ir.buffers import inputs_of, outputs_of, root_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, body_of, defining_op, ops_in, walk
from workers.compiler.ir.generic_bodies import call_in
from workers.compiler.ir.marks import CHAINED, FACTORS, LAUNCH, NEST_KIND, NestKind
from workers.compiler.ir.program import Program
from workers.compiler.ir.signature import functions_in
from workers.compiler.memory.accesses import blocks_of
from workers.compiler.memory.effects import Effects, Storage, buffers_in, read_by

_MAPS = (NestKind.MAP, NestKind.UPDATE)
_REDUCTIONS = (NestKind.MATMUL, NestKind.ROWS, NestKind.COLUMNS, NestKind.STRIDED)
# These ops give no value, reject no call, and do nothing but what their effects say.
_MOVABLE = ("linalg.generic", "memref.copy", "memref.dealloc")
# Each distinct kernel of a launch adds to the code of one function, which is compiled as a whole.
_MAX_KERNELS = 4
# A sibling is sought past this many other kernels. Moving further would keep too many buffers alive.
_MAX_PASSED = 4


@dataclass(eq=False)
class _Step:
    """One op of a block, or the kernels of one shared launch."""

    ops: list[Op]
    effects: Effects

    @property
    def is_lone_kernel(self) -> bool:
        return len(self.ops) == 1 and self.ops[0].name == "linalg.generic"


@dataclass(frozen=True)
class _SiblingKey:
    """Two kernels are siblings if they have the same form and a source in common."""

    form: Hashable
    # A source is the launch that wrote a buffer or, if there is none, the buffer itself.
    sources: frozenset[_Step | Value]


@dataclass(frozen=True)
class _Terms:
    """What the reduction loops of a kernel's body read."""

    # These are the positions of the buffers among the body's arguments.
    buffers: Sequence[int]
    # This differs between matmuls that would take different instructions.
    factors: Hashable

    @staticmethod
    def of(function: Op) -> "_Terms":
        ops = [inner for op in ops_in(body_of(function)) if op.name == "scf.for" for inner in walk(op)]
        used = {operand for op in ops for operand in op.operands}
        factors = [
            (*(each.type for each in op.operands), *(op.attributes[name] for name in op.attributes))
            for op in ops
            if op.name == FACTORS
        ]
        arguments = buffers_in(body_of(function).arguments)
        return _Terms([each.arg_number for each in arguments if each in used], tuple(factors))


def share_launches(program: Program) -> None:
    _Planner(program).plan(body_of(program.function))


def _extents_of(generic: Op) -> tuple[Hashable, ...]:
    """Return a kernel's extents, in a form that is equal for two kernels only if they are known to be equal."""
    output = outputs_of(generic)[0]
    origin, dynamic = defining_op(output), iter(object, None)
    if origin is not None and origin.name in ("memref.alloc", "memref.reinterpret_cast"):
        # A view's sizes follow its source, since no view has a dynamic offset.
        dynamic = iter(list(origin.operands)[origin.name != "memref.alloc" :])
    return tuple(next(dynamic) if size < 0 else size for size in output.type.shape)


class _Planner:
    def __init__(self, program: Program) -> None:
        self._storage = Storage(program)
        self._functions = functions_in(program.module)
        self._terms: dict[str, _Terms] = {}
        self._numbers = itertools.count()
        # This has the launch that last wrote each buffer, among those that have been planned.
        self._writers: dict[Value, _Step] = {}

    def plan(self, block: Block) -> None:
        *ops, terminator = ops_in(block)
        if not any(op.name == "linalg.generic" or blocks_of(op) for op in ops):
            return
        # This is a stack, whose top is the next step in program order.
        waiting = [_Step([op], self._storage.effects_of(op)) for op in reversed(ops)]
        while waiting:
            step = waiting.pop()
            for inner in blocks_of(step.ops[0]):
                self.plan(inner)
            if step.is_lone_kernel and self._gather_siblings(step, waiting, terminator):
                continue
            for op in step.ops if step.ops[0].name == "linalg.generic" else ():
                self._writers.update(dict.fromkeys(map(root_of, outputs_of(op)), step))

    def _gather_siblings(self, first: _Step, waiting: list[_Step], terminator: Op) -> bool:
        """Make a launch of a kernel and its siblings, if it has any, both in the block and in `waiting`."""
        key = self._sibling_key_of(first.ops[0])
        launch, is_chain = _Step([*first.ops], first.effects), False
        # A step between two siblings stays in front of the launch, unless it depends on it and so must go behind.
        in_front: list[_Step] = []
        behind: list[_Step] = []
        # `lengths` has those of both lists at the last sibling found. The steps after that one stay where they are.
        effects_behind, lengths = Effects(), (0, 0)
        for step in _nearby(waiting) if key.sources else ():
            may_overtake = not step.effects.conflicts_with(effects_behind)
            is_independent = not step.effects.conflicts_with(launch.effects)
            if may_overtake and step.is_lone_kernel and self._are_siblings(key, step.ops[0]):
                is_chain = not is_independent and len(launch.ops) == 1 and self._is_chain(first, step)
                if is_independent or is_chain:
                    launch = _Step([*launch.ops, *step.ops], launch.effects | step.effects)
                    lengths = len(in_front), len(behind)
                    if is_chain or len(launch.ops) == _MAX_KERNELS:
                        break
                    continue
            if may_overtake and is_independent:
                in_front.append(step)
            elif step.ops[0].name not in _MOVABLE:
                break
            else:
                behind.append(step)
                effects_behind |= step.effects
        if len(launch.ops) == 1:
            return False

        in_front, behind = in_front[: lengths[0]], behind[: lengths[1]]
        del waiting[len(waiting) - len(in_front) - len(behind) - len(launch.ops) + 1 :]
        following = waiting[-1].ops[0] if waiting else terminator
        for op in (op for step in (launch, *behind) for op in step.ops):
            op.move_before(following)
        waiting += reversed([*in_front, launch, *behind])
        number = back.attribute(next(self._numbers))
        for op in launch.ops:
            op.attributes[LAUNCH] = number
            if is_chain:
                op.attributes[CHAINED] = back.attribute("unit")
        return True

    def _sibling_key_of(self, generic: Op) -> _SiblingKey:
        kind = generic.attributes[NEST_KIND].value
        if kind in _MAPS:
            written = [root for root in map(root_of, read_by(generic)) if root in self._writers]
            return _SiblingKey(_MAPS, frozenset(self._writers[root] for root in written))
        if kind not in _REDUCTIONS:
            return _SiblingKey(kind, frozenset())
        call = call_in(generic)
        if (name := call.attributes["callee"].value) not in self._terms:
            self._terms[name] = _Terms.of(self._functions[name])
        roots = [root_of(call.operands[position]) for position in self._terms[name].buffers]
        # Siblings may differ in their columns, which are the last loop, and in the parts of a split K, the first.
        extents = _extents_of(generic)
        form = kind, len(extents), extents[kind != NestKind.ROWS : -1], self._terms[name].factors
        return _SiblingKey(form, frozenset(self._writers.get(root, root) for root in roots))

    def _are_siblings(self, key: _SiblingKey, generic: Op) -> bool:
        other = self._sibling_key_of(generic)
        return key.form == other.form and not key.sources.isdisjoint(other.sources)

    def _is_chain(self, first: _Step, second: _Step) -> bool:
        """Return whether all that ties two reductions is the first's result, which the second reads in place.

        A reduction has a buffer among its inputs only to say that it is read so: see `fusion/epilogues.py`.
        """
        (one,), (other,) = first.ops, second.ops
        link, *more = map(root_of, outputs_of(one))
        if more or one.attributes[NEST_KIND].value in _MAPS or _extents_of(one) != _extents_of(other):
            return False
        other_reads = self._storage.behind(each for each in read_by(other) if root_of(each) != link)
        is_tied_otherwise = Effects(other_reads, second.effects.writes).conflicts_with(first.effects)
        return link in map(root_of, inputs_of(other)) and not is_tied_otherwise


def _nearby(waiting: Sequence[_Step]) -> Iterator[_Step]:
    """Yield the next steps, as far as a sibling is sought."""
    kernels = 0
    for step in reversed(waiting):
        yield step
        kernels += len(step.ops[0].regions) > 0
        if kernels >= _MAX_KERNELS + _MAX_PASSED:
            return
