"""Reads and makes DLPack capsules, through which array libraries share their tensors.

NumPy's own functions for this take neither a GPU's memory nor the types of ml_dtypes. So a tensor is described here by
a NumPy array that points at its memory, wherever that is.
"""

import ctypes
import functools
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm.runtime.dtypes import Array, address_of, dtype_named

# These are DLPack's device types.
CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
_VERSION = (1, 1)
_READ_ONLY, _IS_COPY = 1, 2
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
# DLPack names a dtype by a type code and a number of bits.
_CODES = {
    name: code
    for code, names in {
        0: "int8 int16 int32 int64",
        1: "uint8 uint16 uint32 uint64",
        2: "float16 float32 float64",
        4: "bfloat16",
        5: "complex64 complex128",
        6: "bool",
        **{code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)},
    }.items()
    for name in names.split()
}
_NO_ELEMENTS = np.empty(0)

_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(Structure):
    """DLPack's DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class _Memory:
    """The base of an array that NumPy makes from an address. The array keeps it alive, and so `owner` too."""

    __array_interface__: dict[str, Any]
    owner: object


@functools.cache
def _dtype_of(code: int, bits: int) -> np.dtype[Any] | None:
    dtypes = (dtype_named(name) for name, its_code in _CODES.items() if its_code == code)
    return next((each for each in dtypes if 8 * each.itemsize == bits), None)


@functools.cache
def _code_of(dtype: np.dtype[Any]) -> int | None:
    return _CODES.get(dtype.name) if dtype.isnative else None


def array_at(
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    owner: object,
    strides: tuple[int, ...] | None = None,
    *,
    is_writable: bool = True,
) -> Array:
    """Return an array over this memory, which keeps `owner` alive. A GPU's memory must never be read through it."""
    # An empty tensor may have no address, which NumPy does not accept.
    if not address:
        address, owner = address_of(_NO_ELEMENTS), None
    layout = {"version": 3, "typestr": f"|V{dtype.itemsize}", "shape": shape, "strides": strides}
    return np.asarray(_Memory(layout | {"data": (address, not is_writable)}, owner)).view(dtype)


def borrow(given: Any, stream: int | None) -> Array:
    """Return an array over another library's tensor, which is ready for work on that stream.

    The array holds the capsule without consuming it, so the capsule releases the tensor when the array is dropped.
    """
    # PyTorch negates some views lazily, and would export their memory with the wrong sign.
    if hasattr(given, "resolve_neg") and given.is_neg():
        raise BufferError("it is a negated view: call its `resolve_neg` first")
    try:
        capsule = given.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:
        # A library from before DLPack 1 does not know `max_version`.
        capsule = given.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    if (dtype := _dtype_of(tensor.code, tensor.bits)) is None or tensor.lanes != 1:
        raise BufferError(f"DLPack's type {tensor.code} of {tensor.lanes} x {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    has_elements = all(shape)
    if not tensor.data and has_elements:
        raise BufferError("it has no memory")
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    # JAX does not say that its arrays are immutable.
    is_writable = not flags & (_READ_ONLY | _IS_COPY) and not is_of_jax(given)
    address = tensor.data and tensor.data + tensor.byte_offset
    return array_at(address, dtype, shape, capsule, strides, is_writable=is_writable)


def is_of_jax(given: object) -> bool:
    return type(given).__module__.partition(".")[0] in ("jax", "jaxlib")


def capsule_of(array: Array, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """Return a capsule for the array, which says that it is on this device.

    NumPy makes the capsule, so that its deleter is native code. Only the device and the type are corrected here.
    """
    if (code := _code_of(array.dtype)) is None:
        raise BufferError(f"DLPack has no type for {array.dtype.name} with a byte for each element")
    # NumPy exports none of the types of ml_dtypes, so those go in as unsigned integers of the same width.
    plain = array.view(f"u{array.itemsize}") if array.dtype.kind == "V" or array.dtype.name[:6] == "float8" else array
    takes_version = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = plain.__dlpack__(max_version=max_version) if takes_version else plain.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = code
    # An empty array's address is the host's, and DLPack asks for none.
    if not array.size and device[0] != CPU:
        tensor.data = None
    return capsule


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """Return the capsule's tensor and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_in(capsule, name))
        if managed.major == _VERSION[0]:
            return managed.tensor, managed.flags
    raise BufferError("its capsule was used before, or is not of DLPack 0 or 1")


@dataclass(frozen=True)
class HostTensor:
    """Exports a NumPy array through DLPack, even if it has one of the types of ml_dtypes."""

    array: Array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, copy: bool | None = None, **_: Any) -> Any:
        return capsule_of(self.array.copy() if copy else self.array, (CPU, 0), max_version)
