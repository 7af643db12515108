"""One call of a host program: the callbacks that it reaches its device through."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from farm.errors import ArgumentError, RunError
from farm.runtime import abi
from farm.runtime.device import Array, Device, Launch


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Run:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self.error: BaseException | None = None

    def call(
        self, entry: Any, geometries: Any, arrays: Sequence[Array], dtypes: Sequence[np.dtype[Any]]
    ) -> list[Array]:
        arguments, results = (abi.Tensor * len(arrays))(), (abi.Tensor * len(dtypes))()
        for tensor, array in zip(arguments, arrays, strict=True):
            tensor.data = self.device.upload(array) if array.size else None
            tensor.rank = array.ndim
            tensor.sizes[: array.ndim] = array.shape
        runtime = abi.Runtime(abi.VERSION, ctypes.sizeof(abi.Runtime), id(self), *_CALLBACKS)
        entry(ctypes.byref(runtime), geometries, arguments, results)
        if self.error:
            raise self.error
        return [
            self.read(tensor.data, dtype, tensor.sizes[: tensor.rank])
            for tensor, dtype in zip(results, dtypes, strict=True)
        ]

    def read(self, address: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        if not (count := math.prod(shape)):
            return np.empty(shape, dtype)
        return self.device.download(address, count * dtype.itemsize).view(dtype).reshape(shape)


def _callback(prototype: Any, on_error: int | None = None) -> Callable[[Callable[..., Any]], Any]:
    """An exception cannot cross native code. It waits in the run, while the host program sees a failure."""

    def wrap(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def guarded(context: int, *arguments: Any) -> Any:
            run = ctypes.cast(context, ctypes.py_object).value
            try:
                return function(run, *arguments)
            except BaseException as error:
                run.error = run.error or (
                    RunError(f"out of memory: {error}") if isinstance(error, MemoryError) else error
                )
                return on_error

        return prototype(guarded)

    return wrap


@_callback(abi.Allocate)
def _allocate(run: Run, size: int) -> int:
    return run.device.allocate(size)


@_callback(abi.Free)
def _free(run: Run, address: int) -> None:
    run.device.free(address)


@_callback(abi.Copy, on_error=1)
def _copy(run: Run, destination: int, source: int, size: int, direction: int) -> int:
    run.device.copy(destination, source, size, from_host=direction == abi.HOST_TO_DEVICE)
    return 0


@_callback(abi.Launch, on_error=1)
def _launch(run: Run, name: bytes, grid: Any, block: Any, arguments: int) -> int:
    run.launches.append(Launch(name.decode(), tuple(grid[:3]), tuple(block[:3])))
    run.device.launch(run.launches[-1], arguments)
    return 0


@_callback(abi.ReportError)
def _report_error(run: Run, code: int, message: bytes) -> None:
    raise (ArgumentError if code == abi.BAD_ARGUMENT else RunError)(message.decode(errors="replace"))


@_callback(abi.Print)
def _print(run: Run, label: bytes, dtype: bytes, address: int, count: int) -> None:
    print(f"{label.decode()}: {run.read(address, dtype_named(dtype.decode()), [count])!r}", file=sys.stderr)


_CALLBACKS = (_allocate, _free, _copy, _launch, _report_error, _print)
