"""The types of a row in the table of targets. The rows themselves are in `targets.py`.

The two are apart because a key covers the code in this file, but only its own target's row.
"""

from dataclasses import dataclass
from typing import Literal

from workers.spec.backends import BACKENDS, Backend

Triple = Literal["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"]
X86_64: Triple = "x86_64-unknown-linux-gnu"
AARCH64: Triple = "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Device:
    """The limits that a launch on a GPU must respect. The `device` option overrides some of them."""

    warp_size: int
    # A block may declare this many bytes statically.
    shared_memory_per_block: int
    # A block may have this many bytes in all, static ones included, when its launch asks for dynamic shared memory.
    max_dynamic_shared_memory: int
    max_blocks: int = 2**31 - 1
    max_threads_per_block: int = 1024
    max_threads_per_grid: int = 2**41
    # An architecture does not fix the core count, so only the `device` option sets it.
    cores: int | None = None
    # If the code also runs on later GPUs that have less shared memory, a block may have this much on all of them.
    portable_shared_memory: int | None = None


@dataclass(frozen=True)
class Core:
    """What one core of a GPU can hold at once, which decides occupancy. A core is an SM, a CU, or on RDNA a WGP."""

    warps: int
    blocks: int
    shared_memory: int
    # A core has four register files, and a warp takes its registers from one. This is each file's size for one lane.
    registers: int = 512
    # Registers and shared memory are given out in multiples of these.
    register_unit: int = 8
    memory_unit: int = 256
    # The system takes this much shared memory for each block.
    reserved_memory: int = 0
    # On AMD, `blocks` is the number of barriers, so it does not limit blocks of one wave, which need none.
    limits_one_warp_blocks: bool = True


@dataclass(frozen=True)
class Cpu:
    """What the CPU schedules need to know of an instruction set."""

    vector_bytes: int
    vector_registers: int
    # The rows of a matmul's sums that fit in the registers beside its operands, when each row takes an eighth of them.
    matmul_rows: int
    # An element of this many bytes or more can be loaded and stored under a mask. None means that none can.
    min_masked_bytes: int | None = None
    # One instruction multiplies by a power of two, as AVX-512's `vscalef` does.
    has_scalef: bool = False
    # A matmul multiplies these types two at a time, in the halves of a 32-bit lane.
    multiplies_pairs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """One architecture, with the form in which it gets its code. It has a `device` or a `cpu`, never both."""

    name: str
    # The kind of artifact selects the backend. Only the backends and this table may depend on its value.
    kind: str
    # These are LLVM's name for the architecture, and the features to switch on or off there, as in `-mattr`.
    processor: str
    llvm_features: str = ""
    # LLVM's optimizer makes the same code for this other processor, so a build for both optimizes once.
    optimized_as: str | None = None
    # It has these families of special instructions, out of mma, ldmatrix, wgmma, tcgen05, cp.async, tma, mfma and wmma.
    features: tuple[str, ...] = ()
    # These are keys of `MATRIX_INSTRUCTIONS`, with at most one for each type of operand.
    matrix_instructions: tuple[str, ...] = ()
    # It runs programs that JAX exported for these platforms, the best first.
    jax_platforms: tuple[str, ...] = ()
    device: Device | None = None
    # Only a real GPU has a core.
    core: Core | None = None
    cpu: Cpu | None = None
    # Only a CPU has a triple. The host code of a GPU target is for the option `host_triple`.
    triple: Triple | None = None

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]
