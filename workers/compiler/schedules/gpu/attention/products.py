"""The two matmuls of a block of keys, `Q K^T` and `P V`, with matrix instructions.

The weights P never leave the registers. A sum over the keys may take them in any order, so a lane passes its own scores
to the second matmul as they come, and the fragments of K and V are read so that both mean the same keys.
"""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.schedules.gpu.attention.softmax import Rows, ThreadRows
from workers.compiler.schedules.gpu.block import ThreadBlock, gpu_index
from workers.compiler.schedules.gpu.primitives import CHUNK_BYTES
from workers.compiler.schedules.gpu.tiles.fragments import Fragments, MatrixLoads, PlainLoads
from workers.compiler.schedules.gpu.tiles.shared import BANK_ROW_BYTES, K, SharedTile, spread
from workers.compiler.schedules.gpu.tiles.sums import SumTile
from workers.compiler.schedules.vectorize.loops import ZERO, Carried
from workers.spec.matrix_instructions import CoordinateBit, Layout, MatrixInstruction

# A lane of NVIDIA's has the scores of two adjacent keys, so with tf32 it reads those keys of V, in one load.
_PAIRS_OF_KEYS = Layout.parse("k0 | k1 k2 n0 n1 n2")


def least_depth(instruction: MatrixInstruction, loads_matrices: bool) -> int:
    """Return the number of which a tile's features and a warp's keys must be multiples."""
    steps = 1 if loads_matrices else CHUNK_BYTES // (instruction.rhs.elements * instruction.operand_bytes)
    return max(instruction.k * steps, instruction.k, 16)


