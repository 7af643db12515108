"""How much of a GPU core a device function can fill, from its block size, registers and shared memory alone."""

import math
from dataclasses import dataclass
from typing import Literal

from workers.spec.targets import Target

Limit = Literal["warps", "registers", "shared memory", "blocks"]
_KIB = 1024


@dataclass(frozen=True)
class _Core:
    """An SM, a CU, or on RDNA a WGP. Each has four parts, and a warp takes its registers from one."""

    warps: int
    blocks: int
    shared_memory: int
    # In each part and for each lane, and the unit in which they are given out.
    registers: int = 512
    register_unit: int = 8
    # What the system takes for each block, and the unit.
    reserved_memory: int = 0
    memory_unit: int = 256


def _ampere_or_later(warps: int, blocks: int, kibibytes: int) -> _Core:
    return _Core(warps, blocks, kibibytes * _KIB, reserved_memory=_KIB, memory_unit=128)


def _rdna(waves: int, registers: int, unit: int) -> _Core:
    return _Core(waves, 32, 128 * _KIB, registers, unit, memory_unit=512)


# From NVIDIA's cuda_occupancy.h and CCCL's arch_traits.h, and from LLVM's AMDGPU back end.
_FAMILIES = {
    "sm_50 sm_53 sm_60 sm_62": _Core(64, 32, 64 * _KIB),
    "sm_52 sm_61 sm_70 sm_72": _Core(64, 32, 96 * _KIB),
    "sm_75": _Core(32, 16, 64 * _KIB),
    "sm_80": _ampere_or_later(64, 32, 164),
    "sm_86": _ampere_or_later(48, 16, 100),
    "sm_87": _ampere_or_later(48, 16, 164),
    "sm_89 sm_120 sm_121": _ampere_or_later(48, 24, 100),
    "sm_90 sm_100 sm_103": _ampere_or_later(64, 32, 228),
    "sm_101": _ampere_or_later(48, 24, 228),
    "gfx900 gfx902 gfx904 gfx906 gfx908 gfx909 gfx90c": _Core(40, 16, 64 * _KIB, 256, 4, memory_unit=512),
    "gfx90a gfx942": _Core(32, 16, 64 * _KIB, memory_unit=512),
    "gfx950": _Core(32, 16, 160 * _KIB, memory_unit=1280),
    "gfx1010 gfx1011 gfx1012 gfx1013": _rdna(80, 1024, 8),
    "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036": _rdna(64, 1024, 16),
    "gfx1102 gfx1103 gfx1150 gfx1152 gfx1153": _rdna(64, 1024, 16),
    "gfx1100 gfx1101 gfx1151 gfx1200 gfx1201": _rdna(64, 1536, 24),
}
_CORES = {name: core for names, core in _FAMILIES.items() for name in names.split()}


@dataclass(frozen=True)
class Occupancy:
    warps: int
    most_warps: int
    limit: Limit

    @property
    def share(self) -> float:
        return self.warps / self.most_warps


def estimate_occupancy(target: Target, block_size: int, registers: int, shared_memory: int) -> Occupancy:
    """For a cubin or an hsaco. AMD's scalar registers are not counted."""
    assert target.device
    core = _CORES[target.processor.rstrip("af") if target.kind == "cubin" else target.processor]
    warps = math.ceil(block_size / target.device.warp_size)
    memory = _round_up(shared_memory + core.reserved_memory, core.memory_unit)
    blocks: dict[Limit, int] = {
        "warps": core.warps // warps,
        # On AMD, the limit is that of the barriers, and a block of one wave needs none.
        "blocks": core.warps if target.kind == "hsaco" and warps == 1 else core.blocks,
        "registers": core.registers // _round_up(max(registers, 1), core.register_unit) * 4 // warps,
        "shared memory": core.shared_memory // memory if memory else core.warps,
    }
    limit = min(blocks, key=blocks.__getitem__)
    return Occupancy(blocks[limit] * warps, core.warps, limit)


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
