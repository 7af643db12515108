"""How the matmul schedules choose a block's tile, the length of a slab of K, and the depth of the pipeline."""

import math

from workers.compiler.kernels.kernel import Contraction
from workers.compiler.schedules.gpu.target import GpuTarget

# A larger tile loads less for each multiplication, but it is worth having only if there are this many to fill a GPU.
_ENOUGH_BLOCKS = 100
# Dynamic sizes are taken to be about this large.
_TYPICAL_SIZE, _TYPICAL_BATCHES = 2048, 16
# These are the rows and the columns of a block's tile. Of two that cost the same, the earlier one is chosen.
_TILES = (
    *((256, 256), (128, 256), (128, 128), (64, 128), (128, 64), (64, 64)),
    *((32, 64), (64, 32), (32, 32), (16, 64), (64, 16), (16, 32), (16, 16)),
)
# Loading one element of an operand takes about as long as this many multiply-adds of a matrix instruction.
_LOAD_COST = 64


def tiles_for(kernel: Contraction) -> list[tuple[int, int]]:
    """List the tiles, best guess first."""
    batches, *extents = (each if isinstance(each, int) else None for each in kernel.extents)
    rows, columns = extents[0] or kernel.typical_rows or _TYPICAL_SIZE, extents[1] or _TYPICAL_SIZE

    def cost(tile: tuple[int, int]) -> float:
        """Estimate the time from one block's work, and the number of rounds in which the blocks run."""
        blocks = (batches or _TYPICAL_BATCHES) * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])
        return max(blocks / _ENOUGH_BLOCKS, 1) * (math.prod(tile) / _LOAD_COST + sum(tile))

    return sorted(_TILES, key=cost)


def slab_length(kernel: Contraction, rows: int, columns: int, element_bytes: int) -> int:
    """Return how much of K to stage at a time."""
    # A slab of 128 bytes has no bank conflicts even when it is transposed. Small tiles need deeper ones to keep enough
    # bytes in flight.
    size, depth = 256 if rows + columns <= 96 else 128, kernel.body.reductions[0].static_length
    while depth is not None and size > 64 and size >= 2 * depth * element_bytes:
        size //= 2
    return size // element_bytes


def buffers_for(kernel: Contraction, target: GpuTarget, slab_bytes: int, k_tile: int) -> int | None:
    """Return the number of stages, or None if too few fit."""
    depth = kernel.body.reductions[0].static_length
    slabs, room = math.inf if depth is None else math.ceil(depth / k_tile), target.max_shared_bytes // slab_bytes
    least, enough, most = (2, 3, 4) if "cp.async" in target.features else (1, 1, 2)
    if room < least:
        return None
    # More stages than are enough to hide the latency must leave room for a second block.
    stages = max(min(target.core_shared_bytes // 2 // slab_bytes, room, most), min(room, enough), least)
    return int(min(stages, max(slabs, least)))
