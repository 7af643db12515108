"""Finds the vendors' driver libraries, and prefers one that the process already uses."""

import contextlib
import ctypes
import functools
import os
import re
from pathlib import Path

from farm.errors import RunError

_HIP_NAMES = [f"libamdhip64.so{version}" for version in (".7", ".6", ".5", "")]


@functools.cache
def cuda_library() -> ctypes.CDLL:
    """Open CUDA's driver. It has only one name, under which the loader also finds a copy that is loaded already."""
    return _first_of("NVIDIA", ["libcuda.so.1"])


@functools.cache
def hip_library() -> ctypes.CDLL:
    """Open the HIP runtime that the process has loaded, or else the system's.

    A second one would not know the caller's streams and memory. Wheels bundle theirs under any name, so the loaded one
    is found in the process's memory map.
    """
    for path in re.findall(rb"(?m) (/(?:.*/)?libamdhip64[^/\n]*)$", Path("/proc/self/maps").read_bytes()):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
    return _first_of("AMD", [*_HIP_NAMES, f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/lib/libamdhip64.so"])


def _first_of(vendor: str, names: list[str]) -> ctypes.CDLL:
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise RunError(f"no {vendor} driver is installed ({names[0]} cannot be loaded). `emulate` and `sim` need no GPU")
