"""`farm.DeviceKernel`: a device image with no host code, as CUDA C++ gives, which the caller launches with a grid."""

import copy
import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farm.errors import ArgumentError, RunError
from farm.runtime import _native, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls import parameters
from farm.runtime.calls.call import Call, Operand, Settings
from farm.runtime.devices.device_array import DeviceArray, Tensor
from farm.runtime.devices.gpu import Gpu, gpu_for, unload_dropped_kernels
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.dtypes import Array, address_of
from farm.runtime.executable import Executable, Launch, load_library
from farm.runtime.program import Program

Sizes = int | Sequence[int]
_Triple = tuple[int, int, int]
_MAX_BLOCK_THREADS = 1024


class DeviceKernel(Program):
    """It is saved, loaded and prepared as any `Program`, but has `launch` in place of a call."""

    def __init__(
        self,
        description: Description,
        artifacts: Mapping[str, bytes],
        weights: Mapping[str, LoadedWeight] | None = None,
        *,
        cached: bool,
        emulate: bool = False,
    ) -> None:
        self._functions: list[dict[str, Any]] = description["device_functions"]
        # To the C runtime, this is a program with no entry, and with a geometry for each function that nothing reads.
        geometry = {"block_size": 1, "elements_per_thread": 1, "max_blocks": 1}
        self._as_program = description | {
            "signature": {"entry": self._functions[0]["source_name"], "symbol": "", "arguments": [], "results": []},
            "device_functions": [each | geometry for each in self._functions],
        }
        super().__init__(self._as_program, artifacts, weights, cached=cached, emulate=emulate)
        self.metadata = {name: value for name, value in description.items() if name != "files"}
        self._launches: list[Launch] = []

    @property
    def functions(self) -> list[str]:
        """The names of its kernels, as the source has them. Index it with one, or with a symbol, to pick one."""
        return [each["source_name"] for each in self._functions]

    @property
    def launches(self) -> list[Launch]:
        return self._launches

    def __repr__(self) -> str:
        return f"<farm.DeviceKernel {', '.join(self.functions)} for {self.target}>"

    def __getitem__(self, name: str) -> "DeviceKernel":
        symbol = self.metadata.get("instantiations", {}).get(name, name)
        spelling = "".join(str(name).split())
        found = [each for each in self._functions if each["name"] == symbol]
        found = found or [each for each in self._functions if "".join(each["source_name"].split()) == spelling]
        if len(found) != 1:
            choices = [each["name"] for each in found] or self.functions
            problem = "several kernels have the name" if found else "there is no kernel"
            raise ArgumentError(f"{problem} {name!r:.200}: pick one of {', '.join(choices)}")
        if not self.emulated:
            # The copy shares the loaded image only if that exists already.
            _ = self._executable
        picked = copy.copy(self)
        picked._functions = found
        return picked

    def launch(
        self, grid: Sizes, block: Sizes | None, /, *arguments: Any, shared_memory: int = 0, stream: Any = None
    ) -> None:
        """Run the kernel on a grid of blocks. Each is a number, or up to three. docs/python.md has the details.

        `block` is None for a kernel that fixes its own. `shared_memory` is the bytes of dynamic shared memory. Without
        a `stream`, this waits for the kernel.
        """
        if len(self._functions) > 1:
            raise ArgumentError(f"the image has several kernels: pick one, as in kernel[{self.functions[0]!r}].launch")
        (function,) = self._functions
        launch = Launch(function["name"], _triple("the grid", grid, 0), _block(function, block))
        if not isinstance(shared_memory, int | np.integer) or not 0 <= shared_memory < 2**30:
            raise ArgumentError(f"`shared_memory` is {shared_memory!r:.80}: give a number of bytes")
        call = Call("sim" if self.emulated else self._kind, Settings(stream=stream))
        converted = _converted(function, arguments, call)
        self._launches = [launch] if all(launch.grid) else []
        if self._launches:
            run = self._emulate if self.emulated else self._run_on_gpu
            run(launch, function["dynamic_shared_memory"] + int(shared_memory), converted, call)

    def _check_machine(self) -> None:
        if self.emulated:
            _ = self._emulation
        else:
            self._executable.prepare()

    def _call(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        raise ArgumentError(f"{self!r} has no host code to call: use its `launch(grid, block, *arguments)`")

    def as_jax(self, *, donate: bool = True) -> Any:
        return self._call((), {})

    def as_torch(self, *, donate: bool = False) -> Any:
        return self._call((), {})

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self._as_program, self._artifacts, {}, is_emulated=False)

    @functools.cached_property
    def _emulation(self) -> int:
        if (triple := self.metadata["host_triple"]) != machine.host_triple():
            raise RunError(f"{self.target} was built for {triple}, and this is {machine.host_triple()}")
        return load_library(self._artifacts["emulation"])

    def _emulate(self, launch: Launch, shared_bytes: int, converted: Sequence["_Argument"], call: Call) -> None:
        emulation = self.metadata["emulation"]
        arrays = [each.tensor for each in converted if isinstance(each.tensor, np.ndarray)]
        table = _Table([each.data if each.tensor is None else _address(each.tensor) for each in converted])
        shared_bytes += emulation["shared_memory"][launch.function]
        library, warp_size, (name, grid, block) = self._emulation, emulation["warp_size"], launch
        _native.simulate(library, warp_size, name, shared_bytes, grid, block, table.address, tuple(arrays))

    def _run_on_gpu(self, launch: Launch, shared_bytes: int, converted: Sequence["_Argument"], call: Call) -> None:
        gpu, stream = gpu_for(self._kind, call.ordinal), call.stream or 0
        on_host = [each for each in converted if isinstance(each.tensor, np.ndarray)]
        waits = call.stream is None or bool(on_host)
        with gpu.current():
            if is_captured := _native.is_capturing(gpu.handle, stream):
                if on_host:
                    raise ArgumentError("a launch on arrays of the host cannot be captured")
            else:
                gpu.poll()
                if waits:
                    unload_dropped_kernels()
            self._executable.prepare(gpu.ordinal)
            copies = _DeviceCopies(gpu, [each.tensor for each in on_host if isinstance(each.tensor, np.ndarray)])
            table = _Table([each.data if each.tensor is None else copies.address(each.tensor) for each in converted])
            self._executable.kernel.launch(gpu.ordinal, *launch, shared_bytes, stream, table.address, waits)
            copies.write_back([each.tensor for each in on_host if each.is_written])
            on_device = [each.tensor for each in converted if isinstance(each.tensor, DeviceArray)]
            if is_captured:
                gpu.keep_for_graph(self._executable)
            elif not waits:
                done = gpu.keep_for_stream(stream, (self._executable, on_device))
                for tensor in on_device:
                    tensor._ready = done


