"""Packs built kernels, inputs and expected values into one archive that runs without the compiler.

The archive is a zip file that Python can run. It holds:

    __main__.py, farm/       the check and the runtime
    kernels/NAME/            a kernel's built files, with cases.json, which describes the arrays in values.bin
    timed/NAME/              the same, for a kernel that is timed too
    peers.py                 PyTorch's versions of the timed kernels, if the user has written any
"""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import ArgumentError, UsageError
from farm.measuring.check import sample_of, thinned
from farm.measuring.check_settings import Settings
from farm.measuring.check_timing import PEERS
from farm.runtime import Program
from farm.runtime.artifact_folder import WEIGHTS, read_descriptions
from farm.runtime.dtypes import Array, dtype_named

_PACKAGE = Path(__file__).parent.parent
# The archive holds these files of `farm`. They need no others, except to compile a JIT kernel or to save a program.
_PACKED_CODE = ("errors.py", "measuring/*.py", "runtime/**/*.py", "runtime/_native.abi3.so")
# Python cannot import a native module from an archive, so the check runs from a copy of its code.
_MAIN = """import sys, tempfile, zipfile

with tempfile.TemporaryDirectory() as code, zipfile.ZipFile(sys.argv[0]) as archive:
    archive.extractall(code, [name for name in archive.namelist() if name.startswith("farm/")])
    sys.path.insert(0, code)
    from farm.measuring.check import main

    main()
"""
# Each row is one case, whose shapes the unranked arguments take in turn. The cases are: several blocks and a tail,
# scalars, an empty tensor, a scalar on either side, and two general broadcasts.
_UNRANKED_SHAPES: list[list[tuple[int, ...]]] = [
    [(9287,)],
    [()],
    [(0, 3)],
    [(), (4, 5)],
    [(67, 3), ()],
    [(3, 1, 5), (4, 1)],
    [(2, 1, 2, 1, 2), (2, 1, 3, 1)],
]
# In each case, every dynamic size takes one of these values.
_DYNAMIC_SIZES = (67, 1, 0)
# Inputs repeat with a prime period, which never lines up with a block size and lets the archive compress. Kernels that
# are timed, or whose arguments have ranges, have the longer one.
_PERIOD, _LONG_PERIOD = 37, 4099
# Of a kernel whose arguments have ranges, a result with more elements than this is stored only as a sample.
_MAX_WHOLE_RESULT = 2**18
_SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]


@dataclass(frozen=True)
class Built:
    """Built kernels: a folder that has a folder for each, and each one's CPU code, which gives the expected values.

    A timed kernel's reference may have smaller shapes. It then gets, and stands for, what `thinned` leaves of each
    argument and result.
    """

    folder: Path
    references: Mapping[str, Program]
    settings: Mapping[str, Settings]

    def kernel(self, name: str) -> "_Kernel":
        description = next(iter(read_descriptions(self.folder / name).values()))
        return _Kernel(name, description, self.references[name], self.settings.get(name, Settings()))


@dataclass(frozen=True)
class _Kernel:
    name: str
    description: Mapping[str, Any]
    reference: Program
    settings: Settings

    @property
    def arguments(self) -> list[dict[str, Any]]:
        return list(self.description["signature"]["arguments"])

    def periods(self) -> list[Array]:
        """Return, for each argument, the values that it repeats."""
        random, dtypes = np.random.default_rng(0), [dtype_named(each["dtype"]) for each in self.arguments]
        if (ranges := self.settings.ranges) is None:
            return [_ordinary(random, dtype, _LONG_PERIOD) for dtype in dtypes]
        if len(ranges) != len(dtypes):
            raise UsageError(f"{self.name} takes {len(dtypes)} arguments, but has {len(ranges)} `ranges`")
        return [_within(random, dtype, *bounds) for dtype, bounds in zip(dtypes, ranges, strict=True)]

    def results(self, inputs: Sequence[Array]) -> Sequence[Array]:
        results = self.reference.call_flat(*inputs)
        return results if isinstance(results, tuple) else [results]


def pack(output: Path, checked: Built, timed: Built | None = None, peers: Path | None = None) -> list[str]:
    """Write the archive. Return the kernels that were left out, since they took none of the shapes tried."""
    left_out = []
    parts = {"kernels": (checked, _cases), **({"timed": (timed, _timed_case)} if timed else {})}
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", _MAIN)
        archive.writestr("farm/__init__.py", "")
        for path in sorted(path for pattern in _PACKED_CODE for path in _PACKAGE.glob(pattern)):
            archive.write(path, path.relative_to(_PACKAGE.parent))
        if peers and peers.exists():
            archive.write(peers, PEERS)
        for part, (built, cases_for) in parts.items():
            for name in built.references:
                if not (cases := list(cases_for(built.kernel(name), values := _Values()))):
                    left_out.append(name)
                    continue
                archive.writestr(f"{part}/{name}/cases.json", json.dumps(cases))
                archive.writestr(f"{part}/{name}/values.bin", bytes(values))
                for path in sorted(filter(Path.is_file, (built.folder / name).rglob("*"))):
                    inner = path.relative_to(built.folder / name)
                    # Weights hardly compress.
                    method = zipfile.ZIP_STORED if inner.parent.name == WEIGHTS else None
                    archive.write(path, f"{part}/{name}/{inner}", method)
    return left_out


