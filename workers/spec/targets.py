"""The table of targets: one row of data for each architecture. To add an architecture, add a row.

A row is enough to build for a GPU, or for another level of an existing CPU family. To run that level's code,
`farm/runtime/machine.py` and farm.c must detect it. A new CPU family needs both, and also its triple in `hardware.py`
and `options.py`, and its baseline in `workers/compiler/tools/llvm.py`.

`hardware.py` explains the fields. A key covers its own target's row and not this file, so a new row changes no other
target's keys. For the same reason, the compiler must take what it needs from the row that it is given.

The figures come from NVIDIA's cuda_occupancy.h, CCCL's arch_traits.h and LLVM's AMDGPU back end.
"""

import re
from dataclasses import dataclass, replace

from workers.spec.hardware import AARCH64, X86_64, Core, Cpu, Device, Target, Triple
from workers.spec.spelling import suggest

__all__ = [
    "AARCH64",
    "TARGETS",
    "X86_64",
    "Cpu",
    "Device",
    "Target",
    "Triple",
    "UnknownTarget",
    "find_target",
    "nearest_target",
]

_KIB = 1024
_CUDA, _ROCM = ("cuda", "gpu"), ("rocm", "gpu")


@dataclass(frozen=True)
class _Matrices:
    """A generation's matrix instructions, and its features for feeding them. Each is a list of words."""

    instructions: str = ""
    features: str = ""

    def add_to(self, row: Target) -> Target:
        return replace(row, matrix_instructions=tuple(self.instructions.split()), features=tuple(self.features.split()))


def _mma(*suffixes: str) -> str:
    return " ".join(f"mma.{each.replace(' ', '.row.col.')}" for each in suffixes)


_NO_MATRICES = _Matrices()
_TURING = _Matrices(_mma("m16n8k8 f32.f32", "m8n8k16 s8"), "mma ldmatrix")
# Only the chips for data centres have f64 tensor cores. The others would run that instruction on their few f64 units.
_SMALL_AMPERE = _Matrices(
    _mma("m16n8k16 f32.f32", "m16n8k16 bf16", "m16n8k8 tf32", "m16n8k32 s8"), "mma ldmatrix cp.async"
)
_AMPERE = replace(_SMALL_AMPERE, instructions=f"{_SMALL_AMPERE.instructions} {_mma('m8n8k4 f64')}")
# On Hopper and the large Blackwells, the assembler would widen these 8-bit floats to f16 for each instruction.
_ADA = replace(
    _SMALL_AMPERE,
    instructions=f"{_SMALL_AMPERE.instructions} {_mma('m16n8k32 f32.e4m3.e4m3.f32', 'm16n8k32 f32.e5m2.e5m2.f32')}",
)
_MFMA_1 = _Matrices("mfma.f32.16x16x16f16 mfma.f32.16x16x8bf16 mfma.f32.16x16x4f32 mfma.i32.16x16x16i8", "mfma")
_MFMA_2 = _Matrices(
    "mfma.f32.16x16x16f16 mfma.f32.16x16x16bf16.1k mfma.f32.16x16x4f32 mfma.f64.16x16x4f64 mfma.i32.16x16x16i8", "mfma"
)
_MFMA_3 = _Matrices(
    "mfma.f32.16x16x16f16 mfma.f32.16x16x16bf16.1k mfma.f32.16x16x4f32 mfma.f64.16x16x4f64 mfma.i32.16x16x32.i8 "
    "mfma.f32.16x16x8.xf32 mfma.f32.16x16x32.fp8.fp8#fnuz mfma.f32.16x16x32.bf8.bf8#fnuz",
    "mfma",
)
_MFMA_4 = _Matrices(
    "mfma.f32.16x16x32.f16 mfma.f32.16x16x32.bf16 mfma.f32.16x16x4f32 mfma.f64.16x16x4f64 mfma.i32.16x16x64.i8 "
    "mfma.f32.16x16x32.fp8.fp8 mfma.f32.16x16x32.bf8.bf8",
    "mfma",
)
_WMMA_1 = _Matrices("wmma.f32.16x16x16.f16#gfx11 wmma.f32.16x16x16.bf16#gfx11 wmma.i32.16x16x16.iu8#gfx11", "wmma")
_WMMA_2 = _Matrices(
    "wmma.f32.16x16x16.f16 wmma.f32.16x16x16.bf16 wmma.i32.16x16x16.iu8 "
    "wmma.f32.16x16x16.fp8.fp8 wmma.f32.16x16x16.bf8.bf8",
    "wmma",
)


