"""Makes the arrays on which a program is checked and timed, from the user's files or else from its signature."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from farm.deploy.array_files import flat_arguments, read_inputs
from farm.errors import ArgumentError
from farm.runtime.dtypes import Array, dtype_named
from workers.spec.per_argument import shapes_in

# An integer scalar is usually a position or a trip count, and gets at most this value.
_SCALAR = 16
# Integers stay below this if there is no table for them to index.
_DEFAULT_BOUND = 128


class Inputs(BaseModel):
    """What the user has said of the arguments."""

    # These are words such as `farm run` takes: FILE.npy, NAME=FILE.npy or FILE.npz.
    files: list[str] = []
    # This is spelled as the option `argument_shapes` is.
    shapes: str = ""
    # Any other dynamic size is this.
    size: int | None = None


def argument_sets(inputs: Inputs, metadata: Mapping[str, Any]) -> Iterator[list[Array]]:
    """Yield a program's flat arguments: the user's, or else random ones of several kinds, the most usual first.

    A later kind is for a program that overflows on the one before, or that takes a root or a logarithm of its input.
    """
    signature = metadata["signature"]
    given = flat_arguments(signature, read_inputs(inputs.files)) if inputs.files else []
    if given and len(given) == len(signature["arguments"]):
        yield given
        return
    # What the user's files leave out is the state of a PyTorch module.
    tensors = list(zip(_shapes(inputs, signature["arguments"], given), signature["arguments"], strict=True))
    tensors += [(tuple(each["shape"]), each) for each in metadata.get("weights", ())]
    tables = [shape[0] for shape, each in tensors if shape and not _is_integer(dtype_named(each["dtype"]))]
    bound = max(max(tables, default=_DEFAULT_BOUND), 2)
    for kind in ("scaled", "normal", "positive"):
        random, missing = np.random.default_rng(0), tensors[len(given) : len(signature["arguments"])]
        yield [*given, *(_random(random, shape, dtype_named(each["dtype"]), kind, bound) for shape, each in missing)]


def _shapes(inputs: Inputs, arguments: list[dict[str, Any]], given: list[Array]) -> Iterator[tuple[int, ...]]:
    shapes = shapes_in(inputs.shapes) | {position: each.shape for position, each in enumerate(given)}
    if shapes and max(shapes) >= len(arguments):
        raise ArgumentError(f"--shapes names argument {max(shapes)}, and there are {len(arguments)}, counted from 0")
    for position, argument in enumerate(arguments):
        declared = shapes.get(position, [None] if argument["shape"] is None else argument["shape"])
        if None in declared and inputs.size is None:
            raise ArgumentError(f"argument {position} has a dynamic size: give --size, --shapes or --input")
        yield tuple((inputs.size or 0) if size is None else size for size in declared)


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def _random(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], kind: str, bound: int) -> Array:
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if _is_integer(dtype):
        # Integers may be indices, so they stay inside the longest table. Small ones are the most common, as they are
        # among tokens, which keeps many of them inside any shorter table or range of labels too.
        bound = min(bound, 2 ** (8 * dtype.itemsize - 1) if dtype.kind in "iu" else 2)
        values = np.exp(random.random(shape) * math.log(bound + 1)) - 1 if shape else min(_SCALAR, bound - 1)
        return np.asarray(values).astype(np.int64).astype(dtype)

    def draw() -> Array:
        if kind == "positive":
            return np.asarray(random.random(shape, np.float32) * 0.9 + 0.05)
        # A matrix may be a weight, whose values shrink with its size so that activations stay in range.
        is_scaled = kind == "scaled" and len(shape) > 1
        return np.asarray(random.standard_normal(shape, np.float32) * (max(*shape[-2:], 1) ** -0.5 if is_scaled else 1))

    return np.asarray(draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)
