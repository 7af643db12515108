"""How one built candidate is run. Only the child process imports this, since a candidate may crash or hang."""

import contextlib
import ctypes
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from farm.errors import FarmError
from farm.measuring.stopwatch import stopwatch_for
from farm.runtime.devices.gpu import VENDORS
from farm.runtime.dtypes import Array
from farm.runtime.executable import load_library
from farm.runtime.program import Program
from farm.tuning.inputs import Inputs, argument_sets
from workers.spec.tuning import TIMERS

# A sample repeats a short call for this long, so that the clock and Python count for little.
_SAMPLE_SECONDS = 0.0005
# A longer call than this is not worth warming the caches for.
_MAX_WARMED_SECONDS = 0.02


class Run(Protocol):
    """Runs a shard's builds, all on the same arguments. Each is what `farm.load` gives, and has been prepared."""

    # These are the default's results.
    expected: Sequence[Array]

    def __init__(self, default: Program, inputs: Inputs) -> None:
        """Choose the arguments, and call the default. Raise a `FarmError` if it cannot be called."""

    def results(self, program: Program) -> Sequence[Array]:
        """Call a program once, and return its results on the host."""

    def sample(self, program: Program) -> list[float]:
        """Return the seconds of one call, followed by those of each `Tunable` if they can be told apart."""


class ProgramRun:
    """Calls a program through its host code. On a CPU, that code's own timers give the time of each kernel."""

    def __init__(self, default: Program, inputs: Inputs) -> None:
        self._default, best = default, -1.0
        # Results that are all NaN would agree with any candidate's, so the arguments with the fewest of those are kept.
        for arguments in argument_sets(inputs, default.metadata):
            results = _call(default, arguments)
            if (share := finite_share(results)) > best:
                self._arguments, self.expected, best = arguments, results, share
            if share == 1:
                break
        self._other_arguments = [np.roll(each, 1) if each.ndim else each for each in self._arguments]
        # A timed call may overwrite its donated arguments, as a real one would, so it gets copies of those.
        declared = zip(self._arguments, default.metadata["signature"]["arguments"], strict=True)
        self._timed_arguments = [each.copy() if "donated_to" in tensor else each for each, tensor in declared]
        started = time.perf_counter()
        _call(default, self._arguments)
        self._call_seconds = time.perf_counter() - started

    def results(self, program: Program) -> Sequence[Array]:
        # Buffers are reused. Had they last held the right values, a kernel that stored nothing would seem right.
        with contextlib.suppress(FarmError):
            _call(self._default, self._other_arguments)
        return _call(program, self._arguments)

    def sample(self, program: Program) -> list[float]:
        # Only a program that needs nothing from the host between its launches can be captured in a graph.
        if program.metadata["kind"] in VENDORS and program.metadata["workspace_bytes"] is not None:
            return [stopwatch_for(program).kernel(program, self._arguments, self.expected)]
        timers, calls = _timers(program), max(round(_SAMPLE_SECONDS / self._call_seconds), 1)
        if self._call_seconds < _MAX_WARMED_SECONDS:
            program.call_flat(*self._timed_arguments, donate=True)
        timers[:], started = 0, time.perf_counter()
        for _ in range(calls):
            program.call_flat(*self._timed_arguments, donate=True)
        return [(time.perf_counter() - started) / calls, *(timers / 1e9 / calls).tolist()]


def finite_share(results: Sequence[Array]) -> float:
    """Return the least share of finite elements in any of these results."""
    return min((float(np.isfinite(each).mean()) for each in results if each.size), default=1)


def _call(program: Program, arguments: Sequence[Array]) -> list[Array]:
    results = program.call_flat(*arguments)
    return [np.array(each) for each in (results if isinstance(results, tuple) else [results])]


def _timers(program: Program) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Return a view of the host code's timers, which is empty if it has none."""
    if program.metadata["kind"] in VENDORS or not (count := len(program.metadata.get("candidates", ()))):
        return np.zeros(0, np.int64)
    if program.key not in _TIMERS_BY_KEY:
        find = ctypes.CDLL("a candidate", handle=load_library(program.device_binary))[TIMERS]
        find.restype = ctypes.POINTER(ctypes.c_int64)
        _TIMERS_BY_KEY[program.key] = np.ctypeslib.as_array(find(), (count,))
    return _TIMERS_BY_KEY[program.key]


# Finding a library again takes hashing it. A library is never unloaded, so these stay valid.
_TIMERS_BY_KEY: dict[str, np.ndarray[Any, np.dtype[np.int64]]] = {}
