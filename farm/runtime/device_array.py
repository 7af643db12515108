"""A tensor in a GPU's memory."""

import contextlib
import weakref
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from farm.errors import RunError
from farm.runtime import dlpack
from farm.runtime.drivers import Driver
from farm.runtime.dtypes import Array, address_of

_NO_WAITING = -1


class Event:
    """The point in a stream at which a call's results are ready."""

    def __init__(self, driver: Driver, stream: int) -> None:
        self.handle = c_void_p()
        driver.call("new_event", byref(self.handle), driver.EVENT_WITHOUT_TIMING)
        weakref.finalize(self, driver.release, "destroy_event", self.handle).atexit = False
        driver.call("record", self.handle, stream)


class Allocation:
    """Frees a result's memory once nothing refers to it."""

    def __init__(self, driver: Driver, address: int) -> None:
        weakref.finalize(self, _free, driver, address).atexit = False


def _free(driver: Driver, address: int) -> None:
    # Whoever took it may still be reading it, on any stream.
    with contextlib.suppress(RunError), driver.current():
        driver.call("synchronize")
    driver.release("free", address)


class DeviceArray:
    """Give it to any library's `from_dlpack`, or to another call. `numpy.asarray` copies it to the host."""

    def __init__(self, driver: Driver, layout: Array, ready: Event | None = None) -> None:
        """`layout` has the device's address for its own, so its elements are never touched."""
        self._driver = driver
        self._layout = layout
        self._ready = ready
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
        return DeviceArray(self._driver, self._layout.reshape(shape), self._ready)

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
                self._driver.call("wait_for_event", stream or 0, self._ready.handle, 0)
        return dlpack.capsule_of(self._layout, self.__dlpack_device__(), max_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} cannot reach the host without a copy")
        contents = np.empty(self.shape, self.dtype)
        if self.size:
            with self._driver.current():
                self._driver.call("synchronize")
                self._driver.download(address_of(contents), self.address, self.nbytes, 0)
        return contents.astype(dtype or self.dtype, copy=False)
