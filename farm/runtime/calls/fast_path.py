"""A CPU call on small arrays, made again at little cost.

A run that looks at no element takes the same path for the same shapes. So its results can be allocated beforehand, and
the library's own callbacks can serve it, with no Python in between.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import empty, ndarray

from farm.runtime import abi
from farm.runtime.dtypes import Array, address_of

_MAX_REPEATS = 256
_RUNTIME_WORDS = ctypes.sizeof(abi.Runtime) // 8
_TENSOR_WORDS = ctypes.sizeof(abi.Tensor) // 8
# The words of the table that come before its callbacks.
_HEADER_WORDS = 3

# In NumPy's binary interface, an array's address follows its object's header. Asking NumPy costs ten times as much.
_ADDRESSES = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_probe = empty(1)
_ADDRESSES_HOLD = _ADDRESSES[id(_probe) >> 3] == address_of(_probe)

# The entry with its arguments bound, and the memory that they point into.
_Frame = tuple[Callable[[], int], memoryview]


def native_callbacks(library: ctypes.CDLL) -> list[int]:
    """Those of support/cpu_callbacks.ll. None are in a GPU's host code, or in an older library."""
    try:
        return list((ctypes.c_size_t * (_RUNTIME_WORDS - _HEADER_WORDS)).in_dll(library, "farm_cpu_callbacks"))
    except ValueError:
        return []


@dataclass
class Repeat:
    entry: Any
    callbacks: list[int]
    arguments: list[tuple[int, ...]]
    results: list[tuple[tuple[int, ...], np.dtype[Any]]]
    # A call takes one for itself while it lasts.
    frames: list[_Frame] = field(default_factory=list)

    def new_frame(self) -> _Frame:
        """The results' addresses, which are the callbacks' context, then the arguments, the results and the table."""
        first_argument = len(self.results)
        first_result = first_argument + _TENSOR_WORDS * len(self.arguments)
        table = first_result + _TENSOR_WORDS * len(self.results)
        words = (ctypes.c_size_t * (table + _RUNTIME_WORDS))()
        words[table:] = [abi.VERSION, ctypes.sizeof(abi.Runtime), ctypes.addressof(words), *self.callbacks]
        for number, shape in enumerate(self.arguments):
            rank = first_argument + _TENSOR_WORDS * number + 1
            words[rank : rank + 1 + len(shape)] = [len(shape), *shape]
        runtime, arguments, results = (ctypes.byref(words, 8 * at) for at in (table, first_argument, first_result))
        return functools.partial(self.entry, runtime, None, arguments, results), memoryview(words).cast("B").cast("Q")


class Repeats:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Repeat] = {}

    def remember(self, arrays: Sequence[Array], repeat: Repeat) -> None:
        if _ADDRESSES_HOLD and all(array.flags.c_contiguous for array in arrays):
            if len(self._known) >= _MAX_REPEATS:
                self._known.clear()
            key = tuple(part for array in arrays for part in (array.shape, array.strides, array.dtype))
            self._known.setdefault(key, repeat)

    def run(self, arrays: Sequence[Any]) -> Any:
        """None for a call that is new, or that fails. The general path then makes it, and names any error."""
        key: tuple[Any, ...] = ()
        for array in arrays:
            if type(array) is not ndarray:
                return None
            key += (array.shape, array.strides, array.dtype)
        if (repeat := self._known.get(key)) is None:
            return None
        try:
            frame = repeat.frames.pop()
        except IndexError:
            frame = repeat.new_frame()
        enter, words = frame
        results, at = [], 0
        for shape, dtype in repeat.results:
            results.append(result := empty(shape, dtype))
            words[at] = _ADDRESSES[id(result) >> 3]
            at += 1
        for array in arrays:
            words[at] = _ADDRESSES[id(array) >> 3]
            at += _TENSOR_WORDS
        status = enter()
        repeat.frames.append(frame)
        if status:
            return None
        return result if len(results) == 1 else tuple(results)
