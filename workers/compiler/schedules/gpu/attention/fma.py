"""The two matmuls of a block of keys with plain multiply-adds in f32, where no matrix instruction takes the operands.

Eight adjacent lanes share a row, and each takes every eighth column. The weights pass through shared memory, so both
matmuls are the same loop over two tiles whose lines run along K:

    for each 4 elements of K:
        load them for each of the thread's rows, and for each of its columns
        multiply every pair
"""

import itertools
from dataclasses import dataclass

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.attention.products import Products
from workers.compiler.schedules.gpu.attention.softmax import Rows, ThreadRows
from workers.compiler.schedules.gpu.block import gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.tiles.shared import Point, SharedTile, TileCursor
from workers.compiler.schedules.vectorize.loops import ZERO, Carried, loop
from workers.spec.matrix_instructions import Layout, MatrixInstruction

FMA = "fma"
_LANES_ACROSS, _DEPTH = 8, CHUNK_BYTES // 4


def fma_layouts(warp_size: int) -> MatrixInstruction:
    """Describe one multiply-add in each lane as if it were a matrix instruction."""
    down = [f"m{at}" for at in range((warp_size // _LANES_ACROSS).bit_length() - 1)]
    layouts = (f"| - - - {' '.join(down)}", f"| n0 n1 n2 {'- ' * len(down)}", f"| n0 n1 n2 {' '.join(down)}")
    return MatrixInstruction(FMA, "f32", "f32", *map(Layout.parse, layouts))


@dataclass
class FmaProducts(Products):
    weights: SharedTile

    def add_products(self, q: SharedTile, k: SharedTile, sums: Carried) -> Carried:
        return self._multiply(q, k, self.first_key(), ZERO, k.k, sums)

    def hand_over(self, weights: Rows) -> Carried:
        rows = ThreadRows(self.scores)
        cursor = TileCursor(self.block, self.weights, Point(rows.first(), self.first_key()))
        for row, own in zip(rows.offsets, weights, strict=True):
            for key, weight in zip(self.key_offsets, own, strict=True):
                back.op("llvm.store", [weight, cursor.pointer(ZERO, Point.of(row, key))])
        return []

    def add_weighted(self, weights: Carried, v: SharedTile, totals: Carried) -> Carried:
        column = gpu_index("thread_id", "i32") % _LANES_ACROSS
        return self._multiply(self.weights, v, column, self.warp_corner()[1], self.warp_keys, totals)

    def _multiply(
        self, lhs: SharedTile, rhs: SharedTile, column: Unsigned, first_k: Unsigned, depth: int, sums: Carried
    ) -> Carried:
        rows = ThreadRows(self.scores)
        row, columns = rows.first(), range(0, len(sums) // len(rows.offsets) * _LANES_ACROSS, _LANES_ACROSS)

        def load(cursor: TileCursor, line: int) -> list[Value]:
            pointer, type_ = cursor.pointer(ZERO, Point.of(line)), vectors.vector_of("f32", _DEPTH)
            return vectors.split(back.value("llvm.load", [pointer], type_, alignment=CHUNK_BYTES))

        def step(done: Unsigned, carried: Carried) -> Carried:
            k, results = Unsigned(done.typed("i32")) + first_k, []
            left, right = TileCursor(self.block, lhs, Point(row, k)), TileCursor(self.block, rhs, Point(column, k))
            lines = [load(left, each) for each in rows.offsets], [load(right, each) for each in columns]
            for (ours, theirs), total in zip(itertools.product(*lines), carried, strict=True):
                for pair in zip(ours, theirs, strict=True):
                    total = vectors.multiply_add(*pair, total)
                results.append(total)
            return results

        return loop(0, depth, _DEPTH, step, sums)