def _nvidia(
    name: str,
    core: Core,
    matrices: _Matrices = _NO_MATRICES,
    *,
    shared_kib: int,
    features: str = "",
    optimized_as: str | None = None,
    ptx: str = "",
) -> Target:
    """Make the row of a cubin. `shared_kib` is the most that a block can opt in to; static memory stops at 48 KiB."""
    device = Device(warp_size=32, shared_memory_per_block=48 * _KIB, max_dynamic_shared_memory=shared_kib * _KIB)
    row = Target(name, "cubin", name, ptx, optimized_as, jax_platforms=_CUDA, device=device, core=core)
    return replace(matrices, features=f"{matrices.features} {features}").add_to(row)


def _portable(row: Target, *, shared_kib: int) -> Target:
    """Note that some later GPU runs the row's code, and allows a block only this much shared memory."""
    assert row.device
    return replace(row, device=replace(row.device, portable_shared_memory=shared_kib * _KIB))


def _as_ptx(row: Target) -> Target:
    """Make the row of PTX. Every later GPU runs that, unless its name ends in `a` or `f`."""
    ptx, version = replace(row, name=row.name.replace("sm_", "compute_"), kind="ptx"), row.name.removeprefix("sm_")
    if not version.isdigit():
        return ptx
    # Turing has 64 KiB, and the desktop GPUs of every later generation have 99.
    return _portable(ptx, shared_kib=64 if int(version) <= 75 else 99)


def _amd(
    name: str,
    core: Core,
    matrices: _Matrices = _NO_MATRICES,
    *,
    wave: int,
    shared_kib: int = 64,
    optimized_as: str | None = None,
) -> Target:
    # An HSA dispatch packet counts work-items in 32 bits.
    device = Device(wave, 64 * _KIB, shared_kib * _KIB, max_threads_per_grid=2**32 - 1)
    # LLVM 22 aborts when it tries to make a `v_dot4` of a sum of vectors of 8-bit products.
    row = Target(name, "hsaco", name, "-dot7-insts", optimized_as, jax_platforms=_ROCM, device=device, core=core)
    return matrices.add_to(row)


def _cpu(name: str, processor: str, triple: Triple, cpu: Cpu) -> Target:
    return Target(name, "cpu", processor, jax_platforms=("cpu",), cpu=cpu, triple=triple)


def _sm(*, warps: int, blocks: int, kib: int) -> Core:
    """Make the core of Ampere or a later NVIDIA GPU."""
    return Core(warps, blocks, kib * _KIB, reserved_memory=_KIB, memory_unit=128)


def _cu(*, waves: int, blocks: int, kib: int, registers: int, register_unit: int, memory_unit: int = 512) -> Core:
    return Core(waves, blocks, kib * _KIB, registers, register_unit, memory_unit, limits_one_warp_blocks=False)


# Each core is named for the first architecture that has its figures, and later ones reuse it.
_SM_50 = Core(warps=64, blocks=32, shared_memory=64 * _KIB)
_SM_52 = Core(warps=64, blocks=32, shared_memory=96 * _KIB)
_SM_75 = Core(warps=32, blocks=16, shared_memory=64 * _KIB)
_SM_80 = _sm(warps=64, blocks=32, kib=164)
_SM_86 = _sm(warps=48, blocks=16, kib=100)
_SM_87 = _sm(warps=48, blocks=16, kib=164)
_SM_89 = _sm(warps=48, blocks=24, kib=100)
_SM_90 = _sm(warps=64, blocks=32, kib=228)
_SM_101 = _sm(warps=48, blocks=24, kib=228)

