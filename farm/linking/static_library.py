"""A static library in the format of GNU `ar`, with its index of symbols, and with no times or owners."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from farm.errors import UsageError

_MAGIC = b"!<arch>\n"


class Member(NamedTuple):
    file: str
    symbol: str
    data: bytes


def static_library(members: Sequence[Member]) -> bytes:
    # Any name fits in the table of long ones.
    names = [f"{member.file}/\n".encode() for member in members]
    name_starts = itertools.accumulate(map(len, names), initial=0)
    entries = [_entry(f"/{start}", member.data) for start, member in zip(name_starts, members, strict=False)]
    symbols, long_names = b"".join(f"{member.symbol}\0".encode() for member in members), _entry("//", b"".join(names))

    def index(starts: Sequence[int]) -> bytes:
        return _entry("/", struct.pack(f">{1 + len(starts)}I", len(starts), *starts) + symbols)

    first = len(_MAGIC + index([0] * len(members)) + long_names)
    *starts, end = itertools.accumulate(map(len, entries), initial=first)
    if end >= 2**32:
        raise UsageError("the static library would pass its limit of 4 GiB: link fewer kernels at once")
    return b"".join([_MAGIC, index(starts), long_names, *entries])


def _entry(name: str, data: bytes) -> bytes:
    return f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
