"""The CUDA and HIP drivers. Their interfaces differ only in names, so one binding serves both."""

import abc
import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from farm.errors import RunError

# What the runtime calls each function, its parameters, and its name in CUDA and in HIP.
_FUNCTIONS: dict[str, tuple[list[Any], str, str]] = {
    "init": ([c_uint], "cuInit", "hipInit"),
    "load": ([c_void_p, c_char_p], "cuModuleLoadData", "hipModuleLoadData"),
    "unload": ([c_void_p], "cuModuleUnload", "hipModuleUnload"),
    "function": ([c_void_p, c_void_p, c_char_p], "cuModuleGetFunction", "hipModuleGetFunction"),
    "allocate": ([c_void_p, c_size_t], "cuMemAlloc_v2", "hipMalloc"),
    "free": ([c_void_p], "cuMemFree_v2", "hipFree"),
    "upload": ([c_void_p, c_void_p, c_size_t], "cuMemcpyHtoD_v2", "hipMemcpyHtoD"),
    "download": ([c_void_p, c_void_p, c_size_t], "cuMemcpyDtoH_v2", "hipMemcpyDtoH"),
    "copy": ([c_void_p, c_void_p, c_size_t], "cuMemcpyDtoD_v2", "hipMemcpyDtoD"),
    "launch": ([c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p], "cuLaunchKernel", "hipModuleLaunchKernel"),
    "synchronize": ([], "cuCtxSynchronize", "hipDeviceSynchronize"),
}


class Driver(abc.ABC):
    """Works on the first device that the vendor's `*_VISIBLE_DEVICES` leaves."""

    def __init__(self, vendor: str, libraries: list[str], names: dict[str, str]) -> None:
        self._library = _open(vendor, libraries)
        self._functions = {}
        for role, name in names.items():
            self._functions[role] = self._library[name]
            self._functions[role].argtypes = _FUNCTIONS[role][0]
        self.call("init", 0)

    def call(self, role: str, *arguments: Any) -> None:
        self._check(self._functions[role](*arguments), self._functions[role].__name__)

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the device current in this thread."""
        return contextlib.nullcontext()

    def _check(self, status: int, function: str) -> None:
        if status:
            raise RunError(f"{function} failed: {self._describe(status)} ({status})")

    @abc.abstractmethod
    def _describe(self, status: int) -> str: ...


class _Cuda(Driver):
    def __init__(self) -> None:
        super().__init__("NVIDIA", ["libcuda.so.1"], {role: each[1] for role, each in _FUNCTIONS.items()})
        device, self._context = c_int(), c_void_p()
        self._check(self._library.cuDeviceGet(byref(device), 0), "cuDeviceGet")
        self._check(self._library.cuDevicePrimaryCtxRetain(byref(self._context), device), "cuDevicePrimaryCtxRetain")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._check(self._library.cuCtxPushCurrent_v2(self._context), "cuCtxPushCurrent")
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _describe(self, status: int) -> str:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()


class _Hip(Driver):
    def __init__(self) -> None:
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        libraries = [*(f"libamdhip64.so{version}" for version in (".7", ".6", ".5", "")), f"{rocm}/lib/libamdhip64.so"]
        super().__init__("AMD", libraries, {role: each[2] for role, each in _FUNCTIONS.items()})

    def _describe(self, status: int) -> str:
        self._library.hipGetErrorString.restype = c_char_p
        return str(self._library.hipGetErrorString(status).decode())


def _open(vendor: str, libraries: list[str]) -> ctypes.CDLL:
    for library in libraries:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(library)
    raise RunError(f"no {vendor} driver is installed ({libraries[0]} cannot be loaded). The target `sim` needs no GPU")


@functools.cache
def driver_for(kind: str) -> Driver:
    return _Hip() if kind == "hsaco" else _Cuda()
