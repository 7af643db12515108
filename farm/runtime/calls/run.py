"""One call of a host program: the callbacks that it reaches its device through."""

import ctypes
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farm.errors import ArgumentError, RunError
from farm.runtime import abi
from farm.runtime.calls.call import Call
from farm.runtime.calls.storage import Storage
from farm.runtime.devices.device import Array, Device, Launch, Tensor
from farm.runtime.dtypes import dtype_named


class TooLarge(ArgumentError):
    """The call is one for the kernel's 64-bit variant."""


class Run:
    def __init__(self, device: Device, storage: Storage, call: Call) -> None:
        self.device = device
        self.storage = storage
        self.custom_calls = call.custom_calls
        self.launches = call.launches
        self.error: BaseException | None = None
        # Whether any element reached the host program, or the user.
        self.saw_values = False

    def call(
        self, entry: Any, geometries: Any, tensors: Sequence[Tensor], result_count: int
    ) -> list[tuple[int, tuple[int, ...]]]:
        """Each result's address and shape."""
        arguments, results = (abi.Tensor * len(tensors))(), (abi.Tensor * result_count)()
        for argument, tensor in zip(arguments, tensors, strict=True):
            argument.data = self.storage.for_argument(tensor) if tensor.size else None
            argument.rank = tensor.ndim
            argument.sizes[: tensor.ndim] = tensor.shape
        runtime = abi.Runtime(abi.VERSION, ctypes.sizeof(abi.Runtime), id(self), *_CALLBACKS)
        entry(ctypes.byref(runtime), geometries, arguments, results)
        if self.error:
            raise self.error
        return [(result.data or 0, tuple(result.sizes[: result.rank])) for result in results]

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
    return run.storage.allocate(size)


@_callback(abi.Free)
def _free(run: Run, address: int) -> None:
    run.storage.free(address)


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
    raise {abi.BAD_ARGUMENT: ArgumentError, abi.TOO_LARGE: TooLarge}.get(code, RunError)(
        message.decode(errors="replace")
    )


@_callback(abi.Print)
def _print(run: Run, label: bytes, dtype: bytes, address: int, count: int) -> None:
    run.saw_values = True
    print(f"{label.decode()}: {run.read(address, dtype_named(dtype.decode()), [count])!r}", file=sys.stderr)


@_callback(abi.Read, on_error=1)
def _read(run: Run, destination: int, source: int, size: int) -> int:
    run.saw_values = True
    run.device.read(destination, source, size)
    return 0


@_callback(abi.Call, on_error=1)
def _call(run: Run, target: bytes, config: bytes, dtypes: bytes, address: int, inputs: int, outputs: int) -> int:
    if (function := run.custom_calls.get(name := target.decode())) is None:
        raise RunError(f"the custom call {name!r} has no function: give it one with `program.register`")
    run.saw_values = True
    tensors = (abi.Tensor * (inputs + outputs)).from_address(address)
    described = [
        (tensor.data, dtype_named(dtype), tuple(tensor.sizes[: tensor.rank]))
        for tensor, dtype in zip(tensors, dtypes.decode().split(","), strict=False)
    ]
    # Copies, since on a CPU these are the program's own buffers, and the function may keep or change them.
    given = function(*(run.read(*each).copy() for each in described[:inputs]), **json.loads(config))
    results = [
        np.asarray(each, order="C") for each in (given if isinstance(given, tuple | list) else [given][:outputs])
    ]
    wanted, got = [each[1:] for each in described[inputs:]], [(each.dtype, each.shape) for each in results]
    if got != wanted:
        spelled = (", ".join(f"{dtype}{list(shape)}" for dtype, shape in side) for side in (got, wanted))
        raise RunError("the function for {!r} gave {}, and the program expects {}".format(name, *spelled))
    for (data, _, _), result in zip(described[inputs:], results, strict=True):
        if result.size:
            run.device.copy(data, result.ctypes.data, result.nbytes, from_host=True)
    # The copies' sources are about to go.
    run.device.wait()
    return 0


@_callback(abi.Result)
def _result(run: Run, number: int, size: int) -> int:
    return run.storage.for_result(number, size)


_CALLBACKS = (_allocate, _free, _copy, _launch, _report_error, _print, _read, _call, _result)
