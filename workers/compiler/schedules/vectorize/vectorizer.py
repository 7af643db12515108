"""Emits a scalar body for several neighbouring iterations at once.

A value stays one scalar while all lanes agree on it, and a ramp while it grows evenly from lane to lane. So a load
knows whether it is a broadcast, a run of neighbours or a gather. What those become is up to the target's subclass.
"""

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Block, Op, Value, body_of, captured_by, ops_in
from workers.compiler.ir.cpu_lowering import IN_LIBM
from workers.compiler.ir.vectors import vector_of
from workers.compiler.kernels.kernel import FACTORS, IN_ORDER, TERM
from workers.compiler.schedules.vectorize.loops import Carried, Num, loop, pick

_INDEX_CASTS = ("arith.index_cast", "arith.index_castui")
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")


class NotWidened(Exception):
    """The body does something that lanes cannot do together."""


@dataclass(frozen=True)
class Ramp:
    first: Num
    step: Num
    # The step is 0 or 1.
    is_flag: bool = False


@dataclass(frozen=True)
class Spread:
    vector: Value


# A plain value is the same in every lane.
Wide: TypeAlias = "Value | Ramp | Spread | Address"


@dataclass(frozen=True)
class Address:
    buffer: Value
    # In elements of this many bytes.
    position: Wide
    size: int
    # Of a complex number.
    part: int = 0

    def at(self, position: Num, type_: str) -> Value:
        element = back.offset(self.buffer, position.typed("i64"), f"!llvm.array<{self.size} x i8>")
        return back.offset(element, self.part, type_) if self.part else element


def is_uniform(value: Wide) -> bool:
    return not isinstance(value, Ramp | Spread)


def as_number(value: Value) -> Num:
    owner = getattr(value.owner, "operation", None)
    if owner is not None and owner.name == "arith.constant":
        return Num(int(owner.attributes["value"].value))
    return Num(back.resize(value, "index"))


def term_of(op: Op) -> Op | None:
    """The mark in a reduction's loop. Any other op has none."""
    return next((inner for inner in ops_in(body_of(op)) if inner.name == TERM), None) if op.name == "scf.for" else None


