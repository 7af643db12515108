"""Lists the tensors of an .npz file, which is a zip file of .npy files. Nothing is ever unpickled.

`numpy.load` gives only whole arrays, and cannot read back the float8_e5m2 that it saves, so headers are read here.
"""

import ast
import contextlib
import functools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from farm.errors import UsageError
from farm.weights.arrays import array_pieces
from farm.weights.tensors import PIECE_BYTES, Tensor, tensor_label
from workers.spec.weights import ANY_FLOAT8, ELEMENT_BYTES

# NumPy saves the types of ml_dtypes under these codes, of which the last does not say which 8-bit float it is.
_ML_DTYPES = {"V2": "bfloat16", "f1": "float8_e5m2", "V1": ANY_FLOAT8}
_MAX_HEADER_BYTES = 10_000
# A Fortran-ordered array is read once for each block of its rows of about this size.
_BLOCK_BYTES = 2**27


@dataclass(frozen=True)
class _Header:
    dtype: str
    shape: tuple[int, ...]
    element_bytes: int
    is_big_endian: bool
    is_fortran: bool


def npz_tensors_in(path: Path) -> dict[str, Tensor]:
    with _errors(str(path)):
        # It stays open for as long as any of its tensors is kept.
        archive = zipfile.ZipFile(path)
    tensors = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            label = tensor_label(name := member.filename.removesuffix(".npy"), path)
            with _errors(label), archive.open(member) as file:
                header = _read_header(file)
            size = math.prod(header.shape) * header.element_bytes
            read = functools.partial(_pieces, archive, member, label)
            tensors[name] = Tensor(label, header.dtype, header.shape, size, read, path.name)
    return tensors


@contextlib.contextmanager
def _errors(label: str) -> Iterator[None]:
    try:
        yield
    # zipfile raises a RuntimeError for a member that is encrypted, or compressed in a way that it does not know.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise UsageError(f"{label} is cut short or damaged: {error}") from None


def _read_header(file: IO[bytes]) -> _Header:
    """Read a .npy file up to its data."""
    major, _ = npy.read_magic(file)
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    match ast.literal_eval(file.read(min(length, _MAX_HEADER_BYTES)).decode("latin-1")):
        case {"descr": code, "fortran_order": bool(is_fortran), "shape": [*shape]} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            if not (number := re.fullmatch(r"([<>|=])([biufcV]\d+)", str(code))):
                # Objects, strings and records are an error only if the source uses them, and are never read.
                return _Header("object" if code == "|O" else str(code)[:80], tuple(shape), 0, False, False)
            dtype = _ML_DTYPES.get(number[2]) or np.dtype(code).name
            return _Header(dtype, tuple(shape), ELEMENT_BYTES.get(dtype, 0), number[1] == ">", is_fortran)
    raise ValueError("its header is not that of a .npy file")


def _pieces(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> Iterator[bytes]:
    with _errors(label), archive.open(member) as file:
        header = _read_header(file)
        is_transposed = header.is_fortran and all(header.shape) and sum(size > 1 for size in header.shape) > 1
        # The two parts of a complex number are swapped separately.
        word = f"u{header.element_bytes // (2 if header.dtype.startswith('complex') else 1)}"
        for piece in _row_major(file, header) if is_transposed else iter(lambda: file.read(PIECE_BYTES), b""):
            yield np.frombuffer(piece, word).byteswap().tobytes() if header.is_big_endian else piece


def _row_major(file: IO[bytes], header: _Header) -> Iterator[bytes]:
    """Transpose a Fortran-ordered array, which the file holds as columns of one element from each row."""
    rows, *others = (size for size in header.shape if size > 1)
    columns, element, start = math.prod(others), np.dtype(f"V{header.element_bytes}"), file.tell()
    rows_at_once = max(_BLOCK_BYTES // (columns * element.itemsize), 1)
    columns_at_once = max(PIECE_BYTES // (rows * element.itemsize), 1)
    for first_row in range(0, rows, rows_at_once):
        block = np.empty((columns, min(rows_at_once, rows - first_row)), element)
        file.seek(start)
        for first_column in range(0, columns, columns_at_once):
            part = block[first_column : first_column + columns_at_once]
            whole_columns = np.frombuffer(file.read(len(part) * rows * element.itemsize), element)
            part[:] = whole_columns.reshape(len(part), rows)[:, first_row : first_row + rows_at_once]
        yield from array_pieces(block.reshape(*reversed(others), -1).T)
