"""The child process that loads, checks and times built programs for `device_process.py`.

The first request names the default and its inputs. Each later one compares two programs.
"""

import contextlib
import functools
import json
import math
import os
import pkgutil
import random
import resource
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import FarmError, RunError
from farm.measuring.check import difference, tolerance_of
from farm.runtime.artifact_folder import read_descriptions
from farm.runtime.dtypes import Array
from farm.runtime.loading import load
from farm.runtime.program import Program
from farm.tuning.inputs import Inputs
from farm.tuning.measurements import Effort, Measurement
from farm.tuning.runs import Run, finite_share

_MAX_TURNS = 2000
# An interrupted sample is tried at most this often, and not again after this long, since a long one always will be.
_MAX_TRIES, _RETRY_SECONDS = 3, 0.03
# The machine is busy if other processes take more than this share of the cores that this one may use.
_BUSY_SHARE = 0.2
# If the parent has died, the child ends itself this long after the deadline.
_ORPHAN_SECONDS = 5


def main(descriptor: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    run: Run | None = None
    with socket.socket(fileno=int(descriptor)) as connection, np.errstate(all="ignore"):
        for request in map(json.loads, connection.makefile("rb")):
            signal.alarm(min(math.ceil(request["deadline"]) + _ORPHAN_SECONDS, 2**30))
            try:
                if run:
                    reply = _compare(run, request["base"], request["trial"], Effort(*request["effort"]))
                else:
                    run, reply = _open(request)
            except (FarmError, MemoryError, OSError) as error:
                reply = {"problem": f"fails: {error}"}
            signal.alarm(0)
            with contextlib.suppress(ConnectionError):
                connection.sendall(json.dumps(reply).encode() + b"\n")


# A program may hold gigabytes of packed weights, so only the base and the latest trial stay loaded.
@functools.lru_cache(maxsize=2)
def _loaded(folder: str) -> Program:
    (target,) = read_descriptions(Path(folder))
    (program := load(folder, target)).prepare()
    return program


def _open(request: dict[str, Any]) -> tuple[Run | None, dict[str, Any]]:
    started = time.perf_counter()
    try:
        default = _loaded(request["default"])
    except RunError as error:
        return None, {"no_device": str(error)}
    load_seconds = time.perf_counter() - started
    run: Run = pkgutil.resolve_name(request["runner"])(default, Inputs(**request["inputs"]))
    if problem := _difference(run.results(default), run.expected):
        return None, {"problem": f"gives other values at each call, so no candidate can be checked: {problem}"}
    started = time.perf_counter()
    run.sample(default)
    sample_seconds = time.perf_counter() - started
    return run, {
        "load_seconds": load_seconds,
        "sample_seconds": sample_seconds,
        "finite_share": finite_share(run.expected),
    }


def _compare(run: Run, base: str, trial: str, effort: Effort) -> dict[str, Any]:
    programs = _loaded(base), _loaded(trial)
    if problem := _difference(run.results(programs[1]), run.expected):
        return {"problem": f"gives other values: {problem}"}
    samples: tuple[list[list[float]], ...] = ([], [])
    started, others_before = time.perf_counter(), _others_seconds()
    for turn in range(_MAX_TURNS):
        # A fixed order could fall into step with the system's time slices, so that one of them is always interrupted.
        for at in random.sample((0, 1), 2):
            samples[at].append(_quiet_sample(run, programs[at]))
        if (seconds := time.perf_counter() - started) >= effort.seconds and turn + 1 >= effort.turns:
            break
    is_busy = _others_seconds() - others_before > _BUSY_SHARE * seconds * len(os.sched_getaffinity(0))
    return Measurement(base=samples[0], trial=samples[1], is_busy=is_busy).model_dump()


def _quiet_sample(run: Run, program: Program) -> list[float]:
    """Take a sample, and take it again if another process has interrupted it. Each figure is the least of its tries."""
    tries, end = [], time.perf_counter() + _RETRY_SECONDS
    for _ in range(_MAX_TRIES):
        interruptions = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        tries.append(run.sample(program))
        if resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw == interruptions or time.perf_counter() > end:
            break
    return list(map(min, zip(*tries, strict=True)))


def _difference(results: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """A configuration may add in another order, so floats get the tolerance of a sum. Other types must be equal."""
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        is_same = got.shape == want.shape and got.tobytes() == want.tobytes()
        if not is_same and (problem := difference(got, want, tolerance_of(want.dtype))):
            return f"in result {number}, {problem}"
    return None


def _others_seconds() -> float:
    """Return how long other processes have run on this one's cores, plus a constant, or 0 if Linux does not say."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    try:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except OSError:
        return 0
    # The first three figures are the ticks of user code, of niced user code and of the kernel.
    ticks = sum(int(figure) for row in rows if row and row[0] in cores for figure in row[1:4])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
