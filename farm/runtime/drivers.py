"""The CUDA and HIP drivers. Their interfaces differ mostly in names, so one binding serves both."""

import abc
import contextlib
import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, ClassVar

from farm.errors import RunError
from farm.runtime import dlpack

_COPY = [c_void_p, c_void_p, c_size_t, c_void_p]
# What the runtime calls each function, its parameters, and its name in CUDA and in HIP.
_FUNCTIONS: dict[str, tuple[list[Any], str, str]] = {
    "init": ([c_uint], "cuInit", "hipInit"),
    "load": ([c_void_p, c_char_p], "cuModuleLoadData", "hipModuleLoadData"),
    "unload": ([c_void_p], "cuModuleUnload", "hipModuleUnload"),
    "function": ([c_void_p, c_void_p, c_char_p], "cuModuleGetFunction", "hipModuleGetFunction"),
    "allocate": ([c_void_p, c_size_t], "cuMemAlloc_v2", "hipMalloc"),
    "free": ([c_void_p], "cuMemFree_v2", "hipFree"),
    "upload": (_COPY, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    "download": (_COPY, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    "copy": (_COPY, "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"),
    "launch": ([c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p], "cuLaunchKernel", "hipModuleLaunchKernel"),
    "synchronize": ([], "cuCtxSynchronize", "hipDeviceSynchronize"),
    "finish_stream": ([c_void_p], "cuStreamSynchronize", "hipStreamSynchronize"),
    "new_event": ([c_void_p, c_uint], "cuEventCreate", "hipEventCreateWithFlags"),
    "record": ([c_void_p, c_void_p], "cuEventRecord", "hipEventRecord"),
    "wait_for_event": ([c_void_p, c_void_p, c_uint], "cuStreamWaitEvent", "hipStreamWaitEvent"),
    "destroy_event": ([c_void_p], "cuEventDestroy_v2", "hipEventDestroy"),
}
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
# More than any release's hipDeviceProp_t.
_PROPERTIES_BYTES = 16384
_opening = threading.Lock()


class Driver(abc.ABC):
    """Works on one of the devices that the vendor's `*_VISIBLE_DEVICES` leaves."""

    VENDOR: ClassVar[str]
    DLPACK_DEVICE: ClassVar[int]
    # What DLPack calls the stream that the driver calls 0.
    DLPACK_DEFAULT_STREAM: ClassVar[int]
    EVENT_WITHOUT_TIMING = 2

    def __init__(self, ordinal: int, libraries: list[str], names: dict[str, str]) -> None:
        self.ordinal = ordinal
        self._library = _open(self.VENDOR, libraries)
        self._functions = {}
        for role, name in names.items():
            self._functions[role] = self._function(name)
            self._functions[role].argtypes = _FUNCTIONS[role][0]
        self.call("init", 0)

    def __str__(self) -> str:
        return f"{self.VENDOR} GPU {self.ordinal}"

    def call(self, role: str, *arguments: Any) -> None:
        self._check(self._functions[role](*arguments), self._functions[role].__name__)

    def call_either(self, names: Sequence[str], *arguments: Any) -> None:
        """A function that no kernel's call needs, by its name in CUDA and in HIP. The arguments are ctypes values."""
        self._invoke(names[isinstance(self, _Hip)], *arguments)

    def release(self, role: str, handle: Any) -> None:
        """After a fault every call fails, and the first error is the one to show."""
        with contextlib.suppress(RunError), self.current():
            self.call(role, handle)

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        self.call("download", destination, source, size, stream)
        self.call("finish_stream", stream)

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes the device current in this thread, and then the caller's own again."""

    @abc.abstractmethod
    def architecture(self) -> str:
        """The target that is made for this device."""

    def _function(self, name: str) -> Any:
        try:
            return self._library[name]
        except AttributeError:
            raise RunError(f"the {self.VENDOR} driver has no {name}: it is too old, or damaged") from None

    def _invoke(self, name: str, *arguments: Any) -> None:
        self._check(self._function(name)(*arguments), name)

    def _check(self, status: int, function: str) -> None:
        if status:
            raise RunError(f"{function} failed on {self}: {self._describe(status)} ({status})")

    @abc.abstractmethod
    def _describe(self, status: int) -> str: ...


class _Cuda(Driver):
    VENDOR, DLPACK_DEVICE, DLPACK_DEFAULT_STREAM = "NVIDIA", dlpack.CUDA, 1

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, ["libcuda.so.1"], {role: each[1] for role, each in _FUNCTIONS.items()})
        self._device, self._context = c_int(), c_void_p()
        self._invoke("cuDeviceGet", byref(self._device), ordinal)
        # The primary context is the one that PyTorch, JAX and CuPy work in.
        self._invoke("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._push, self._pop = map(self._function, ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._check(self._push(self._context), "cuCtxPushCurrent")
        try:
            yield
        finally:
            self._pop(byref(c_void_p()))

    def architecture(self) -> str:
        major, minor = c_int(), c_int()
        self._invoke("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, self._device)
        self._invoke("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, self._device)
        return f"sm_{major.value}{minor.value}"

    def _describe(self, status: int) -> str:
        text = c_char_p()
        self._function("cuGetErrorString")(status, byref(text))
        return (text.value or b"unknown error").decode()


class _Hip(Driver):
    VENDOR, DLPACK_DEVICE, DLPACK_DEFAULT_STREAM = "AMD", dlpack.ROCM, 0

    def __init__(self, ordinal: int) -> None:
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        libraries = [*(f"libamdhip64.so{version}" for version in (".7", ".6", ".5", "")), f"{rocm}/lib/libamdhip64.so"]
        super().__init__(ordinal, libraries, {role: each[2] for role, each in _FUNCTIONS.items()})
        self._get, self._set = map(self._function, ("hipGetDevice", "hipSetDevice"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before = c_int()
        self._check(self._get(byref(before)), "hipGetDevice")
        self._check(self._set(self.ordinal), "hipSetDevice")
        try:
            yield
        finally:
            self._set(before)

    def architecture(self) -> str:
        """The field `gcnArchName` moves between releases, and is the last that spells a processor."""
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        suffix = "R0600" if hasattr(self._library, "hipGetDevicePropertiesR0600") else ""
        self._invoke(f"hipGetDeviceProperties{suffix}", properties, self.ordinal)
        if not (names := re.findall(rb"(gfx[0-9a-f]{3,4})[:\0]", properties.raw)):
            raise RunError(f"{self} does not name its architecture")
        return str(names[-1].decode())

    def _describe(self, status: int) -> str:
        describe = self._function("hipGetErrorString")
        describe.restype = c_char_p
        return str(describe(status).decode())


def _open(vendor: str, libraries: list[str]) -> ctypes.CDLL:
    """One that the process has loaded comes first: the caller's streams and tensors are that one's."""
    for mode in (os.RTLD_NOLOAD, os.RTLD_LOCAL):
        for library in libraries:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(library, mode)
    raise RunError(f"no {vendor} driver is installed ({libraries[0]} cannot be loaded). The target `sim` needs no GPU")


_BY_KIND: dict[str, type[_Cuda | _Hip]] = {"cubin": _Cuda, "ptx": _Cuda, "hsaco": _Hip}


def driver_type(kind: str) -> type[Driver] | None:
    return _BY_KIND.get(kind)


def driver_for(kind: str, ordinal: int = 0) -> Driver:
    with _opening:
        return _driver(_BY_KIND[kind], ordinal)


@functools.cache
def _driver(type_: type[_Cuda | _Hip], ordinal: int) -> Driver:
    return type_(ordinal)
