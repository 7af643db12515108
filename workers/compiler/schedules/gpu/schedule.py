"""What a GPU schedule provides beyond the common contract: the shape of its launch."""

import abc
from dataclasses import dataclass, field

from workers.compiler.schedules.gpu.block import ThreadBlock
from workers.compiler.schedules.gpu.grid import Grid
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.schedule import KernelT, Schedule

# A thread with more instructions than this is bound by arithmetic, so wider accesses would only cost compile time.
INSTRUCTION_BUDGET = 256


@dataclass(frozen=True)
class Launch:
    block_size: int
    elements_per_thread: int = 1
    # The stage makes this static if the target allows that much, and otherwise dynamic.
    shared_bytes: int = 0
    grid: Grid = field(default_factory=Grid)
    # If this is not 0, a thread must use few enough registers for a core to hold this many blocks.
    resident_blocks: int = 0


@dataclass(frozen=True)
class GpuSchedule(Schedule[KernelT, GpuTarget, ThreadBlock]):
    """`emit` writes the code of one thread. Grids and blocks have one dimension.

    A kernel may share its launch, and `groups.py` says what that asks of a schedule.
    """

    @abc.abstractmethod
    def launch(self, kernel: KernelT, target: GpuTarget) -> Launch:
        """Describe the launch that this configuration's code needs."""
