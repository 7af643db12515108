"""Where a thread puts the vectors that it keeps between its passes over a row: in registers, or in shared memory.

A thread has the same strips of the row in every pass, so it reads back only what it wrote, and needs no barrier.
"""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.kernel import ALIGNMENT
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.fused_rows.kept_values import Kept, Pass
from workers.compiler.schedules.vectorize.loops import when


class Storage(abc.ABC):
    """In each method, `strip` counts the thread's own strips from 0."""

    @abc.abstractmethod
    def has_room(self, strip: Unsigned) -> Bit: ...

    @abc.abstractmethod
    def read(self, strip: Unsigned, kept: Kept, type_: str) -> Value: ...

    @abc.abstractmethod
    def write(self, strip: Unsigned, values: dict[Kept, Value], exists: Bit) -> None:
        """Keep these vectors, if the strip exists and there is room for it."""


class Registers(Storage):
    """The strips must be unrolled, so that each has values of its own."""

    def __init__(self) -> None:
        self._values: dict[tuple[int | None, Kept], Value] = {}

    def has_room(self, strip: Unsigned) -> Bit:
        return Bit(True)

    def read(self, strip: Unsigned, kept: Kept, type_: str) -> Value:
        return self._values[strip.known, kept]

    def write(self, strip: Unsigned, values: dict[Kept, Value], exists: Bit) -> None:
        assert strip.is_known
        self._values.update(((strip.known, kept), value) for kept, value in values.items())


@dataclass(frozen=True)
class Planes:
    """A layout of shared memory as [plane][strip of the thread][thread], in chunks of one size.

    A vector takes a chunk in each of one or more planes, so a warp's accesses are adjacent and have no bank conflicts.
    A value takes over the planes of those that are no longer needed.
    """

    chunk_bytes: int
    by_value: dict[Kept, list[int]]

    @staticmethod
    def of(passes: Sequence[Pass], width: int) -> "Planes":
        chunk_bytes = min([ALIGNMENT, *(kept.bytes * width for step in passes for kept in step.live)])
        by_value: dict[Kept, list[int]] = {}
        for step in passes:
            taken = {plane for kept in step.live for plane in by_value.get(kept, ())}
            free = itertools.filterfalse(taken.__contains__, itertools.count())
            for kept in step.live:
                if kept not in by_value:
                    by_value[kept] = list(itertools.islice(free, kept.bytes * width // chunk_bytes))
        return Planes(chunk_bytes, by_value)

    @property
    def strip_bytes(self) -> int:
        """The room that one strip takes in all planes together."""
        return self.chunk_bytes * len({plane for planes in self.by_value.values() for plane in planes})


class SharedMemory(Storage):
    def __init__(self, block: ThreadBlock, planes: Planes, start_byte: int, capacity: int, *, fits: bool) -> None:
        """There is room for `capacity` strips in the whole block. `fits` promises that it has no more than that."""
        self._block, self._planes, self._start_byte, self._capacity = block, planes, start_byte, capacity
        self._fits, self._thread_id = fits, gpu_index("thread_id")
        word_bytes = min(planes.chunk_bytes, 4)
        self._word, self._chunk_words = f"i{8 * word_bytes}", planes.chunk_bytes // word_bytes
        self._chunk = vectors.vector_of(self._word, self._chunk_words)

    def _slot(self, strip: Unsigned) -> Unsigned:
        return strip * self._block.size + self._thread_id

    def _pointer(self, strip: Unsigned, plane: int) -> Value:
        return self._block.shared_element(self._slot(strip) + plane * self._capacity, self._chunk, self._start_byte)

    def has_room(self, strip: Unsigned) -> Bit:
        return Bit(self._fits) if self._fits or not self._capacity else self._slot(strip) < self._capacity

    def read(self, strip: Unsigned, kept: Kept, type_: str) -> Value:
        chunks = [
            back.value("llvm.load", [self._pointer(strip, plane)], self._chunk, alignment=self._planes.chunk_bytes)
            for plane in self._planes.by_value[kept]
        ]
        return back.value("llvm.bitcast", [vectors.join([w for each in chunks for w in vectors.split(each)])], type_)

    def write(self, strip: Unsigned, values: dict[Kept, Value], exists: Bit) -> None:
        def store() -> None:
            for kept, value in values.items():
                planes, size = self._planes.by_value[kept], self._chunk_words
                as_words = vectors.vector_of(self._word, size * len(planes))
                words = vectors.split(back.value("llvm.bitcast", [value], as_words))
                for at, plane in enumerate(planes):
                    chunk = vectors.join(words[at * size : (at + 1) * size])
                    back.op("llvm.store", [chunk, self._pointer(strip, plane)], alignment=self._planes.chunk_bytes)

        if values:
            when(exists & self.has_room(strip), store)
