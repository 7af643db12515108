"""`Tensor`, which says where a weight's bytes can be read, and reads them a piece at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.errors import UsageError
from workers.spec.weights import SuppliedTensor

# This is a multiple of every element's size, so that no piece ends inside an element.
PIECE_BYTES = 2**20
_AS_BOOLEAN = bytes([0, *[1] * 255])

# This yields `size` bytes from an offset, in pieces of `PIECE_BYTES`. It yields fewer if the data ends first.
RangeReader = Callable[[int, int], Iterator[bytes]]


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. It is a `WeightBytes`."""

    # Messages call it this, as in "the tensor 'w' in model.npz".
    label: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    # This yields its row-major, little-endian bytes, from the start at each call.
    read: Callable[[], Iterator[bytes]]
    # This is what `SuppliedTensor.file` says.
    file: str = ""

    def pieces(self) -> Iterator[bytes]:
        received = 0
        try:
            for piece in self.read():
                received += len(piece)
                # Compiled code takes a boolean for 0 or 1, and other programs take any other byte for true.
                yield piece.translate(_AS_BOOLEAN) if self.dtype == "bool" else piece
        except OSError as error:
            raise UsageError(f"cannot read {self.label}: {error.strerror or error}") from None
        if received != self.size:
            raise UsageError(f"{self.label} is cut short: it has {received:,} of its {self.size:,} bytes")

    def row(self) -> SuppliedTensor:
        """Read the tensor, and return its row in a source's table."""
        hasher = hashlib.sha256()
        for piece in self.pieces():
            hasher.update(piece)
        return SuppliedTensor(hasher.hexdigest(), self.size, self.dtype, self.shape, self.file)


def tensor_label(name: str, holder: object) -> str:
    return f"the tensor {name[:200]!r} in {holder}"


def file_reader(path: Path) -> RangeReader:
    absolute = path.absolute()

    def read(offset: int, size: int) -> Iterator[bytes]:
        with absolute.open("rb") as file:
            yield from read_range(file.fileno(), offset, size)

    return read


def read_range(descriptor: int, offset: int, size: int) -> Iterator[bytes]:
    end = offset + size
    while offset < end and (piece := os.pread(descriptor, min(PIECE_BYTES, end - offset), offset)):
        offset += len(piece)
        yield piece


def memory_reader(data: bytes | memoryview) -> RangeReader:
    def read(offset: int, size: int) -> Iterator[bytes]:
        end = min(offset + size, len(data))
        return (bytes(data[at : min(at + PIECE_BYTES, end)]) for at in range(offset, end, PIECE_BYTES))

    return read
