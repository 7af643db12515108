"""Enters a kernel's host code, and serves the callbacks through which it reaches its device."""

import ctypes
import functools
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm.errors import ArgumentError, RunError
from farm.runtime import abi
from farm.runtime.calls.call import Call
from farm.runtime.calls.storage import Storage
from farm.runtime.devices.device import Array, Device, Launch, Tensor
from farm.runtime.dtypes import dtype_named

# A callback's context is the address of a ctypes reference to its `Run`.
_reference_at: Callable[[int], Any] = ctypes.py_object.from_address


class TooLarge(ArgumentError):
    """A tensor is too large for 32-bit indices, so the call needs the kernel's 64-bit variant."""


@dataclass(frozen=True)
class PlacedResult:
    """Where the host code left a result. The address of an empty one is 0."""

    address: int
    shape: tuple[int, ...]


class Run:
    """One execution of the host code. Every callback gets it back from its context pointer."""

    def __init__(self, device: Device, storage: Storage, call: Call, weight_table: Any) -> None:
        """`weight_table` is a ctypes array with the address of each weight on the device."""
        self._weight_table = weight_table
        self.device = device
        self.storage = storage
        self.custom_calls = call.custom_calls
        self.launches = call.launches
        self.error: BaseException | None = None
        # A print, a custom call or the host code's read of an element clears this, to keep the call off the fast path.
        self.is_repeatable = True

    def call(self, entry: Any, geometries: Any, tensors: Sequence[Tensor], result_count: int) -> list[PlacedResult]:
        """Call the entry on these tensors. If a callback raised an exception, it is raised again here."""
        arguments, results = (abi.Tensor * len(tensors))(), (abi.Tensor * result_count)()
        for argument, tensor in zip(arguments, tensors, strict=True):
            argument.data = self.storage.for_argument(tensor) if tensor.size else None
            argument.rank = tensor.ndim
            argument.sizes[: tensor.ndim] = tensor.shape
        reference = ctypes.py_object(self)
        runtime = abi.Runtime.from_buffer_copy(_TABLE)
        runtime.context = ctypes.addressof(reference)
        runtime.weights = ctypes.addressof(self._weight_table)
        # The entry's status is not needed, since a failure has also reached `_report_error` or another callback.
        entry(ctypes.byref(runtime), geometries, arguments, results)
        if self.error:
            raise self.error
        return [PlacedResult(result.data or 0, tuple(result.sizes[: result.rank])) for result in results]

    def read(self, address: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        """Return the contents of one of the device's buffers as an array."""
        if not (count := math.prod(shape)):
            return np.empty(shape, dtype)
        return self.device.download(address, count * dtype.itemsize).view(dtype).reshape(shape)


def _callback(prototype: Any, on_error: int | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that takes a `Run` into a C callback.

    An exception cannot cross native code. So the first one waits in the run, and the host code is given `on_error`: a
    failing status, or by default None, which is a null pointer.
    """

    def wrap(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def guarded(context: int, *arguments: Any) -> Any:
            run: Run = _reference_at(context).value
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
    error = {abi.BAD_ARGUMENT: ArgumentError, abi.TOO_LARGE: TooLarge}.get(code, RunError)
    raise error(message.decode(errors="replace"))


@_callback(abi.Print)
def _print(run: Run, label: bytes, dtype: bytes, address: int, count: int) -> None:
    run.is_repeatable = False
    print(f"{label.decode()}: {run.read(address, dtype_named(dtype.decode()), [count])!r}", file=sys.stderr)


@_callback(abi.Read, on_error=1)
def _read(run: Run, destination: int, source: int, size: int) -> int:
    run.is_repeatable = False
    run.device.read(destination, source, size)
    return 0


@_callback(abi.Call, on_error=1)
def _call(run: Run, target: bytes, config: bytes, dtypes: bytes, address: int, inputs: int, outputs: int) -> int:
    """Make a custom call: run the user's function on the first `inputs` tensors, and copy its results to the rest."""
    if (function := run.custom_calls.get(name := target.decode())) is None:
        raise RunError(f"the custom call {name!r} has no function: give it one with `program.register`")
    run.is_repeatable = False
    tensors = (abi.Tensor * (inputs + outputs)).from_address(address)
    described = [
        (tensor.data, dtype_named(dtype), tuple(tensor.sizes[: tensor.rank]))
        for tensor, dtype in zip(tensors, dtypes.decode().split(","), strict=False)
    ]
    # The function gets copies, since it may keep or change them, and on a CPU these are the program's own buffers.
    returned = function(*(run.read(*each).copy() for each in described[:inputs]), **json.loads(config))
    if not isinstance(returned, tuple | list):
        # A custom call without results ignores what its function returns, which is usually None.
        returned = [returned] if outputs else []
    results = [np.asarray(each, order="C") for each in returned]
    wanted = [(dtype, shape) for _, dtype, shape in described[inputs:]]
    got = [(each.dtype, each.shape) for each in results]
    if got != wanted:
        spelled = (", ".join(f"{dtype}{list(shape)}" for dtype, shape in side) for side in (got, wanted))
        raise RunError("the function for {!r} gave {}, and the program expects {}".format(name, *spelled))
    for (data, _, _), result in zip(described[inputs:], results, strict=True):
        if result.size:
            run.device.copy(data, result.ctypes.data, result.nbytes, from_host=True)
    # The copies must finish now, since the arrays that they read are dropped when this returns.
    run.device.wait()
    return 0


@_callback(abi.Result)
def _result(run: Run, number: int, size: int) -> int:
    return run.storage.for_result(number, size)


# Each run takes a copy of this table, and sets its `context`.
_TABLE = abi.Runtime(
    version=abi.VERSION,
    size=ctypes.sizeof(abi.Runtime),
    allocate=_allocate,
    free=_free,
    copy=_copy,
    launch=_launch,
    report_error=_report_error,
    print=_print,
    read=_read,
    call=_call,
    result=_result,
)