# Left alone, LLVM writes the oldest PTX that knows the processor. Shuffles need version 6.0, and some matrix
# instructions a later one, hence `ptx`. A cubin also runs on the later GPUs of its major version, unless it is for a
# Tegra, as those of sm_72 and sm_87 are.
_NVIDIA = (
    _nvidia("sm_50", _SM_50, shared_kib=48, ptx="+ptx60"),
    _nvidia("sm_52", _SM_52, shared_kib=48, ptx="+ptx60", optimized_as="sm_50"),
    _nvidia("sm_53", _SM_50, shared_kib=48, ptx="+ptx60"),
    _nvidia("sm_60", _SM_50, shared_kib=48, ptx="+ptx60"),
    _nvidia("sm_61", _SM_52, shared_kib=48, ptx="+ptx60", optimized_as="sm_60"),
    _nvidia("sm_62", _SM_50, shared_kib=48, ptx="+ptx60", optimized_as="sm_60"),
    _portable(_nvidia("sm_70", _SM_52, shared_kib=96), shared_kib=64),
    _nvidia("sm_72", _SM_52, shared_kib=96, optimized_as="sm_70"),
    _nvidia("sm_75", _SM_75, _TURING, shared_kib=64, ptx="+ptx65"),
    _portable(_nvidia("sm_80", _SM_80, _AMPERE, shared_kib=163), shared_kib=99),
    _nvidia("sm_86", _SM_86, _SMALL_AMPERE, shared_kib=99, optimized_as="sm_80"),
    _nvidia("sm_87", _SM_87, _SMALL_AMPERE, shared_kib=163, optimized_as="sm_80"),
    _nvidia("sm_89", _SM_89, _ADA, shared_kib=99, ptx="+ptx84", optimized_as="sm_80"),
    _nvidia("sm_90", _SM_90, _AMPERE, shared_kib=227, features="tma", optimized_as="sm_80"),
    _nvidia("sm_90a", _SM_90, _AMPERE, shared_kib=227, features="tma wgmma", optimized_as="sm_80"),
    _nvidia("sm_100", _SM_90, _AMPERE, shared_kib=227, features="tma"),
    _nvidia("sm_100a", _SM_90, _AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_100f", _SM_90, _AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_101", _SM_101, _SMALL_AMPERE, shared_kib=227, features="tma", optimized_as="sm_100"),
    _nvidia("sm_101a", _SM_101, _SMALL_AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_101f", _SM_101, _SMALL_AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_103", _SM_90, _SMALL_AMPERE, shared_kib=227, features="tma", optimized_as="sm_100"),
    _nvidia("sm_103a", _SM_90, _SMALL_AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_103f", _SM_90, _SMALL_AMPERE, shared_kib=227, features="tma tcgen05", optimized_as="sm_100"),
    _nvidia("sm_120", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
    _nvidia("sm_120a", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
    _nvidia("sm_120f", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
    _nvidia("sm_121", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
    _nvidia("sm_121a", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
    _nvidia("sm_121f", _SM_89, _ADA, shared_kib=99, features="tma", optimized_as="sm_100"),
)
# Each NVIDIA architecture can also be had as PTX, under the name compute_NN.
_PTX = tuple(map(_as_ptx, _NVIDIA))
# Every GPU that runs a cubin for sm_90 also runs one for sm_90a, so only PTX has a reason to do without `wgmma`.
_SM_90A = next(row for row in _NVIDIA if row.name == "sm_90a")
_CUBINS = tuple(replace(_SM_90A, name=row.name) if row.name == "sm_90" else row for row in _NVIDIA)

# These are occupancy profiles, not generations. CDNA 1 has GCN's figures, and CDNA 3 has CDNA 2's. From RDNA 2 on,
# chips differ only in their register files, and RDNA 3 has chips with either size.
_GCN = _cu(waves=40, blocks=16, kib=64, registers=256, register_unit=4)
_CDNA_2 = _cu(waves=32, blocks=16, kib=64, registers=512, register_unit=8)
_CDNA_4 = _cu(waves=32, blocks=16, kib=160, registers=512, register_unit=8, memory_unit=1280)
_RDNA_1 = _cu(waves=80, blocks=32, kib=128, registers=1024, register_unit=8)
_RDNA_1024_VGPRS = _cu(waves=64, blocks=32, kib=128, registers=1024, register_unit=16)
_RDNA_1536_VGPRS = _cu(waves=64, blocks=32, kib=128, registers=1536, register_unit=24)

_AMD = (
    _amd("gfx900", _GCN, wave=64),
    _amd("gfx902", _GCN, wave=64),
    _amd("gfx904", _GCN, wave=64),
    _amd("gfx906", _GCN, wave=64),
    _amd("gfx908", _GCN, _MFMA_1, wave=64),
    _amd("gfx909", _GCN, wave=64),
    _amd("gfx90a", _CDNA_2, _MFMA_2, wave=64),
    _amd("gfx90c", _GCN, wave=64),
    _amd("gfx942", _CDNA_2, _MFMA_3, wave=64, optimized_as="gfx90a"),
    _amd("gfx950", _CDNA_4, _MFMA_4, wave=64, shared_kib=160, optimized_as="gfx90a"),
    _amd("gfx1010", _RDNA_1, wave=32),
    _amd("gfx1011", _RDNA_1, wave=32),
    _amd("gfx1012", _RDNA_1, wave=32),
    _amd("gfx1013", _RDNA_1, wave=32),
    _amd("gfx1030", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1031", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1032", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1033", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1034", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1035", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1036", _RDNA_1024_VGPRS, wave=32),
    _amd("gfx1100", _RDNA_1536_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1101", _RDNA_1536_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1102", _RDNA_1024_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1103", _RDNA_1024_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1150", _RDNA_1024_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1151", _RDNA_1536_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1152", _RDNA_1024_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1153", _RDNA_1024_VGPRS, _WMMA_1, wave=32),
    _amd("gfx1200", _RDNA_1536_VGPRS, _WMMA_2, wave=32),
    _amd("gfx1201", _RDNA_1536_VGPRS, _WMMA_2, wave=32),
)

_CPUS = (
    _cpu(
        "x86-64", "x86-64", X86_64, Cpu(vector_bytes=16, vector_registers=16, matmul_rows=4, multiplies_pairs=("i16",))
    ),
    _cpu("x86-64-v3", "x86-64-v3", X86_64, Cpu(32, 16, matmul_rows=6, min_masked_bytes=4, multiplies_pairs=("i16",))),
    _cpu(
        "x86-64-v4",
        "x86-64-v4",
        X86_64,
        Cpu(64, 32, matmul_rows=6, min_masked_bytes=1, has_scalef=True, multiplies_pairs=("i16", "bf16")),
    ),
    _cpu("aarch64", "generic", AARCH64, Cpu(vector_bytes=16, vector_registers=32, matmul_rows=5)),
)

# These have the limits and the matrix instructions of sm_80 and of gfx90a, and run programs that were exported for
# either vendor.
_SIMULATORS = (
    _AMPERE.add_to(
        Target("sim", "sim", "sim", jax_platforms=(*_CUDA, *_ROCM), device=Device(32, 48 * _KIB, 163 * _KIB))
    ),
    _MFMA_2.add_to(
        Target(
            "sim64",
            "sim",
            "sim64",
            jax_platforms=(*_ROCM, *_CUDA),
            device=Device(64, 64 * _KIB, 64 * _KIB, max_threads_per_grid=2**32 - 1),
        )
    ),
)

TARGETS: dict[str, Target] = {row.name: row for row in (*_CUBINS, *_PTX, *_AMD, *_CPUS, *_SIMULATORS)}


class UnknownTarget(ValueError):
    pass


def find_target(name: str) -> Target:
    """Return the target of this name, in any case. `host` is refused, as it means something else on each machine."""
    spelling = name.strip().lower()
    if spelling in TARGETS:
        return TARGETS[spelling]
    if spelling == "host":
        raise UnknownTarget("'host' differs between machines: name a concrete target, such as 'x86-64-v3'")
    advice = suggest(spelling, [*TARGETS, "host"], otherwise="`farm targets` lists them.")
    raise UnknownTarget(f"unknown target '{name.strip()[:80]}'. {advice}")


def nearest_target(device: str) -> str:
    """Return the target to build for a device of this name. An unknown NVIDIA GPU runs the newest PTX before it."""
    if device in TARGETS or not (version := re.fullmatch(r"sm_(\d{1,4})", device)):
        return device
    earlier = (f"compute_{each}" for each in range(int(version[1]), 0, -1))
    return next((name for name in earlier if name in TARGETS), device)
