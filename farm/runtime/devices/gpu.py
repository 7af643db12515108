"""A real GPU as a device: its loaded code, and one call's allocations, copies and launches."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from farm.errors import RunError
from farm.runtime.abi import ALIGNMENT
from farm.runtime.devices.device import Array, Launch, Tensor
from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.devices.dlpack import array_at
from farm.runtime.devices.drivers import Driver
from farm.runtime.devices.lifetimes import Allocation, Event, lifetimes_of
from farm.runtime.devices.weights import LoadedWeight, addresses_on
from farm.runtime.dtypes import address_of


class LoadedImage:
    """A device image and its weights, loaded on one GPU. Loading raises RunError if it does not run there."""

    def __init__(
        self,
        driver: Driver,
        target: str,
        image: bytes,
        dynamic_shared_memory: Mapping[str, int],
        weights: Sequence[LoadedWeight],
    ) -> None:
        """`dynamic_shared_memory` names every device function, with the bytes that its launches ask for."""
        self.driver = driver
        self.lifetimes = lifetimes_of(driver)
        self.dynamic_shared_memory = dynamic_shared_memory
        self.functions = {name: c_void_p() for name in dynamic_shared_memory}
        if self.functions:
            self._load(target, image)
        # Queued work and captured graphs keep the image alive, and through it the weights.
        self._weights = weights
        self.weight_table = (c_void_p * len(weights))(*addresses_on(driver, weights))

    def _load(self, target: str, image: bytes) -> None:
        driver = self.driver
        driver.check_fits(target)
        module = c_void_p()
        # A program's first call may be made during a capture.
        with driver.current(), driver.relaxed_capture_mode():
            driver.call("load", byref(module), image)
            # A driver that loads lazily reads the image later.
            self.lifetimes.release_after(self, "unload", module, uses=image)
            for name, function in self.functions.items():
                driver.call("function", byref(function), module, name.encode())
                if size := self.dynamic_shared_memory[name]:
                    driver.allow_dynamic_shared_memory(function, size)


class Gpu:
    """Implements `Device`. It puts all of one call's work on one stream, and by itself waits to read back or to free.

    Its GPU is current in this thread from its construction until `close`, which must therefore be called.
    """

    def __init__(
        self, image: LoadedImage, stream: int | None, results_stay_on_device: bool, borrowed: Sequence[object]
    ) -> None:
        """`borrowed` has the caller's tensors, whose memory stays valid for as long as they are referred to."""
        self._image = image
        self.weight_table = image.weight_table
        self._driver = image.driver
        self._lifetimes = image.lifetimes
        self._stream = stream or 0
        self._results_stay_on_device = results_stay_on_device
        # These allocations have been neither freed nor given to the caller.
        self._live: set[int] = set()
        # Queued work reads or writes all of these. The sources are the host's side of copies.
        self._tensors = list(borrowed)
        self._sources: list[Array] = []
        self._has_queued_work = False
        # `close` sets this if the call returns while its work is still queued, outside a capture.
        self._done: Event | None = None
        with contextlib.ExitStack() as context:
            context.enter_context(self._driver.current())
            self.is_captured = self._driver.is_capturing(self._stream)
            if not self.is_captured:
                self._lifetimes.poll()
            self._context = context.pop_all()

    def adopt(self, tensor: Tensor) -> int | None:
        return tensor.address if isinstance(tensor, DeviceArray) and tensor.address % ALIGNMENT == 0 else None

    def add_buffer(self, address: int, size: int) -> None:
        """Do nothing, since only the simulator checks buffers' bounds."""

    def upload(self, tensor: Tensor, address: int | None = None) -> int:
        if address is None and (adopted := self.adopt(tensor)) is not None:
            return adopted
        destination = address or self.allocate(tensor.nbytes)
        if isinstance(tensor, DeviceArray):
            self.copy(destination, tensor.address, tensor.nbytes, from_host=False)
        else:
            # A call that allocates waits before it returns. One that was given an address may not, and the caller may
            # then change its array before the copy has run, so the copy reads a snapshot.
            self._sources.append(np.array(tensor, order="C", copy=True if address else None))
            self.copy(destination, address_of(self._sources[-1]), tensor.nbytes, from_host=True)
        return destination

    def download(self, address: int, size: int) -> Array:
        contents = np.empty(size, np.uint8)
        self.read(address_of(contents), address, size)
        return contents

    def as_result(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Tensor:
        layout = array_at(address, dtype, shape, None)
        if not self._results_stay_on_device:
            return self._on_host(address, layout) if address else layout
        if address:
            self._live.remove(address)
            layout = array_at(address, dtype, shape, Allocation(self._driver, address))
        self._tensors.append(layout)
        return DeviceArray(self._driver, layout)

    def write(self, tensor: Tensor, address: int) -> None:
        if isinstance(tensor, DeviceArray):
            self.copy(tensor.address, address, tensor.nbytes, from_host=False)
        else:
            tensor[...] = self._on_host(address, tensor)

    def _on_host(self, address: int, like: Array) -> Array:
        return self.download(address, like.nbytes).view(like.dtype).reshape(like.shape)

    def read(self, destination: int, source: int, size: int) -> None:
        # A kernel's own fault shows here, under a name that does not blame the copy.
        self.wait()
        self._driver.download(destination, source, size, self._stream)

    def allocate(self, size: int) -> int:
        address = c_void_p()
        if not self.is_captured:
            self._lifetimes.reclaim()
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
        self._has_queued_work = True
        self._driver.call("upload" if from_host else "copy", destination, source, size, self._stream)

    def launch(self, launch: Launch, arguments: int) -> None:
        function, shared = self._image.functions[launch.function], self._image.dynamic_shared_memory[launch.function]
        self._has_queued_work = True
        self._driver.call("launch", function, *launch.grid, *launch.block, shared, self._stream, arguments, None)

    def wait(self) -> None:
        self._driver.call("finish_stream", self._stream)
        self._has_queued_work = False
        self._lifetimes.reclaim()

    def close(self) -> None:
        with self._context:
            if self._live:
                with contextlib.suppress(RunError):
                    self.wait()
            for address in self._live:
                self._driver.release("free", address)
            if self._has_queued_work:
                self._keep_what_is_in_use()

    def _keep_what_is_in_use(self) -> None:
        if self.is_captured:
            # The tensors of a graph are the caller's to keep, and its allocator may reuse them within the graph.
            self._lifetimes.keep_for_graph(self._image, *self._sources)
            return
        try:
            self._done = Event(self._driver, self._stream)
        except RunError:
            # After a fault on the device, waiting fails too, and names it.
            self.wait()
        else:
            self._lifetimes.keep_until(self._done, (self._image, self._tensors, self._sources))

    def mark_written(self, tensors: Iterable[object]) -> None:
        """Make whoever takes one of these through DLPack wait for this call's work. Call this after `close`."""
        for tensor in tensors:
            if self._done and isinstance(tensor, DeviceArray):
                tensor._ready = self._done
