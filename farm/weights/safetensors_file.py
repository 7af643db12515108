"""Lists the tensors of a .safetensors file: eight bytes of length, a JSON header of that length, and then the data.

The `safetensors` package gives only whole tensors, which may be gigabytes each, so the header is read here.
"""

import functools
import json
import math
from pathlib import Path
from typing import Any

from farm.errors import UsageError
from farm.weights.tensors import Tensor, file_reader, tensor_label
from workers.spec.weights import ELEMENT_BYTES

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
}
_LENGTH_BYTES = 8
# This is the format's own limit.
_MAX_HEADER_BYTES = 100_000_000


def safetensors_in(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES or not (header := file.read(length)).startswith(b"{"):
            raise UsageError(f"{path} is not a .safetensors or .npz file")
    if len(header) < length:
        raise UsageError(f"{path} is cut short, inside its header")
    try:
        rows = json.loads(header)
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is damaged: its header is not JSON") from None
    start = _LENGTH_BYTES + length
    return {name: _tensor(path, name, row, start) for name, row in rows.items() if name != "__metadata__"}


def _tensor(path: Path, name: str, row: Any, data_start: int) -> Tensor:
    label = tensor_label(name, path)
    match row:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if (
            all(type(number) is int and number >= 0 for number in (*shape, begin, end)) and begin <= end
        ):
            # A type that kernels lack keeps its own name, and is an error only if the source uses the tensor.
            dtype, size = _DTYPES.get(code, code), end - begin
            if code in _DTYPES and size != math.prod(shape) * ELEMENT_BYTES[dtype]:
                raise UsageError(f"{label} is damaged: it is {dtype}{shape}, and has {size:,} bytes")
            read = functools.partial(file_reader(path), data_start + begin, size)
            return Tensor(label, dtype, tuple(shape), size, read, path.name)
    raise UsageError(f"{label} is damaged: it needs a dtype, a shape and two data_offsets")
