"""Has a block's threads find the largest magnitude in a part of an operand, which `hiding.py` needs for its proofs.

Each thread scans its share of the elements. Shuffles, and then shared memory, give every thread the block's largest.
"""

import functools
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.gpu.tiles.operands import Operand, aligned_lanes, reading_of
from workers.compiler.schedules.gpu.tiles.shared import Point, other_axis
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, delinearize, loop, when

# A thread has this many loads of an operand in flight.
_LOADS = 8


@dataclass(frozen=True)
class Gap:
    """The coordinates from `start` on, without those from `first` to before `end`. There are `count` of them."""

    count: Unsigned
    first: Unsigned = ZERO
    end: Unsigned = ZERO
    start: Unsigned = ZERO

    def __getitem__(self, at: Unsigned) -> Unsigned:
        return self.start + at + (at < self.first).select(0, self.end - self.first)


def scan_magnitudes(block: ThreadBlock, operand: Operand, axis: str, gap: Gap) -> Value:
    """Have the threads read an operand at some coordinates of an axis, and return this thread's largest magnitude.

    It is an element's bits without the sign, at the top of a word. As integers those are in order, with NaNs last.
    """
    reading, bits = reading_of(operand), 8 * operand.element_bytes
    inner, lengths = reading.axis, {axis: gap.count, other_axis(axis): operand.extents[other_axis(axis)]}

    def scan(width: int, loads: int) -> Carried:
        counts = [lengths[other_axis(inner)], lengths[inner] // width]
        total = counts[0] * counts[1]

        def step(first: Unsigned, largest: Carried) -> Carried:
            (word,) = largest
            for at in ((first + each * block.size).at_most(total - 1) for each in range(loads)):
                line, run = delinearize(at, counts, block.index_type)
                place = {other_axis(inner): line, inner: run * width}
                place[axis] = gap[place[axis]]
                read = operand.read(aligned_lanes(width) if width > 1 else gpu_lanes(), Point(**place), inner)
                packed = vectors.vector_of("i32", width * bits // 32) if width > 1 else f"i{bits}"
                for each in vectors.split(vectors.reinterpreted(read, packed)):
                    for shift in range(1, 32, bits):
                        word = larger_word(word, (Unsigned(back.resize(each, "i32")) * (1 << shift)).value)
            return [word]

        return loop(gpu_index("thread_id"), total, block.size * loads, step, [ZERO.typed("i32")])

    loads = _LOADS if reading.is_plain else 2
    return when(reading.is_aligned, lambda: scan(operand.width, loads), lambda: scan(1, 1), ["i32"])[0]


def largest_magnitudes(block: ThreadBlock, words: Carried, stored_as: str) -> list[Value]:
    """Turn the threads' results of `scan_magnitudes` into the block's largest magnitudes, as f32."""
    bits, results = back.type(stored_as).width, []
    for word in largest_in_block(block, words):
        element = vectors.reinterpreted((Unsigned(word) // (2 << 32 - bits)).typed(f"i{bits}"), stored_as)
        results.append(element if bits == 32 else back.value("arith.extf", [element], "f32"))
    return results


def largest_in_block(block: ThreadBlock, words: Carried) -> list[Value]:
    """Return the largest of each unsigned word among all threads. This uses the start of shared memory."""
    thread = gpu_index("thread_id", "i32")
    for level in range(block.warp_size.bit_length() - 1):
        words = [larger_word(word, block.shuffle_xor(word, Unsigned(1 << level))) for word in words]

    def slot(warp: Unsigned, at: int) -> Value:
        return block.shared_element(warp * len(words) + at, "i32")

    def store() -> None:
        for at, word in enumerate(words):
            back.op("llvm.store", [word, slot(thread // block.warp_size, at)])

    when((thread % block.warp_size).equals(0), store)
    barrier()
    warps = [Unsigned(each) for each in range(block.size // block.warp_size)]
    loaded = [[back.value("llvm.load", [slot(warp, at)], "i32") for warp in warps] for at in range(len(words))]
    barrier()
    return [functools.reduce(larger_word, each) for each in loaded]


def larger_word(left: Value, right: Value) -> Value:
    return back.value("arith.maxui", [left, right])
