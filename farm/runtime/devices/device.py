"""What a run needs of the device that it is on."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.dtypes import Array

__all__ = ["Array", "Device", "Launch", "Tensor"]

Tensor = Array | DeviceArray


class Launch(NamedTuple):
    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]


class Device(Protocol):
    """Serves one run. Addresses are the device's own."""

    def adopt(self, tensor: Tensor) -> int | None:
        """Its address, if kernels can work on it where it is."""

    def lend(self, address: int, size: int) -> None:
        """Part of the caller's workspace is now a buffer."""

    def upload(self, tensor: Tensor, address: int | None = None) -> int:
        """A contiguous, aligned buffer with the tensor's elements: the one at `address`, if that is given."""

    def download(self, address: int, size: int) -> Array:
        """The bytes of a buffer."""

    def hand_over(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Tensor:
        """An allocation as a result."""

    def write(self, tensor: Tensor, address: int) -> None:
        """Fills one of the caller's tensors from a buffer."""

    def read(self, destination: int, source: int, size: int) -> None:
        """Into the host's memory, from anywhere in a buffer."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def copy(self, destination: int, source: int, size: int, from_host: bool) -> None: ...

    def launch(self, launch: Launch, arguments: int) -> None:
        """`arguments` is the address of an array of pointers, one to each."""

    def wait(self) -> None:
        """Until its work so far is done."""

    def close(self) -> None:
        """Free whatever is left."""
