"""The GPU schedule of a map that reads some inputs transposed.

Each block moves a square tile through shared memory, so that both its global loads and its stores are coalesced:

    for each vector of the tile, along the inputs' rows:    shared[row : row + 4][column] = load input
    barrier
    for each vector of the tile, along the outputs' rows:   store output = body(shared[row][column : column + 4])
    barrier

A row of the shared tile is padded by one element, which spreads each column over the memory banks.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned, replaced
from workers.compiler.kernels.kernel import ALIGNMENT, Map, Transposition
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier, gpu_index
from workers.compiler.schedules.gpu.map import is_memory_bound
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer, gpu_lanes
from workers.compiler.schedules.vectorize.lanes import Lanes
from workers.compiler.schedules.vectorize.loops import active_lanes, delinearize, for_each, trip_count, when
from workers.compiler.schedules.vectorize.nest import Nest

# A transpose with a shorter side than this would leave most of a tile empty.
_MIN_EXTENT = 16
# Each staged input takes a tile of shared memory. Any further ones are gathered.
_MAX_STAGED_INPUTS = 4

# This emits a thread's work on one vector, given its lanes, its loop counters, and its row and column in the tile.
_VectorStep = Callable[[GpuVectorizer, Sequence[Unsigned], Unsigned, Unsigned], None]


@dataclass(frozen=True)
class TiledTranspose(GpuSchedule[Map]):
    kernel_types = (Map,)

    block_size: int
    # The side of the square tile, in elements.
    tile: int
    vector_width: int

    @classmethod
    def candidates(cls, kernel: Map, target: GpuTarget) -> Iterator[Self]:
        width = ALIGNMENT // kernel.widest_element_bytes
        if not (_transposition(kernel) and is_memory_bound(kernel, width) and kernel.body.is_straight_line):
            return
        # A row of the tile should fill a 128-byte cache line.
        for tile in (32, 64) if kernel.widest_element_bytes >= 4 else (64, 32):
            config = cls(target.block_size(kernel, results_per_thread=width), tile, width)
            if sum(config._tile_bytes(kernel).values()) <= target.max_static_shared_bytes:
                yield config

    def launch(self, kernel: Map, target: GpuTarget) -> Launch:
        # The grid counts elements, so partly empty tiles can outnumber its blocks. The grid-stride loop covers them.
        elements_per_thread = max(self.tile**2 // self.block_size, 1)
        return Launch(self.block_size, elements_per_thread, sum(self._tile_bytes(kernel).values()))

    def _tile_bytes(self, kernel: Map) -> dict[int, int]:
        """Return the size of each staged input's tile, with the widest elements first so that all stay aligned."""
        transposition = _transposition(kernel)
        assert transposition
        inputs = sorted(transposition.inputs, key=lambda number: -kernel.inputs[number].element.bytes)
        return {number: self.tile * (self.tile + 1) * kernel.inputs[number].element.bytes for number in inputs}

    def emit(self, kernel: Map, block: ThreadBlock) -> None:
        transposition, side, width = _transposition(kernel), self.tile, self.vector_width
        assert transposition
        nest, thread_id, row_loop = Nest(kernel, block.parameters), gpu_index("thread_id"), transposition.loop
        rows, columns = nest.extents[row_loop], nest.extents[-1]
        tiles = replaced(replaced(nest.extents, row_loop, rows.divided_up(side)), -1, columns.divided_up(side))
        # The key, here and as `number` below, is the input's position in `kernel.inputs`.
        sizes = self._tile_bytes(kernel)
        start_bytes = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))

        def slot(number: int, row: Unsigned, column: Unsigned) -> Value:
            type_ = kernel.inputs[number].element.stored_as
            return block.shared_element(row * (side + 1) + column, type_, start_bytes[number])

        def stage(lanes: GpuVectorizer, counters: Sequence[Unsigned], row: Unsigned, column: Unsigned) -> None:
            for number in transposition.inputs:
                buffer = nest.inputs[number]
                loaded = lanes.vector(lanes.load(buffer.address(lanes, counters, row_loop), buffer.element.stored_as))
                for lane, value in enumerate(vectors.split(loaded)):
                    back.op("llvm.store", [value, slot(number, row + lane, column)])

        def compute(lanes: GpuVectorizer, counters: Sequence[Unsigned], row: Unsigned, column: Unsigned) -> None:
            def staged(number: int) -> Lanes:
                type_ = kernel.inputs[number].element.stored_as
                # The slots past the tensor's edge were never written, so inactive lanes must not read their own.
                slots = (slot(number, row, column + offset) for offset in lanes.lane_offsets())
                return lanes.varying(vectors.join([back.value("llvm.load", [each], type_) for each in slots]))

            nest.run(lanes, counters, {number: functools.partial(staged, number) for number in transposition.inputs})

        def sweep(tile: Sequence[Unsigned], along: int, step: _VectorStep) -> None:
            """Share the tile's vectors, which run along one loop, among the block's threads."""

            def one_vector(vector: Unsigned) -> None:
                line, first = vector // (side // width), vector % (side // width) * width
                row, column = (first, line) if along == row_loop else (line, first)
                at = replaced(replaced(tile, row_loop, tile[row_loop] * side + row), -1, tile[-1] * side + column)
                lanes = gpu_lanes(width, active_lanes(at[along], nest.extents[along], width))
                when((at[row_loop] < rows) & (at[-1] < columns), lambda: step(lanes, at, row, column))

            for_each(thread_id, side * side // width, block.size, one_vector)
            barrier()

        def one_tile(tile_index: Unsigned) -> None:
            tile = delinearize(tile_index, tiles, block.index_type)
            sweep(tile, row_loop, stage)
            sweep(tile, -1, compute)

        block.grid_stride(trip_count(tiles), one_tile)


def _transposition(kernel: Map) -> Transposition | None:
    return kernel.transposition(min_extent=_MIN_EXTENT, max_inputs=_MAX_STAGED_INPUTS)
