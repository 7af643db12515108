"""Reads a warp's fragments of one operand from a tile in shared memory."""

import math
from collections.abc import Sequence

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES, LoadMatrices
from workers.compiler.schedules.gpu.tiles.shared import (
    OUTER,
    K,
    Point,
    SharedTile,
    TileCursor,
    bits_between,
    other_axis,
    point_of,
)
from workers.compiler.schedules.vectorize.loops import ZERO
from workers.spec.matrix_instructions import CoordinateBit, Layout, MatrixInstruction

_WORD_BYTES = 4
# `LoadMatrices` reads up to four matrices of eight lines each.
_MATRICES, _MATRIX_LINES = 4, 8


def suits_matrix_loads(instruction: MatrixInstruction) -> bool:
    """Return whether each word of a fragment lies in the lane where `LoadMatrices` puts it."""
    words = [bit.step * instruction.operand_bytes for bit in instruction.lhs.lane_bits[:2] if bit.axis == K]
    return words == [_WORD_BYTES, 2 * _WORD_BYTES]


def _renamed(bits: tuple[CoordinateBit, ...], k_scale: int = 1) -> list[CoordinateBit]:
    return [CoordinateBit(K, bit.step * k_scale) if bit.axis == K else CoordinateBit(OUTER, bit.step) for bit in bits]


class Fragments:
    """A warp's `count` adjacent fragments along the outer axis, which start at `first` there.

    `first` must be a multiple of a power of two that is at least their total size. A call of `read` covers `k` elements
    of K, which is one instruction's or several. It counts from the constructor's `first_k`, which is aligned too.
    """

    k: int

    def read(self, buffer: Unsigned, first_k: int) -> list[list[Value]]:
        """Return the fragments for each instruction along K."""
        raise NotImplementedError


class MatrixLoads(Fragments):
    """Reads with `LoadMatrices`, from a tile whose lines run along either axis."""

    def __init__(
        self,
        block: ThreadBlock,
        tile: SharedTile,
        layout: Layout,
        first: Unsigned,
        count: int,
        first_k: Unsigned = ZERO,
    ) -> None:
        self._block, self.k = block, layout.extent(K)
        size = layout.extent("m") * layout.extent("n")
        # The lowest bits of an element's number count within a word.
        word_bits = _renamed(layout.element_bits)[(_WORD_BYTES // tile.element_bytes).bit_length() - 1 :]
        self._words = 1 << len(word_bits)
        self._corners = [
            point_of(Unsigned(word), word_bits) + Point.of(outer=number * size)
            for number in range(count)
            for word in range(self._words)
        ]
        self._load = LoadMatrices(math.gcd(len(self._corners), _MATRICES), tile.line_axis == OUTER)
        matrix_bits = [*word_bits, *bits_between(OUTER, size, size * _MATRICES)][: self._load.count.bit_length() - 1]
        lane_bits = [*bits_between(other_axis(tile.line_axis), 1, _MATRIX_LINES), *matrix_bits]
        self._cursor = TileCursor(
            block, tile, point_of(gpu_index("thread_id", "i32"), lane_bits) + Point(first, first_k)
        )

    def read(self, buffer: Unsigned, first_k: int) -> list[list[Value]]:
        words: list[Value] = []
        for corner in self._corners[:: self._load.count]:
            pointer = self._cursor.pointer(buffer, corner + Point.of(k=first_k))
            words += vectors.split(*self._block.run(self._load, pointer))
        return [[vectors.join(words[at : at + self._words]) for at in range(0, len(words), self._words)]]


class PlainLoads(Fragments):
    """Reads with ordinary loads, from a tile whose lines run along K. A fragment must be one run along K.

    If that run is shorter than `load_bytes`, one load serves several instructions. That permutes K, which changes no
    sum as long as the other operand is read in the same way.
    """

    def __init__(
        self,
        block: ThreadBlock,
        tile: SharedTile,
        layout: Layout,
        first: Unsigned,
        count: int,
        load_bytes: int = CHUNK_BYTES,
        first_k: Unsigned = ZERO,
        outers: Sequence[int] = (),
    ) -> None:
        """`outers` has each fragment's distance from `first`, if they are not adjacent."""
        fragment_bytes, size = layout.elements * tile.element_bytes, layout.extent("m") * layout.extent("n")
        self._steps, self._load_bytes = max(load_bytes // fragment_bytes, 1), load_bytes
        self.k, self._outers = layout.extent(K) * self._steps, outers or range(0, count * size, size)
        self._ks = range(0, layout.elements, load_bytes // tile.element_bytes)
        place = point_of(gpu_index("thread_id", "i32"), _renamed(layout.lane_bits, self._steps))
        self._cursor = TileCursor(block, tile, place + Point(first, first_k))

    def read(self, buffer: Unsigned, first_k: int) -> list[list[Value]]:
        type_ = vectors.vector_of("i32", self._load_bytes // _WORD_BYTES)
        steps: list[list[Value]] = [[] for _ in range(self._steps)]
        for outer in self._outers:
            pointers = (self._cursor.pointer(buffer, Point.of(outer, first_k + k)) for k in self._ks)
            loads = [back.value("llvm.load", [each], type_, alignment=self._load_bytes) for each in pointers]
            words = [word for each in loads for word in vectors.split(each)]
            length = len(words) // self._steps
            for step, fragments in enumerate(steps):
                fragments.append(vectors.join(words[step * length : (step + 1) * length]))
        return steps
