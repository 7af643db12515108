"""A weight's bytes in this process: mapped from its file, and copied once to each GPU that runs its program."""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import BinaryIO

import numpy as np

from farm.errors import ArtifactError, RunError
from farm.runtime.devices.dlpack import array_at
from farm.runtime.devices.drivers import Driver
from farm.runtime.devices.lifetimes import Allocation, lifetimes_of
from farm.runtime.dtypes import Array, address_of

# A smaller weight is read into memory, since Linux allows a process only some 65,000 mappings.
_MIN_MAPPED_BYTES = 2**16
_PIECE_BYTES = 2**24
_CACHE_LINE = 64
_NON_BLOCKING_STREAM = 1
# Loading is mostly hashing, which threads can do side by side.
_LOADING_THREADS = 8
_uploading = threading.Lock()

# Before Python 3.13, its `mmap` keeps a descriptor for each mapping, and a model can have more weights than a process
# may have descriptors.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64], c_void_p
_libc.munmap.argtypes, _libc.madvise.argtypes = [c_void_p, c_size_t], [c_void_p, c_size_t, c_int]
_MAP_FAILED = c_void_p(-1).value


class _Mapping:
    """A read-only mapping of a file. It outlives the file's descriptor and its name."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == _MAP_FAILED:
            raise ArtifactError(f"cannot map a weight of {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        # Another thread may still be in a call when the interpreter exits.
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False


class LoadedWeight:
    """One blob. A program's variants share it, and its copies on GPUs are freed some time after it is dropped."""

    def __init__(self, file: BinaryIO, digest: str) -> None:
        """Take the bytes of a file that the caller has checked against `digest`. The file may be closed afterwards."""
        self.digest = digest
        self.size = os.fstat(file.fileno()).st_size
        self.contents: Array
        if self.size >= _MIN_MAPPED_BYTES:
            mapping = _Mapping(file, self.size)
            self.contents = array_at(mapping.address, np.dtype(np.uint8), (self.size,), mapping, is_writable=False)
        else:
            padded = np.zeros(self.size + _CACHE_LINE, np.uint8)
            self.contents = padded[-address_of(padded) % _CACHE_LINE :][: self.size]
            file.seek(0)
            self.contents[:] = np.frombuffer(file.read(self.size), np.uint8)
        self.address = address_of(self.contents)
        self.on_gpus: dict[Driver, Allocation] = {}

    def pieces(self) -> Iterator[Array]:
        """Yield the bytes piece by piece. Each piece's pages then leave this process's resident set."""
        for start in range(0, self.size, _PIECE_BYTES):
            yield (piece := self.contents[start : start + _PIECE_BYTES])
            if self.size >= _MIN_MAPPED_BYTES:
                _libc.madvise(address_of(piece), piece.nbytes, mmap.MADV_DONTNEED)


class WeightLoader:
    """Loads each blob once, however many names or targets have it."""

    def __init__(self, open_checked: Callable[[str], BinaryIO]) -> None:
        """`open_checked` opens the file that has a digest, or raises ArtifactError if it is missing or damaged."""
        self._open_checked = open_checked
        self._loaded: dict[str, LoadedWeight] = {}

    def load(self, digests: Mapping[str, str]) -> dict[str, LoadedWeight]:
        """Return the weights that have these digests, under the same names."""
        if names := {digest: name for name, digest in digests.items() if digest not in self._loaded}:
            with ThreadPoolExecutor(min(_LOADING_THREADS, os.cpu_count() or 1), "kernel-farm-weights") as threads:
                self._loaded.update(zip(names, threads.map(self._load, names, names.values()), strict=True))
        return {name: self._loaded[digest] for name, digest in digests.items()}

    def _load(self, digest: str, name: str) -> LoadedWeight:
        try:
            with self._open_checked(digest) as file:
                return LoadedWeight(file, digest)
        except ArtifactError as error:
            raise ArtifactError(f"cannot load the weight {name!r}: {error}") from None


def addresses_on(driver: Driver, weights: Sequence[LoadedWeight]) -> list[int]:
    """Return the weights' addresses on a GPU, after copying there those that it lacks: all of them, or on failure none.

    This may be called while a stream is being captured. The copies have finished on return, so any stream may use them.
    """
    if any(driver not in weight.on_gpus for weight in weights):
        with _uploading, driver.current(), driver.relaxed_capture_mode():
            lacking = [weight for weight in dict.fromkeys(weights) if driver not in weight.on_gpus]
            for weight, address in zip(lacking, _upload(driver, lacking), strict=True):
                weight.on_gpus[driver] = Allocation(driver, address)
    return [weight.on_gpus[driver].address for weight in weights]


def _upload(driver: Driver, weights: Sequence[LoadedWeight]) -> list[int]:
    # Work on the default stream would wait for the caller's streams, and would break a capture on one of them.
    stream, addresses = c_void_p(), list[int]()
    driver.call_by_name(("cuStreamCreate", "hipStreamCreateWithFlags"), byref(stream), c_uint(_NON_BLOCKING_STREAM))
    try:
        for weight in weights:
            addresses.append(destination := _allocate(driver, weight.size))
            for piece in weight.pieces():
                driver.call("upload", destination, address_of(piece), piece.nbytes, stream)
                driver.call("finish_stream", stream)
                destination += piece.nbytes
    except BaseException as error:
        for address in addresses:
            driver.release("free", address)
        if isinstance(error, RunError):
            total = sum(weight.size for weight in weights)
            raise RunError(f"cannot load {total:,} bytes of weights: {error}") from None
        raise
    finally:
        driver.release("destroy_stream", stream)
    return addresses


def _allocate(driver: Driver, size: int) -> int:
    address = c_void_p()
    try:
        driver.call("allocate", byref(address), max(size, 1))
    except RunError:
        # The weights of a dropped program may be in the way. Freeing waits for the device, so it is the last resort.
        lifetimes_of(driver).reclaim()
        driver.call("allocate", byref(address), max(size, 1))
    assert address.value
    return address.value
