"""A real GPU as a device."""

import contextlib
import functools
import weakref
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from farm.errors import RunError
from farm.runtime.abi import ALIGNMENT
from farm.runtime.device import Array, Launch, Tensor
from farm.runtime.device_array import Allocation, DeviceArray, Event
from farm.runtime.dlpack import array_at
from farm.runtime.drivers import Driver
from farm.runtime.dtypes import address_of


class LoadedImage:
    """An image on the device. Loading fails if it is for another architecture."""

    def __init__(self, driver: Driver, image: bytes, functions: list[str]) -> None:
        self.driver = driver
        self.functions = {name: c_void_p() for name in functions}
        if not functions:
            return
        module = c_void_p()
        with driver.current():
            driver.call("load", byref(module), image)
            # At exit the driver may be gone already, and it unloads everything itself.
            weakref.finalize(self, _unload, driver, module, image).atexit = False
            for name, function in self.functions.items():
                driver.call("function", byref(function), module, name.encode())


def _unload(driver: Driver, module: c_void_p, image: bytes) -> None:
    """Takes the image only to keep it alive: a driver that loads lazily reads it later."""
    # Its last launches may still be waiting on a caller's stream.
    with contextlib.suppress(RunError), driver.current():
        driver.call("synchronize")
    driver.release("unload", module)


class Gpu:
    """Does all its work on one stream, and waits for it only to read back or to free."""

    def __init__(self, image: LoadedImage, stream: int | None, keeps_results: bool) -> None:
        self._image = image
        self._driver = image.driver
        self._stream = stream or 0
        self._is_callers_stream = stream is not None
        self._keeps_results = keeps_results
        self._live: set[int] = set()
        # The host's side of copies that may not have run yet.
        self._sources: list[Array] = []
        self._context = contextlib.ExitStack()
        self._context.enter_context(self._driver.current())

    def adopt(self, tensor: Tensor) -> int | None:
        return tensor.address if isinstance(tensor, DeviceArray) and tensor.address % ALIGNMENT == 0 else None

    def lend(self, address: int, size: int) -> None:
        """Nothing here goes by buffers' bounds."""

    def upload(self, tensor: Tensor) -> int:
        if (address := self.adopt(tensor)) is not None:
            return address
        address = self.allocate(tensor.nbytes)
        if isinstance(tensor, DeviceArray):
            self.copy(address, tensor.address, tensor.nbytes, from_host=False)
        else:
            self._sources.append(np.ascontiguousarray(tensor))
            self.copy(address, address_of(self._sources[-1]), tensor.nbytes, from_host=True)
        return address

    def download(self, address: int, size: int) -> Array:
        contents = np.empty(size, np.uint8)
        self.read(address_of(contents), address, size)
        return contents

    def hand_over(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Tensor:
        layout = array_at(address, dtype, shape, None)
        if not self._keeps_results:
            return self._on_host(address, layout) if address else layout
        if address:
            self._live.remove(address)
            layout = array_at(address, dtype, shape, Allocation(self._driver, address))
        return DeviceArray(self._driver, layout, self._ready)

    def write(self, tensor: Tensor, address: int) -> None:
        if isinstance(tensor, DeviceArray):
            self.copy(tensor.address, address, tensor.nbytes, from_host=False)
        else:
            tensor[...] = self._on_host(address, tensor)

    def _on_host(self, address: int, like: Array) -> Array:
        return self.download(address, like.nbytes).view(like.dtype).reshape(like.shape)

    @functools.cached_property
    def _ready(self) -> Event | None:
        return Event(self._driver, self._stream) if self._is_callers_stream else None

    def read(self, destination: int, source: int, size: int) -> None:
        # A kernel's own fault shows here, under a name that does not blame the copy.
        self.wait()
        self._driver.download(destination, source, size, self._stream)

    def allocate(self, size: int) -> int:
        address = c_void_p()
        try:
            self._driver.call("allocate", byref(address), size)
        except RunError as error:
            raise RunError(f"cannot allocate {size:,} bytes: {error}") from None
        assert address.value
        self._live.add(address.value)
        return address.value

    def free(self, address: int) -> None:
        self.wait()
        self._live.remove(address)
        self._driver.call("free", address)

    def copy(self, destination: int, source: int, size: int, from_host: bool) -> None:
        self._driver.call("upload" if from_host else "copy", destination, source, size, self._stream)

    def launch(self, launch: Launch, arguments: int) -> None:
        function = self._image.functions[launch.function]
        self._driver.call("launch", function, *launch.grid, *launch.block, 0, self._stream, arguments, None)

    def wait(self) -> None:
        self._driver.call("finish_stream", self._stream)

    def close(self) -> None:
        with self._context:
            if self._live:
                with contextlib.suppress(RunError):
                    self.wait()
            for address in self._live:
                self._driver.release("free", address)
