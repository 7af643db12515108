"""One target's code and weights, as the C runtime holds them. It takes a call's converted tensors, and runs it."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farm.errors import ArtifactError, RunError
from farm.runtime import _native, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import Call, Operand
from farm.runtime.calls.custom_calls import CustomCalls
from farm.runtime.devices.device_array import DeviceArray, Tensor
from farm.runtime.devices.gpu import VENDORS, Gpu, dropped_kernels, gpu_for, unload_dropped_kernels
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.dtypes import dtype_named

_SIMULATED_WARP_SIZES = {"sim": 32, "sim64": 64}
# A library is never unloaded, so equal bytes are loaded once. These are the loader's handles, by SHA-256.
_libraries: dict[bytes, int] = {}


class Launch(NamedTuple):
    """One launch of a device function, as `Program.launches` lists it."""

    function: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


class Traffic(NamedTuple):
    """What a call asked of its device."""

    launches: list[Launch]
    # The host waited for this many values.
    reads: int
    # Only the simulator counts the buffers that were alive, at most and at the end. Arguments and weights count too.
    most_buffers: int
    final_buffers: int
    # It also counts how often host code asked for memory.
    allocations: int


class LoadedCode:
    """A kernel of the C runtime, and the GPUs that it has been loaded on."""

    kernel: _native.Kernel

    def __init__(self, kind: str) -> None:
        self._loaded_on: set[Gpu] = set()
        self._kind = kind
        self.is_for_gpu = kind in VENDORS

    def __del__(self, dropped: Any = dropped_kernels) -> None:
        if self._loaded_on:
            dropped.append(self.kernel)

    def prepare(self, ordinal: int | None = None) -> None:
        """Load the device code and the weights on a GPU, by default the current one, or raise RunError."""
        if not self.is_for_gpu or (gpu := gpu_for(self._kind, ordinal)) in self._loaded_on:
            return
        try:
            self.kernel.load(gpu.ordinal)
        except RunError:
            # A dropped program's weights may be in the way. Freeing waits for the device, so it is the last resort.
            if not unload_dropped_kernels():
                raise
            self.kernel.load(gpu.ordinal)
        self._loaded_on.add(gpu)


class DeviceImage(LoadedCode):
    """A GPU's code with no host code, whose functions the caller launches."""

    def __init__(self, description: Description, artifacts: Mapping[str, bytes]) -> None:
        super().__init__(description["kind"])
        target, functions = description["target"], description["device_functions"]
        name, backend = _c_text(functions[0]["source_name"]), VENDORS[self._kind].backend
        image = artifacts.get(self._kind, b"")
        # Only host code reads a function's geometry.
        launchable = tuple((each["name"], 1, 1, 1, *_shared_memory(target, each, None)) for each in functions)
        self.kernel = _native.Kernel(name, target, backend, 0, "", image, 0, 0, -1, (), (), launchable, ())


