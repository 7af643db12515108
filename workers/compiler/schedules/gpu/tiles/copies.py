"""Copies tiles of an operand to shared memory, in the best way that the operand and the target allow.

    asynchronous    Each chunk goes straight to shared memory, while the threads compute.
    staged          `start` runs the prologue on chunks, and `finish` stores them. The arithmetic in between hides
                    the latency of the loads.
    transposing     Likewise, but a thread transposes a few chunks in its registers, so that lines run along K.
    unaligned       `finish` gathers the elements, in a loop. It serves every operand, and is chosen at run time where
                    dynamic sizes decide the alignment.

Elements past the end of K become zeros. Past the end of the outer axis a tile may hold any numbers, since the results
that depend on them are never stored.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES, CopyAsync
from workers.compiler.schedules.gpu.tiles.operands import Operand, aligned_lanes, reading_of
from workers.compiler.schedules.gpu.tiles.shared import (
    BANK_ROW_BYTES,
    OUTER,
    K,
    Point,
    SharedTile,
    TileCursor,
    bits_between,
    other_axis,
    point_of,
)
from workers.compiler.schedules.gpu.vectorizer import gpu_lanes
from workers.compiler.schedules.vectorize.loops import Carried, active_lanes, for_each, when

_WORD_BYTES = 4
_WORDS = vectors.vector_of("i32", CHUNK_BYTES // _WORD_BYTES)


@dataclass(frozen=True)
class CopyFeatures:
    """What a copy may rely on."""

    is_async: bool
    # Fragments of 16-bit elements can be read from a tile whose lines run along the outer axis.
    reads_transposed: bool
    # The reader can follow a tile's `rotation`. Hardware that undoes the swizzle by itself cannot.
    may_rotate: bool = True


def _along(axis: str, distance: Unsigned | int) -> Point:
    return Point.of(**{axis: distance})


class TileCopy:
    """Copies a series of tiles. The first starts at `corner`, and each next one lies further along the axis `moves`.

    `tile` is the layout that it has chosen for them. The tile's sizes must be powers of two, except that the one along
    which the operand is contiguous may be any number of chunks.
    """

    def __init__(
        self, block: ThreadBlock, operand: Operand, tile: SharedTile, corner: Point, moves: str, features: CopyFeatures
    ) -> None:
        self._block, self.operand, self._corner, self._moves = block, operand, corner, moves
        self.reading = reading = reading_of(operand)
        self._thread = gpu_index("thread_id", "i32")
        self._transposes = reading.axis == OUTER and not (features.reads_transposed and tile.element_bytes == 2)
        self.is_async = features.is_async and reading.is_plain and not self._transposes
        rotation = max(operand.width, BANK_ROW_BYTES // CHUNK_BYTES) if features.may_rotate else 0
        self.tile = replace(tile, rotation=rotation) if self._transposes else replace(tile, line_axis=reading.axis)
        self._deal()

    def _deal(self) -> None:
        """Give each thread its place, and its distances from there to the chunks that it copies."""
        tile, axis, width = self.tile, self.reading.axis, self.operand.width
        across, length = other_axis(axis), tile.size(axis)
        # A transposing thread takes this many chunks along K at once, which become a run of each of `width` lines.
        share = tile.bytes // CHUNK_BYTES // self._block.size
        least = max(_WORD_BYTES // tile.element_bytes, 1)
        self._depth = min(max(share & -share, least), width) if self._transposes else 1
        # Adjacent threads read adjacent chunks of up to 128 bytes, so that both memories serve them at once.
        even_length, even_across = length & -length, tile.size(across) & -tile.size(across)
        # Without a rotation, all the chunks that are transposed side by side go to the same banks, so there are two.
        segment_bytes = 2 * CHUNK_BYTES if self._transposes and not tile.rotation else BANK_ROW_BYTES
        segment = min(even_length, segment_bytes // tile.element_bytes)
        bits = [
            *bits_between(axis, width, segment),
            *bits_between(across, self._depth, even_across),
            *bits_between(axis, segment, even_length),
        ]
        thread_bits = self._block.size.bit_length() - 1
        self._place = point_of(self._thread, bits[:thread_bits])
        self._has_work = Bit(True) if len(bits) >= thread_bits else self._thread < 1 << len(bits)
        repeats = itertools.product(range(0, length, even_length), range(0, tile.size(across), even_across))
        self._distances = [
            point_of(Unsigned(number), bits[thread_bits:]) + _along(axis, first) + _along(across, second)
            for first, second in repeats
            for number in range(1 << len(bits[thread_bits:]))
        ]
        self._cursor = TileCursor(self._block, tile, self._place)

    @property
    def finishes_in_a_branch(self) -> bool:
        return not (self.reading.is_aligned.truth is True and (self.is_async or self._has_work.is_known))

    def start(self, number: Unsigned, buffer: Unsigned) -> Carried:
        """Begin to copy a tile, and return what `finish` needs. The tile may lie past the end, but the operand must not
        be empty.
        """
        is_aligned, corner = self.reading.is_aligned, self.corner_of(number)
        if self.is_async:
            return when(is_aligned & self._has_work, lambda: self._copy_async(corner, buffer))
        count = len(self._distances) * self._depth

        def nothing() -> Carried:
            return [] if is_aligned.is_known else [back.value("llvm.mlir.poison", [], _WORDS)] * count

        return when(is_aligned, lambda: self._load(corner), nothing, [_WORDS] * count)

    def finish(self, number: Unsigned, buffer: Unsigned, chunks: Carried) -> None:
        if not self.is_async:
            when(self.reading.is_aligned & self._has_work, lambda: self._store(buffer, chunks))
        when(~self.reading.is_aligned, lambda: self.gather(number, buffer))

    def corner_of(self, number: Unsigned) -> Point:
        return self._corner + _along(self._moves, number * self.tile.size(self._moves))

    def _located(self, corner: Point, distance: Point, *, clamps: bool) -> tuple[Point, Bit]:
        """Return a chunk's place in the operand, and whether it is inside along the axes where that is not certain.

        With `clamps` the place is moved inside, and the condition then covers only what must become zeros.
        """
        place, coordinates, is_inside = self._place.widened(), {}, Bit(True)
        for axis in (OUTER, K):
            extent, size, first = self.operand.extents[axis], self.tile.size(axis), corner[axis]
            is_exact = extent.is_multiple_of(size)
            if is_exact and axis == self._moves:
                # The whole tile is inside or outside, and one that is outside is never read.
                if clamps:
                    first = first.at_most(extent - size)
                else:
                    is_inside &= first < extent
            coordinate = first + place[axis] + distance[axis]
            if not is_exact and (axis == K or not clamps):
                is_inside &= coordinate < extent
            if not is_exact and clamps:
                coordinate = coordinate.at_most(extent - (self.operand.width if axis == self.reading.axis else 1))
            coordinates[axis] = coordinate
        return Point(**coordinates), is_inside

    def _copy_async(self, corner: Point, buffer: Unsigned) -> None:
        for distance in self._distances:
            at, is_inside = self._located(corner, distance, clamps=not self.reading.has_one_load)
            source, is_read = self.operand.source(at, self.reading.axis)
            self._block.run(CopyAsync(), self._cursor.pointer(buffer, distance), source, (is_inside & is_read).value)

    def _load(self, corner: Point) -> Carried:
        chunks = []
        for distance, k in itertools.product(self._distances, range(self._depth)):
            at, is_inside = self._located(corner, distance + _along(K, k), clamps=True)
            chunk = self.operand.read(aligned_lanes(self.operand.width), at, self.reading.axis)
            chunks.append(is_inside.pick(vectors.reinterpreted(chunk, _WORDS), vectors.zeros("i32", 4)))
        return chunks

    def _store(self, buffer: Unsigned, chunks: Carried) -> None:
        for number, distance in enumerate(self._distances):
            group = chunks[number * self._depth : (number + 1) * self._depth]
            for line, run in enumerate(self._transposed(group) if self._transposes else group):
                pointer = self._cursor.pointer(buffer, distance + _along(OUTER, line))
                alignment = self._depth * self.tile.element_bytes if self._transposes else CHUNK_BYTES
                back.op("llvm.store", [run, pointer], alignment=alignment)

    def _transposed(self, chunks: Sequence[Value]) -> list[Value]:
        type_ = vectors.vector_of(f"i{8 * self.tile.element_bytes}", self.operand.width)
        rows = [vectors.split(vectors.reinterpreted(chunk, type_)) for chunk in chunks]
        words = vectors.vector_of("i32", len(chunks) * self.tile.element_bytes // _WORD_BYTES)
        return [vectors.reinterpreted(vectors.join(column), words) for column in zip(*rows, strict=True)]

    def gather(self, number: Unsigned, buffer: Unsigned) -> None:
        """Copy a tile whatever its alignment, in a loop in which a thread gathers a run of one line.

        Adjacent threads go along the contiguous axis.
        """
        tile, operand, line_axis, corner = self.tile, self.operand, self.tile.line_axis, self.corner_of(number)
        is_vector = not (self.reading.is_scalar or self._transposes)
        width = operand.width if is_vector else 1 if self.reading.is_scalar else math.gcd(operand.width, 4)
        steps = {line_axis: width, other_axis(line_axis): 1}
        inner, outer = self.reading.axis, other_axis(self.reading.axis)
        inner_count = tile.size(inner) // steps[inner]
        zeros = vectors.zeros(operand.stored_as, width)

        def copy(number: Unsigned) -> None:
            number = Unsigned(number.typed("i32"))
            place = _along(inner, number % inner_count * steps[inner])
            place += _along(outer, number // inner_count * steps[outer])
            at, extents = corner + place.widened(), operand.extents

            def vector() -> Carried:
                lanes = gpu_lanes(width, active_lanes(at[line_axis], extents[line_axis], width))
                elements = operand.read(lanes, at, line_axis)
                return [elements if (mask := lanes.mask()) is None else vectors.select(mask, elements, zeros)]

            def element(lane: int) -> Value:
                here = at + _along(line_axis, lane)
                clamped = Point(here.outer.at_most(extents.outer - 1), here.k.at_most(extents.k - 1))
                read = operand.read(gpu_lanes(), clamped, line_axis)
                return (here.k < extents.k).pick(read, vectors.zeros(operand.stored_as, 1))

            def elements() -> Carried:
                return [vectors.join([element(lane) for lane in range(width)])]

            is_inside = (at.outer < extents.outer) & (at.k < extents.k)
            (run,) = when(is_inside, vector if is_vector else elements, lambda: [zeros], [zeros.type])
            pointer = self._block.shared_element(tile.offset(place) + buffer, "i8", tile.start)
            back.op("llvm.store", [run, pointer], alignment=width * tile.element_bytes)

        for_each(gpu_index("thread_id"), tile.outer * tile.k // width, self._block.size, copy)
