"""Packs built kernels, inputs and expected values into one archive that runs without the compiler."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import ArgumentError
from farm.runtime import Program
from farm.runtime.device import Array
from farm.runtime.dtypes import dtype_named

_PACKAGE = Path(__file__).parent
_RUNTIME_FILES = ["__init__.py", "artifact_folder.py", "errors.py", "machine.py", "replacing.py", "runtime/*.py"]
# For unranked arguments in turn: several blocks and a tail, scalars, nothing, and two kinds of broadcast.
_UNRANKED_SHAPES: list[list[tuple[int, ...]]] = [
    [(9287,)],
    [()],
    [(0, 3)],
    [(), (4, 5)],
    [(67, 3), ()],
    [(3, 1, 5), (4, 1)],
    [(2, 1, 2, 1, 2), (2, 1, 3, 1)],
]
_DYNAMIC_SIZES = (67, 1, 0)
# Inputs repeat with this period, which is prime to any block size, and lets the archive compress.
_PERIOD = 37
_SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]


def pack(output: Path, built: Path, references: Mapping[str, Program]) -> list[str]:
    """`built` has a folder for each kernel. Expected values are what its CPU reference computes.

    Gives the kernels that were left out because they took none of the shapes tried.
    """
    left_out = []
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "from farm.runtime.check import main\n\nmain()\n")
        for path in sorted(path for pattern in _RUNTIME_FILES for path in _PACKAGE.glob(pattern)):
            archive.write(path, path.relative_to(_PACKAGE.parent))
        for name, reference in references.items():
            cases, values = _record(reference)
            if not cases:
                left_out.append(name)
                continue
            archive.writestr(f"kernels/{name}/cases.json", json.dumps(cases))
            archive.writestr(f"kernels/{name}/values.bin", values)
            for path in sorted((built / name).iterdir()):
                archive.write(path, f"kernels/{name}/{path.name}")
    return left_out


def _record(reference: Program) -> tuple[list[dict[str, Any]], bytes]:
    values = bytearray()

    def store(array: Array) -> dict[str, Any]:
        spec = {"dtype": array.dtype.name, "shape": array.shape, "count": array.size, "offset": len(values)}
        values.extend(array.tobytes())
        return spec

    cases = []
    for inputs in _inputs_for(reference.metadata["signature"]["arguments"]):
        try:
            results = reference(*inputs)
        except ArgumentError:
            continue
        expected = results if isinstance(results, tuple) else [results]
        cases.append({"inputs": [*map(store, inputs)], "expected": [*map(store, expected)]})
    return cases, bytes(values)


def _inputs_for(arguments: Sequence[Mapping[str, Any]]) -> Iterator[list[Array]]:
    random = np.random.default_rng(0)
    dtypes = [dtype_named(argument["dtype"]) for argument in arguments]
    tried = []
    for number, unranked in enumerate(_UNRANKED_SHAPES):
        dynamic = _DYNAMIC_SIZES[number % len(_DYNAMIC_SIZES)]
        shapes = [
            unranked[position % len(unranked)]
            if each["shape"] is None
            else tuple(dynamic if size is None else size for size in each["shape"])
            for position, each in enumerate(arguments)
        ]
        if shapes not in tried:
            tried.append(shapes)
            yield [_repeated(_ordinary(random, dtype), shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    yield [
        _repeated(np.repeat(np.array(_SPECIALS).astype(dtype), len(_SPECIALS) ** (position % 2)), shape)
        if dtype.kind in "fV"
        else _repeated(_ordinary(random, dtype), shape)
        for position, (dtype, shape) in enumerate(zip(dtypes, tried[0], strict=True))
    ]


def _ordinary(random: np.random.Generator, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-50, 50), "u": (0, 100)}[dtype.kind]
        return random.integers(low, high, _PERIOD).astype(dtype)
    real, imaginary = random.uniform(-2, 4, (2, _PERIOD))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _repeated(values: Array, shape: tuple[int, ...]) -> Array:
    return values[np.arange(int(np.prod(shape))) % len(values)].reshape(shape)
