"""NumPy's dtypes for the type names in a kernel's signature, and the addresses of NumPy's arrays."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def dtype_named(name: str) -> np.dtype[Any]:
    """Return the dtype of this name. bfloat16, the 8-bit floats and the narrower integers come from ml_dtypes."""
    if not name.startswith(("bfloat", "float8", "int2", "int4", "uint2", "uint4")):
        return np.dtype(name)
    # Importing this takes several times as long as importing NumPy, and most programs have none of its types.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
