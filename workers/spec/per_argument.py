"""Parses the options `argument_shapes` and `argument_values`, which fix some of a kernel's arguments.

Each may be given as a mapping from positions, as a list with None for a free argument, or as text. The normal form,
which goes into keys, is text such as `0=[4,?],2=7`.
"""

import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

# None stands for a size that stays dynamic.
Sizes = tuple[int | None, ...]
Numbers = int | tuple[int, ...]

_MAX_LENGTH = 64
_MAX_POSITION = 2**20
_PAIR = re.compile(r"([0-9]{1,9})=(\[[-0-9?,]*\]|-?[0-9]{1,20})(?:,|$)")


def shapes_in(given: object) -> dict[int, Sizes]:
    """Parse `argument_shapes` into a shape for each position."""
    return _parse(given, _shape, "0=[4,?],1=[]")


def values_in(given: object) -> dict[int, Numbers]:
    """Parse `argument_values` into a number, or a list of them, for each position."""
    return _parse(given, _value, "1=[1,0],2=3")


def spelled(by_position: Mapping[int, Sizes | Numbers]) -> str:
    """Write parsed shapes or values in the normal form."""
    pairs = (f"{position}={json.dumps(by_position[position])}" for position in sorted(by_position))
    return ",".join(pairs).replace(" ", "").replace("null", "?")


def _parse(given: object, parse_one: Callable[[Any], Any], example: str) -> dict[int, Any]:
    try:
        return {_position(key): parse_one(each) for key, each in _pairs(given) if each is not None}
    except (OverflowError, RecursionError, TypeError, ValueError):
        raise ValueError(
            f"{given!r:.80} does not give arguments' positions at most {_MAX_LENGTH} whole numbers each, "
            f"as '{example}' does"
        ) from None


def _pairs(given: Any) -> list[tuple[Any, Any]]:
    """Return the positions and their values, unchecked, from any of the three forms."""
    if isinstance(given, Mapping):
        return list(given.items())
    if not isinstance(given, str):
        return list(enumerate(() if given is None else given))
    text = "".join(given.split())
    # Anything that is left once the pairs are removed is not a pair.
    if _PAIR.sub("", text):
        raise ValueError
    return [(key, json.loads(each.replace("?", "null"))) for key, each in _PAIR.findall(text)]


def _position(key: Any) -> int:
    return _within(int(key) if isinstance(key, str) else key, 0, _MAX_POSITION)


def _within(number: Any, low: int, high: int) -> int:
    """Return a whole number that is at least `low` and less than `high`. `_parse` words the error."""
    if not low <= (whole := int(operator.index(number))) < high:
        raise ValueError
    return whole


def _short_list(items: Any) -> list[Any]:
    if isinstance(items, str | Mapping) or len(items) > _MAX_LENGTH:
        raise ValueError
    return list(items)


def _shape(sizes: Any) -> Sizes:
    return tuple(None if size in (None, "?") else _within(size, 0, 2**63) for size in _short_list(sizes))


def _value(given: Any) -> Numbers:
    # A NumPy array or scalar becomes a list or a number.
    plain = given.tolist() if hasattr(given, "tolist") else given
    # The argument's type is not known here, so a number may be any signed or unsigned one of 64 bits.
    if isinstance(plain, int):
        return _within(plain, -(2**63), 2**64)
    return tuple(_within(number, -(2**63), 2**64) for number in _short_list(plain))
