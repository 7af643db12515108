"""The main loop of attention. K and V have one buffer each, which is filled while the other one is read:

    copy Q, and the first block of K
    for each block of keys:
        wait for K; barrier;  start to copy V
        weights = softmax step of the scores of Q K^T
        wait for V; barrier;  start to copy the next block of K
        totals += weights V

If a head's size is dynamic, or too large for shared memory, Q and K come in slabs of features, in an inner loop.
"""

from dataclasses import dataclass, replace

from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.attention.operands import Tile
from workers.compiler.schedules.gpu.attention.products import Products
from workers.compiler.schedules.gpu.attention.scores import Scores, ThreadScores
from workers.compiler.schedules.gpu.attention.softmax import Softmax, State, ThreadRows
from workers.compiler.schedules.gpu.block import barrier
from workers.compiler.schedules.gpu.primitives import CommitCopies, WaitForCopies
from workers.compiler.schedules.gpu.tiles.copies import CopyFeatures, TileCopy
from workers.compiler.schedules.gpu.tiles.shared import OUTER, K, Point, SharedTile
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, loop, when


@dataclass(frozen=True)
class Staging:
    """Where the operands lie in shared memory, and how they get there."""

    q: SharedTile
    k: SharedTile
    v: SharedTile
    stored_as: str
    features: CopyFeatures
    has_slabs: bool
    # Q is read into registers at the start, so its tile may overlap the others.
    keeps_q: bool


class KeyLoop:
    def __init__(self, tile: Tile, staging: Staging, products: Products, scores: Scores, softmax: Softmax) -> None:
        self._tile, self._staging, self._products, self._softmax = tile, staging, products, softmax
        self._scores, self._rows = scores, ThreadRows(products.scores)

    def run(self, first: Unsigned, end: Unsigned) -> State:
        """Emit the loop over these blocks of keys. Shared memory must be free before it, and is free again after it."""
        tile, staging, products, softmax = self._tile, self._staging, self._products, self._softmax
        block, stored_as, features = tile.block, staging.stored_as, staging.features
        q = TileCopy(block, tile.q(stored_as), staging.q, Point(tile.first_row, ZERO), K, features)
        v = TileCopy(block, tile.v(stored_as), staging.v, Point(tile.first_column, ZERO), K, features)
        k = None if staging.has_slabs else self._k_copy(ZERO, OUTER)
        if k:
            _copy(ZERO, q)
            if staging.keeps_q:
                self._wait()
                products.keep_q(q.tile)
                barrier()
        # LLVM would sink a matmul past a branch that follows it, but not its loads, which would then fill the
        # registers. So a copy with a branch is finished later: K's in the next iteration, and V's after the softmax.
        is_k_late, is_v_late = k is not None and k.finishes_in_a_branch, v.finishes_in_a_branch
        rows = [self._rows.first() + offset for offset in self._rows.offsets]
        scores = ThreadScores(tile, self._scores, rows, products.first_key(), products.key_offsets, staging.k.outer)

        initial = softmax.initial().carried

        def iteration(number: Unsigned, carried: Carried) -> Carried:
            if k and is_k_late:
                k.finish(number, ZERO, carried[len(initial) :])
            self._wait()
            chunks, sums = v.start(number, ZERO), products.scores.zeros()
            sums = products.add_products(q.tile, k.tile, sums) if k else self._add_slabs(q, number, sums)
            if not is_v_late:
                v.finish(number, ZERO, chunks)
            state = softmax.state_of(carried[: len(initial)])
            state, weights = softmax.step(state, scores.of(number, self._rows.split(sums)))
            handed = products.hand_over(weights)
            if is_v_late:
                v.finish(number, ZERO, chunks)
            self._wait()
            chunks = k.start(number + 1, ZERO) if k else []
            totals = products.add_weighted(handed, v.tile, state.totals)
            if k and not is_k_late:
                k.finish(number + 1, ZERO, chunks)
            return [*replace(state, totals=totals).carried, *(chunks if is_k_late else ())]

        def all_blocks() -> Carried:
            chunks = k.start(first, ZERO) if k else []
            if k and not is_k_late:
                k.finish(first, ZERO, chunks)
            return loop(first, end, 1, iteration, [*initial, *(chunks if is_k_late else ())])[: len(initial)]

        results = when(first < end, all_blocks, lambda: initial, [each.type for each in initial])
        self._wait()
        return softmax.state_of(results)

    def _k_copy(self, first_key: Unsigned, moves: str) -> TileCopy:
        staging, tile = self._staging, self._tile
        layout, corner = self._products.k_layout(staging.k), Point(first_key, ZERO)
        return TileCopy(tile.block, tile.k(staging.stored_as), layout, corner, moves, staging.features)

    def _add_slabs(self, q: TileCopy, block: Unsigned, sums: Carried) -> Carried:
        k = self._k_copy(block * self._staging.k.outer, K)

        def slab(number: Unsigned, carried: Carried) -> Carried:
            _copy(number, q, k)
            self._wait()
            carried = self._products.add_products(q.tile, k.tile, carried)
            barrier()
            return carried

        return loop(0, self._tile.features.divided_up(self._staging.k.k), 1, slab, sums)

    def _wait(self) -> None:
        """Wait until every thread's copies have landed."""
        if self._staging.features.is_async:
            self._tile.block.run(CommitCopies())
            self._tile.block.run(WaitForCopies(0))
        barrier()


def _copy(number: Unsigned, *copies: TileCopy) -> None:
    for each, chunks in [(each, each.start(number, ZERO)) for each in copies]:
        each.finish(number, ZERO, chunks)
