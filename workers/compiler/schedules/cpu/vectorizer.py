"""Vector loads, stores and branches on a CPU, with masks for the end of a loop and for lanes that diverge."""

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Block, Op, Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.ir.vectors import vector_of
from workers.compiler.schedules.vectorize.lanes import Address, Lanes, Ramp, Varying
from workers.compiler.schedules.vectorize.loops import when
from workers.compiler.schedules.vectorize.reduction import SERIAL
from workers.compiler.schedules.vectorize.vectorizer import Vectorizer


def cpu_lanes(width: int = 1, active: Unsigned | None = None) -> "CpuVectorizer":
    """Return a vectorizer whose lanes each work through any reduction by themselves."""
    return CpuVectorizer(SERIAL).scope(width, active)


class CpuVectorizer(Vectorizer):
    def load_vector(self, address: Address, type_: str) -> Value:
        position, vector = address.position, vector_of(type_, self.width)
        if not isinstance(position, Ramp):
            return self._gather(address, type_)

        def contiguous() -> list[Value]:
            mask = self.mask()
            return [self._load_contiguous(address.pointer(position.first, type_), type_, mask)]

        def broadcast() -> list[Value]:
            return [vectors.splat(back.value("llvm.load", [address.pointer(position.first, type_)], type_), self.width)]

        def not_contiguous() -> list[Value]:
            if position.is_step_0_or_1:
                return broadcast()
            return when(position.step.equals(0), broadcast, lambda: [self._gather(address, type_)], [vector])

        if position.step.known == -1:
            # A reversed read is a contiguous load from the last lane's position, with its lanes then reversed.
            mask, last = self.mask(), position.first - (self.width - 1)
            reversed_mask = None if mask is None else _reversed(mask)
            return _reversed(self._load_contiguous(address.pointer(last, type_), type_, reversed_mask))
        return when(position.step.equals(1), contiguous, not_contiguous, [vector])[0]

    def _load_contiguous(self, pointer: Value, type_: str, mask: Value | None) -> Value:
        vector, alignment = vector_of(type_, self.width), _alignment(type_)
        if mask is None:
            return back.value("llvm.load", [pointer], vector, alignment=alignment)
        operands = [pointer, mask, vectors.zeros(type_, self.width)]
        return back.value("llvm.intr.masked.load", operands, vector, alignment=f"{alignment} : i32")

    def _gather(self, address: Address, type_: str) -> Value:
        pointers = back.value(
            "llvm.getelementptr",
            [address.buffer, self.vector(address.position, "i64")],
            vector_of(POINTER, self.width),
            # The lowest i32 stands for an index that is an operand.
            rawConstantIndices=f"array<i32: {-(2**31)}>",
            elem_type=type_,
        )
        mask = self.mask() or vectors.filled("true", "i1", self.width)
        operands, alignment = [pointers, mask, vectors.zeros(type_, self.width)], f"{_alignment(type_)} : i32"
        return back.value("llvm.intr.masked.gather", operands, vector_of(type_, self.width), alignment=alignment)

    def store_vector(self, address: Address, vector: Value) -> None:
        assert isinstance(address.position, Ramp)
        type_ = vectors.scalar_type(vector)
        pointer, alignment = address.pointer(address.position.first, type_), _alignment(type_)
        if (mask := self.mask()) is None:
            back.op("llvm.store", [vector, pointer], alignment=alignment)
        else:
            back.op("llvm.intr.masked.store", [vector, pointer, mask], alignment=f"{alignment} : i32")

    def emit_divergent_branch(self, op: Op, condition: Value) -> list[Lanes]:
        """Run each side under the mask of the lanes that take it, unless none does, and blend the results."""
        types, outer_mask = [str(result.type) for result in op.results], self.mask()

        def side(block: Block, taken: Value) -> list[Value]:
            inner = self.scope()
            inner.branch_mask = taken if outer_mask is None else back.value("arith.andi", [outer_mask, taken])
            return back.branch(
                back.value("llvm.intr.vector.reduce.or", [inner.branch_mask], "i1"),
                lambda: inner.emit_block(block),
                lambda: [vectors.zeros(type_, self.width) for type_ in types],
                [vector_of(type_, self.width) for type_ in types],
            )

        then = side(op.regions[0].blocks[0], condition)
        inverse = back.value("arith.xori", [condition, vectors.filled("true", "i1", self.width)])
        otherwise = side(op.regions[1].blocks[0], inverse)
        return [Varying(vectors.select(condition, *pair)) for pair in zip(then, otherwise, strict=True)]


def _alignment(type_: str) -> int:
    """Return a scalar's alignment, which is all that a vector access on a CPU may assume."""
    return back.type(type_).width // 8


def _reversed(vector: Value) -> Value:
    return vectors.shuffle(vector, vector, range(vectors.width_of(vector))[::-1])
