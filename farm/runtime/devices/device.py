"""What a call needs of the device that it runs on."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.dtypes import Array

__all__ = ["Array", "Device", "Launch", "Tensor"]

Tensor = Array | DeviceArray


class Launch(NamedTuple):
    """One launch of a device function, as `Program.launches` lists it."""

    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]


class Device(Protocol):
    """The memory and the queue of work for one call. Addresses are the device's own, and sizes are in bytes."""

    def adopt(self, tensor: Tensor) -> int | None:
        """Return the tensor's address if kernels can use it where it is, or None if it must be copied."""

    def add_buffer(self, address: int, size: int) -> None:
        """Note that this part of the caller's workspace is now a buffer of its own."""

    def upload(self, tensor: Tensor, address: int | None = None) -> int:
        """Return the address of a contiguous, aligned buffer with the tensor's elements. `address` may choose it.

        Without an `address`, a tensor that `adopt` accepts is not copied.
        """

    def download(self, address: int, size: int) -> Array:
        """Return a buffer's bytes. `address` must be its start, and on a CPU the array is a view and not a copy."""

    def as_result(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Tensor:
        """Return an allocation's contents as a tensor that outlives the call. An empty one's address is 0."""

    def write(self, tensor: Tensor, address: int) -> None:
        """Fill one of the caller's tensors from a buffer."""

    def read(self, destination: int, source: int, size: int) -> None:
        """Copy from anywhere in a buffer to the host's memory, once earlier work has finished."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def copy(self, destination: int, source: int, size: int, from_host: bool) -> None: ...

    def launch(self, launch: Launch, arguments: int) -> None:
        """Start a device function. `arguments` is the address of an array with a pointer to each argument."""

    def wait(self) -> None:
        """Wait until the work so far is done."""

    def close(self) -> None:
        """Free whatever the call still holds."""