@dataclass
class Products(abc.ABC):
    """Warps that lie across the tile of scores share out the keys, and each has totals for all the columns."""

    block: ThreadBlock
    scores: SumTile
    totals: SumTile

    def key_of(self, column: int) -> int:
        """Return the key, among a warp's, whose score lies in a column. This permutes the column's bits."""
        return column

    def k_layout(self, tile: SharedTile) -> SharedTile:
        return tile

    def keep_q(self, q: SharedTile) -> None:
        """Read Q into registers, so that its tile may be overwritten."""
        raise NotImplementedError

    @abc.abstractmethod
    def add_products(self, q: SharedTile, k: SharedTile, sums: Carried) -> Carried: ...

    @abc.abstractmethod
    def hand_over(self, weights: Rows) -> Carried:
        """Return what `add_weighted` needs of the weights. A barrier comes between the two."""

    @abc.abstractmethod
    def add_weighted(self, weights: Carried, v: SharedTile, totals: Carried) -> Carried: ...

    @property
    def warp_keys(self) -> int:
        return self.scores.columns // self.scores.warps_across

    def warp_corner(self) -> tuple[Unsigned, Unsigned]:
        """Emit the warp's first row and its first key, as i32."""
        row, column = self.scores.warp()
        return row * (self.scores.rows // self.scores.warps_down), column * self.warp_keys

    def first_key(self) -> Unsigned:
        """Emit the thread's first key in a block, as an i32."""
        bits = self._permuted(self.scores.instruction.sums).lane_bits
        return self.warp_corner()[1] + spread(gpu_index("thread_id", "i32"), bits, "n")

    @property
    def key_offsets(self) -> list[int]:
        """The distance from `first_key` of each score in a thread's row."""
        layout = self.scores.instruction.sums
        columns = sorted({layout.coordinate("n", element) for element in range(layout.elements)})
        starts = range(0, self.warp_keys, self.scores.instruction.n)
        return [self.key_of(start + column) for start in starts for column in columns]

    def _permuted(self, layout: Layout) -> Layout:
        bits = (CoordinateBit("n", self.key_of(bit.step)) if bit.axis == "n" else bit for bit in layout.lane_bits)
        return replace(layout, lane_bits=tuple(bits))


@dataclass
class MatrixProducts(Products):
    loads_matrices: bool

    def __post_init__(self) -> None:
        self._instruction, self._kept_q = self.scores.instruction, list[list[Value]]()
        self._steps = [1 << at for at in range(self.warp_keys.bit_length() - 1)]
        if not self.loads_matrices:
            # One load gives a lane a run of V's keys, so the lane's first scores must be those of such a run.
            in_lanes = [bit.step for bit in self._instruction.sums.lane_bits if bit.axis == "n"]
            own = [step for step in self._steps if step not in in_lanes]
            run_bits = (CHUNK_BYTES // self._instruction.operand_bytes).bit_length() - 1
            self._steps = [*own[:run_bits], *in_lanes, *own[run_bits:]]

    def key_of(self, column: int) -> int:
        return sum(1 << at for at, step in enumerate(self._steps) if column & step)

    def k_layout(self, tile: SharedTile) -> SharedTile:
        # With the keys permuted, lanes that read together take lines that are 8 apart, which need other banks.
        is_permuted = self._steps != sorted(self._steps)
        return replace(tile, rotation=2 * BANK_ROW_BYTES // tile.panel_bytes) if is_permuted else tile

    def keep_q(self, q: SharedTile) -> None:
        reader = self._q_reader(q)
        self._kept_q = [step for k in range(0, q.k, reader.k) for step in reader.read(ZERO, k)]

    def _q_reader(self, q: SharedTile) -> Fragments:
        reader = MatrixLoads if self.loads_matrices else PlainLoads
        return reader(self.block, q, self._instruction.lhs, self.warp_corner()[0], self.scores.fragments_down)

    def add_products(self, q: SharedTile, k: SharedTile, sums: Carried) -> Carried:
        layout, first, count = self._instruction.rhs, self.warp_corner()[1], self.scores.fragments_across
        rhs: Fragments
        if self.loads_matrices:
            rhs = MatrixLoads(self.block, k, layout, first, count)
        else:
            starts = [self.key_of(at * self._instruction.n) for at in range(count)]
            rhs = PlainLoads(self.block, k, self._permuted(layout), first, count, outers=starts)
        lhs, kept = self._q_reader(q), iter(self._kept_q)
        for feature in range(0, k.k, rhs.k):
            rows = rhs.read(ZERO, feature)
            columns = itertools.islice(kept, len(rows)) if self._kept_q else lhs.read(ZERO, feature)
            for column, row in zip(columns, rows, strict=True):
                sums = self.scores.accumulate(self.block, column, row, sums)
        return sums

    def hand_over(self, weights: Rows) -> Carried:
        """Return the left operand's fragments: for each instruction along the keys, one for each fragment of rows."""
        instruction, layout = self._instruction, self._instruction.lhs
        # On some GPUs, two lanes must both hold all the keys of a row, and each has computed half of them.
        twin = next((1 << at for at, bit in enumerate(layout.lane_bits) if not bit.axis), 0)
        elements = range(layout.elements // 2 if twin else layout.elements)
        ks, offsets = sorted({layout.coordinate(K, each) for each in elements}), ThreadRows(self.scores).offsets

        def fragment(first: int, top: int) -> Value:
            places = ((layout.coordinate("m", each), layout.coordinate(K, each)) for each in elements)
            words = self._packed([weights[offsets.index(top + m)][first + ks.index(k)] for m, k in places])
            return vectors.join(self._with_twins(words, twin) if twin else words)

        tops = range(0, self.scores.fragments_down * instruction.m, instruction.m)
        return [fragment(first, top) for first in range(0, len(weights[0]), len(ks)) for top in tops]

    def _packed(self, weights: Sequence[Value]) -> list[Value]:
        """Round to the operands' type, and return the words that hold the results."""
        operand = self._instruction.operand
        if self._instruction.operand_bytes == 4:
            return [vectors.reinterpreted(each, "i32") for each in weights]
        pairs = [vectors.join(weights[at : at + 2]) for at in range(0, len(weights), 2)]
        if operand == "f16" or self.loads_matrices:
            halves = [back.value("arith.truncf", [pair], vectors.vector_of(operand, 2)) for pair in pairs]
        else:
            halves = list(map(_rounded_to_bf16, pairs))
        return [vectors.reinterpreted(each, "i32") for each in halves]

    def _with_twins(self, words: Sequence[Value], distance: int) -> list[Value]:
        theirs = [self.block.shuffle_xor(word, Unsigned(distance)) for word in words]
        is_lower = (gpu_index("thread_id", "i32") & distance).equals(0)
        return [*map(is_lower.pick, words, theirs), *map(is_lower.pick, theirs, words)]

    def add_weighted(self, weights: Carried, v: SharedTile, totals: Carried) -> Carried:
        layout, count, first_k = self._instruction.rhs, self.totals.fragments_across, self.warp_corner()[1]
        rhs: Fragments
        if not self.loads_matrices:
            rhs = PlainLoads(self.block, v, layout, ZERO, count, first_k=first_k)
        elif v.element_bytes == 2:
            rhs = MatrixLoads(self.block, v, layout, ZERO, count, first_k=first_k)
        else:
            rhs = PlainLoads(self.block, v, _PAIRS_OF_KEYS, ZERO, count, 2 * v.element_bytes, first_k=first_k)
        lhs = iter(weights)
        for key in range(0, self.warp_keys, rhs.k):
            for row in rhs.read(ZERO, key):
                column = list(itertools.islice(lhs, self.totals.fragments_down))
                totals = self.totals.accumulate(self.block, column, row, totals)
        return totals


def _rounded_to_bf16(pair: Value) -> Value:
    """Round to nearest with integers, since few of AMD's GPUs can convert. A NaN may be lost, but not in the sum."""
    bits = back.value("arith.addi", [vectors.reinterpreted(pair, "vector<2xi32>"), vectors.filled(0x8000, "i32", 2)])
    halves = vectors.reinterpreted(bits, "vector<4xi16>")
    return vectors.shuffle(halves, halves, [1, 3])
