"""What the GPU schedules know of a target and of the user's options."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import MAX_ELEMENTS
from workers.compiler.kernels.kernel import MAX_ELEMENTS_32_BIT, LoopNest
from workers.spec.matrix_instructions import WARPGROUP_INSTRUCTIONS, MatrixInstruction
from workers.spec.options import Amount
from workers.spec.targets import Device

_DEFAULT_BLOCK_SIZE = 256
_RESIDENT_THREADS_PER_CORE = 2048


@dataclass(frozen=True)
class GpuTarget:
    # `hardware` is what will run the code, and `device` is the target's row with the overrides of the `device` option.
    # On the simulator, that option changes the hardware too, so the two are equal.
    hardware: Device
    device: Device
    # These two are as in the target's row.
    features: tuple[str, ...] = ()
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    # The first entries of the options `tile_sizes` and `unroll_factors`.
    tile_size: Amount | None = None
    unroll_factor: Amount | None = None
    index_64bit: bool = False

    @property
    def index_type(self) -> str:
        return "i64" if self.index_64bit else "i32"

    @property
    def max_elements(self) -> int:
        return MAX_ELEMENTS if self.index_64bit else MAX_ELEMENTS_32_BIT

    @property
    def warp_size(self) -> int:
        """The lanes that a shuffle reaches. On a real GPU, `device.warp_size` only guides the choice of block size."""
        return self.hardware.warp_size

    @property
    def max_static_shared_bytes(self) -> int:
        return min(self.device.shared_memory_per_block, self.hardware.shared_memory_per_block)

    @property
    def core_shared_bytes(self) -> int:
        """What all the blocks on one core of the target's own GPU can have together."""
        return min(self.device.max_dynamic_shared_memory, self.hardware.max_dynamic_shared_memory)

    @property
    def max_shared_bytes(self) -> int:
        """The most that a block can have, by asking for it at launch, on every GPU that runs the code."""
        return min(self.core_shared_bytes, self.device.portable_shared_memory or self.core_shared_bytes)

    def instruction_for(self, operand_types: Sequence[str]) -> MatrixInstruction | None:
        """Return the matrix instruction for the first of these types of operand that has one."""
        return next((row for each in operand_types for row in self.matrix_instructions if row.operand == each), None)

    def warpgroup_instruction_for(self, operand_types: Sequence[str]) -> MatrixInstruction | None:
        """Return the warpgroup instruction for the first of these types, unless a warp has one for an earlier type."""
        rows = (*WARPGROUP_INSTRUCTIONS.values(), *self.matrix_instructions) if "wgmma" in self.features else ()
        best = next((row for each in operand_types for row in rows if row.operand == each), None)
        return best if best and best.name in WARPGROUP_INSTRUCTIONS else None

    def max_blocks(self, block_size: int) -> int:
        """Return the largest grid worth launching. A kernel with more work than that runs a grid-stride loop."""
        device = self.device
        most = min(device.max_blocks, device.max_threads_per_grid // block_size)
        return min(most, device.cores * (_RESIDENT_THREADS_PER_CORE // block_size)) if device.cores else most

    def block_size(self, kernel: LoopNest, *, threads_per_result: int = 1, results_per_thread: int = 1) -> int:
        """Return the size that `tile_sizes` asks for, or else the default, cut down to the warps that have work."""
        limit, warp_size = self.device.max_threads_per_block, self.device.warp_size
        if self.tile_size:
            if (threads := elements_in(self.tile_size, kernel)) > limit:
                message = f"option `tile_sizes`: {threads} threads, but the device allows {limit} a block"
                raise Diagnostic(message, "Lower the tile size.")
            return threads
        threads = min(_DEFAULT_BLOCK_SIZE, limit)
        if isinstance(kernel.count, int):
            busy_warps = -(-kernel.count * threads_per_result // (results_per_thread * warp_size))
            threads = min(threads, max(busy_warps, 1) * warp_size)
        return threads


def elements_in(amount: Amount, kernel: LoopNest) -> int:
    """Resolve an option that is a count, or a size such as "16B", to a count of the kernel's widest elements."""
    return amount if isinstance(amount, int) else max(int(amount[:-1]) // kernel.widest_element_bytes, 1)