def check_timeable(built: Built) -> None:
    """Raise UsageError unless every kernel's calls can be captured in a graph, which is how it is timed."""
    for name in built.references:
        if built.kernel(name).description.get("workspace_bytes") is None:
            raise UsageError(f"{name} cannot be timed: that takes static shapes, and no control flow by values")


class _Values(bytearray):
    """The contents of one kernel's values.bin."""

    def add(self, array: Array, shape: Sequence[int] | None = None) -> dict[str, Any]:
        """Append an array, and return its description. With a `shape`, the check repeats the array to fill that."""
        spec = {"dtype": array.dtype.name, "shape": array.shape if shape is None else shape, "count": array.size}
        spec["offset"] = len(self)
        self.extend(array.tobytes())
        return spec

    def add_sample(self, result: Array) -> dict[str, Any]:
        return self.add(sample_of(result)) | {"sample_of": result.shape}


def _cases(kernel: _Kernel, values: _Values) -> Iterator[dict[str, Any]]:
    """Yield the cases that the settings ask for, or else those of the usual ones that the kernel accepts."""
    settings = kernel.settings
    if settings.ranges is None and settings.shapes is None:
        for inputs in inputs_for(kernel.arguments):
            with contextlib.suppress(ArgumentError):
                results = kernel.results(inputs)
                yield {
                    "inputs": [*map(values.add, inputs)],
                    "expected": [*map(values.add, results)],
                    "tolerance": settings.tolerance,
                }
        return
    periods = kernel.periods()
    for shapes in settings.shapes or [[each["shape"] for each in kernel.arguments]]:
        if len(shapes) != len(periods) or any(shape is None or None in shape for shape in shapes):
            raise UsageError(
                f"{kernel.name}: each case of `shapes` must give the sizes of all {len(periods)} arguments"
            )
        results = kernel.results(list(map(np.resize, periods, shapes)))
        yield {
            "inputs": [*map(values.add, periods, shapes)],
            "expected": [
                (values.add_sample if each.size > _MAX_WHOLE_RESULT else values.add)(each) for each in results
            ],
            "tolerance": settings.tolerance,
        }


def _timed_case(kernel: _Kernel, values: _Values) -> Iterator[dict[str, Any]]:
    """Yield one case. Its tensors are large, so only one period of each input and a sample of each result are kept."""
    periods, shapes = kernel.periods(), [each["shape"] for each in kernel.arguments]
    smaller = [each["shape"] for each in kernel.reference.metadata["signature"]["arguments"]]
    if list(map(len, shapes)) != [None if shape is None or None in shape else len(shape) for shape in smaller]:
        raise UsageError(f"the smaller version of {kernel.name} must take static arguments of the same ranks")
    inputs = [thinned(np.resize(*each), shape) for *each, shape in zip(periods, shapes, smaller, strict=True)]
    yield {
        "inputs": [*map(values.add, periods, shapes)],
        "expected": [*map(values.add_sample, kernel.results(inputs))],
        "tolerance": kernel.settings.tolerance,
        "timing": kernel.settings.model_dump(include={"flops", "goal", "goal_of"}),
    }


def inputs_for(arguments: Sequence[Mapping[str, Any]]) -> Iterator[list[Array]]:
    """Yield inputs for these arguments: ordinary values in several shapes, and then NaNs, infinities and zeros."""
    random = np.random.default_rng(0)
    dtypes = [dtype_named(argument["dtype"]) for argument in arguments]
    tried = []
    for case, unranked in enumerate(_UNRANKED_SHAPES):
        dynamic = _DYNAMIC_SIZES[case % len(_DYNAMIC_SIZES)]
        shapes = [
            unranked[position % len(unranked)]
            if each["shape"] is None
            else tuple(dynamic if size is None else size for size in each["shape"])
            for position, each in enumerate(arguments)
        ]
        if shapes not in tried:
            tried.append(shapes)
            yield [_repeated(_ordinary(random, dtype), shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    # Neighbouring arguments step through the special values at different rates, so that every pair of them meets.
    # Only real floats get them. NumPy gives most of those from ml_dtypes, such as bfloat16, the kind V.
    yield [
        _repeated(np.repeat(np.array(_SPECIALS).astype(dtype), len(_SPECIALS) ** (position % 2)), shape)
        if dtype.kind in "fV"
        else _repeated(_ordinary(random, dtype), shape)
        for position, (dtype, shape) in enumerate(zip(dtypes, tried[0], strict=True))
    ]


def _ordinary(random: np.random.Generator, dtype: np.dtype[Any], count: int = _PERIOD) -> Array:
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-50, 50), "u": (0, 100)}[dtype.kind]
        return random.integers(low, high, count).astype(dtype)
    real, imaginary = random.uniform(-2, 4, (2, count))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _within(random: np.random.Generator, dtype: np.dtype[Any], low: float, high: float) -> Array:
    """Draw one period of values from a range. For integers and booleans, that includes both of its ends."""
    if dtype.kind in "biu" or "int" in dtype.name:
        return random.integers(int(low), int(high), _LONG_PERIOD, endpoint=True).astype(dtype)
    real, imaginary = random.uniform(low, high, (2, _LONG_PERIOD))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _repeated(values: Array, shape: tuple[int, ...]) -> Array:
    return values[np.arange(int(np.prod(shape))) % len(values)].reshape(shape)
