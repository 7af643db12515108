"""NumPy's side of the kernels' types."""

from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
