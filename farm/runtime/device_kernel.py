"""`farm.DeviceKernel`: a device image with no host code, from CUDA C++ or Triton, which the caller launches."""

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
from farm.runtime.calls import formulas, parameters
from farm.runtime.calls.call import Call, Operand, Settings
from farm.runtime.devices.device_array import DeviceArray, Tensor
from farm.runtime.devices.gpu import Gpu, gpu_for, unload_dropped_kernels
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.dtypes import Array, address_of
from farm.runtime.executable import DeviceImage, Launch, load_library
from farm.runtime.program import Program

Sizes = int | Sequence[int]
_Triple = tuple[int, int, int]
_MAX_BLOCK_THREADS = 1024
_SCRATCH_ALIGNMENT = 128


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
        super().__init__(description, artifacts, weights, cached=cached, emulate=emulate)
        self._functions: list[dict[str, Any]] = description["device_functions"]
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
            _ = self._image
        picked = copy.copy(self)
        picked._functions = found
        return picked

    def launch(
        self,
        grid: Sizes | None,
        block: Sizes | None,
        /,
        *arguments: Any,
        shared_memory: int = 0,
        stream: Any = None,
        scratch: Any = None,
    ) -> None:
        """Run the kernel on a grid of blocks. Each is a number, or up to three. docs/python.md has the details.

        Either is None for a kernel that fixes its own. `shared_memory` is the bytes of dynamic shared memory. Without
        a `stream`, this waits for the kernel. `scratch` is a tensor of `scratch_bytes`, or else one is made.
        """
        if len(self._functions) > 1:
            raise ArgumentError(f"the image has several kernels: pick one, as in kernel[{self.functions[0]!r}].launch")
        (function,) = self._functions
        if refusal := self.metadata.get("launch_refusal"):
            raise RunError(f"{function['source_name']} {refusal}")
        launch = Launch(function["name"], self._grid(grid, arguments), _block(function, block))
        if not isinstance(shared_memory, int | np.integer) or not 0 <= shared_memory < 2**30:
            raise ArgumentError(f"`shared_memory` is {shared_memory!r:.80}: give a number of bytes")
        call = Call("sim" if self.emulated else self._kind, Settings(stream=stream))
        converted = _converted(function, arguments, call, scratch, math.prod(launch.grid))
        self._launches = [launch] if all(launch.grid) else []
        if self._launches:
            run = self._emulate if self.emulated else self._run_on_gpu
            run(launch, function["dynamic_shared_memory"] + int(shared_memory), converted, call)

    def scratch_bytes(self, grid: Sizes | None, /, *arguments: Any) -> int:
        """Return how much scratch memory a launch needs. Triton's code keeps the descriptors that it makes there."""
        per_block = sum(each.get("scratch_bytes", 0) for each in self._functions[0]["parameters"])
        return int(per_block * math.prod(self._grid(grid, arguments)))

    def _grid(self, given: Sizes | None, arguments: Sequence[Any]) -> _Triple:
        """Return the given grid, or else the one that the manifest's formulas make of these arguments."""
        settings = self.metadata["options"]["language"]
        if given is None and settings.get("grid"):
            _check_count(function := self._functions[0], arguments)
            values = dict(zip((each["name"] for each in function["parameters"]), arguments, strict=False))
            try:
                given = formulas.evaluate(", ".join(settings["grid"]), settings["constants"] | values)
            except ValueError as error:
                raise ArgumentError(f"the grid {error}") from None
        return _triple("the grid", given, 0)

    def _check_machine(self) -> None:
        if self.emulated:
            _ = self._emulation
        else:
            self._image.prepare()

    def _call(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        raise ArgumentError(f"{self!r} has no host code to call: use its `launch(grid, block, *arguments)`")

    def as_jax(self, *, donate: bool = True) -> Any:
        return self._call((), {})

    def as_torch(self, *, donate: bool = False) -> Any:
        return self._call((), {})

    @functools.cached_property
    def _image(self) -> DeviceImage:
        return DeviceImage(self.metadata, self._artifacts)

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
            self._image.prepare(gpu.ordinal)
            copies = _DeviceCopies(gpu, [each.tensor for each in on_host if isinstance(each.tensor, np.ndarray)])
            table = _Table([each.data if each.tensor is None else copies.address(each.tensor) for each in converted])
            self._image.kernel.launch(gpu.ordinal, *launch, shared_bytes, stream, table.address, waits)
            copies.write_back([each.tensor for each in on_host if each.is_written])
            on_device = [each.tensor for each in converted if isinstance(each.tensor, DeviceArray)]
            if is_captured:
                gpu.keep_for_graph(self._image)
            elif not waits:
                done = gpu.keep_for_stream(stream, (self._image, on_device))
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


def _check_count(function: Mapping[str, Any], arguments: Sequence[Any]) -> None:
    count = sum(not each["is_hidden"] for each in function["parameters"])
    if len(arguments) != count:
        raise ArgumentError(f"{function['source_name']} takes {count} arguments, and was given {len(arguments)}")


def _scratch(size: int, given: Any, call: Call) -> _Argument:
    if given is None:
        padded = np.zeros(size + _SCRATCH_ALIGNMENT, np.uint8)
        return _Argument(tensor=padded[-address_of(padded) % _SCRATCH_ALIGNMENT :][:size])
    tensor = call._tensor("`scratch`", given, None)
    if tensor.nbytes < size or int.from_bytes(_address(tensor), "little") % _SCRATCH_ALIGNMENT:
        raise ArgumentError(f"`scratch` must have {size:,} bytes, at a multiple of {_SCRATCH_ALIGNMENT}")
    return _Argument(tensor=tensor)


def _converted(
    function: Mapping[str, Any], arguments: Sequence[Any], call: Call, scratch: Any, blocks: int
) -> list[_Argument]:
    _check_count(function, arguments)
    converted, remaining = [], enumerate(arguments)
    for parameter in function["parameters"]:
        if parameter["is_hidden"]:
            size = blocks * parameter.get("scratch_bytes", 0)
            converted.append(_scratch(size, scratch, call) if size else _Argument(bytes(parameter["size"])))
            continue
        number, given = next(remaining)
        label = f"argument {number}" + (f" ({parameter['name']})" if parameter["name"] else "")
        if not parameters.takes_tensor(parameter, given):
            parameters.check_assumptions(label, parameter, given)
            # The code has the value of a parameter of no size built in.
            if parameter["size"]:
                converted.append(_Argument(parameters.value_bytes(label, parameter, given)))
            continue
        operand = Operand(given, tensor := call._tensor(label, given, None))
        parameters.check_pointee(label, parameter, tensor.dtype)
        # A GPU's copy of an array of the host is aligned, wherever the array is.
        is_copied = isinstance(tensor, np.ndarray) and call.kind != "sim"
        address = 0 if is_copied else int.from_bytes(_address(tensor), "little")
        parameters.check_assumptions(label, parameter, given, address, tensor.nbytes)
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
