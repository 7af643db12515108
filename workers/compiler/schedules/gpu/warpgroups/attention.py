"""The GPU schedule of attention on a target with warpgroup instructions. It has the softmax of `attention/`.

    copy Q to shared memory
    for each block of keys, with the next ones' K and V on their way:
        start Q K^T; barrier; start to copy a later block
        wait for the scores, weigh them, and rescale the totals
        totals += weights @ V                                    // The weights stay in registers.

The loop's barrier comes before the wait for the scores. So one warpgroup can run its softmax while the matrix units
work for the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Attention
from workers.compiler.schedules.gpu.attention.hiding import Hiding
from workers.compiler.schedules.gpu.attention.operands import RowGrid, Tile, for_each_tile
from workers.compiler.schedules.gpu.attention.products import MatrixProducts
from workers.compiler.schedules.gpu.attention.results import Results
from workers.compiler.schedules.gpu.attention.schedule import tallest_tile
from workers.compiler.schedules.gpu.attention.scores import Scores, ThreadScores
from workers.compiler.schedules.gpu.attention.softmax import Softmax, State, ThreadRows
from workers.compiler.schedules.gpu.block import ThreadBlock, barrier
from workers.compiler.schedules.gpu.primitives import CommitCopies, WaitForCopies
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.tiles.copies import TileCopy
from workers.compiler.schedules.gpu.tiles.shared import OUTER, K, Point, SharedTile
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.gpu.warpgroups.pipeline import (
    COPY_FEATURES,
    SHARED_OVERHEAD,
    WORKSPACE_BYTES,
    Pipeline,
    aligned_for_tiles,
)
from workers.compiler.schedules.gpu.warpgroups.primitives import (
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    FenceSharedWrites,
    GiveSums,
    MultiplyTiles,
    Product,
    TakeSums,
)
from workers.compiler.schedules.vectorize.loops import ZERO, Carried
from workers.spec.matrix_instructions import WARPGROUP_INSTRUCTIONS

_ELEMENT_BYTES = 2
# A head is padded to a multiple of the first, which makes panels of 64 bytes at least. One that is no larger than that
# leaves the matrix units idle anyway.
_HEAD_UNIT, _MAX_HEAD = 32, 256
# A block of keys and the totals' columns may add up to this, for half of which a thread has registers.
_MOST_SUMS = 320
_KEYS, _STAGES = (128, 64), (3, 2)


@dataclass(frozen=True)
class WarpgroupAttention(GpuSchedule[Attention]):
    kernel_types = (Attention,)

    # This is a key of `WARPGROUP_INSTRUCTIONS`.
    instruction: str
    # A block computes `rows` by `columns` results. Each of `stages` buffers holds K and V for `keys` keys.
    rows: int
    keys: int
    columns: int
    features: int
    stages: int

    @classmethod
    def candidates(cls, kernel: Attention, target: GpuTarget) -> Iterator[Self]:
        parts, rows = kernel.parts, tallest_tile(kernel)
        instruction = target.warpgroup_instruction_for(parts.form.operand_types)
        heads = [each for each in (kernel.extents[-1], parts.static_features) if isinstance(each, int)]
        if instruction is None or instruction.operand_bytes != _ELEMENT_BYTES or rows < WARPGROUP_ROWS:
            return
        if len(heads) < 2 or not all(_HEAD_UNIT < each <= _MAX_HEAD for each in heads):
            return
        if parts.static_keys is not None and parts.static_keys <= max(_KEYS):
            return
        columns, features = (-(-each // _HEAD_UNIT) * _HEAD_UNIT for each in heads)
        for keys in (each for each in _KEYS if each + columns <= _MOST_SUMS):
            for stages in _STAGES:
                config = cls(instruction.name, rows, keys, columns, features, stages)
                fits = config._tile_bytes + SHARED_OVERHEAD <= target.max_shared_bytes
                if fits and config._threads <= target.device.max_threads_per_block:
                    yield config

    @property
    def _threads(self) -> int:
        return self.rows // WARPGROUP_ROWS * WARPGROUP_THREADS

    @property
    def _tiles(self) -> tuple[SharedTile, SharedTile, SharedTile]:
        """Q, which lies behind all the buffers, and then K and V within one buffer."""
        k = SharedTile(self.keys, self.features, _ELEMENT_BYTES)
        v = SharedTile(self.columns, self.keys, _ELEMENT_BYTES, k.bytes)
        return SharedTile(self.rows, self.features, _ELEMENT_BYTES, self.stages * (k.bytes + v.bytes)), k, v

    @property
    def _tile_bytes(self) -> int:
        return self._tiles[0].start + self._tiles[0].bytes

    @property
    def _totals(self) -> SumTile:
        row = WARPGROUP_INSTRUCTIONS[self.instruction]
        return SumTile(row, self.rows, self.columns, self.rows // row.m, 1)

    def _grid(self, kernel: Attention) -> RowGrid:
        return RowGrid(
            threads_per_tile=self._threads,
            workspace_per_thread=WORKSPACE_BYTES // self._threads,
            row_loops=kernel.parts.form.row_loops,
            rows=self.rows,
            columns=self.columns,
        )

    def launch(self, kernel: Attention, target: GpuTarget) -> Launch:
        return Launch(self._threads, 1, self._tile_bytes + SHARED_OVERHEAD, self._grid(kernel), resident_blocks=1)

    def emit(self, kernel: Attention, block: ThreadBlock) -> None:
        for_each_tile(aligned_for_tiles(block), kernel, self._grid(kernel), self._tile)

    def _tile(self, tile: Tile) -> None:
        scores = Scores(tile)
        softmax = Softmax(tile, self._totals, scores.unit)
        results = Results(tile, softmax, self._tile_bytes)
        hiding = Hiding(tile, scores, results, self.keys, self._totals.instruction.operand)
        hiding.run(lambda first, end: results.finish(self._attend(tile, scores, softmax, first, end)))

    def _attend(self, tile: Tile, scores: Scores, softmax: Softmax, first: Unsigned, end: Unsigned) -> State:
        """Emit the loop over these blocks of keys. Shared memory must be free before it, and is free again after it."""
        block, instruction, first_key = tile.block, self._totals.instruction, first * self.keys
        (q_tile, k_tile, v_tile), stored_as = self._tiles, instruction.operand
        q = TileCopy(block, tile.q(stored_as), q_tile, Point(tile.first_row, ZERO), K, COPY_FEATURES)
        k = TileCopy(block, tile.k(stored_as), k_tile, Point(first_key, ZERO), OUTER, COPY_FEATURES)
        v = TileCopy(block, tile.v(stored_as), v_tile, Point(tile.first_column, first_key), K, COPY_FEATURES)
        pipeline = Pipeline(block, [k, v], end - first, self.stages)
        own_q = block.shared_element(pipeline.own_rows(q.tile), "i8", q.tile.start)
        # A warp's share of these instructions has the layouts of `mma.sync`, so it packs its weights in the same way.
        layouts = MatrixProducts(block, replace(self._totals, columns=self.keys), self._totals, loads_matrices=True)
        rows = ThreadRows(layouts.scores)
        places = [rows.first() + offset for offset in rows.offsets]
        own_scores = ThreadScores(tile, scores, places, layouts.first_key(), layouts.key_offsets, self.keys)
        products, totals = Product(instruction, self.keys), Product(instruction, self.columns)

        def start(_: Unsigned, buffer: Unsigned, carried: Carried) -> Carried:
            multiply = MultiplyTiles(products, q.tile, k.tile, adds=False)
            return [*block.run(multiply, own_q, block.shared_element(buffer, "i8")), *carried]

        def finish(number: Unsigned, buffer: Unsigned, carried: Carried) -> Carried:
            sums, state = block.run(TakeSums(products), carried[0]), softmax.state_of(carried[1:])
            state, weights = softmax.step(state, own_scores.of(first + number, rows.split(sums)))
            operands = [*layouts.hand_over(weights), block.shared_element(buffer, "i8", v.tile.start)]
            operands += block.run(GiveSums(totals), *state.totals)
            # If this were left in flight behind the next Q K^T, NVIDIA's assembler would wait after every instruction.
            in_flight = block.run(MultiplyTiles(totals, None, v.tile, adds=True), *operands)
            return replace(state, totals=block.run(TakeSums(totals), *in_flight)).carried

        q.finish(ZERO, ZERO, q.start(ZERO, ZERO))
        block.run(CommitCopies())
        pipeline.fill()
        block.run(WaitForCopies(0))
        block.run(FenceSharedWrites())
        barrier()
        state = softmax.state_of(pipeline.run(start, finish, softmax.initial().carried))
        pipeline.close()
        return state
