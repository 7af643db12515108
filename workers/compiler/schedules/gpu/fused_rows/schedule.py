"""The GPU schedule of softmax, the norms and other reductions that are fused into the ops along their rows.

A group of adjacent threads takes a row. It makes a pass over the row for each reduction and one for the epilogue, but
loads each element only once, since `kept_values.py` finds what to keep between the passes. That goes into

    registers       for a static length that leaves each thread a few strips, which are unrolled
    shared memory   for any other length. What does not fit there is loaded again in each pass

This file chooses the configuration, and `passes.py` emits the passes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from workers.compiler.ir.contexts import back
from workers.compiler.ir.integers import Bit, Unsigned
from workers.compiler.kernels.kernel import ALIGNMENT, FusedRowReduction
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.fused_rows.kept_values import Pass, bytes_of, plan_passes
from workers.compiler.schedules.gpu.fused_rows.passes import Row, RowPasses
from workers.compiler.schedules.gpu.fused_rows.storage import Planes, Registers, SharedMemory, Storage
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.schedule import INSTRUCTION_BUDGET, GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.thread_group import GpuThreadGroup, all_reduce_bytes
from workers.compiler.schedules.vectorize.loops import ONE, ZERO, delinearize, trip_count
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.reduction import identity_of

_MAX_WIDTH = 8
# In registers, a thread has at most this many strips and columns, this many bytes of values for them, and this many
# instructions once they are unrolled. A larger block than this would have only 64 registers for each thread.
_MAX_STRIPS, _MAX_COLUMNS, _MAX_REGISTER_BYTES, _MAX_INSTRUCTIONS, _MAX_REGISTER_GROUP = 8, 24, 256, 8192, 512
# With fewer rows than this, a GPU has idle threads, so a row gets as many as it can use.
_ENOUGH_ROWS = 256
# A row in shared memory gets a thread for about this many strips, up to the largest block.
_SHARED_STRIPS, _MAX_GROUP = 8, 1024
# A row of a dynamic length gets 32 threads for each 512 columns, up to a block.
_TILE_THREADS, _TILE_COLUMNS = 32, 512
# Every launch for a dynamic length pays for this room in occupancy, however short its rows are.
_DYNAMIC_ROW_BYTES = 36 * 1024


@dataclass(frozen=True)
class FusedRowGroups(GpuSchedule[FusedRowReduction]):
    kernel_types = (FusedRowReduction,)

    # Both sizes are powers of two. If the group's is None, the kernel chooses it by the row's length.
    block_size: int
    group_size: int | None
    vector_width: int
    # If this is not 0, it is the number of strips that each thread has in registers.
    register_strips: int = 0
    # Otherwise, shared memory has room for this many strips of all the block's threads together.
    shared_strips: int = 0
    keeps_costly_values: bool = True

    @classmethod
    def candidates(cls, kernel: FusedRowReduction, target: GpuTarget) -> Iterator[Self]:
        """Yield the preferred group size, and then smaller ones, down to those that need no shared memory."""
        wanted = _wanted_layout(kernel)
        block_size = target.block_size(kernel, threads_per_result=wanted.threads or _MAX_GROUP)
        if wanted.threads and not target.tile_size:
            block_size = min(max(block_size, wanted.threads), target.device.max_threads_per_block)
        block_size = 1 << (block_size.bit_length() - 1)
        largest = wanted.threads and min(wanted.threads, block_size)
        # A shuffle needs a whole warp.
        sizes = [largest, min(largest or block_size, target.warp_size)] if block_size >= target.warp_size else []
        for size in dict.fromkeys([*sizes, 1]):
            config = cls(block_size, size, wanted.width)
            if config._reserved_bytes(kernel, target.warp_size) > target.max_shared_bytes:
                continue
            if wanted.register_strips and size == wanted.threads:
                yield replace(config, register_strips=wanted.register_strips)
            else:
                yield config._with_shared_strips(kernel, target)

    def _with_shared_strips(self, kernel: FusedRowReduction, target: GpuTarget) -> Self:
        """Take as much shared memory as the rows need. If that is too much, keep whichever values are the smallest."""
        needed, reserved = self._block_strips(kernel), self._reserved_bytes(kernel, target.warp_size)
        room = target.max_shared_bytes
        if not needed:
            # A dynamic length leaves room for a second block, to load while the first one computes.
            room = min(room, target.core_shared_bytes // 2, _DYNAMIC_ROW_BYTES + reserved)

        def capacity(keeps_costly_values: bool) -> int:
            passes = plan_passes(kernel, keeps_costly_values=keeps_costly_values)
            strip_bytes = Planes.of(passes, self.vector_width).strip_bytes
            most = max(room - reserved, 0) // strip_bytes if strip_bytes else 0
            return min(most, needed or most)

        strips, without_costly = capacity(keeps_costly_values=True), capacity(keeps_costly_values=False)
        return replace(self, shared_strips=max(strips, without_costly), keeps_costly_values=strips >= without_costly)

    def _block_strips(self, kernel: FusedRowReduction) -> int | None:
        """Return the room, in strips, that a block's rows need if their length is static."""
        length, width = kernel.extents[-1], self.vector_width
        if not isinstance(length, int) or not self.group_size:
            return None
        strips = _divided_up(length + (width - 1 if length % width else 0), width)
        return strips if self.group_size == self.block_size else _divided_up(strips, self.group_size) * self.block_size

    def _reserved_bytes(self, kernel: FusedRowReduction, warp_size: int) -> int:
        """Return the shared memory that comes before the kept values."""
        size = all_reduce_bytes(kernel.body, self.block_size, self.group_size or self.block_size, 1, warp_size)
        return _divided_up(size, ALIGNMENT) * ALIGNMENT

    def launch(self, kernel: FusedRowReduction, target: GpuTarget) -> Launch:
        passes = plan_passes(kernel, keeps_costly_values=self.keeps_costly_values)
        kept_bytes = self.shared_strips * Planes.of(passes, self.vector_width).strip_bytes
        # The grid counts the preferred threads even for a smaller group, so that all targets share their host code.
        threads = _wanted_layout(kernel).threads
        outer = (1,) * (len(kernel.extents) - 1)
        grid = Grid((*outer, None), threads) if threads else Grid((*outer, _TILE_COLUMNS), _TILE_THREADS)
        return Launch(self.block_size, 1, self._reserved_bytes(kernel, target.warp_size) + kept_bytes, grid)

    def emit(self, kernel: FusedRowReduction, block: ThreadBlock) -> None:
        nest, width = Nest(kernel, block.parameters), self.vector_width
        passes = plan_passes(kernel, keeps_costly_values=self.keeps_costly_values)
        *outer, length = nest.extents
        group = GpuThreadGroup(block, self.group_size or _group_size_for(length, block), 1)
        rows, groups = trip_count(outer), Unsigned(block.size) // group.size
        storage = self._storage(kernel, passes, block)
        # Without an identity, the all-reduce must know which lanes had terms, and counts on a full first strip.
        shifts = not length.is_multiple_of(width) and all(map(identity_of, kernel.body.reductions))

        def iteration(block_id: Unsigned) -> None:
            number = block_id * groups + group.index_in_block
            exists = Bit(True) if groups.known and rows.is_multiple_of(groups.known) else number < rows
            number = number if exists.is_known else number.at_most(rows - 1)
            row = Row(delinearize(number, outer, block.index_type), exists, number * length % width if shifts else ZERO)
            RowPasses(nest, row, group, storage, width, self.register_strips).emit(passes)

        block.grid_stride(rows.divided_up(groups), iteration)

    def _storage(self, kernel: FusedRowReduction, passes: Sequence[Pass], block: ThreadBlock) -> Storage:
        if self.register_strips:
            return Registers()
        planes, start = Planes.of(passes, self.vector_width), self._reserved_bytes(kernel, block.warp_size)
        fits = self.shared_strips >= (self._block_strips(kernel) or math.inf)
        return SharedMemory(block, planes, start, self.shared_strips, fits=fits)


