"""What a GPU schedule has to work with: a thread's place, its block's memory, and lanes with wide accesses."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value
from workers.compiler.kernels.kernel import ALIGNMENT, SHARED_POINTER
from workers.compiler.schedules.vectorize.loops import Num, Strips, both, digits, each, product
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import Folding
from workers.compiler.schedules.vectorize.vectorizer import Address, Ramp, Widener


def gpu_index(name: str, type_: str) -> Value:
    return back.resize(back.value(f"gpu.{name}", [], "index", dimension="#gpu<dim x>"), type_)


def shared_memory_type(size: int) -> str:
    return f"memref<{-(-size // 4)}xi32, #gpu.address_space<workgroup>>"


def shared_pointer(memory: Value) -> Value:
    address = back.resize(back.value("memref.extract_aligned_pointer_as_index", [memory], "index"), "i64")
    return back.value("llvm.inttoptr", [address], SHARED_POINTER)


@dataclass(frozen=True)
class Block:
    threads: int
    warp_size: int
    index_type: str
    thread: Num
    # In the grid.
    blocks: Num
    shared: Value | None

    def share_out(self, count: Num, turn: Callable[[Num], None]) -> None:
        """Each of these turns is a whole block's. Any grid will do."""
        number = Num(gpu_index("block_id", "index"))
        if count.known is not None and count.known == self.blocks.known:
            turn(number)
        else:
            each(number, count, self.blocks, turn)

    def shuffle(self, word: Value, distance: Num) -> Value:
        operands = [word, distance.typed("i32"), back.constant(self.warp_size, "i32")]
        return back.op("gpu.shuffle", operands, ["i32", "i1"], mode="#gpu<shuffle_mode xor>").results[0]

    def shared_at(self, position: Num, type_: str, start: int = 0) -> Value:
        """`start` is in bytes."""
        return back.offset(back.offset(self.shared, start, "i8"), position.typed("i32"), type_)


def emit_rows(nest: Nest, block: Block, width: int) -> None:
    """A map in which a thread takes neighbours within one row, and so divides once for all of them."""
    *outer, length = nest.extents
    extents = [*outer, length.divided_up(width)]
    count = product(extents)

    def turn(number: Num) -> None:
        def run() -> None:
            *row, group = digits(own, extents, block.index_type)
            lanes = GpuWidener(Folding(Strips(1))).scope(width, (length - group * width).at_most(width))
            nest.run(lanes, [*row, group * width])

        own = number * block.threads + block.thread
        back.branch(own < count, run)

    block.share_out(count.divided_up(block.threads), turn)


class GpuWidener(Widener):
    """A run of neighbours is one access if it is whole and aligned. LLVM drops the test where shapes decide it."""

    def is_scalar_only(self, op: Op) -> bool:
        return str(op.name).startswith(("math.", "arith.remf"))

    def load_lanes(self, address: Address, type_: str) -> Value:
        position = address.position

        def one_by_one() -> list[Value]:
            # An idle lane reads what the last busy one does.
            if isinstance(position, Ramp):
                lanes = [Num(lane).at_most(self.active - 1) if self.active else Num(lane) for lane in range(self.width)]
                places = [position.first + lane * position.step for lane in lanes]
            else:
                every, mask = self.vector(position), self.mask()
                if mask is not None:
                    every = vectors.select(mask, every, vectors.splat(vectors.split(every)[0], self.width))
                places = list(map(Num, vectors.split(every)))
            return [vectors.join([back.value("llvm.load", [address.at(each, type_)], type_) for each in places])]

        if not isinstance(position, Ramp) or position.step.known not in (1, None):
            return one_by_one()[0]
        vector = vectors.vector_of(type_, self.width)

        def wide() -> list[Value]:
            return [
                back.value("llvm.load", [address.at(position.first, type_)], vector, alignment=self._claim(address))
            ]

        return back.branch(self._is_wide(address, position), wide, one_by_one, [vector])[0]

    def store_lanes(self, address: Address, vector: Value) -> None:
        position, type_ = address.position, vectors.scalar_type(vector)
        assert isinstance(position, Ramp)

        def wide() -> None:
            back.op("llvm.store", [vector, address.at(position.first, type_)], alignment=self._claim(address))

        def one_by_one() -> None:
            for lane, value in enumerate(vectors.split(vector)):

                def store(lane: int = lane, value: Value = value) -> None:
                    back.op("llvm.store", [value, address.at(position.first + lane, type_)])

                if self.active and lane:
                    back.branch(Num(lane) < self.active, store)
                else:
                    store()

        back.branch(self._is_wide(address, position), wide, one_by_one)

    def _claim(self, address: Address) -> int:
        return math.gcd(ALIGNMENT, address.size * self.width)

    def _is_wide(self, address: Address, position: Ramp) -> Value:
        is_wide = both((position.first % (self._claim(address) // address.size)).equals(0), position.step.equals(1))
        return both(is_wide, self.active.equals(self.width)) if self.active else is_wide
