"""A tensor in a GPU's memory."""

from typing import Any

import numpy as np

from farm.runtime.devices import dlpack
from farm.runtime.devices.drivers import LEGACY_STREAM, Driver
from farm.runtime.devices.lifetimes import Event
from farm.runtime.dtypes import Array, address_of

# A consumer passes this stream to `__dlpack__` if it will order the work itself.
_NO_WAITING = -1


class DeviceArray:
    """A tensor on a GPU. Give it to any library's `from_dlpack` or to another call, or copy it by `numpy.asarray`."""

    def __init__(self, driver: Driver, layout: Array) -> None:
        """`layout` is a NumPy array that points at the device's memory, so its elements must never be touched."""
        self._driver = driver
        self._layout = layout
        # This marks the end of the last call that wrote the tensor, if that call did not wait for its work.
        self._ready: Event | None = None
        self.shape: tuple[int, ...] = layout.shape
        self.dtype: np.dtype[Any] = layout.dtype
        self.ndim: int = layout.ndim
        self.size: int = layout.size
        self.nbytes: int = layout.nbytes

    @property
    def address(self) -> int:
        return address_of(self._layout) if self.size else 0

    @property
    def is_writable(self) -> bool:
        return bool(self._layout.flags.writeable)

    def __repr__(self) -> str:
        return f"<farm.DeviceArray {self.dtype}{list(self.shape)} on {self._driver}>"

    def reshape(self, shape: tuple[int, ...]) -> "DeviceArray":
        reshaped = DeviceArray(self._driver, self._layout.reshape(shape))
        reshaped._ready = self._ready
        return reshaped

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._driver.DLPACK_DEVICE, self._driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device and dl_device[0] == dlpack.CPU and copy is not False:
            return dlpack.capsule_of(np.asarray(self), (dlpack.CPU, 0), max_version)
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"{self!r} can be shared where it is, or copied to the host")
        if self._ready and stream != _NO_WAITING:
            with self._driver.current():
                # DLPack's None and 1 both mean the default stream, which is 0 to the driver.
                self._order_after(self._ready, 0 if stream in (None, LEGACY_STREAM) else stream or 0)
        return dlpack.capsule_of(self._layout, self.__dlpack_device__(), max_version)

    def _order_after(self, ready: Event, stream: int) -> None:
        """Make the stream's later work wait for the event."""
        if not self._driver.is_capturing(stream):
            self._driver.call("wait_for_event", stream, ready.handle, 0)
        elif stream != ready.stream:
            # A stream that is being captured may not wait for an event from outside its graph, so the host does.
            with self._driver.relaxed_capture_mode():
                self._driver.call("finish_event", ready.handle)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Copy the tensor to the host, after waiting for all work on its GPU, whatever the stream."""
        if copy is False:
            raise ValueError(f"{self!r} cannot reach the host without a copy")
        contents = np.empty(self.shape, self.dtype)
        if self.size:
            with self._driver.current():
                self._driver.call("synchronize")
                self._driver.download(address_of(contents), self.address, self.nbytes, 0)
        return contents.astype(dtype or self.dtype, copy=False)