class Executable(LoadedCode):
    def __init__(
        self,
        description: Description,
        artifacts: Mapping[str, bytes],
        weights: Mapping[str, LoadedWeight],
        is_emulated: bool,
    ) -> None:
        """Load the host code, or raise RunError if this CPU cannot run it. Device code is loaded when it is needed."""
        # Emulated code has the interface of the simulator's, and runs in its place.
        super().__init__("sim" if is_emulated else description["kind"])
        signature = description["signature"]
        # Host code without `workspace_bytes` is too old to tell its results from its temporaries. Results must outlive
        # the workspace, so such code does not get one.
        self._takes_workspace = "workspace_bytes" in description
        self._result_dtypes = [dtype_named(each["dtype"]) for each in signature["results"]]
        # This maps a result's number to that of the argument that it can update in place.
        self.donors: dict[int, int] = {
            each["donated_to"]: number for number, each in enumerate(signature["arguments"]) if "donated_to" in each
        }
        self.kernel = _kernel(description, self._kind, artifacts, weights, self.donors)
        if not self.is_for_gpu:
            self.kernel.load(0)

    @property
    def traffic(self) -> Traffic:
        launches, *counts = self.kernel.last_call()
        return Traffic([Launch(*each) for each in launches], *counts)

    def run(
        self,
        call: Call,
        arguments: Sequence[Operand],
        outputs: Sequence[Operand | None],
        workspace: Tensor | None,
        custom_calls: CustomCalls,
    ) -> list[Operand]:
        """Run the host code once. `outputs` has the caller's tensor for each result, or None to allocate it."""
        donates = bool(call.settings.donate)
        donors = {at for at in self.donors.values() if arguments[at].is_writable} if donates else set()
        # A call that writes a host array has to wait. One that only reads it may return first, and the caller may then
        # change the array before the copy has run, so the copy reads a snapshot.
        waits = call.stream is None or any(isinstance(arguments[at].tensor, np.ndarray) for at in donors)
        snapshots = self.is_for_gpu and not waits
        inputs = tuple(_form_of(each.tensor, at in donors, snapshots) for at, each in enumerate(arguments))
        out = tuple(each and _form_of(each.tensor, True) for each in outputs)
        scratch = None if workspace is None or not self._takes_workspace else _workspace_form(workspace)
        run = functools.partial(self.kernel.run, inputs, out, scratch, donates, custom_calls)
        # A result that was written into one of the caller's tensors comes back as the form that was passed for it.
        passed = {id(form): each for form, each in zip((*inputs, *out), (*arguments, *outputs), strict=True) if each}
        if not self.is_for_gpu:
            return [passed.get(id(each)) or Operand(None, np.asarray(each)) for each in run()]

        gpu, stream = gpu_for(self._kind, call.ordinal), call.stream or 0
        with gpu.current():
            if not (is_captured := _native.is_capturing(gpu.handle, stream)):
                gpu.poll()
                # A call that may be one of a steady series, with nothing to allocate, must not wait for an unloading.
                if waits or (workspace is None and None in outputs):
                    unload_dropped_kernels()
            self.prepare(gpu.ordinal)
            stays_on_device = call.ordinal is not None or call.settings.from_dlpack is not None
            returned = zip(run(gpu.ordinal, stream, waits, stays_on_device), self._result_dtypes, strict=True)
            results = [_gpu_result(each, dtype, passed, gpu, stream) for each, dtype in returned]
            sources = [each for each in inputs if isinstance(each, np.ndarray)]
            if is_captured:
                # The tensors of a graph are the caller's to keep, and its allocator may reuse them within the graph.
                gpu.keep_for_graph(self, *sources)
            elif not waits:
                tensors = [workspace, *(each.tensor for each in passed.values())]
                borrowed = [
                    each for each in tensors if isinstance(each, DeviceArray) and not each._is_ordered_by(stream)
                ]
                done = gpu.keep_for_stream(stream, (self, sources, borrowed))
                for result in results:
                    if isinstance(result.tensor, DeviceArray):
                        result.tensor._ready = done
        return results


def load_library(contents: bytes) -> int:
    """Return the loader's handle for the shared library that has these bytes."""
    digest = hashlib.sha256(contents).digest()
    return _libraries.get(digest) or _libraries.setdefault(digest, _native.load_library(contents))


def _form_of(tensor: Tensor, is_written: bool, snapshots: bool = False) -> Any:
    """Return a new object that describes a tensor to the C runtime, which writes only what says it is writable."""
    if isinstance(tensor, DeviceArray):
        return tensor.address, tensor.shape, is_written
    form = np.array(tensor, order="C") if snapshots else tensor.view()
    if not is_written:
        form.flags.writeable = False
    return form


def _workspace_form(tensor: Tensor) -> Any:
    return (tensor.address, (tensor.nbytes,), True) if isinstance(tensor, DeviceArray) else tensor


def _gpu_result(returned: Any, dtype: np.dtype[Any], passed: Mapping[int, Operand], gpu: Gpu, stream: int) -> Operand:
    if isinstance(returned, np.ndarray):
        return passed.get(id(returned)) or Operand(None, returned)
    holder, shape = returned
    if isinstance(holder, _native.Buffer):
        return Operand(None, DeviceArray.owning(gpu, holder, stream, dtype, shape))
    destination = passed[id(holder)]
    return destination if destination.tensor.shape == shape else Operand(None, destination.tensor.reshape(shape))