class Widener(abc.ABC):
    def __init__(self, fold: Callable[["Widener", Op], Sequence[Wide]]) -> None:
        self.width = 1
        # How many lanes have an iteration, if not all do. At least one has.
        self.active: Num | None = None
        # The lanes that took the branch that is being emitted.
        self.taken: Value | None = None
        self.values: dict[Value, Wide] = {}
        self._fold = fold

    @abc.abstractmethod
    def load_lanes(self, address: Address, type_: str) -> Value:
        """From a position that differs between lanes."""

    @abc.abstractmethod
    def store_lanes(self, address: Address, vector: Value) -> None:
        """To neighbours."""

    def diverge(self, op: Op, condition: Value) -> list[Wide]:
        """An `scf.if` on which lanes disagree."""
        raise NotWidened

    def is_scalar_only(self, op: Op) -> bool:
        return op.name in IN_LIBM

    def scope(self, width: int | None = None, active: Num | None = None) -> Self:
        """For a region, whose values are unknown after it. With a `width`, the lanes are new ones."""
        inner = copy.copy(self)
        inner.values = dict(self.values)
        if width is not None:
            inner.width, inner.active, inner.taken = width, active if width > 1 else None, None
        return inner

    def ramp(self, first: Num, step: Num, is_flag: bool = False) -> Wide:
        return first.value if self.width == 1 or step.known == 0 else Ramp(first, step, is_flag)

    def vector(self, value: Wide, type_: str = "index") -> Value:
        """`type_` is what a ramp becomes."""
        if isinstance(value, Spread):
            return value.vector
        if not isinstance(value, Ramp):
            return vectors.splat(value, self.width)
        first, step = (vectors.splat(each.typed(type_), self.width) for each in (value.first, value.step))
        return back.value("arith.addi", [first, back.value("arith.muli", [vectors.iota(type_, self.width), step])])

    def spread(self, vector: Value) -> Wide:
        return vector if self.width == 1 else Spread(vector)

    def load(self, address: Address, type_: str) -> Wide:
        if is_uniform(address.position):
            return back.value("llvm.load", [address.at(as_number(address.position), type_)], type_)
        return Spread(self.load_lanes(address, type_))

    def store(self, address: Address, vector: Value) -> None:
        if self.width == 1:
            back.op("llvm.store", [vector, address.at(as_number(address.position), str(vector.type))])
        else:
            self.store_lanes(address, vector)

    def evaluate(self, wanted: Sequence[Value], *blocks: Block) -> list[Wide]:
        """Emits those ops of the blocks, outermost first, that these values need and that it has not emitted yet."""
        missing, needed = {value for value in wanted if value not in self.values}, []
        for op in reversed([op for block in blocks for op in ops_in(block)] if missing else []):
            if not missing.isdisjoint(op.results):
                operands = list(op.operands)
                needed.append((op, operands))
                used = [*operands, *captured_by(op)] if len(op.regions) else operands
                missing.update(value for value in used if value not in self.values)
        for op, operands in reversed(needed):
            self.values.update(zip(op.results, self._emit(op, [self.values[each] for each in operands]), strict=True))
        return [self.values[value] for value in wanted]

    def vectors(self, wanted: Sequence[Value], *blocks: Block) -> list[Value]:
        found = self.evaluate(wanted, *blocks)
        return [self.vector(each, str(value.type)) for each, value in zip(found, wanted, strict=True)]

    def yielded(self, block: Block, arguments: Sequence[Wide] = ()) -> list[Value]:
        """As vectors."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        return self.vectors(list(ops_in(block)[-1].operands), block)

    def _emit(self, op: Op, operands: list[Wide]) -> Sequence[Wide]:
        match op.name:
            case "llvm.getelementptr" if isinstance(operands[0], Address):
                return [replace(operands[0], part=op.attributes["rawConstantIndices"][0])]
            case "llvm.getelementptr":
                size = int(str(op.attributes["elem_type"]).split("<")[1].split()[0])
                return [Address(operands[0], operands[1], size)]
            case "llvm.load" if isinstance(operands[0], Address):
                return [self.load(operands[0], str(op.results[0].type))]
            case "scf.for" if term_of(op):
                return self._fold(self, op)
            case "scf.for":
                return self._loop(op, operands)
            case "scf.if":
                return self._branch(op, operands[0])
            case "scf.while":
                return self._repeat(op, operands)
            case name if name in (TERM, IN_ORDER, FACTORS):
                return operands
        if all(map(is_uniform, operands)):
            return list(self._copy(op, operands).results)
        return [ramp] if (ramp := self._as_ramp(op, operands)) is not None else self._lanewise(op, operands)

    def _copy(self, op: Op, operands: Sequence[Value]) -> Op:
        if len(op.regions):
            raise NotImplementedError(op.name)
        twin = back.clone(op)
        for position, operand in enumerate(operands):
            twin.operands[position] = operand
        return twin

    def _as_ramp(self, op: Op, operands: list[Wide]) -> "Wide | None":
        type_ = str(op.results[0].type)
        if type_ not in ("index", "i64") or any(isinstance(each, Spread) for each in operands):
            return None
        if op.name in _INDEX_CASTS:
            return operands[0]
        if op.name not in ("arith.addi", "arith.subi", "arith.muli", "arith.select") or type_ != "index":
            return None
        left, right = (each if isinstance(each, Ramp) else Ramp(as_number(each), Num(0)) for each in operands[-2:])
        if op.name == "arith.addi":
            first, step = left.first + right.first, left.step + right.step
        elif op.name == "arith.subi":
            first, step = left.first - right.first, left.step - right.step
        elif op.name == "arith.select":
            is_flag = {left.step.known, right.step.known} <= {0, 1}
            return Ramp(pick(operands[0], left.first, right.first), pick(operands[0], left.step, right.step), is_flag)
        elif 0 in (left.step.known, right.step.known):
            first, step = left.first * right.first, left.step * right.first + left.first * right.step
        else:
            return None
        return Ramp(first, step, (left.is_flag and step is left.step) or (right.is_flag and step is right.step))

    def _lanewise(self, op: Op, operands: list[Wide]) -> list[Wide]:
        wide = [self.vector(each, str(own.type)) for each, own in zip(operands, op.operands, strict=True)]
        if self.is_scalar_only(op):
            lanes = [self._copy(op, each).results for each in zip(*map(vectors.split, wide), strict=True)]
            return [Spread(vectors.join(each)) for each in zip(*lanes, strict=True)]
        if not op.name.startswith(("arith.", "math.", "llvm.intr.", "llvm.call_intrinsic")):
            raise NotWidened
        if op.name in _DIVISIONS and (mask := self.mask()) is not None:
            # An idle lane must not trap.
            wide[1] = vectors.select(mask, wide[1], vectors.filled(1, str(op.results[0].type), self.width))
        twin = self._copy(op, wide)
        for result in twin.results:
            result.set_type(back.type(vector_of(result.type, self.width)))
        return [Spread(result) for result in twin.results]

    def mask(self) -> "Value | None":
        if self.taken is not None or self.active is None:
            return self.taken
        return vectors.first_lanes(self.active.typed("i32"), self.width)

    def _is_shared(self, op: Op, operands: Sequence[Wide]) -> bool:
        """Whether all lanes would do the same in its regions."""
        return self.width == 1 or all(map(is_uniform, (*operands, *(self.values[each] for each in captured_by(op)))))

    def _branch(self, op: Op, condition: Wide) -> list[Wide]:
        if not is_uniform(condition):
            return self.diverge(op, self.vector(condition))
        inner = self.scope(1) if self._is_shared(op, []) else self
        then, otherwise = (region.blocks[0] for region in op.regions)
        types = [vector_of(result.type, inner.width) for result in op.results]
        found = back.branch(
            condition, lambda: inner.scope().yielded(then), lambda: inner.scope().yielded(otherwise), types
        )
        return list(map(inner.spread, found))

    def _loop(self, op: Op, operands: list[Wide]) -> list[Wide]:
        if not all(map(is_uniform, operands[:3])):
            raise NotWidened
        inner = self.scope(1) if self._is_shared(op, operands) else self

        def turn(counter: Value, carried: Carried) -> Carried:
            return inner.scope().yielded(body_of(op), [counter, *map(inner.spread, carried)])

        initial = [inner.vector(each, str(own.type)) for each, own in zip(operands[3:], op.results, strict=True)]
        if str(op.operands[0].type) == "index" and "unsignedCmp" not in op.attributes:
            start, stop, step = map(as_number, operands[:3])
            results = loop(start, stop, step, lambda counter, carried: turn(counter.value, carried), initial, None)
            return list(map(inner.spread, results))
        # A loop from the source keeps the type of its counter, and the way that it compares it.
        types, attributes = [each.type for each in initial], {name: op.attributes[name] for name in op.attributes}
        twin = back.op("scf.for", [*operands[:3], *initial], types, regions=1, **attributes)
        counter, *carried = (block := back.block(twin.regions[0], [op.operands[0].type, *types])).arguments
        with back.at(block):
            back.op("scf.yield", turn(counter, carried))
        return list(map(inner.spread, twin.results))

    def _repeat(self, op: Op, operands: list[Wide]) -> list[Wide]:
        if not self._is_shared(op, operands):
            raise NotWidened
        twin = back.op("scf.while", operands, [result.type for result in op.results], regions=2)
        for region, own, end in zip(op.regions, twin.regions, ("scf.condition", "scf.yield"), strict=True):
            block = back.block(own, [argument.type for argument in region.blocks[0].arguments])
            with back.at(block):
                back.op(end, self.scope(1).yielded(region.blocks[0], list(block.arguments)))
        return list(twin.results)
