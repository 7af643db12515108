"""The simulated GPU, which also runs emulated kernels.

Its scheduler and its checks are native code in the image, from workers/compiler/backends/simulator/runtime/.
"""

import ctypes
import math
from collections.abc import Mapping
from ctypes import c_int64, c_void_p

import numpy as np

from farm.errors import RunError
from farm.runtime.devices.cpu import Cpu
from farm.runtime.devices.device import Array, Launch

# This is the size of the scheduler's record for one thread.
_THREAD_WORDS = 11
# Kernels see their shared memory at this address.
_SHARED_START = 2**20
# In a race, this stands for the other thread if that is in another block.
_IN_ANOTHER_BLOCK = -2
# The scheduler reports a fault by one of these numbers.
_FAULTS = {
    1: "{access} is out of bounds",
    2: "{access} is not aligned as the kernel claims",
    3: "data race: {access} conflicts with one by {other}; one of them writes, and no barrier is between them",
    4: "{access} reads shared memory that was never written",
    5: "{access} goes through the read-only cache, but the kernel has written there",
    6: "a barrier is not reached by all threads: {other} has ended, or waits at another barrier",
    7: "a shuffle is not reached by all the lanes that it names",
    8: "the kernel trapped",
    9: "there is no memory left for the simulated threads",
}


class _LaunchRecord(ctypes.Structure):
    """What the scheduler is given, and where it describes a fault. Stored images read this layout, so it only grows."""

    _fields_ = (
        ("grid", c_int64 * 3),
        ("block", c_int64 * 3),
        ("current_block", c_int64 * 3),
        ("warp_size", c_int64),
        ("arguments", c_void_p),
        ("shared_memory", c_void_p),
        ("buffers", c_void_p),
        ("buffer_count", c_int64),
        ("threads", c_void_p),
        ("fault", c_int64),
        ("fault_address", c_int64),
        ("fault_bytes", c_int64),
        ("fault_thread", c_int64),
        ("fault_block", c_int64 * 3),
        ("fault_other_thread", c_int64),
        ("shared_bytes", c_int64),
    )


class Simulator(Cpu):
    """A device that has the CPU's memory, and runs each launch on simulated threads, with every access checked."""

    def __init__(
        self, image: ctypes.CDLL, warp_size: int, shared_memory: Mapping[str, int], weights: Mapping[int, Array]
    ) -> None:
        """`shared_memory` has the bytes for a block of each function: its static and its dynamic ones together."""
        super().__init__(weights)
        self._image = image
        self._warp_size = warp_size
        self._shared_memory = shared_memory

    def launch(self, launch: Launch, arguments: int) -> None:
        if min(*launch.grid, *launch.block) < 1 or math.prod(launch.block) > 1024:
            raise RunError(f"no GPU can launch {launch}")
        shared_bytes = self._shared_memory[launch.function]
        shared = self.allocate(shared_bytes)
        # Arguments may be overlapping views. A pointer belongs to the first that holds it, so later starts go first.
        bounds = np.array([(at, at + self.buffers[at].nbytes) for at in sorted(self.buffers, reverse=True)], np.int64)
        threads = np.zeros((math.prod(launch.block), _THREAD_WORDS), np.int64)
        record = _LaunchRecord(
            grid=launch.grid,
            block=launch.block,
            warp_size=self._warp_size,
            arguments=arguments,
            shared_memory=shared,
            shared_bytes=shared_bytes,
            buffers=bounds.ctypes.data,
            buffer_count=len(bounds),
            threads=threads.ctypes.data,
        )
        self._image.farm_sim_launch(ctypes.byref(record), self._image[f"{launch.function}_thread"])
        self.free(shared)
        if record.fault:
            where = f"thread {record.fault_thread} of block {tuple(record.fault_block)}"
            raise RunError(f"{launch.function}: {_describe_fault(record)} ({where})")


def _describe_fault(record: _LaunchRecord) -> str:
    offset, other = record.fault_address - _SHARED_START, record.fault_other_thread
    place = f"offset {offset} of shared memory" if 0 <= offset < _SHARED_START else f"{record.fault_address:#x}"
    # Where many threads made the earlier access, only the first is remembered, and that may be this one.
    rivals = {_IN_ANOTHER_BLOCK: "another block", record.fault_thread: "another thread"}
    access = f"an access of {record.fault_bytes} bytes at {place}"
    return _FAULTS[record.fault].format(access=access, other=rivals.get(other, f"thread {other}"))
