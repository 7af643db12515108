"""Turns the arguments of a device function's launch into the bytes of its parameters, which metadata.json lists."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from farm.errors import ArgumentError
from farm.runtime.dtypes import dtype_named

Parameter = Mapping[str, Any]
_ADDRESS_BYTES = 8


def takes_tensor(parameter: Parameter, given: Any) -> bool:
    """Return whether the argument is a tensor that is passed by its address."""
    # Without its type, a pointer looks like any other 64-bit integer.
    may_point = parameter["is_pointer"] or (not parameter["type"] and parameter["dtype"] == "uint64")
    return bool(may_point) and hasattr(given, "__dlpack__")


def check_pointee(label: str, parameter: Parameter, dtype: np.dtype[Any]) -> None:
    """Raise unless a tensor has the type that the parameter points to. A pointer to bytes takes any tensor."""
    wanted = parameter["dtype"] if parameter["is_pointer"] else None
    if (
        not dtype.isnative
        or dtype.hasobject
        or (wanted not in (None, "int8", "uint8") and dtype != dtype_named(wanted))
    ):
        raise ArgumentError(f"{label} has dtype {dtype}, but the kernel takes {wanted or 'plain data'}")


def check_assumptions(label: str, parameter: Parameter, given: Any, address: int | None = None, size: int = 0) -> None:
    """Raise if an argument is not of the kind that Triton has specialized the code for. A tensor has an `address`."""
    if (value := parameter.get("value")) and value != repr(given.item() if isinstance(given, np.generic) else given):
        raise ArgumentError(f"{label} is {given!r:.80}, and the kernel was built for {value} alone")
    number, multiple = given if address is None else address, parameter.get("multiple_of", 1)
    if isinstance(number, numbers.Integral) and int(number) % multiple:
        what = f"is {given}" if address is None else f"is at {address:#x}"
        raise ArgumentError(f"{label} {what}, and the kernel was built for a multiple of {multiple}")
    if size > (parameter.get("max_bytes") or size):
        raise ArgumentError(f"{label} has 2 GiB or more, and the kernel was built for less: mark it `:large`")


def address_bytes(address: int) -> bytes:
    return address.to_bytes(_ADDRESS_BYTES, "little")


def value_bytes(label: str, parameter: Parameter, given: Any) -> bytes:
    """Convert a number, a raw address, or the bytes of a struct."""
    size, is_integer = parameter["size"], isinstance(given, numbers.Integral | np.bool_)
    if parameter["is_pointer"]:
        if given is None or (is_integer and 0 <= given < 2**64):
            return address_bytes(int(given or 0))
        raise ArgumentError(f"{label} is a {type(given).__name__}, but the kernel takes an array, an address or None")
    if not parameter["dtype"]:
        return _struct_bytes(label, given, size)
    dtype = dtype_named(parameter["dtype"])
    if dtype.kind in "biu":
        if given is None and not parameter["type"] and size == _ADDRESS_BYTES:
            return address_bytes(0)
        half = 2 ** (8 * size - 1)
        low, high = {"b": (0, 2), "i": (-half, half), "u": (0, 2 * half)}[dtype.kind]
        # Without its type, an integer may be signed or not.
        if is_integer and (low <= int(given) < high if parameter["type"] else -half <= int(given) < 2 * half):
            return int(given).to_bytes(size, "little", signed=int(given) < 0)
    elif isinstance(given, numbers.Real) or (isinstance(given, np.generic) and given.dtype == dtype):
        return np.asarray(given).astype(dtype).tobytes()
    raise ArgumentError(f"{label} is {given!r:.80}, which is not a value of {parameter['type'] or dtype}")


def _struct_bytes(label: str, given: Any, size: int) -> bytes:
    try:
        data = given.tobytes() if isinstance(given, np.generic | np.ndarray) else bytes(memoryview(given))
    except TypeError:
        data = None
    if data is None or len(data) != size:
        found = f"is a {type(given).__name__}" if data is None else f"has {len(data)} bytes"
        raise ArgumentError(f"{label} {found}, but the kernel takes {size} bytes: give a NumPy record, or bytes")
    return data
