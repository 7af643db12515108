"""One target's code, loaded into this process. It takes a call's checked operands, and returns its results."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farm.errors import ArtifactError, RunError
from farm.runtime import abi, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import Call, Operand
from farm.runtime.calls.fast_path import ArrayType, RepeatableCall, native_callbacks
from farm.runtime.calls.run import Run
from farm.runtime.calls.storage import Storage
from farm.runtime.devices.cpu import Cpu
from farm.runtime.devices.device import Device, Tensor
from farm.runtime.devices.drivers import driver_for
from farm.runtime.devices.gpu import Gpu, LoadedImage
from farm.runtime.devices.simulator import Simulator
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.dtypes import dtype_named
from farm.runtime.libraries import load_library

_SIMULATED_WARP_SIZES = {"sim": 32, "sim64": 64}
# A call that allocates more than this at once stays off the fast path. At that size the general path's overhead is
# small beside the kernel's own time, and the general path has NumPy's allocator, which asks for huge pages.
_MAX_FAST_PATH_BYTES = 2**20


@dataclass(frozen=True)
class Returned:
    results: list[Operand]
    # This is set if the fast path can make the same call on other arrays.
    repeatable: RepeatableCall | None = None


class Executable:
    def __init__(
        self,
        description: Description,
        artifacts: Mapping[str, bytes],
        weights: Mapping[str, LoadedWeight],
        is_emulated: bool,
    ) -> None:
        """Load the host code, or raise RunError if this CPU cannot run it. Device code is loaded when it is needed."""
        self._description = description
        # Emulated code has the interface of the simulator's, and runs in its place.
        self._kind: str = "sim" if is_emulated else description["kind"]
        self._emulation = description["emulation"] if is_emulated else None
        target, triple, signature = description["target"], description["host_triple"], description["signature"]
        if triple != machine.host_triple():
            raise RunError(f"{target} was built for {triple}, and this is {machine.host_triple()}")
        if self._kind == "cpu" and target not in machine.cpu_targets():
            raise RunError(f"this CPU cannot run {target} code; it runs {', '.join(machine.cpu_targets())}")
        functions = description["device_functions"]
        geometry_fields = [field[0] for field in abi.Geometry._fields_]
        table = [[each[name] for name in geometry_fields] for each in functions]
        if any(value < 1 for row in table for value in row):
            raise ArtifactError(f"the metadata of {target} is damaged: a launch would have no threads")
        self._geometries = (abi.Geometry * len(table))(*(abi.Geometry(*row) for row in table))
        self._function_names = [each["name"] for each in functions]
        # Every function has an entry, since `LoadedImage` loads those that are named here.
        # Folders from before dynamic shared memory have no such field.
        self._dynamic_shared_memory = {each["name"]: each.get("dynamic_shared_memory", 0) for each in functions}
        if not all(0 <= size < 2**31 for size in self._dynamic_shared_memory.values()):
            raise ArtifactError(f"the metadata of {target} is damaged: no launch can have that much shared memory")
        library = load_library(artifacts["library" if self._kind == "cpu" else "host"])
        self._entry = _function_in(library, signature["symbol"])
        self._weights = [_weight_for(declared, weights) for declared in description.get("weights", ())]
        # A CPU and the simulator read the weights where they are mapped.
        self._mapped = {weight.address: weight.contents for weight in self._weights}
        self._mapped_table = (ctypes.c_void_p * len(self._weights))(*(weight.address for weight in self._weights))
        self._callbacks = native_callbacks(library, self._mapped_table)
        self._image = artifacts.get("emulation" if is_emulated else self._kind, b"")
        self._result_dtypes = [dtype_named(each["dtype"]) for each in signature["results"]]
        self._result_shapes = [each["shape"] for each in signature["results"]]
        # This maps a result's number to that of the argument that it can update in place.
        self._donated_arguments = {
            each["donated_to"]: number for number, each in enumerate(signature["arguments"]) if "donated_to" in each
        }
        # The image is loaded once for each GPU, by its ordinal.
        self._images: dict[int, LoadedImage] = {}
        self._loading = threading.Lock()

    def prepare(self) -> None:
        """Load the device code and the weights on the caller's current GPU. Raises RunError if that cannot be done."""
        if self._kind == "sim":
            # Reading the property loads the image.
            _ = self._simulator_factory
        elif self._kind != "cpu":
            self._image_on(None)

    def run(
        self, call: Call, arguments: Sequence[Operand], outputs: Sequence[Operand | None], workspace: Tensor | None
    ) -> Returned:
        """Run the host code once. `outputs` has the caller's tensor for each result, or None to allocate it."""
        with contextlib.closing(self._device_for(call, [*arguments, *outputs, workspace])) as device:
            storage = Storage(device, arguments, outputs, self._donated_arguments, call.settings.donate)
            storage.check_outputs(self._result_shapes)
            # Host code without `workspace_bytes` is too old to tell its results from its temporaries. Results must
            # outlive the workspace, so such code does not get one.
            if workspace is not None and "workspace_bytes" in self._description:
                is_captured = isinstance(device, Gpu) and device.is_captured
                storage.use_workspace(workspace, self._description["workspace_bytes"], is_captured)
            run = Run(device, storage, call, device.weight_table if isinstance(device, Gpu) else self._mapped_table)
            placed = run.call(self._entry, self._geometries, [each.tensor for each in arguments], len(outputs))
            shapes = [each.shape for each in placed]
            storage.check_outputs(shapes)
            results = [
                storage.result(number, each.address, dtype, each.shape)
                for number, (each, dtype) in enumerate(zip(placed, self._result_dtypes, strict=True))
            ]
            if call.stream is None:
                device.wait()
        if isinstance(device, Gpu):
            device.mark_written(result.tensor if result.given is None else result.given for result in results)
        # Only a CPU library has native callbacks, so no other call takes the fast path.
        if not self._callbacks or not run.is_repeatable or storage.largest_allocation > _MAX_FAST_PATH_BYTES:
            return Returned(results)
        argument_types = [ArrayType(each.tensor.shape, each.tensor.dtype) for each in arguments]
        result_types = list(map(ArrayType, shapes, self._result_dtypes))
        return Returned(results, RepeatableCall(self._entry, self._callbacks, argument_types, result_types, self))

    def _device_for(self, call: Call, borrowed: Sequence[object]) -> Device:
        if self._kind == "cpu":
            return Cpu(self._mapped)
        if self._kind == "sim":
            return self._simulator_factory()
        results_stay_on_device = call.ordinal is not None or call.settings.from_dlpack is not None
        return Gpu(self._image_on(call.ordinal), call.stream, results_stay_on_device, borrowed)

    @functools.cached_property
    def _simulator_factory(self) -> Callable[[], Simulator]:
        """A function that makes a simulated GPU for one call."""
        description, image = self._description, load_library(self._image)
        # A missing function is reported now, and not in the middle of a call.
        for name in self._function_names:
            _function_in(image, f"{name}_thread")
        if self._emulation:
            warp_size, static = self._emulation["warp_size"], self._emulation["shared_memory"]
        else:
            warp_size = description["options"]["device"]["warp_size"] or _SIMULATED_WARP_SIZES[description["target"]]
            static = {each["name"]: each["shared_memory"] for each in description["device_functions"]}
        shared_memory = {name: static[name] + dynamic for name, dynamic in self._dynamic_shared_memory.items()}
        return functools.partial(Simulator, image, warp_size, shared_memory, self._mapped)

    def _image_on(self, ordinal: int | None) -> LoadedImage:
        """Return the image as loaded on this GPU. None stands for the caller's current one."""
        driver, target = driver_for(self._kind, ordinal), self._description["target"]
        with self._loading:
            if driver.ordinal not in self._images:
                self._images[driver.ordinal] = LoadedImage(
                    driver, target, self._image, self._dynamic_shared_memory, self._weights
                )
            return self._images[driver.ordinal]


def _weight_for(declared: Mapping[str, Any], weights: Mapping[str, LoadedWeight]) -> LoadedWeight:
    """Return the values for an item of the metadata's `weights`."""
    if (weight := weights.get(name := declared["name"])) is None:
        raise ArtifactError(f"the weight {name!r} has no values: build the model from its own source, with its weights")
    if weight.size != (size := math.prod(declared["shape"]) * dtype_named(declared["dtype"]).itemsize):
        raise ArtifactError(f"the weight {name!r} has {weight.size:,} bytes, and its type takes {size:,}")
    return weight


def _function_in(library: ctypes.CDLL, name: str) -> Any:
    try:
        return library[name]
    except AttributeError:
        raise ArtifactError(f"the kernel's library has no {name}: it is not the one that was built") from None
