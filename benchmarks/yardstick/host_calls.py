"""Runs a built program's host code against a runtime that only takes notes, to learn what it launches on a GPU."""

import ctypes
import itertools
from collections.abc import Mapping
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from benchmarks.yardstick.warps import Launch

# Each pretended allocation is this far from the last.
_SPACING = 1 << 36
_MOST_AXES = 64


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("rank", c_int64), ("sizes", c_int64 * _MOST_AXES))


def record_launches(folder: Path, target: Mapping[str, Any], parameters: Mapping[str, int]) -> list[tuple[str, Launch]]:
    """Return each launch with its function's name. The program must have static shapes and no weights.

    `target` is the description in metadata.json, and `parameters` says how many arguments to record for each function.
    """
    addresses, launches, errors = itertools.count(_SPACING, _SPACING), [], []

    def launch(_: int, name: bytes, grid: Any, block: Any, arguments: Any) -> int:
        values = [arguments[at][0] for at in range(parameters.get(name.decode(), 0))]
        launches.append((name.decode(), Launch((grid[0], grid[1], grid[2]), block[0] * block[1] * block[2], values)))
        return 0

    sizes = POINTER(c_int64)
    # These are `allocate`, `free`, `copy`, `launch` and `report_error` of the host interface's FarmRuntime.
    callbacks = [
        CFUNCTYPE(c_void_p)(lambda: next(addresses)),
        CFUNCTYPE(None)(lambda: None),
        CFUNCTYPE(c_int32)(lambda: 0),
        CFUNCTYPE(c_int32, c_void_p, c_char_p, sizes, sizes, POINTER(POINTER(c_uint64)))(launch),
        CFUNCTYPE(None, c_void_p, c_int32, c_char_p)(lambda _, code, message: errors.append(message.decode())),
    ]
    fields = [0, *(ctypes.cast(callback, c_void_p).value for callback in callbacks), 0]
    runtime = (c_int64 * (2 + len(fields)))(1, 8 * (2 + len(fields)), *fields)
    keys = ("block_size", "elements_per_thread", "max_blocks")
    geometries = [function[key] for function in target["device_functions"] for key in keys]
    signature = target["signature"]
    shapes = [argument["shape"] for argument in signature["arguments"]]
    tensors = [_Tensor(next(addresses), len(shape), (c_int64 * _MOST_AXES)(*shape)) for shape in shapes]
    entry = ctypes.CDLL(str(folder / target["files"]["host"]))[signature["symbol"]]
    results = (_Tensor * len(signature["results"]))()
    if entry(runtime, (c_int64 * len(geometries))(*geometries), (_Tensor * len(tensors))(*tensors), results):
        raise RuntimeError(f"the host code failed: {errors}")
    return launches
