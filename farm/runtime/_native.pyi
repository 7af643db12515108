"""The C runtime, which `make native` builds from c/python/module.c.

Libraries, devices, streams, events and calls are known by their addresses, which nothing checks.
"""

from typing import Any, TypeAlias

import numpy as np

from farm.errors import ArgumentError
from farm.runtime.calls.custom_calls import CustomCalls
from farm.runtime.dtypes import Array

_Shape: TypeAlias = tuple[int, ...]
_Triple: TypeAlias = tuple[int, int, int]
# This is an array on the host, or else the address and the shape of a contiguous tensor on the kernel's device, and
# whether it may be written.
_Operand: TypeAlias = Array | tuple[int, _Shape, bool]
# These are a dtype, its size, the declared shape, and for a result the argument that is donated to it or else -1.
_Declaration: TypeAlias = tuple[np.dtype[Any], int, tuple[int | None, ...] | None, int]

CUDA: int
HIP: int

class TooLarge(ArgumentError):
    """A tensor is too large for 32-bit indices, so the call needs the kernel's 64-bit variant."""

class Buffer:
    """Owns a weight, or a block of a device's pool. It has the buffer protocol, even for a GPU's memory."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def evict(self, start: int, size: int, /) -> None: ...

class Kernel:
    def __new__(
        cls,
        name: str,
        target: str,
        backend: int,
        host_library: int,
        symbol: str,
        image: bytes,
        simulator_library: int,
        warp_size: int,
        workspace_bytes: int,
        arguments: tuple[_Declaration, ...],
        results: tuple[_Declaration, ...],
        functions: tuple[tuple[str, int, int, int, int, int], ...],
        weights: tuple[tuple[str, str, Buffer], ...],
        /,
    ) -> Kernel:
        """A function is its name, its geometry, and its dynamic and static shared memory. A missing library is 0."""

    def load(self, ordinal: int, /) -> None: ...
    def launch(
        self,
        ordinal: int,
        function: str,
        grid: _Triple,
        block: _Triple,
        shared_bytes: int,
        stream: int,
        arguments: int,
        waits: bool,
        /,
    ) -> None:
        """Launch one function on a GPU, which must be current. `arguments` is as cuLaunchKernel takes it."""

    def call(self, arguments: tuple[Any, ...], out: Any, donate: Any, callbacks: CustomCalls, /) -> Any:
        """Call a kernel for the host as a user does. Return NotImplemented unless all is NumPy's and as declared."""

    def run(
        self,
        arguments: tuple[_Operand, ...],
        out: tuple[_Operand | None, ...],
        workspace: _Operand | None,
        donate: bool,
        callbacks: CustomCalls,
        ordinal: int = 0,
        stream: int = 0,
        waits: bool = False,
        stays_on_device: bool = False,
        /,
    ) -> tuple[Array | tuple[Buffer | _Operand, _Shape], ...]:
        """Return each result as an array, or as its shape beside the operand or the new Buffer that holds it."""

    def last_call(self) -> tuple[tuple[tuple[str, _Triple, _Triple], ...], int, int, int]: ...
    def result_shapes(self, argument_shapes: tuple[_Shape, ...], /) -> tuple[_Shape, ...]: ...
    def offer_to_xla(self, identity: int, callbacks: CustomCalls, /) -> None: ...

def load_library(contents: bytes, /) -> int: ...
def map_weight(descriptor: int, size: int, /) -> Buffer: ...
def simulate(
    library: int,
    warp_size: int,
    function: str,
    shared_bytes: int,
    grid: _Triple,
    block: _Triple,
    arguments: int,
    buffers: tuple[Array, ...],
    /,
) -> None: ...
def transfer(call: int, array: Array, address: int, is_upload: bool, /) -> None: ...
def release_memory(device: int = ..., /) -> None: ...
def stop_unloading() -> None: ...
def current_gpu(backend: int, /) -> int: ...
def open_gpu(backend: int, ordinal: int, /) -> tuple[int, str, int]: ...
def enter(device: int, /) -> int: ...
def leave(device: int, before: int, /) -> None: ...
def is_capturing(device: int, stream: int, /) -> bool: ...
def record(device: int, stream: int, event: int, /) -> int: ...
def is_done(device: int, event: int, /) -> bool: ...
def follow(device: int, stream: int, event: int, its_stream: int, /) -> None: ...
def upload(device: int, array: Array, /) -> Buffer: ...
def download(device: int, array: Array, address: int, /) -> None: ...
def xla_handler(is_on_gpu: bool, /) -> object: ...
