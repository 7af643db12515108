"""Multiplies the lists among a language's keys into combinations, and names each.

defines.BLOCK = [64, 128]       gemm-BLOCK=64-STAGES=2      gemm-BLOCK=128-STAGES=2
defines.STAGES = [2, 3]         gemm-BLOCK=64-STAGES=3      gemm-BLOCK=128-STAGES=3
"""

import collections
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cache.keys import digest_of
from farm.frontends.languages.front_end import FrontEnd, Keys
from farm.spec.kernels import BadOption

MAX_VARIANTS = 10_000
_MAX_LABEL_LENGTH, _DIGEST_LENGTH = 120, 8


@dataclass(frozen=True)
class _Axis:
    path: tuple[str, ...]
    items: Sequence[Any]


def count_variants(front_end: FrontEnd, keys: Keys) -> int:
    """Return the product of the lists' lengths, without making it. Raise if it is over the limit."""
    axes = _axes(front_end, keys)
    if (count := math.prod(len(axis.items) for axis in axes)) > MAX_VARIANTS:
        factors = " x ".join(f"{len(axis.items):,} {axis.path[-1][:40]}" for axis in axes if len(axis.items) > 1)
        total = f"{count:,}" if count < 10**18 else "over 10^18"
        message = f"the lists multiply into {total} variants ({factors[:400]}), and the limit is {MAX_VARIANTS:,}"
        raise BadOption(f"{message}: shorten them", max(axes, key=lambda axis: len(axis.items)).path)
    return count


def combinations(front_end: FrontEnd, keys: Keys, stem: str) -> dict[str, Keys]:
    """Return the keys of each variant by its name. The last list varies fastest, but see `outermost`."""
    count_variants(front_end, keys)
    axes = _axes(front_end, keys)
    # An item that is listed twice makes one variant.
    choices = [
        {repr(item): (item, _label(front_end, axis.path[-1], item, keys)) for item in axis.items}.values()
        for axis in axes
    ]
    outer = [number for number, axis in enumerate(axes) if axis.path[0] in front_end.outermost]
    product = sorted(itertools.product(*choices), key=lambda chosen: [chosen[number][1] for number in outer])
    labels = ["".join(f"-{label}" for _, label in chosen if label) for chosen in product]
    # A folder's name may ignore case, and a link makes a C identifier of it, so such names must differ in more.
    uses = collections.Counter(map(_as_identifier, labels))
    named: dict[str, Keys] = {}
    for chosen, label in zip(product, labels, strict=True):
        if uses[_as_identifier(label)] > 1 or len(label) > _MAX_LABEL_LENGTH:
            label = f"{label[:_MAX_LABEL_LENGTH]}-{digest_of(repr(chosen).encode())[:_DIGEST_LENGTH]}"
        named[stem + label] = picked = dict(keys)
        for axis, (item, _) in zip(axes, chosen, strict=True):
            key, *inner = axis.path
            picked[key] = {**picked[key], inner[0]: item} if inner else item
    return named


def _axes(front_end: FrontEnd, keys: Keys) -> list[_Axis]:
    """List the lists that multiply, in the order in which the user wrote them."""
    found: dict[tuple[str, ...], Any] = {}
    for key, value in keys.items():
        if key in front_end.multiplied:
            found[key,] = value
        elif f"{key}.*" in front_end.multiplied:
            if not isinstance(value, Mapping):
                raise BadOption(f"`{key}` must be a table, such as `{key}.BLOCK = [64, 128]`", (key,))
            found |= {(key, str(name)): each for name, each in value.items()}
    axes = [_Axis(path, value) for path, value in found.items() if isinstance(value, list | tuple | range)]
    for axis in axes:
        if not axis.items:
            raise BadOption(f"`{'.'.join(axis.path)}` is an empty list, so nothing would be built", axis.path)
    return axes


def _label(front_end: FrontEnd, key: str, item: Any, keys: Keys) -> str:
    if (label := front_end.label(key, item, keys)) is not None:
        return "=".join(map(_plain, label.split("=")))
    if isinstance(item, Mapping):
        return "-".join(_label(front_end, str(name), each, keys) for name, each in item.items())
    return f"{_plain(key)}={_plain(str(item).lower() if isinstance(item, bool) else str(item))}"


def _plain(text: str) -> str:
    """Keep what a shell and a file system take without quotes."""
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", text).strip("_")


def _as_identifier(label: str) -> str:
    return re.sub(r"\W", "_", label).lower()
