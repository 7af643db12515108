"""The GPU schedule of attention: an online softmax between two tiled matmuls, whose scores stay in registers.

    each block takes a tile of rows of one batch
        for each block of keys that no mask hides from it:
            each warp multiplies its rows of Q by K, weighs the scores, and adds weights @ V to its totals
        run the epilogue on the totals

A tile of few rows, as in decoding, has too few for all its warps, so they share out each block's keys instead.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from workers.compiler.kernels.kernel import Attention
from workers.compiler.schedules.gpu.attention.fma import FMA, FmaProducts, fma_layouts
from workers.compiler.schedules.gpu.attention.hiding import Hiding
from workers.compiler.schedules.gpu.attention.key_loop import KeyLoop, Staging
from workers.compiler.schedules.gpu.attention.operands import RowGrid, Tile, for_each_tile
from workers.compiler.schedules.gpu.attention.products import MatrixProducts, Products, least_depth
from workers.compiler.schedules.gpu.attention.results import Results, shared_bytes_for
from workers.compiler.schedules.gpu.attention.scores import Scores
from workers.compiler.schedules.gpu.attention.softmax import Softmax
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures
from workers.compiler.schedules.gpu.tiles.fragments import suits_matrix_loads
from workers.compiler.schedules.gpu.tiles.shared import SharedTile
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS, MatrixInstruction

# A tile's rows and a block's keys, and the warps along each. Those that load the least for each score come first.
_TILINGS = (
    *((128, 64, 4, 1), (128, 64, 8, 1), (64, 64, 4, 1), (128, 32, 8, 1), (64, 32, 4, 1)),
    *((32, 64, 2, 2), (32, 32, 2, 2), (32, 32, 2, 1), (32, 16, 2, 1)),
    *((16, 128, 1, 4), (16, 64, 1, 4), (16, 64, 1, 2), (16, 32, 1, 2), (16, 32, 1, 1), (16, 16, 1, 1)),
    *((8, 64, 1, 4), (8, 32, 1, 2), (8, 16, 1, 1)),
)
# Each row of a tile asks for this many blocks to fill a GPU: a small problem is worth cutting finely, but not at any
# cost in loads.
_BLOCKS_PER_ROW = 0.75
# Dynamic sizes are taken to be about this large.
_TYPICAL_ROWS, _TYPICAL_BATCHES = 2048, 16
# A tile holds a whole head of up to this size. Otherwise it holds a slab of the features, and some of the columns.
_MAX_HEAD, _SLAB, _COLUMNS = 256, 64, (128, 64, 32)
# A core needs this many threads to hide their latencies.
_ENOUGH_THREADS = 256
# The rest of a thread's 256 registers is for addresses, and for loading ahead.
_MOST_WORDS = 184


@dataclass(frozen=True)
class FlashAttention(GpuSchedule[Attention]):
    kernel_types = (Attention,)

    # This is a key of `MATRIX_INSTRUCTIONS`, or `FMA`.
    instruction: str
    warp_size: int
    copies_async: bool
    loads_matrices: bool
    # A block computes `rows` by `columns` results, from `keys` keys and `features` features at a time.
    rows: int
    keys: int
    warps_down: int
    warps_across: int
    columns: int
    features: int
    has_slabs: bool
    keeps_q: bool

    @classmethod
    def candidates(cls, kernel: Attention, target: GpuTarget) -> Iterator[Self]:
        parts, lanes = kernel.parts, target.warp_size
        instruction = target.instruction_for(parts.form.operand_types)
        if instruction is None or instruction.lanes != lanes:
            instruction = fma_layouts(lanes)
        loads_matrices = "ldmatrix" in target.features and suits_matrix_loads(instruction)
        common = instruction.name, lanes, "cp.async" in target.features, loads_matrices
        depth, most_rows = least_depth(instruction, loads_matrices) if instruction.k > 1 else 16, tallest_tile(kernel)
        tilings = [
            (rows, keys, down, across)
            for rows, keys, down, across in _TILINGS
            if down * instruction.m <= rows <= max(most_rows, instruction.m) and keys // across >= depth
            if down * across * lanes <= target.device.max_threads_per_block
            if keys < 2 * max(parts.static_keys or keys, 32)
        ]
        # Q is not worth keeping in registers where two lanes hold each of its elements.
        may_keep_q = instruction.lhs.elements * lanes == instruction.m * instruction.k
        for columns, features, has_slabs in _heads(kernel, depth):
            places = (True, False) if may_keep_q and not has_slabs else (False,)
            configs = (cls(*common, *each, columns, features, has_slabs, q) for each in tilings for q in places)
            fitting = [each for each in configs if each._fits(target)]
            yield from sorted(fitting, key=lambda each: not each._hides_latency(target, most_rows))

    def _fits(self, target: GpuTarget) -> bool:
        """Return whether shared memory holds the tiles, and a thread's registers what it keeps through the loop."""
        instruction, totals = self._layouts, self._totals
        # A score's weight takes half a word more, and some fragments must be held whatever the tile's size.
        per_row = self.columns + self.keys // self.warps_across * 3 // 2
        words = self.rows // self.warps_down * per_row // self.warp_size + 4 * instruction.words(instruction.rhs)
        if self.keeps_q:
            words += totals.fragments_down * self.features // instruction.k * instruction.words(instruction.lhs)
        if not self.copies_async or instruction.operand_bytes == 4:
            words += max(self._staging.k.bytes, self._staging.v.bytes) // 4 // self._threads
        return words <= _MOST_WORDS and self.shared_bytes <= target.max_shared_bytes

    def _hides_latency(self, target: GpuTarget, most_rows: int) -> bool:
        threads = target.core_shared_bytes // self.shared_bytes * self._threads
        return threads >= _ENOUGH_THREADS and 2 * self.rows >= most_rows

    @property
    def _layouts(self) -> MatrixInstruction:
        return fma_layouts(self.warp_size) if self.instruction == FMA else MATRIX_INSTRUCTIONS[self.instruction]

    @property
    def _threads(self) -> int:
        return self.warps_down * self.warps_across * self.warp_size

    @property
    def _totals(self) -> SumTile:
        return SumTile(self._layouts, self.rows, self.columns * self.warps_across, self.warps_down, self.warps_across)

    @property
    def _staging(self) -> Staging:
        operand, size = self._layouts.operand, self._layouts.operand_bytes
        k = SharedTile(self.keys, self.features, size)
        v = SharedTile(self.columns, self.keys, size, k.bytes)
        q = SharedTile(self.rows, self.features, size, 0 if self.keeps_q else k.bytes + v.bytes)
        features = CopyFeatures(self.copies_async, self.loads_matrices)
        return Staging(q, k, v, "f32" if size == 4 else operand, features, self.has_slabs, self.keeps_q)

    @property
    def _weights(self) -> SharedTile:
        """The last tile in shared memory, which is empty if the weights stay in registers."""
        end = max(each.start + each.bytes for each in (self._staging.q, self._staging.v))
        return SharedTile(self.rows if self.instruction == FMA else 0, self.keys, 4, end)

    @property
    def shared_bytes(self) -> int:
        return max(self._weights.start + self._weights.bytes, shared_bytes_for(self._totals))

    def _grid(self, kernel: Attention) -> RowGrid:
        row_loops = kernel.parts.form.row_loops
        return RowGrid(threads_per_tile=self._threads, row_loops=row_loops, rows=self.rows, columns=self.columns)

    def launch(self, kernel: Attention, target: GpuTarget) -> Launch:
        has_room = self.warps_down * self.warps_across <= 4 and 2 * self.shared_bytes <= target.core_shared_bytes
        return Launch(self._threads, 1, self.shared_bytes, self._grid(kernel), 2 if has_room else 1)

    def emit(self, kernel: Attention, block: ThreadBlock) -> None:
        for_each_tile(block, kernel, self._grid(kernel), functools.partial(self._tile, block))

    def _tile(self, block: ThreadBlock, tile: Tile) -> None:
        sums = replace(self._totals, columns=self.keys), self._totals
        products: Products = (
            FmaProducts(block, *sums, self._weights)
            if self.instruction == FMA
            else MatrixProducts(block, *sums, self.loads_matrices)
        )
        scores = Scores(tile)
        softmax = Softmax(tile, self._totals, scores.unit)
        keys, results = (
            KeyLoop(tile, self._staging, products, scores, softmax),
            Results(tile, softmax, self.shared_bytes),
        )
        hiding = Hiding(tile, scores, results, self.keys, self._staging.stored_as)
        hiding.run(lambda first, end: results.finish(keys.run(first, end)))


