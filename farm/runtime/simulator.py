"""The simulated GPU. Its scheduler and its checks are native code in the image: see support/simulator.ll."""

import ctypes
import math
from collections.abc import Mapping
from ctypes import c_int64, c_void_p

import numpy as np

from farm.errors import RunError
from farm.runtime.cpu import Cpu
from farm.runtime.device import Launch

_THREAD_WORDS = 10
_FAULTS = {1: "is out of bounds", 2: "is not aligned as the kernel claims"}


class _LaunchRecord(ctypes.Structure):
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
    )


class Simulator(Cpu):
    def __init__(self, image: ctypes.CDLL, warp_size: int, shared_memory: Mapping[str, int]) -> None:
        super().__init__()
        self._image = image
        self._warp_size = warp_size
        self._shared_memory = shared_memory

    def launch(self, launch: Launch, arguments: int) -> None:
        if min(*launch.grid, *launch.block) < 1 or math.prod(launch.block) > 1024:
            raise RunError(f"no GPU can launch {launch}")
        shared = self.allocate(self._shared_memory[launch.function])
        bounds = np.array([(start, start + buffer.nbytes) for start, buffer in self.buffers.items()], np.int64)
        threads = np.zeros((math.prod(launch.block), _THREAD_WORDS), np.int64)
        record = _LaunchRecord(
            grid=launch.grid,
            block=launch.block,
            warp_size=self._warp_size,
            arguments=arguments,
            shared_memory=shared,
            buffers=bounds.ctypes.data,
            buffer_count=len(bounds),
            threads=threads.ctypes.data,
        )
        self._image.farm_sim_launch(ctypes.byref(record), self._image[f"{launch.function}_thread"])
        self.free(shared)
        if record.fault:
            raise RunError(
                f"{launch.function}: an access of {record.fault_bytes} bytes at {record.fault_address:#x} "
                f"{_FAULTS[record.fault]} (thread {record.fault_thread} of block {tuple(record.fault_block)})"
            )
