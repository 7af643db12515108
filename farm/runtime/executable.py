"""One target's code, loaded into this process."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.errors import ArtifactError, RunError
from farm.runtime import abi, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import Call, Operand
from farm.runtime.calls.fast_path import Repeat, native_callbacks
from farm.runtime.calls.run import Run
from farm.runtime.calls.storage import Storage
from farm.runtime.devices.cpu import Cpu
from farm.runtime.devices.device import Device, Tensor
from farm.runtime.devices.drivers import driver_for
from farm.runtime.devices.gpu import Gpu, LoadedImage
from farm.runtime.devices.simulator import Simulator
from farm.runtime.dtypes import dtype_named
from farm.runtime.libraries import load_library

_SIMULATED_WARP_SIZES = {"sim": 32, "sim64": 64}
# Past this a call's overhead no longer counts, and NumPy's allocator, which asks for huge pages, does better.
_MOST_REPEATED_BYTES = 2**20


class Executable:
    def __init__(self, description: Description, artifacts: Mapping[str, bytes], is_emulated: bool) -> None:
        """Raises if this machine cannot run it. A GPU's image is loaded for each device as it is needed."""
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
        table = [(each["block_size"], each["elements_per_thread"], each["max_blocks"]) for each in functions]
        if any(number < 1 for row in table for number in row):
            raise ArtifactError(f"the metadata of {target} is damaged: a launch would have no threads")
        self._geometries = (abi.Geometry * len(table))(*(abi.Geometry(*row) for row in table))
        self._shared_memory = {each["name"]: each["shared_memory"] for each in functions}
        library = load_library(artifacts["library" if self._kind == "cpu" else "host"])
        self._entry = _function_in(library, signature["symbol"])
        self._callbacks = native_callbacks(library)
        self._image = artifacts.get("emulation" if is_emulated else self._kind, b"")
        self._dtypes = [dtype_named(each["dtype"]) for each in signature["results"]]
        self._shapes = [each["shape"] for each in signature["results"]]
        self._donors = {
            each["donated_to"]: number for number, each in enumerate(signature["arguments"]) if "donated_to" in each
        }
        self._images: dict[int, LoadedImage] = {}
        self._loading = threading.Lock()

    def prepare(self) -> None:
        if self._kind == "sim":
            _ = self._new_simulator
        elif self._kind != "cpu":
            self._image_on(None)

    def run(
        self, call: Call, arguments: Sequence[Operand], outputs: Sequence[Operand | None], workspace: Tensor | None
    ) -> tuple[list[Operand], Repeat | None]:
        """The results, and a quicker way to make the same call on other arrays, if there is one."""
        with contextlib.closing(self._device_for(call, [*arguments, *outputs, workspace])) as device:
            storage = Storage(device, arguments, outputs, self._donors, call.settings.donate)
            storage.check_outputs(self._shapes)
            # Older host code takes its results from the same allocator, and they must outlive the workspace.
            if workspace is not None and "workspace_bytes" in self._description:
                is_captured = isinstance(device, Gpu) and device.is_captured
                storage.work_in(workspace, self._description["workspace_bytes"], is_captured)
            run = Run(device, storage, call)
            placed = run.call(self._entry, self._geometries, [each.tensor for each in arguments], len(outputs))
            shapes = [shape for _, shape in placed]
            storage.check_outputs(shapes)
            results = [
                storage.result(number, address, dtype, shape)
                for number, ((address, shape), dtype) in enumerate(zip(placed, self._dtypes, strict=True))
            ]
            if call.stream is None:
                device.wait()
        if isinstance(device, Gpu):
            device.mark_written(result.tensor if result.given is None else result.given for result in results)
        if not self._callbacks or run.saw_values or storage.most_bytes > _MOST_REPEATED_BYTES:
            return results, None
        inputs = [each.tensor.shape for each in arguments]
        return results, Repeat(self._entry, self._callbacks, inputs, list(zip(shapes, self._dtypes, strict=True)))

    def _device_for(self, call: Call, lent: Sequence[object]) -> Device:
        if self._kind == "cpu":
            return Cpu()
        if self._kind == "sim":
            return self._new_simulator()
        keeps_results = call.ordinal is not None or call.settings.from_dlpack is not None
        return Gpu(self._image_on(call.ordinal), call.stream, keeps_results, lent)

    @functools.cached_property
    def _new_simulator(self) -> Callable[[], Simulator]:
        description, image = self._description, load_library(self._image)
        for name in self._shared_memory:
            _function_in(image, f"{name}_thread")
        if self._emulation:
            return functools.partial(Simulator, image, self._emulation["warp_size"], self._emulation["shared_memory"])
        warp_size = description["options"]["device"]["warp_size"] or _SIMULATED_WARP_SIZES[description["target"]]
        return functools.partial(Simulator, image, warp_size, self._shared_memory)

    def _image_on(self, ordinal: int | None) -> LoadedImage:
        """None stands for the caller's current device."""
        driver, target = driver_for(self._kind, ordinal), self._description["target"]
        with self._loading:
            if driver.ordinal not in self._images:
                self._images[driver.ordinal] = LoadedImage(driver, target, self._image, list(self._shared_memory))
            return self._images[driver.ordinal]


def _function_in(library: ctypes.CDLL, name: str) -> Any:
    try:
        return library[name]
    except AttributeError:
        raise ArtifactError(f"the kernel's library has no {name}: it is not the one that was built") from None
