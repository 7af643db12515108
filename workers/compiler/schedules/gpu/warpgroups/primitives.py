"""The primitives of the feature "wgmma": asynchronous matrix instructions, TMA and mbarriers.

Both `MultiplyTiles` and TMA reach shared memory by a path of their own, the *async proxy*. What a thread has written in
the ordinary way, or with `CopyAsync`, needs a `FenceSharedWrites` and then a barrier before either may touch it.
"""

from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Value
from workers.compiler.ir.vectors import vector_of
from workers.compiler.kernels.kernel import GLOBAL_POINTER, SHARED_POINTER
from workers.compiler.schedules.gpu.primitives import Primitive
from workers.compiler.schedules.gpu.tiles.shared import SharedTile
from workers.spec.matrix_instructions import MatrixInstruction

WARPGROUP_WARPS, WARPGROUP_THREADS, WARPGROUP_ROWS = 4, 128, 64
# The hardware swizzles by the bits of an address, so every tile must start where the pattern does.
TILE_ALIGNMENT = 1024
# A tensor map and an mbarrier are aligned to their sizes.
TENSOR_MAP_BYTES, MBARRIER_BYTES = 128, 8


@dataclass(frozen=True)
class Product:
    """The 64 rows of sums that a warpgroup computes. Each of its warps has 16 of them."""

    instruction: MatrixInstruction
    columns: int

    def __str__(self) -> str:
        return f"{self.instruction}.n{self.columns}"

    @property
    def fragments(self) -> list[str]:
        """The types of a lane's fragments, from left to right."""
        row = self.instruction
        return [vector_of(row.accumulator, row.sums.elements)] * (self.columns // row.n)

    @property
    def registers(self) -> int:
        return len(self.fragments) * self.instruction.sums.elements

    @property
    def in_flight(self) -> str:
        """The type of the same sums while an instruction may be writing them. Only `TakeSums` may look inside."""
        return f"!llvm.struct<({', '.join([self.instruction.accumulator] * self.registers)})>"

    def zeros(self) -> Value:
        """Emit sums for the first `MultiplyTiles` to add to."""
        return back.value("llvm.mlir.zero", [], self.in_flight)


@dataclass(frozen=True)
class GiveSums(Primitive):
    """Turn fragments into sums that `MultiplyTiles` can add to."""

    product: Product

    @property
    def parameters(self) -> list[str]:
        return self.product.fragments

    @property
    def results(self) -> list[str]:
        return [self.product.in_flight]


@dataclass(frozen=True)
class MultiplyTiles(Primitive):
    """Start to multiply 64 rows by a whole tile, and with `adds`, to add the sums in the last argument to that.

    The first two arguments point to the first of the rows, and to the right tile. If `lhs` is None, the rows are in
    registers instead, as one fragment for each instruction along K. Only tiles of 16-bit elements may have lines that
    run along the outer axis, and no tile may have a `rotation`.
    """

    product: Product
    lhs: SharedTile | None
    rhs: SharedTile
    adds: bool

    @property
    def parameters(self) -> list[str]:
        row = self.product.instruction
        lhs = [SHARED_POINTER] if self.lhs else [vector_of("i32", row.words(row.lhs))] * (self.rhs.k // row.k)
        return [*lhs, SHARED_POINTER, *self.results * self.adds]

    @property
    def results(self) -> list[str]:
        return [self.product.in_flight]


@dataclass(frozen=True)
class WaitForMultiplies(Primitive):
    """Wait until this warp's share of every `MultiplyTiles` is complete, except for the latest `pending`."""

    pending: int


@dataclass(frozen=True)
class TakeSums(Primitive):
    """Wait until this warp's share of every `MultiplyTiles` is complete, and return the fragments of one."""

    product: Product

    @property
    def parameters(self) -> list[str]:
        return [self.product.in_flight]

    @property
    def results(self) -> list[str]:
        return self.product.fragments


@dataclass(frozen=True)
class FenceSharedWrites(Primitive):
    """Order this thread's writes to shared memory before later accesses through the async proxy."""


@dataclass(frozen=True)
class WarpNumber(Primitive):
    """Return the warp's number in its block, in such a way that the assembler knows it to be the same in all lanes."""

    @property
    def results(self) -> list[str]:
        return ["i32"]


@dataclass(frozen=True)
class ElectLane(Primitive):
    """Return true in one lane of the warp, and always in the same one."""

    @property
    def results(self) -> list[str]:
        return ["i1"]


@dataclass(frozen=True)
class BuildTensorMap(Primitive):
    """Describe a matrix to TMA. A whole warp runs this, and the block may use the map after its next barrier.

    The arguments are the map's place, a place to draft it, and the matrix: its address, the length of a line, the
    number of lines, and the bytes from one line to the next. A box is one panel of `tile`.
    """

    tile: SharedTile

    @property
    def parameters(self) -> list[str]:
        return [GLOBAL_POINTER, SHARED_POINTER, GLOBAL_POINTER, "i32", "i32", "i64"]


@dataclass(frozen=True)
class LoadBox(Primitive):
    """Have TMA copy a box, with zeros for what is outside the matrix, and count all of its bytes at an mbarrier.

    The arguments are the destination, the tensor map, the box's start along a line, its first line, and the mbarrier.
    """

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER, GLOBAL_POINTER, "i32", "i32", SHARED_POINTER]


@dataclass(frozen=True)
class CreateMbarrier(Primitive):
    """Make an mbarrier, each of whose phases ends when the bytes of one `ExpectBytes` have arrived."""

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER]


@dataclass(frozen=True)
class DestroyMbarrier(Primitive):
    """Free an mbarrier's memory for any other use, which includes another mbarrier."""

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER]


@dataclass(frozen=True)
class ExpectBytes(Primitive):
    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER, "i32"]


@dataclass(frozen=True)
class WaitForPhase(Primitive):
    """Wait for the end of the mbarrier's latest phase whose number has this parity. The first has the number 0."""

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER, "i32"]
