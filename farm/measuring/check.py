"""The main program of a packed GPU check, which `python gpu-check.pyz` runs.

It calls each kernel in the archive on the stored inputs, compares the results with the stored ones, and prints what
differs. `check_packing.py` describes the archive.
"""

import argparse
import fnmatch
import json
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.measuring.check_timing import Expectations, Timings
from farm.runtime.artifact_folder import read_descriptions
from farm.runtime.dtypes import Array, dtype_named
from farm.runtime.loading import load
from farm.runtime.program import Program

# Device libraries and libm differ in their last digits, and formulas built on them magnify that.
_TOLERANCES = {
    "float16": 8e-3,
    "bfloat16": 4e-2,
    "float32": 2e-4,
    "float64": 1e-9,
    "complex64": 2e-4,
    "complex128": 1e-9,
}
# This is the distance between neighbouring values of the coarsest 8-bit float.
_FLOAT8_TOLERANCE = 0.25
# A timed kernel's results are too large to store, so this many of their elements are compared.
_SAMPLES = 10_007
# If no kernel has run at all, as when there is no driver, only this many failures are printed.
_MAX_FAILURES_TO_RUN = 5


def sample_of(result: Array) -> Array:
    """Return evenly spaced elements of a result, including the first and the last."""
    return result.reshape(-1)[np.linspace(0, result.size - 1, min(result.size, _SAMPLES)).astype(np.int64)]


def thinned(array: Array, shape: Sequence[int]) -> Array:
    """Cut an array down to a shape, by taking evenly spaced positions along each dimension, from first to last."""
    for axis, (size, wanted) in enumerate(zip(array.shape, shape, strict=True)):
        if wanted < size:
            array = array.take(np.linspace(0, size - 1, wanted).astype(np.int64), axis)
    return array


def tolerance_of(dtype: np.dtype[Any]) -> float | None:
    return _FLOAT8_TOLERANCE if dtype.name.startswith("float8") else _TOLERANCES.get(dtype.name)


def difference(got: Array, want: Array, tolerance_of_sums: float | None = None) -> str | None:
    """Describe how two arrays differ beyond their dtype's tolerance, or return None if they agree.

    The error of a sum goes by its terms, not by its own value. So `tolerance_of_sums` counts the typical result too.
    """
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"got {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    # Integers and booleans have no tolerance, and must be equal.
    agrees = got == want
    if tolerance := tolerance_of(want.dtype):
        precise = np.complex128 if want.dtype.kind == "c" else np.float64
        have, expected, floor = got.astype(precise), want.astype(precise), 0.1
        if tolerance_of_sums and (finite := np.abs(expected[np.isfinite(expected)])).size:
            tolerance, floor = tolerance_of_sums, float(np.sqrt(np.mean(finite**2)))
        agrees = np.isclose(have, expected, rtol=tolerance, atol=tolerance * floor, equal_nan=True)
    if not (wrong := np.flatnonzero(~agrees)).size:
        return None
    return f"{wrong.size} of {want.size} differ; element {wrong[0]} is {got.flat[wrong[0]]}, not {want.flat[wrong[0]]}"


def _first_problem(folder: Path, program: Program, timings: Timings | None) -> str | None:
    """Run one kernel's cases, up to the first that is wrong. With `timings`, a kernel that is right is timed too."""

    def array(spec: dict[str, Any]) -> Array:
        """Read one array from values.bin. A large one is stored as the few values that it repeats."""
        stored = np.frombuffer(values, dtype_named(spec["dtype"]), spec["count"], spec["offset"])
        return np.resize(stored, spec["shape"])

    values = (folder / "values.bin").read_bytes()
    for case in json.loads((folder / "cases.json").read_text()):
        inputs = list(map(array, case["inputs"]))
        results = program.call_flat(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        for got, want in zip(results, case["expected"], strict=True):
            compared = sample_of(thinned(got, want["sample_of"])) if "sample_of" in want else got
            if problem := difference(compared, array(want), case.get("tolerance")):
                return f"shapes {[each['shape'] for each in case['inputs']]}: {problem}"
        if timings:
            timings.add(folder.name, program, inputs, results, Expectations(**case["timing"]))
    return None


class _Tally:
    """Runs kernels, and counts how they fare."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self.passed, self.failed, self.skipped = 0, 0, 0
        self.targets_run: set[str] = set()
        # This has the error of each kernel that could not be loaded or run.
        self._errors: dict[Path, str] = {}

    def run(self, folder: Path, timings: Timings | None) -> None:
        try:
            problem = _first_problem(folder, program := load(folder, self._target), timings)
        except FarmError as error:
            self._errors[folder] = str(error)
            return
        self.targets_run.add(program.target)
        if problem:
            print(f"{folder.name}: {problem}", flush=True)
            self.failed += 1
        else:
            self.passed += 1

    def count_errors(self) -> None:
        """Count each error as a failure, unless the kernel was not built for any target that has run here."""
        for folder, error in self._errors.items():
            if self.targets_run and self.targets_run.isdisjoint(read_descriptions(folder)):
                self.skipped += 1
                continue
            self.failed += 1
            if self.targets_run or self.failed <= _MAX_FAILURES_TO_RUN:
                print(f"{folder.name}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the packed kernels and compare them with their expected values.")
    parser.add_argument("--target", help="the default is the best one for this machine")
    parser.add_argument("--only", default="*", metavar="GLOB", help="run only the kernels whose names match")
    arguments = parser.parse_args()
    tally = _Tally(arguments.target)
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(sys.argv[0]) as archive, np.errstate(all="ignore"):
        archive.extractall(scratch)
        timings = Timings(Path(scratch))
        for part in ("kernels", "timed"):
            for folder in sorted(Path(scratch).glob(f"{part}/*")):
                if fnmatch.fnmatchcase(folder.name, arguments.only):
                    tally.run(folder, timings if part == "timed" else None)
        tally.count_errors()
    timings.show()
    targets = ", ".join(sorted(tally.targets_run)) or "nothing ran"
    skipped = f", {tally.skipped} not built for this target" if tally.skipped else ""
    print(f"{targets}: {tally.passed} passed, {tally.failed} failed{skipped}")
    sys.exit(1 if tally.failed or not tally.passed else 0)
