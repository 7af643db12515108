"""Calls a program on the arrays in .npy and .npz files, and prints or saves its results, for both `run` commands."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from farm.errors import ArgumentError, UsageError
from farm.files.atomic_file import replace_file
from farm.files.atomic_folder import update_folder
from farm.runtime.calls.call import kept_arguments
from farm.runtime.dtypes import Array, dtype_named
from farm.runtime.program import Program
from farm.runtime.structure import Leaf, Structure

# The name is None for an array that goes by its position.
Input = tuple[str | None, Array]


def read_inputs(words: Sequence[str]) -> list[Input]:
    """Read the arrays that a command line gives, each as FILE.npy, as NAME=FILE.npy, or within FILE.npz."""
    inputs: list[Input] = []
    for word in words:
        name, file = word.split("=", 1) if "=" in word and not Path(word).exists() else (None, word)
        with Path(file).open("rb") as opened:
            if not opened.peek().startswith(b"PK"):
                inputs.append((name, _read_array(opened, file)))
            elif name is None:
                inputs += _read_archive(opened, file)
            else:
                raise UsageError(f"{file} is an .npz file, which names its own arrays: leave out `{name}=`")
    return inputs


def flat_arguments(signature: Mapping[str, Any], inputs: Sequence[Input]) -> list[Array]:
    """Return the arrays in the order in which a program takes them, without the state of a PyTorch module."""
    structure = Structure.from_json(signature["structure"]) if "structure" in signature else None
    if structure and structure.module:
        # The program passes its state itself.
        signature = {**signature, "arguments": signature["arguments"][: len(structure.argument_names)]}
    arrays = kept_arguments(signature, _in_order(inputs, structure, signature))
    return list(map(_restore_dtype, arrays, [dtype_named(argument["dtype"]) for argument in signature["arguments"]]))


def run_on(program: Program, inputs: Sequence[Input], output: Path | None) -> None:
    """Call the program and print its results. `output` is an .npz file for them, or else a folder."""
    if output and output.suffix != ".npz" and output.is_file():
        raise UsageError(f"{output} is a file: -o takes a folder, or a name that ends in .npz")
    if "language" in program.metadata:
        raise UsageError(f"{program!r} has no host code to run: launch it from Python, with a grid")
    signature = program.metadata["signature"]
    structure = Structure.from_json(signature["structure"]) if "structure" in signature else None
    results = list(_leaves(program(*flat_arguments(signature, inputs))))
    names = list(map(_dotted, structure.result_paths)) if structure else [""] * len(results)
    if structure and isinstance(structure.results, Leaf):
        names = [structure.results.name or ""]
    # A result has a name of its own only if a key or a field leads to it, and no other result has the same.
    names = [name if re.search(r"[^\d.]", name) and names.count(name) == 1 else "" for name in names]
    for number, (name, result) in enumerate(zip(names, results, strict=True)):
        print(f"result {number}{name and f' ({name})'}: {result.dtype}{list(result.shape)}\n{result}")
    if output and output.suffix == ".npz":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for number, (name, result) in enumerate(zip(names, results, strict=True)):
                archive.writestr(f"{name or f'result_{number}'}.npy", _serialized(result))
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_file(output, packed.getvalue())
    elif output:
        files = {f"result_{number}.npy": _serialized(result) for number, result in enumerate(results)}
        update_folder(output, lambda: files)


def _in_order(inputs: Sequence[Input], structure: Structure | None, signature: Mapping[str, Any]) -> list[Array]:
    """Return the flat arguments. As in Python, those without a name take the first places."""
    unnamed = [array for name, array in inputs if name is None]
    if len(unnamed) == len(inputs):
        return unnamed
    if structure is None:
        raise ArgumentError("the kernel's arguments have no names: give their arrays in order, and without names")
    names = list(map(_dotted, structure.argument_names))
    placed = dict(enumerate(unnamed))
    for name, array in inputs:
        if name is not None and placed.setdefault(place := _place_of(_dotted(name), names), array) is not array:
            raise ArgumentError(f"the argument {names[place]} was given twice")
    # An argument whose value is compiled in may be left out.
    for each in signature.get("fixed_arguments", ()):
        placed.setdefault(each["position"], np.asarray(each["value"], dtype_named(each["dtype"])))
    if missing := [name for place, name in enumerate(names) if place not in placed]:
        raise ArgumentError(f"no array was given for {', '.join(missing)}")
    return [placed[place] for place in sorted(placed)]


def _place_of(given: str, names: Sequence[str]) -> int:
    """Find an argument by its name, or else by the end of its name, as `mask` finds `batch.mask`."""
    places = [place for place, name in enumerate(names) if name == given]
    places = places or [place for place, name in enumerate(names) if name.endswith(f".{given}")]
    if len(places) != 1:
        raise ArgumentError(f"{given!r} names {len(places) or 'none'} of the arguments, which are {', '.join(names)}")
    return places[0]


def _dotted(path: str) -> str:
    """Turn a path such as `cache[0]['keys']` into `cache.0.keys`, which needs no quotes in a shell."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path).removeprefix(".")


def _leaves(value: Any) -> Iterator[Array]:
    """Yield the arrays in a program's nested results, depth first."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | tuple | list):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _leaves(item)


def _is_unknown_to_numpy(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _restore_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """Give an array back its dtype if that is one such as bfloat16, which NumPy saves as anonymous bytes."""
    return array.view(dtype) if array.dtype == f"V{dtype.itemsize}" and _is_unknown_to_numpy(dtype) else array


def _serialized(array: Array) -> bytes:
    np.save(saved := io.BytesIO(), array.view(f"V{array.itemsize}") if _is_unknown_to_numpy(array.dtype) else array)
    return saved.getvalue()


def _read_archive(file: IO[bytes], label: str) -> Iterator[Input]:
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with cast(io.BufferedReader, archive.open(member)) as opened:
                    # numpy.savez gives these names to the arrays that it is passed by position.
                    yield None if re.fullmatch(r"arr_\d+", name) else name, _read_array(opened, f"{member} in {label}")
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UsageError(f"{label} is not an .npz file, as numpy.savez writes: {error}") from None


def _read_array(file: io.BufferedReader, label: str) -> Array:
    # NumPy saves float8_e5m2 under a code that it cannot read back.
    is_e5m2 = b"{'descr': '<f1'" in file.peek(32)[:32]
    readable = io.BytesIO(file.read().replace(b"'<f1'", b"'|V1'", 1)) if is_e5m2 else file
    try:
        return npy.read_array(readable, allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError) as error:
        raise UsageError(f"{label} is not a .npy file of numbers, as numpy.save writes: {error}") from None
