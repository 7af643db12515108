"""Binds an attention kernel's parts to one tile, so that the schedule can read them as plain matrices.

The kernel's row loops count as one, whose iterations are the *rows*. So the heads of a group share a tile of K and V.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.ir.core import Value, defining_op
from workers.compiler.ir.integers import Unsigned, replaced
from workers.compiler.kernels.body import Subgraph
from workers.compiler.kernels.kernel import Attention, Kernel
from workers.compiler.schedules.gpu.attention.pinning import pinned
from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import MAX_TILED_WORK, Grid
from workers.compiler.schedules.gpu.tiles.operands import Operand, on_trial
from workers.compiler.schedules.gpu.tiles.shared import K, Point
from workers.compiler.schedules.gpu.vectorizer import GpuVectorizer, gpu_lanes
from workers.compiler.schedules.vectorize.lanes import as_integer
from workers.compiler.schedules.vectorize.loops import ZERO, delinearize, trip_count
from workers.compiler.schedules.vectorize.nest import Nest
from workers.compiler.schedules.vectorize.vectorizer import CannotVectorize, Vectorizer


@dataclass(frozen=True, kw_only=True)
class RowGrid(Grid):
    """Has a block for each tile of `rows` rows and `columns` columns, in each batch."""

    row_loops: tuple[int, ...]
    rows: int
    columns: int

    def counts(self, extents: Sequence[Unsigned]) -> list[Unsigned]:
        """Return the number of tiles along each batch loop, then down the rows, and then across the columns."""
        batches = [extent for loop, extent in enumerate(extents[:-1]) if loop not in self.row_loops]
        rows = trip_count(extents[loop] for loop in self.row_loops)
        return [*batches, rows.divided_up(self.rows), extents[-1].divided_up(self.columns)]

    def work(self, kernel: Kernel, arguments: Sequence[Value]) -> Unsigned:
        assert isinstance(kernel, Attention)
        extents = [Unsigned(each if isinstance(each, int) else arguments[each.position]) for each in kernel.extents]
        return (trip_count(self.counts(extents)) * self.threads_per_tile).at_most(MAX_TILED_WORK)


def for_each_tile(block: ThreadBlock, kernel: Attention, grid: RowGrid, body: Callable[["Tile"], None]) -> None:
    nest = Nest(kernel, block.parameters)
    counts = grid.counts(nest.extents)

    def tile(number: Unsigned) -> None:
        *batch, down, across = delinearize(number, counts, block.index_type)
        # Under a causal mask the last rows take the longest, so they start first.
        corner = Point((counts[-2] - 1 - down) * grid.rows, across * grid.columns)
        body(Tile(block, kernel, nest, grid, batch, corner))

    count = trip_count(counts)
    is_loop = count.known is None or count.known != block.grid_size().known
    block.grid_stride(count, (lambda number: pinned(block, number, lambda: tile(number))) if is_loop else tile)


class Tile:
    """Some rows and columns of one batch. `rows`, `columns`, `keys` and `features` are the batch's whole numbers."""

    def __init__(
        self, block: ThreadBlock, kernel: Attention, nest: Nest, grid: RowGrid, batch: Sequence[Unsigned], corner: Point
    ) -> None:
        self.block, self.kernel, self.parts, self.nest, self._batch = block, kernel, kernel.parts, nest, batch
        self.first_row, self.first_column, self.height, self.width = corner.outer, corner.k, grid.rows, grid.columns
        # The longest loop is outermost, so that a tile has the fewest positions, and a mask hides the most from it.
        self._row_loops = sorted(grid.row_loops, key=lambda loop: -(nest.extents[loop].known or 2**63))
        self.rows, self.columns = trip_count(nest.extents[loop] for loop in self._row_loops), nest.extents[-1]
        self.keys, self.features, self.all_keys = map(as_integer, self.lanes_in(ZERO).evaluate(self.parts.lengths))

    def counters(self, row: Unsigned, column: Unsigned = ZERO) -> list[Unsigned]:
        """Return the counters of all the kernel's loops."""
        extents, batch = self.nest.extents, iter(self._batch)
        lengths = [extents[loop] for loop in self._row_loops]
        within = delinearize(row, lengths, "index" if row.is_known else self.block.index_type)
        rows = dict(zip(self._row_loops, within, strict=True))
        return [*(rows[loop] if loop in rows else next(batch) for loop in range(len(extents) - 1)), column]

    def row(self, within: Unsigned) -> Unsigned:
        """Return the row at a place in the tile. Places past the last row repeat it, so they are safe to read."""
        row = self.first_row + (within if within.is_known else Unsigned(within.typed("index")))
        return row if self.rows.is_multiple_of(self.height) else row.at_most(self.rows - 1)

    def lanes_in(self, row: Unsigned) -> GpuVectorizer:
        self.nest.bind_counters(lanes := gpu_lanes(), self.counters(row), None)
        return lanes

    def q(self, stored_as: str) -> Operand:
        def bind(lanes: Vectorizer, at: Point, axis: str) -> None:
            is_along_rows = axis != K and lanes.width > 1
            if is_along_rows and len(self._row_loops) != 1:
                raise CannotVectorize
            self.nest.bind_counters(lanes, self.counters(at.outer), self._row_loops[0] if is_along_rows else None)
            lanes.values[self.parts.feature] = lanes.counter(at.k) if axis == K else at.k.value

        return Operand(_narrowed(self.parts.q, stored_as), bind, Point(self.rows, self.features), stored_as)

    def k(self, stored_as: str) -> Operand:
        def bind(lanes: Vectorizer, at: Point, axis: str) -> None:
            self.nest.bind_counters(lanes, self.counters(ZERO), None)
            lanes.values[self.parts.key] = at.outer.value if axis == K else lanes.counter(at.outer)
            lanes.values[self.parts.feature] = lanes.counter(at.k) if axis == K else at.k.value

        return Operand(_narrowed(self.parts.k, stored_as), bind, Point(self.keys, self.features), stored_as)

    def v(self, stored_as: str) -> Operand:
        """The second matmul sums over the keys, so they are V's axis "k"."""

        def bind(lanes: Vectorizer, at: Point, axis: str) -> None:
            self.nest.bind_counters(lanes, replaced(self.counters(ZERO), -1, at.outer), None if axis == K else -1)
            lanes.values[self.parts.key] = lanes.counter(at.k) if axis == K else at.k.value

        return Operand(_narrowed(self.parts.v, stored_as), bind, Point(self.columns, self.keys), stored_as)

    def vector_width(self, width: int, emit: Callable[[int], object]) -> int:
        """Return `width`, or 1 if what `emit` emits at that width has a branch on which the lanes may diverge."""
        if not self.kernel.body.is_straight_line:
            try:
                with on_trial():
                    emit(width)
            except CannotVectorize:
                return 1
        return width


def _narrowed(prologue: Subgraph, stored_as: str) -> Subgraph:
    """Leave out the conversion to f32 at the end of a prologue, if the tile holds the type from before it."""
    op = defining_op(prologue.values[0])
    if op is not None and op.name == "arith.extf" and str(op.operands[0].type) == stored_as:
        return Subgraph([op.operands[0]], prologue.blocks)
    return prologue