def _kernel(
    description: Description,
    kind: str,
    artifacts: Mapping[str, bytes],
    weights: Mapping[str, LoadedWeight],
    donors: Mapping[int, int],
) -> _native.Kernel:
    """Describe a target to the C runtime. A JIT kernel has no code."""
    target, signature = description["target"], description["signature"]
    has_code = "jit" not in description
    if has_code and (triple := description["host_triple"]) != machine.host_triple():
        raise RunError(f"{target} was built for {triple}, and this is {machine.host_triple()}")
    if kind == "cpu" and target not in machine.cpu_targets():
        raise RunError(f"this CPU cannot run {target} code; it runs {', '.join(machine.cpu_targets())}")
    emulation = description["emulation"] if kind != description["kind"] else None
    image, warp_size = artifacts.get("emulation" if emulation else kind, b""), 0
    if emulation:
        warp_size = emulation["warp_size"]
    elif kind == "sim":
        warp_size = description["options"]["device"]["warp_size"] or _SIMULATED_WARP_SIZES[target]
    workspace_bytes = description.get("workspace_bytes")
    return _native.Kernel(
        _c_text(signature["entry"]),
        target,
        VENDORS[kind].backend if kind in VENDORS else 0,
        load_library(artifacts["library" if kind == "cpu" else "host"]) if has_code else 0,
        signature["symbol"],
        image,
        load_library(image) if kind == "sim" and description["device_functions"] else 0,
        warp_size,
        -1 if workspace_bytes is None else workspace_bytes,
        tuple(_declaration(each, -1) for each in signature["arguments"]),
        tuple(_declaration(each, donors.get(number, -1)) for number, each in enumerate(signature["results"])),
        tuple(_function(target, each, emulation) for each in description["device_functions"]),
        tuple(_weight(declared, weights) for declared in description.get("weights", ())),
    )


def _c_text(name: str) -> str:
    """Return a user's name as C's messages can hold it."""
    return name.encode(errors="replace").decode().replace("\0", "?")


def _declaration(tensor: Mapping[str, Any], donor: int) -> Any:
    dtype, shape = dtype_named(tensor["dtype"]), tensor["shape"]
    return dtype, dtype.itemsize, None if shape is None else tuple(shape), donor


def _function(target: str, function: Mapping[str, Any], emulation: Mapping[str, Any] | None) -> Any:
    geometry = [function[name] for name in ("block_size", "elements_per_thread", "max_blocks")]
    if min(geometry) < 1:
        raise ArtifactError(f"the metadata of {target} is damaged: a launch would have no threads")
    return function["name"], *geometry, *_shared_memory(target, function, emulation)


def _shared_memory(target: str, function: Mapping[str, Any], emulation: Mapping[str, Any] | None) -> tuple[int, int]:
    """Return a function's dynamic and static bytes."""
    # Folders from before dynamic shared memory have no such field.
    if not 0 <= (dynamic := function.get("dynamic_shared_memory", 0)) < 2**31:
        raise ArtifactError(f"the metadata of {target} is damaged: no launch can have that much shared memory")
    static = emulation["shared_memory"][function["name"]] if emulation else function["shared_memory"]
    return dynamic, static or 0


def _weight(declared: Mapping[str, Any], weights: Mapping[str, LoadedWeight]) -> tuple[str, str, _native.Buffer]:
    """Describe an item of the metadata's `weights`, with its values."""
    if (weight := weights.get(name := declared["name"])) is None:
        raise ArtifactError(f"the weight {name!r} has no values: build the model from its own source, with its weights")
    if weight.size != (size := math.prod(declared["shape"]) * dtype_named(declared["dtype"]).itemsize):
        raise ArtifactError(f"the weight {name!r} has {weight.size:,} bytes, and its type takes {size:,}")
    return _c_text(name), weight.digest, weight.buffer