class _Argument:
    """One parameter's value: a tensor, which is passed by its address, or else these bytes."""

    def __init__(self, data: bytes = b"", tensor: Tensor | None = None, *, is_written: bool = False) -> None:
        self.data, self.tensor, self.is_written = data, tensor, is_written


class _Table:
    """The array of pointers to the parameters' bytes, as cuLaunchKernel takes it."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._buffers = [ctypes.create_string_buffer(each) for each in values]
        self._pointers = (ctypes.c_void_p * (len(values) + 1))(*map(ctypes.addressof, self._buffers))
        self.address = ctypes.addressof(self._pointers)


class _DeviceCopies:
    """Arrays of the host, on a GPU for one launch. Arrays that are the same memory stay so."""

    def __init__(self, gpu: Gpu, arrays: Sequence[Array]) -> None:
        distinct = {_extent(array): array for array in arrays if array.size}
        extents = sorted(distinct)
        if any(start + size > later for (start, size), (later, _) in itertools.pairwise(extents)):
            raise ArgumentError("two arrays of the host overlap in part, which their copies on the GPU would not")
        self._copies = {at: DeviceArray.copy_of(gpu, _as_bytes(array)) for at, array in distinct.items()}

    def address(self, tensor: Tensor) -> bytes:
        return _address(self._copies[_extent(tensor)] if isinstance(tensor, np.ndarray) and tensor.size else tensor)

    def write_back(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            if array.size:
                _as_bytes(array)[:] = np.asarray(self._copies[_extent(array)])


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _extent(array: Array) -> tuple[int, int]:
    return address_of(array), array.nbytes


def _address(tensor: Tensor) -> bytes:
    if isinstance(tensor, DeviceArray):
        return parameters.address_bytes(tensor.address)
    return parameters.address_bytes(address_of(tensor) if tensor.size else 0)


def _converted(function: Mapping[str, Any], arguments: Sequence[Any], call: Call) -> list[_Argument]:
    count = sum(not each["is_hidden"] for each in function["parameters"])
    if len(arguments) != count:
        raise ArgumentError(f"{function['source_name']} takes {count} arguments, and was given {len(arguments)}")
    converted, remaining = [], enumerate(arguments)
    for parameter in function["parameters"]:
        if parameter["is_hidden"]:
            converted.append(_Argument(bytes(parameter["size"])))
            continue
        number, given = next(remaining)
        label = f"argument {number}" + (f" ({parameter['name']})" if parameter["name"] else "")
        if not parameters.takes_tensor(parameter, given):
            converted.append(_Argument(parameters.value_bytes(label, parameter, given)))
            continue
        operand = Operand(given, tensor := call._tensor(label, given, None))
        parameters.check_pointee(label, parameter, tensor.dtype)
        if isinstance(tensor, np.ndarray):
            if not tensor.flags.c_contiguous:
                raise ArgumentError(f"{label} is not contiguous: make it so first")
            if not (operand.is_writable or parameter["is_const"]):
                raise ArgumentError(f"{label} is read-only or would be copied, and the kernel may write it")
        converted.append(_Argument(tensor=tensor, is_written=not parameter["is_const"]))
    return converted


def _triple(label: str, sizes: Any, least: int) -> _Triple:
    try:
        listed = [operator.index(each) for each in (sizes if np.iterable(sizes) else [sizes])]
    except TypeError:
        listed = []
    if not 1 <= len(listed) <= 3 or not all(least <= each < 2**31 for each in listed):
        raise ArgumentError(f"{label} is {sizes!r:.80}: give one to three whole numbers, from {least} to 2^31 - 1")
    x, y, z = (*listed, 1, 1)[:3]
    return x, y, z


def _block(function: Mapping[str, Any], given: Sizes | None) -> _Triple:
    required, most = function["block_size"], function["max_block_size"] or _MAX_BLOCK_THREADS
    block = _triple("the block", required if given is None else given, 1)
    if (threads := math.prod(block)) > most or required not in (None, threads):
        allowed = f"exactly {required}" if required else f"at most {most}"
        raise ArgumentError(f"the block has {threads} threads, and {function['source_name']} takes {allowed}")
    return block
