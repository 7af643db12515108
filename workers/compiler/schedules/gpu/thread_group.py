"""A group of a block's threads that shares a reduction, and the all-reduce that combines their partial results.

The threads of a warp combine by butterfly shuffles. If the group spans several warps, one thread of each then writes
to shared memory, and every thread reads all of those. A group of one thread does neither.
No atomics are used, so results repeat to the bit.
"""

import functools
from collections.abc import Callable, Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.body import Body
from workers.compiler.kernels.body_builder import from_stored, to_stored
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.vectorize.loops import NO_UNROLL, ONE, ZERO, Carried, loop, when
from workers.compiler.schedules.vectorize.reduction import Merge, ThreadGroup

# Shuffles move 32-bit words, so every value travels as one or more of those.
WORD_BYTES = 4


def word_count(scalar: Value) -> int:
    return -(-ELEMENTS[str(scalar.type)].bytes // WORD_BYTES)


def all_reduce_bytes(body: Body, block_size: int, group_size: int, spacing: int, warp_size: int) -> int:
    """Return the shared memory that a block needs for its warps' partial results, if a thread has one of each total."""
    if group_size == 1 or group_size * spacing <= warp_size:
        return 0
    words = max((sum(map(word_count, each.totals)) for each in body.reductions), default=0)
    # In each warp, one thread of each group writes.
    return WORD_BYTES * words * (block_size // max(warp_size // spacing, 1))


class GpuThreadGroup(ThreadGroup):
    def __init__(self, block: ThreadBlock, size: int | Unsigned, spacing: int) -> None:
        """The group has `size` threads whose ids are `spacing` apart. The threads in between belong to other groups.

        Both numbers must be powers of two. If the group spans several warps, the schedule must have asked for the
        shared memory, and every thread of the block must reach `all_reduce`, since it has barriers. A size that only
        the run knows must be the same in the whole block, and must fill a warp.
        """
        self._block, self.size, self._spacing = block, Unsigned.of(size), spacing
        thread_id = gpu_index("thread_id")
        self.rank = thread_id // spacing % self.size
        self.index_in_block = thread_id // (self.size * spacing) * spacing + thread_id % spacing

    def all_reduce(self, partial: Carried, merge: Merge, has_terms: Callable[[Unsigned], Bit]) -> Carried:
        """Give every thread the group's total. `has_terms` tells whether a rank's partial result covers any term."""
        fitting = max(self._block.warp_size // self._spacing, 1)
        ranks_per_warp = min(self.size.known or fitting, fitting)
        total = self._within_warp(partial, ranks_per_warp, merge, has_terms)
        if self._block.size <= self._block.warp_size:
            # Such a block may have no shared memory, so it cannot even hold the code for several warps.
            return total
        across_warps = functools.partial(self._across_warps, total, ranks_per_warp, merge, has_terms)
        return when(self.size > ranks_per_warp, across_warps, lambda: total, [each.type for each in total])

    def _within_warp(self, partial: Carried, ranks: int, merge: Merge, has_terms: Callable[[Unsigned], Bit]) -> Carried:
        def butterfly(level: Unsigned, ours: Carried) -> Carried:
            distance = Unsigned(back.value("arith.shli", [ONE.value, level.value]))
            received = [self._block.shuffle_xor(word, distance * self._spacing) for word in _to_words(ours)]
            theirs = _from_words(received, like=ours)
            # Both threads of a pair combine in the same order, so that they agree to the bit.
            is_lower = (self.rank & distance).equals(0)
            lower = [is_lower.pick(*pair) for pair in zip(ours, theirs, strict=True)]
            upper = [is_lower.pick(*pair) for pair in zip(theirs, ours, strict=True)]
            # Terms go to the lowest ranks first, so the upper half has some if its first rank does.
            first_upper_rank = self.rank - (self.rank & (distance * 2 - 1)) + distance
            return merge(lower, upper, lambda: has_terms(first_upper_rank).value)

        # With several shuffles in each level, unrolling would cost much compile time, so it is forbidden.
        annotation = None if len(_to_words(partial)) == 1 else NO_UNROLL
        return loop(0, ranks.bit_length() - 1, 1, butterfly, partial, annotation)

    def _across_warps(
        self, partial: Carried, ranks_per_warp: int, merge: Merge, has_terms: Callable[[Unsigned], Bit]
    ) -> Carried:
        words = _to_words(partial)
        warps, groups = self.size // ranks_per_warp, Unsigned(self._block.size) // self.size

        def slot(word_index: int, warp: Unsigned) -> Value:
            """Return a pointer into shared memory, which is laid out as [word][warp of the group][group]."""
            return self._block.shared_element((warp + warps * word_index) * groups + self.index_in_block, "i32")

        def write() -> None:
            for at, word in enumerate(words):
                back.op("llvm.store", [word, slot(at, self.rank // ranks_per_warp)])

        def read(warp: Unsigned) -> Carried:
            return _from_words([back.value("llvm.load", [slot(at, warp)], "i32") for at in range(len(words))], partial)

        def merge_warp(warp: Unsigned, so_far: Carried) -> Carried:
            return merge(so_far, read(warp), lambda: has_terms(warp * ranks_per_warp).value)

        when((self.rank % ranks_per_warp).equals(0), write)
        barrier()
        total = loop(1, warps, 1, merge_warp, read(ZERO))
        # The next reduction reuses the slots.
        barrier()
        return total


def _to_words(values: Carried) -> list[Value]:
    """Split values into i32 words. Each lane, and each part of a complex number, starts a word of its own."""
    words = []
    for part in (part for value in values for scalar in vectors.split(value) for part in to_stored(scalar)):
        integer = f"i{part.type.width}"
        bits = back.value("arith.bitcast", [part], integer)
        for shift in range(0, part.type.width, 32):
            words.append(back.resize(back.value("arith.shrui", [bits, back.constant(shift, integer)]), "i32"))
    return words


def _from_words(words: Sequence[Value], like: Carried) -> Carried:
    """Undo `_to_words`, for values of the same types as `like`."""
    remaining = iter(words)

    def next_part(type_: str) -> Value:
        bits = back.type(type_).width
        pieces = [
            back.value("arith.shli", [back.resize(next(remaining), f"i{bits}"), back.constant(shift, f"i{bits}")])
            for shift in range(0, bits, 32)
        ]
        return back.value("arith.bitcast", [functools.reduce(lambda *two: back.value("arith.ori", two), pieces)], type_)

    def next_value(model: Value) -> Value:
        element, lanes = ELEMENTS[vectors.scalar_type(model)], range(vectors.width_of(model))
        parts = range(element.parts)
        return vectors.join([from_stored([next_part(element.stored_as) for _ in parts], element) for _ in lanes])

    return list(map(next_value, like))
