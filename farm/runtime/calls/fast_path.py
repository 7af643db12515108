"""Repeats a small CPU call at little cost.

Host code that reads no element takes the same path whenever its arguments have the same shapes. So after one call on
the general path, the results' shapes are known and their memory can be allocated beforehand. The native callbacks in
the kernel's own library can then serve the call, with no Python in between.

Every line of a `run` method counts here: the whole call takes a few microseconds.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import addressof
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import empty, ndarray

from farm.runtime import abi
from farm.runtime.dtypes import Array, address_of

_MAX_REMEMBERED_CALLS = 256
# Up to this size, copying an array costs less than asking NumPy for its address.
_MAX_COPIED_BYTES = 4096
_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_TENSOR_WORDS = ctypes.sizeof(abi.Tensor) // _WORD_BYTES

_view_of_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def native_callbacks(library: ctypes.CDLL, weight_table: Any) -> abi.Runtime | None:
    """Return a table of the library's own callbacks. A GPU's host code has none, and nor has an older CPU library."""
    # The library exports only the table's function pointers, which lie between its `context` and its `weights`.
    start, end = abi.Runtime.allocate.offset, abi.Runtime.weights.offset
    try:
        exported = (ctypes.c_char * (end - start)).in_dll(library, "farm_cpu_callbacks")
    except ValueError:
        return None
    table = abi.Runtime(abi.VERSION, ctypes.sizeof(abi.Runtime), weights=addressof(weight_table))
    ctypes.memmove(addressof(table) + start, exported, len(exported))
    return table


@dataclass(frozen=True)
class ArrayType:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class RepeatableCall:
    """What a call on the general path showed: with arguments of these types, the entry gives results of those."""

    entry: Callable[..., int]
    callbacks: abi.Runtime
    arguments: list[ArrayType]
    results: list[ArrayType]
    # This keeps alive the weights that `callbacks` points to, since a dropped variant's calls are still remembered.
    owner: object
    # These frames are idle. A call takes one for itself while it lasts, so that threads never share one.
    frames: list["_Frame"] = field(default_factory=list)

    def new_frame(self) -> "_Frame":
        is_small = all(each.nbytes <= _MAX_COPIED_BYTES for each in (*self.arguments, *self.results))
        return _CopyingFrame(self) if is_small else _Frame(self)


class _Frame:
    """The entry's parameters for one call at a time. Only the arrays' addresses change from call to call."""

    def __init__(self, call: RepeatableCall) -> None:
        self._result_types = [(number, each.shape, each.dtype) for number, each in enumerate(call.results)]
        arguments, results = (abi.Tensor * len(call.arguments))(), (abi.Tensor * len(call.results))()
        for tensor, type_ in zip(arguments, call.arguments, strict=True):
            tensor.rank = len(type_.shape)
            tensor.sizes[: tensor.rank] = type_.shape
        # The native `result` callback finds each result's address in its context.
        context = (ctypes.c_void_p * len(call.results))()
        runtime = abi.Runtime.from_buffer_copy(call.callbacks)
        runtime.context = addressof(context)
        # A CPU launches nothing, so the entry gets no geometries. It returns 0 for success.
        self._enter = functools.partial(call.entry, ctypes.byref(runtime), None, arguments, results)
        # A store through a memoryview is quicker than one through ctypes. A tensor's first word is its `data`.
        self._argument_words, self._result_addresses = _words_of(arguments), _words_of(context)

    def run(self, arrays: Sequence[Array]) -> Array | tuple[Array, ...] | None:
        """Return the result, or a tuple of several, or None if an argument is strided or the call fails."""
        # The buffer protocol is the quickest public way to an array's address. It refuses an array that is strided,
        # read-only or empty, or has one of the types of ml_dtypes. This is written out twice, to save a function call.
        words, at = self._argument_words, 0
        for array in arrays:
            try:
                words[at] = addressof(_view_of_buffer(array))
            except (TypeError, ValueError):
                if not array.flags.c_contiguous:
                    return None
                words[at] = address_of(array)
            at += _TENSOR_WORDS
        results, words = [], self._result_addresses
        for at, shape, dtype in self._result_types:
            results.append(result := empty(shape, dtype))
            try:
                words[at] = addressof(_view_of_buffer(result))
            except ValueError:
                words[at] = address_of(result)
        if self._enter():
            return None
        return result if len(results) == 1 else tuple(results)


class _CopyingFrame(_Frame):
    """A frame for tiny arrays. It points at arrays of its own, and copies the caller's into and out of those."""

    def __init__(self, call: RepeatableCall) -> None:
        super().__init__(call)
        self._arguments = [(number, empty(each.shape, each.dtype)) for number, each in enumerate(call.arguments)]
        self._results = [empty(each.shape, each.dtype) for each in call.results]
        for number, array in self._arguments:
            self._argument_words[number * _TENSOR_WORDS] = address_of(array)
        for number, array in enumerate(self._results):
            self._result_addresses[number] = address_of(array)

    def run(self, arrays: Sequence[Array]) -> Array | tuple[Array, ...] | None:
        for number, copy in self._arguments:
            copy[...] = arrays[number]
        if self._enter():
            return None
        results = self._results
        return results[0].copy() if len(results) == 1 else tuple([each.copy() for each in results])


def _words_of(memory: ctypes.Array[Any]) -> memoryview:
    return memoryview(memory).cast("B").cast("Q") if len(memory) else memoryview(b"")


class FastPath:
    """One program's repeatable calls, by the shapes and dtypes of their arguments."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], RepeatableCall] = {}

    def remember(self, arrays: Sequence[Array], call: RepeatableCall) -> None:
        """Note a call. When the table is full, all earlier calls are forgotten."""
        if len(self._known) >= _MAX_REMEMBERED_CALLS:
            self._known.clear()
        self._known.setdefault(tuple(part for array in arrays for part in (array.shape, array.dtype)), call)

    def run(self, arrays: Sequence[Any]) -> Array | tuple[Array, ...] | None:
        """Make the call, or return None if it is new or fails. The general path then makes it, and names any error."""
        key: tuple[object, ...] = ()
        for array in arrays:
            if type(array) is not ndarray:
                return None
            key += (array.shape, array.dtype)
        if (call := self._known.get(key)) is None:
            return None
        try:
            frame = call.frames.pop()
        except IndexError:
            frame = call.new_frame()
        results = frame.run(arrays)
        call.frames.append(frame)
        return results
