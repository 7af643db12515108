"""Estimates how much of a GPU core a device function can fill, from its block size, registers and shared memory."""

import math
from dataclasses import dataclass
from typing import Literal

from workers.spec.targets import Target

Limit = Literal["warps", "registers", "shared memory", "blocks"]
_REGISTER_FILES = 4


@dataclass(frozen=True)
class Occupancy:
    """How many of the function's warps a core holds at once, out of its most, and which resource stops it there."""

    warps: int
    most_warps: int
    limit: Limit

    @property
    def share(self) -> float:
        return self.warps / self.most_warps


def estimate_occupancy(target: Target, block_size: int, registers: int, shared_memory: int) -> Occupancy:
    """Estimate the occupancy on a real GPU. AMD's scalar registers are not counted."""
    core = target.core
    assert target.device and core
    warps_per_block = math.ceil(block_size / target.device.warp_size)
    memory = _round_up(shared_memory + core.reserved_memory, core.memory_unit)
    warps_per_register_file = core.registers // _round_up(max(registers, 1), core.register_unit)
    # This is how many blocks each resource allows. One that sets no limit gives `core.warps`, which cannot be lower
    # than the first entry, and a tie goes to the earlier entry.
    blocks: dict[Limit, int] = {
        "warps": core.warps // warps_per_block,
        "blocks": core.blocks if warps_per_block > 1 or core.limits_one_warp_blocks else core.warps,
        "registers": warps_per_register_file * _REGISTER_FILES // warps_per_block,
        "shared memory": core.shared_memory // memory if memory else core.warps,
    }
    limit = min(blocks, key=blocks.__getitem__)
    return Occupancy(blocks[limit] * warps_per_block, core.warps, limit)


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
