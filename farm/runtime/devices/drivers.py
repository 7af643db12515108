"""The CUDA and HIP drivers. Their interfaces differ mostly in names, so one binding serves both."""

import abc
import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, ClassVar, NamedTuple

from farm.errors import RunError
from farm.runtime.devices import dlpack
from farm.runtime.devices.driver_libraries import cuda_library, hip_library


class _Function(NamedTuple):
    parameters: list[Any]
    cuda_name: str
    hip_name: str


_COPY = [c_void_p, c_void_p, c_size_t, c_void_p]
# The runtime asks for one of these functions by its role, which is the key here.
_FUNCTIONS = {
    "init": _Function([c_uint], "cuInit", "hipInit"),
    "load": _Function([c_void_p, c_char_p], "cuModuleLoadData", "hipModuleLoadData"),
    "unload": _Function([c_void_p], "cuModuleUnload", "hipModuleUnload"),
    "function": _Function([c_void_p, c_void_p, c_char_p], "cuModuleGetFunction", "hipModuleGetFunction"),
    "allocate": _Function([c_void_p, c_size_t], "cuMemAlloc_v2", "hipMalloc"),
    "free": _Function([c_void_p], "cuMemFree_v2", "hipFree"),
    "upload": _Function(_COPY, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    "download": _Function(_COPY, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    "copy": _Function(_COPY, "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"),
    "launch": _Function(
        [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p], "cuLaunchKernel", "hipModuleLaunchKernel"
    ),
    "synchronize": _Function([], "cuCtxSynchronize", "hipDeviceSynchronize"),
    "finish_stream": _Function([c_void_p], "cuStreamSynchronize", "hipStreamSynchronize"),
    "destroy_stream": _Function([c_void_p], "cuStreamDestroy_v2", "hipStreamDestroy"),
    "new_event": _Function([c_void_p, c_uint], "cuEventCreate", "hipEventCreateWithFlags"),
    "record": _Function([c_void_p, c_void_p], "cuEventRecord", "hipEventRecord"),
    "wait_for_event": _Function([c_void_p, c_void_p, c_uint], "cuStreamWaitEvent", "hipStreamWaitEvent"),
    "destroy_event": _Function([c_void_p], "cuEventDestroy_v2", "hipEventDestroy"),
    "query_event": _Function([c_void_p], "cuEventQuery", "hipEventQuery"),
    "finish_event": _Function([c_void_p], "cuEventSynchronize", "hipEventSynchronize"),
    "capture_status": _Function([c_void_p, c_void_p], "cuStreamIsCapturing", "hipStreamIsCapturing"),
    "swap_capture_mode": _Function(
        [c_void_p], "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"
    ),
}
# These are values of the drivers' enums: attributes of a device and of a function, a status, and a capture mode.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
_NOT_READY = 600
_RELAXED_CAPTURE = 2
# Both vendors have these handles for the default streams, beside 0.
LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
# This is more than the size of any release's hipDeviceProp_t.
_PROPERTIES_BYTES = 16384
_opening = threading.Lock()


class Driver(abc.ABC):
    """A vendor's driver, for one GPU. Its ordinal counts among those that `*_VISIBLE_DEVICES` leaves visible."""

    VENDOR: ClassVar[str]
    DLPACK_DEVICE: ClassVar[int]
    EVENT_WITHOUT_TIMING = 2

    def __init__(self, ordinal: int, library: ctypes.CDLL, names: dict[str, str]) -> None:
        self.ordinal = ordinal
        self._library = library
        self._functions = {}
        for role, name in names.items():
            self._functions[role] = self._function(name)
            self._functions[role].argtypes = _FUNCTIONS[role].parameters
        self.call("init", 0)

    def __str__(self) -> str:
        return f"{self.VENDOR} GPU {self.ordinal}"

    def call(self, role: str, *arguments: Any) -> None:
        """Call the function that has this role, and raise RunError if it fails."""
        self._check(self._functions[role](*arguments), self._functions[role].__name__)

    def call_by_name(self, names: Sequence[str], *arguments: Any) -> None:
        """Call a function that has no role, by its names in CUDA and in HIP. The arguments are ctypes values."""
        self._invoke(names[1 if isinstance(self, _Hip) else 0], *arguments)

    def release(self, role: str, handle: Any) -> None:
        """Free a handle, and ignore a failure. After a fault every call fails, and only the first error matters."""
        with contextlib.suppress(RunError), self.current():
            self.call(role, handle)

    def download(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copy from the device to the host, and wait for the copy."""
        self.call("download", destination, source, size, stream)
        self.call("finish_stream", stream)

    def is_event_complete(self, event: c_void_p) -> bool:
        """Return whether the work before an event is done, without waiting. A failed query counts as not done."""
        if (status := self._functions["query_event"](event)) not in (0, _NOT_READY):
            self._forget_error()
        return not status

    def is_capturing(self, stream: int) -> bool:
        """Return whether work on this stream goes into a graph instead of running."""
        self.call("capture_status", stream, byref(status := c_int()))
        return bool(status.value)

    @contextlib.contextmanager
    def relaxed_capture_mode(self) -> Iterator[None]:
        """Put this thread in relaxed stream capture mode, so that calls such as allocations break no open capture."""
        self.call("swap_capture_mode", byref(mode := c_int(_RELAXED_CAPTURE)))
        try:
            yield
        finally:
            self._functions["swap_capture_mode"](byref(mode))

    @abc.abstractmethod
    def current_ordinal(self) -> int:
        """Return the number of the device that is current in this thread, or else 0."""

    @abc.abstractmethod
    def dlpack_stream(self, stream: int) -> int:
        """Return the number that `__dlpack__` takes for this stream."""

    @abc.abstractmethod
    def check_fits(self, target: str) -> None:
        """Raise RunError for a target whose image should not even be offered to the driver."""

    @abc.abstractmethod
    def allow_dynamic_shared_memory(self, function: c_void_p, size: int) -> None:
        """Let launches of a device function ask for this many bytes. The device must be current."""

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make the device current in this thread, and afterwards restore the caller's own."""

    @abc.abstractmethod
    def architecture(self) -> str:
        """Return the name of the target that is made for this device."""

    def _function(self, name: str) -> Any:
        try:
            return self._library[name]
        except AttributeError:
            raise RunError(f"the {self.VENDOR} driver has no {name}: it is too old, or damaged") from None

    def _invoke(self, name: str, *arguments: Any) -> None:
        self._check(self._function(name)(*arguments), name)

    def _check(self, status: int, function: str) -> None:
        if status:
            self._forget_error()
            raise RunError(f"{function} failed on {self}: {self._describe(status)} ({status})")

    @abc.abstractmethod
    def _forget_error(self) -> None:
        """Keep a failure of ours from being reported again to the next library that asks the driver for errors."""

    @abc.abstractmethod
    def _describe(self, status: int) -> str: ...


class _Cuda(Driver):
    VENDOR, DLPACK_DEVICE = "NVIDIA", dlpack.CUDA

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, cuda_library(), {role: each.cuda_name for role, each in _FUNCTIONS.items()})
        self._device = c_int()
        self._invoke("cuDeviceGet", byref(self._device), ordinal)
        self._push, self._pop = map(self._function, ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"))

    @functools.cached_property
    def _context(self) -> c_void_p:
        """The primary context, which PyTorch, JAX and CuPy work in. It takes device memory, so it is made late."""
        self._invoke("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), self._device)
        return context

    def current_ordinal(self) -> int:
        context, device = c_void_p(), c_int()
        self._invoke("cuCtxGetCurrent", byref(context))
        if context:
            self._invoke("cuCtxGetDevice", byref(device))
        return device.value

    def dlpack_stream(self, stream: int) -> int:
        return stream or LEGACY_STREAM

    def check_fits(self, target: str) -> None:
        """Accept any target. CUDA's driver judges which images fit, and a refusal leaves nothing behind."""

    def allow_dynamic_shared_memory(self, function: c_void_p, size: int) -> None:
        # Without this, a block may have only 48 KiB of static and dynamic shared memory together.
        self._invoke("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, size)

    def _forget_error(self) -> None:
        """Do nothing, since CUDA's driver API keeps no last error."""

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
    VENDOR, DLPACK_DEVICE = "AMD", dlpack.ROCM

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, hip_library(), {role: each.hip_name for role, each in _FUNCTIONS.items()})
        self._get, self._set = map(self._function, ("hipGetDevice", "hipSetDevice"))

    def current_ordinal(self) -> int:
        self._check(self._get(byref(device := c_int())), "hipGetDevice")
        return device.value

    def dlpack_stream(self, stream: int) -> int:
        # DLPack forbids these two numbers on ROCm. Both streams wait for stream 0.
        return 0 if stream in (LEGACY_STREAM, _PER_THREAD_STREAM) else stream

    def check_fits(self, target: str) -> None:
        # An hsaco runs on one architecture. A failed load would overwrite an error that the caller has yet to read.
        if (architecture := self.architecture()) != target:
            raise RunError(f"{self} is a {architecture}")

    def allow_dynamic_shared_memory(self, function: c_void_p, size: int) -> None:
        """Do nothing, since a launch on AMD's GPUs may use all of the shared memory without asking first."""

    def _forget_error(self) -> None:
        # From ROCm 7 on, a thread's last error stays set until it is read.
        self._function("hipGetLastError")()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before = self.current_ordinal()
        self._check(self._set(self.ordinal), "hipSetDevice")
        try:
            yield
        finally:
            self._set(before)

    def architecture(self) -> str:
        # The field `gcnArchName` moves between releases, but it is always the last text that names a processor.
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


_BY_KIND: dict[str, type[_Cuda | _Hip]] = {"cubin": _Cuda, "ptx": _Cuda, "hsaco": _Hip}


def driver_type(kind: str) -> type[Driver] | None:
    """Return the class of driver that runs this kind of target, or None if it is not for a GPU."""
    return _BY_KIND.get(kind)


def driver_for(kind: str, ordinal: int | None = None) -> Driver:
    """Return the driver for this kind of target on one GPU. Without an ordinal, that is the thread's current GPU."""
    if ordinal is None:
        ordinal = driver_for(kind, 0).current_ordinal()
    with _opening:
        return _driver(_BY_KIND[kind], ordinal)


@functools.cache
def _driver(type_: type[_Cuda | _Hip], ordinal: int) -> Driver:
    return type_(ordinal)
