"""The CPU as a device. Its buffers are NumPy arrays, so only a strided or misaligned tensor has to be copied."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from farm.errors import RunError
from farm.runtime.abi import ALIGNMENT
from farm.runtime.devices.device import Array, Launch, Tensor
from farm.runtime.devices.dlpack import array_at
from farm.runtime.dtypes import address_of

_CACHE_LINE = 64


class Cpu:
    """Implements `Device`."""

    def __init__(self, weights: Mapping[int, Array]) -> None:
        """`weights` has the bytes of the program's weights, by their addresses."""
        # Every buffer of the call is here by its address, as an array of bytes, which keeps it alive.
        self.buffers = dict(weights)

    def adopt(self, tensor: Tensor) -> int | None:
        assert isinstance(tensor, np.ndarray)
        if not tensor.flags.c_contiguous or (address := address_of(tensor)) % ALIGNMENT:
            return None
        # Two arguments may be views that start at one address. The longer one then stands for both.
        if address not in self.buffers or self.buffers[address].nbytes < tensor.nbytes:
            self.buffers[address] = tensor.reshape(-1).view(np.uint8)
        return address

    def add_buffer(self, address: int, size: int) -> None:
        self.buffers[address] = array_at(address, np.dtype(np.uint8), (size,), None)

    def upload(self, tensor: Tensor, address: int | None = None) -> int:
        if address is None and (adopted := self.adopt(tensor)) is not None:
            return adopted
        address = address or self.allocate(tensor.nbytes)
        self.as_result(address, tensor.dtype, tensor.shape)[...] = tensor
        return address

    def download(self, address: int, size: int) -> Array:
        return self.buffers[address][:size]

    def as_result(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, dtype, self.buffers[address]) if address else np.empty(shape, dtype)

    def write(self, tensor: Tensor, address: int) -> None:
        assert isinstance(tensor, np.ndarray)
        tensor[...] = self.as_result(address, tensor.dtype, tensor.shape)

    def read(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def allocate(self, size: int) -> int:
        padded = np.empty(size + _CACHE_LINE, np.uint8)
        base = address_of(padded)
        # This is the distance to the next multiple of a cache line.
        offset = -base % _CACHE_LINE
        self.buffers[base + offset] = padded[offset : offset + size]
        return base + offset

    def free(self, address: int) -> None:
        del self.buffers[address]

    def copy(self, destination: int, source: int, size: int, from_host: bool) -> None:
        ctypes.memmove(destination, source, size)

    def launch(self, launch: Launch, arguments: int) -> None:
        raise RunError("a CPU program asked for a launch")

    def wait(self) -> None:
        """Do nothing, since no work is ever left running."""

    def close(self) -> None:
        self.buffers.clear()