def tallest_tile(kernel: Attention) -> int:
    """Return the height of the tallest tile that is more than half full, and of which there are enough."""
    row_loops, extents = kernel.parts.form.row_loops, list(enumerate(kernel.extents[:-1]))
    rows = math.prod(each if isinstance(each, int) else _TYPICAL_ROWS for loop, each in extents if loop in row_loops)
    batches = math.prod(
        each if isinstance(each, int) else _TYPICAL_BATCHES for loop, each in extents if loop not in row_loops
    )
    heights = (each for each in (128, 64, 32) if batches * -(-rows // each) >= each * _BLOCKS_PER_ROW)
    return next((each for each in (*heights, 16) if 2 * rows > each), 8)


def _heads(kernel: Attention, depth: int) -> Iterator[tuple[int, int, bool]]:
    """Yield a tile's columns, its features, and whether those are a slab, for whole heads first."""
    columns, features = kernel.extents[-1], kernel.parts.static_features
    whole = -(-columns // 16) * 16 if isinstance(columns, int) else math.inf
    widths = [*([int(whole)] if whole <= _MAX_HEAD else []), *(each for each in _COLUMNS if each < whole)]
    depths = [(-(-features // depth) * depth, False)] if features is not None and features <= _MAX_HEAD else []
    for (size, has_slabs), width in itertools.product([*depths, (_SLAB, True)], widths):
        yield width, size, has_slabs