@dataclass(frozen=True)
class _Layout:
    """How a row would best be dealt out on a device with no limits. For a dynamic length, `threads` is None."""

    threads: int | None
    width: int
    register_strips: int = 0


def _wanted_layout(kernel: FusedRowReduction) -> _Layout:
    passes = plan_passes(kernel, keeps_costly_values=True)
    length, width = kernel.extents[-1], _vector_width(kernel, passes)
    if not isinstance(length, int):
        return _Layout(None, width)
    length = max(length, 1)
    # In registers, every strip is full. A narrower vector costs less code there than short strips would.
    exact_width = math.gcd(width, length)
    strips, most = length // exact_width, _max_register_strips(kernel, passes, exact_width)
    if strips <= most * _MAX_REGISTER_GROUP:
        has_few_rows = isinstance(kernel.count, int) and kernel.count < _ENOUGH_ROWS * length
        # A warp's loads should coalesce, so a row with enough strips gets at least 32 threads.
        threads = max(_divided_up(strips, 1 if has_few_rows else most), min(strips, 32))
        threads = min(_ceil_power_of_two(threads), _MAX_REGISTER_GROUP)
        return _Layout(threads, exact_width, _divided_up(strips, threads))
    return _Layout(min(_ceil_power_of_two(_divided_up(length, width * _SHARED_STRIPS)), _MAX_GROUP), width)


def _vector_width(kernel: FusedRowReduction, passes: Sequence[Pass]) -> int:
    """Return the lanes that make 16 bytes of the narrowest values that the first pass loads, not counting masks."""
    if not kernel.body.is_straight_line or len(kernel.body.ops) > INSTRUCTION_BUDGET:
        return 1
    loaded = [size for size in map(bytes_of, passes[0].loads) if size > 1] or [1 if passes[0].loads else 4]
    # A vector of wider results may take up to four stores.
    return min(ALIGNMENT // min(loaded), _MAX_WIDTH, 4 * ALIGNMENT // kernel.widest_element_bytes)


def _max_register_strips(kernel: FusedRowReduction, passes: Sequence[Pass], width: int) -> int:
    kept = [0, *(sum(each.bytes for each in step.live) for step in passes)]
    column_bytes = max(before + sum(map(bytes_of, step.loads)) for before, step in zip(kept, passes, strict=False))
    columns = min(
        _MAX_REGISTER_BYTES // max(column_bytes, *kept, 1), _MAX_INSTRUCTIONS // (kernel.body.instructions + 1)
    )
    return min(max(min(columns, _MAX_COLUMNS) // width, 1), _MAX_STRIPS)


def _group_size_for(length: Unsigned, block: ThreadBlock) -> Unsigned:
    """Emit the largest power of two, from a warp to the block, that the grid has threads for in each row."""
    threads = length.divided_up(_TILE_COLUMNS) * _TILE_THREADS
    doublings = ZERO
    for level in range(1, (block.size // block.warp_size).bit_length()):
        doublings += (threads >= block.warp_size << level).select(ONE, ZERO)
    # A shift shows LLVM that this is a power of two, so that dividing by it is cheap.
    return Unsigned(back.value("arith.shli", [Unsigned(block.warp_size).value, doublings.value]))


def _divided_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _ceil_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
