"""A launch's grid, as a formula that a schedule states and that host code evaluates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workers.compiler.ir.core import Value
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import Kernel, LoopNest, Size
from workers.compiler.schedules.vectorize.loops import trip_count

# A grid-stride loop covers whatever lies beyond this much work, and 32 bits can count it.
MAX_TILED_WORK = 2**30
# A kernel rounds the start of its workspace up to a multiple of this many bytes.
WORKSPACE_ALIGNMENT = 128


@dataclass(frozen=True)
class Grid:
    """How much work a launch has, as a function of the kernel's extents.

    Host code passes the work as the kernel's parameter 0, and launches
    `min(ceil(work / (block_size * elements_per_thread)), max_blocks)` blocks, with those figures from the device image.
    """

    # The size of a tile along each loop, where a size of None covers the whole loop. If there is no tile at all, the
    # work is simply the kernel's count.
    tile: tuple[int | None, ...] | None = None
    threads_per_tile: int = 1
    # If this is not 0, the work counts threads, and the launch has this many bytes of global memory for each of them.
    # Host code allocates that for the launch alone, and passes it after the kernel's own parameters.
    workspace_per_thread: int = 0

    def work(self, kernel: Kernel, arguments: Sequence[Value]) -> Unsigned:
        """Emit the work of a launch with these arguments. It is a known number if the kernel's shape is static."""

        def size(size: Size) -> Unsigned:
            return Unsigned(size if isinstance(size, int) else arguments[size.position])

        if self.tile is None:
            return size(kernel.count)
        assert isinstance(kernel, LoopNest)
        loops = zip(map(size, kernel.extents), self.tile, strict=True)
        tiles = trip_count(extent.divided_up(tile) if tile else extent.at_most(1) for extent, tile in loops)
        return (tiles * self.threads_per_tile).at_most(MAX_TILED_WORK)

    def launches(self, kernel: Kernel, words: Sequence[Value]) -> Iterator[tuple[Unsigned, Sequence[Value]]]:
        """Emit the work of each launch that a call of the kernel takes, and the arguments that follow the work."""
        yield self.work(kernel, words), words[1:]
