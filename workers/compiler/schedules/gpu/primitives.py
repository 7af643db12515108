"""The GPU operations that MLIR has no vendor-neutral op for: matrix instructions, and the copies that feed them.

A schedule emits one with `ThreadBlock.run`, as a call of a function that the device module only declares:

    %sums = func.call @farm.multiply_accumulate.mma.m16n8k16.row.col.bf16(%lhs, %rhs, %before)

Each backend's lowlevel stage defines the functions that are used, and LLVM inlines them. So a kernel with hundreds of
matrix instructions costs one lowering, and a schedule never names a vendor. Every lane of a warp must run a matrix
primitive together.
"""

import dataclasses
import re
from dataclasses import dataclass

from workers.compiler.ir.vectors import vector_of
from workers.compiler.kernels.kernel import GLOBAL_POINTER, SHARED_POINTER
from workers.spec.matrix_instructions import MatrixInstruction

# An asynchronous copy moves this many bytes, and so does one row of a matrix that `LoadMatrices` reads.
CHUNK_BYTES = 16


@dataclass(frozen=True)
class Primitive:
    @property
    def symbol(self) -> str:
        words = re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()
        fields = (re.sub(r"[^\w.]+", "_", str(getattr(self, each.name))) for each in dataclasses.fields(self))
        return ".".join(["farm", words, *fields])

    @property
    def parameters(self) -> list[str]:
        return []

    @property
    def results(self) -> list[str]:
        return []


@dataclass(frozen=True)
class MultiplyAccumulate(Primitive):
    """Take a lane's fragments of `lhs`, `rhs` and the sums, and return its fragment of `sums + lhs @ rhs`.

    An operand's fragment is packed into i32 words, lowest element first. A tf32 operand arrives as an f32, and is
    rounded to nearest, with ties away from zero. Integer sums wrap.
    """

    instruction: MatrixInstruction

    @property
    def parameters(self) -> list[str]:
        row = self.instruction
        return [*(vector_of("i32", row.words(layout)) for layout in (row.lhs, row.rhs)), *self.results]

    @property
    def results(self) -> list[str]:
        return [vector_of(self.instruction.accumulator, self.instruction.sums.elements)]


@dataclass(frozen=True)
class LoadMatrices(Primitive):
    """Read 1, 2 or 4 matrices of 8 by 8 16-bit elements from shared memory, and return one word of each.

    Lane `8 * i + r` passes the address of row `r` of matrix `i`. Lane `4 * r + c` receives elements `2 * c` and
    `2 * c + 1` of row `r`, or of column `r` if the matrices are transposed. It needs the feature "ldmatrix".
    """

    count: int
    is_transposed: bool

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER]

    @property
    def results(self) -> list[str]:
        return [vector_of("i32", self.count)]


@dataclass(frozen=True)
class CopyAsync(Primitive):
    """Start to copy 16 aligned bytes to shared memory from global memory. It needs the feature "cp.async".

    If the last argument is false, nothing is read and zeros are written. The copy may land at any time until the thread
    has waited for it, and other threads may read it only after a barrier that follows that wait.
    """

    @property
    def parameters(self) -> list[str]:
        return [SHARED_POINTER, GLOBAL_POINTER, "i1"]


@dataclass(frozen=True)
class Exp2(Primitive):
    """Raise 2 to an f32 power with the hardware's one instruction: to within 2 ULP, and with subnormals flushed."""

    @property
    def parameters(self) -> list[str]:
        return ["f32"]

    @property
    def results(self) -> list[str]:
        return ["f32"]


@dataclass(frozen=True)
class CommitCopies(Primitive):
    """Make a group, which may be empty, of the copies that this thread has started since its last group."""


@dataclass(frozen=True)
class WaitForCopies(Primitive):
    """Wait until all of this thread's groups have landed, except the latest `pending`."""

    pending: int
