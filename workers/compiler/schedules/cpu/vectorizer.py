"""Lanes on a CPU: vectors, with masks for the end of a loop and for branches."""

import functools
from collections.abc import Callable

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Block, Op, Value
from workers.compiler.ir.vectors import vector_of
from workers.compiler.schedules.vectorize.loops import Num, both
from workers.compiler.schedules.vectorize.vectorizer import Address, Ramp, Spread, Wide, Widener


class CpuWidener(Widener):
    def load_lanes(self, address: Address, type_: str) -> Value:
        position, vector, alignment = address.position, vector_of(type_, self.width), _alignment(type_)

        def gathered() -> Value:
            indices = self.vector(position, "i64")
            pointers = back.value(
                "llvm.getelementptr",
                [address.buffer, indices],
                vector_of(POINTER, self.width),
                rawConstantIndices=f"array<i32: {-(2**31)}>",
                elem_type=type_,
            )
            mask = self.mask() or vectors.filled("true", "i1", self.width)
            operands = [pointers, mask, vectors.zeros(type_, self.width)]
            return back.value("llvm.intr.masked.gather", operands, vector, alignment=f"{alignment} : i32")

        if not isinstance(position, Ramp):
            return gathered()

        def run(first: Num, mask: Value | None) -> Value:
            pointer = address.at(first, type_)
            if mask is None:
                return back.value("llvm.load", [pointer], vector, alignment=alignment)
            operands = [pointer, mask, vectors.zeros(type_, self.width)]
            return back.value("llvm.intr.masked.load", operands, vector, alignment=f"{alignment} : i32")

        def repeated() -> Value:
            return vectors.splat(back.value("llvm.load", [address.at(position.first, type_)], type_), self.width)

        def backwards() -> Value:
            mask = self.mask()
            return _reversed(run(position.first - (self.width - 1), mask and _reversed(mask)))

        def if_step(step: int, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
            return back.branch(position.step.equals(step), lambda: [then()], lambda: [otherwise()], [vector])[0]

        forwards = lambda: run(position.first, self.mask())  # noqa: E731
        if (step := position.step.known) is not None:
            return {1: forwards, -1: backwards}.get(step, gathered)()
        return if_step(1, forwards, repeated if position.is_flag else functools.partial(if_step, 0, repeated, gathered))

    def store_lanes(self, address: Address, vector: Value) -> None:
        assert isinstance(address.position, Ramp)
        type_ = vectors.scalar_type(vector)
        pointer, alignment = address.at(address.position.first, type_), _alignment(type_)
        if (mask := self.mask()) is None:
            back.op("llvm.store", [vector, pointer], alignment=alignment)
        else:
            back.op("llvm.intr.masked.store", [vector, pointer, mask], alignment=f"{alignment} : i32")

    def diverge(self, op: Op, condition: Value) -> list[Wide]:
        """Each side runs under its mask, unless no lane takes it."""
        types, outer = [str(result.type) for result in op.results], self.mask()

        def side(block: Block, taken: Value) -> list[Value]:
            inner = self.scope()
            inner.taken = taken if outer is None else both(outer, taken)
            is_any = back.value("llvm.intr.vector.reduce.or", [inner.taken], "i1")
            wide = [vector_of(type_, self.width) for type_ in types]
            blank = lambda: [vectors.zeros(type_, self.width) for type_ in types]  # noqa: E731
            return back.branch(is_any, lambda: inner.yielded(block), blank, wide)

        then = side(op.regions[0].blocks[0], condition)
        inverse = back.value("arith.xori", [condition, vectors.filled("true", "i1", self.width)])
        otherwise = side(op.regions[1].blocks[0], inverse)
        return [Spread(vectors.select(condition, *pair)) for pair in zip(then, otherwise, strict=True)]


def _alignment(type_: str) -> int:
    return int(back.type(type_).width) // 8


def _reversed(vector: Value) -> Value:
    return vectors.shuffle(vector, vector, range(vectors.width_of(vector))[::-1])
