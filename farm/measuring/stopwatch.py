"""Times a kernel, a plain copy or a PyTorch function on the device that the kernel runs on."""

import contextlib
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import CDLL, byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

import numpy as np

from farm.errors import RunError
from farm.runtime import _native
from farm.runtime.devices.device_array import DeviceArray
from farm.runtime.devices.dlpack import HostTensor
from farm.runtime.devices.gpu import AMD, VENDORS, Gpu, gpu_for
from farm.runtime.dtypes import Array
from farm.runtime.program import Program

_ROUNDS, _CALLS_IN_A_GRAPH = 9, 20
_NON_BLOCKING, _RELAXED_CAPTURE = c_uint(1), c_int(2)


def _median_seconds(run: Callable[[], object]) -> float:
    """Return the median time of `run`, after one round that only warms up."""
    rounds = []
    for _ in range(1 + _ROUNDS):
        started = time.perf_counter()
        run()
        rounds.append(time.perf_counter() - started)
    return statistics.median(rounds[1:])


def _donations(program: Program) -> dict[int, int]:
    """Return the argument that each result overwrites, if any. Without that, a step would copy its whole KV cache."""
    arguments = program.metadata["signature"]["arguments"]
    return {each["donated_to"]: number for number, each in enumerate(arguments) if each.get("donated_to") is not None}


class Stopwatch:
    """Times code that runs on the host, as the simulator's does too. Each method returns the seconds for one call."""

    TORCH_DEVICE = "cpu"

    def kernel(self, program: Program, inputs: Sequence[Array], results: Sequence[Array]) -> float:
        arguments, donated = list(map(np.copy, inputs)), _donations(program)
        out = tuple(arguments[donated[at]] if at in donated else np.empty_like(each) for at, each in enumerate(results))
        return _median_seconds(lambda: program.call_flat(*arguments, out=out))

    def copy(self, size: int) -> float:
        source, destination = np.ones((2, size), np.uint8)
        return _median_seconds(lambda: np.copyto(destination, source))

    def peer(self, function: Callable[..., Any], inputs: Sequence[Array]) -> float:
        """Time a function of PyTorch's tensors."""
        torch = importlib.import_module("torch")
        tensors = [torch.from_dlpack(HostTensor(each)).to(self.TORCH_DEVICE) for each in inputs]
        return self._time_torch(torch, lambda: function(*tensors))

    def _time_torch(self, torch: Any, call: Callable[[], object]) -> float:
        return _median_seconds(call)


class _GpuStopwatch(Stopwatch):
    """Times code on a GPU by replaying a graph of calls, so that the host's time to launch them does not count."""

    TORCH_DEVICE = "cuda"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        # The runtime has no use for graphs, so their functions are called here, in the driver that it has opened.
        self._driver = CDLL("the driver", handle=gpu.library)

    def _call(self, names: Sequence[str], *arguments: Any) -> None:
        """Call the driver's function that has these names in CUDA and in HIP. The arguments are ctypes values."""
        if status := self._driver[name := names[self._gpu.vendor is AMD]](*arguments):
            raise RunError(f"{name} failed on {self._gpu} with status {status}")

    def kernel(self, program: Program, inputs: Sequence[Array], results: Sequence[Array]) -> float:
        arguments, donated = list(map(self._uploaded, inputs)), _donations(program)
        out = tuple(
            arguments[donated[at]] if at in donated else self._uploaded(each) for at, each in enumerate(results)
        )
        workspace = self._uploaded(np.zeros(program.metadata["workspace_bytes"] or 1, np.uint8))
        return self._time_in_graph(
            lambda stream: program.call_flat(*arguments, out=out, workspace=workspace, stream=stream)
        )

    def copy(self, size: int) -> float:
        source, destination = (self._uploaded(np.ones(size, np.uint8)) for _ in range(2))
        names, operands = ("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"), (destination.address, source.address)
        return self._time_in_graph(lambda on: self._call(names, *map(c_void_p, operands), c_size_t(size), c_void_p(on)))

    def _time_torch(self, torch: Any, call: Callable[[], object]) -> float:
        # PyTorch compiles and picks its algorithms in the first calls, which cannot be captured.
        for _ in range(3):
            call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(_CALLS_IN_A_GRAPH):
                call()
        return _median_seconds(lambda: (graph.replay(), torch.cuda.synchronize())) / _CALLS_IN_A_GRAPH

    def _uploaded(self, array: Array) -> DeviceArray:
        with self._gpu.current():
            buffer = _native.upload(self._gpu.handle, np.ascontiguousarray(array))
        return DeviceArray.owning(self._gpu, buffer, 0, array.dtype, array.shape)

    @contextlib.contextmanager
    def _handle(self, *destroy: str) -> Iterator[c_void_p]:
        """Yield a handle for the driver to fill in. `destroy` names the function that frees it, in CUDA and HIP."""
        handle = c_void_p()
        yield handle
        self._call(destroy, handle)

    def _time_in_graph(self, enqueue: Callable[[int | None], object]) -> float:
        """Capture calls of `enqueue`, which takes a stream, into a graph, and return the seconds for one of them."""
        call = self._call
        with (
            self._gpu.current(),
            self._handle("cuStreamDestroy_v2", "hipStreamDestroy") as stream,
            self._handle("cuGraphDestroy", "hipGraphDestroy") as graph,
            self._handle("cuGraphExecDestroy", "hipGraphExecDestroy") as ready,
        ):
            call(("cuStreamCreate", "hipStreamCreateWithFlags"), byref(stream), _NON_BLOCKING)
            call(("cuStreamBeginCapture_v2", "hipStreamBeginCapture"), stream, _RELAXED_CAPTURE)
            for _ in range(_CALLS_IN_A_GRAPH):
                enqueue(stream.value)
            call(("cuStreamEndCapture", "hipStreamEndCapture"), stream, byref(graph))
            call(("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"), byref(ready), graph, c_ulonglong(0))

            def replay() -> None:
                call(("cuGraphLaunch", "hipGraphLaunch"), ready, stream)
                call(("cuStreamSynchronize", "hipStreamSynchronize"), stream)

            return _median_seconds(replay) / _CALLS_IN_A_GRAPH


def seconds_on_gpu(gpu: Gpu, enqueue: Callable[[int | None], object]) -> float:
    """Time the work that `enqueue` puts on the stream that it is given."""
    return _GpuStopwatch(gpu)._time_in_graph(enqueue)


def stopwatch_for(program: Program) -> Stopwatch:
    kind = program.metadata["kind"]
    return _GpuStopwatch(gpu_for(kind)) if kind in VENDORS else Stopwatch()
