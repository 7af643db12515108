"""Describes how two builds differ in their options, their tools or their IR."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cache.keys import DIGEST_PATTERN, digest_of
from farm.spec.status import Cause

_CONTEXT = 2
# Only this many lines are compared, since difflib takes quadratic time.
_MAX_COMPARED_LINES = 2000
_MAX_SHOWN_LINES, _MAX_LINE_LENGTH = 200, 240


def option_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Cause]:
    return [
        Cause(
            kind="option",
            name=name,
            before=old,
            after=new,
            message=f"the option {name} was {_value(old)}, and is {_value(new)}",
        )
        for name, old, new in _changes(_flat(before), _flat(after))
    ]


def tool_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Cause]:
    return [
        Cause(
            kind="tool",
            name=name,
            before=old,
            after=new,
            message=f"the tool {name} was {_version(old)}, and is {_version(new)}",
        )
        for name, old, new in _changes(before, after)
    ]


def file_diff(before: bytes, after: bytes) -> str | None:
    """Return a unified diff of two files, unless either is binary."""
    return None if b"\0" in before + after else ir_diff(before.decode(errors="replace"), after.decode(errors="replace"))


def ir_diff(before: str, after: str) -> str:
    """Return a unified diff of two programs, cut to what a person would read."""
    old, new = before.split("\n"), after.split("\n")
    # The lines that both have at the start and at the end are cut off, except for some context.
    start = max(_shared_lines(old, new) - _CONTEXT, 0)
    same_at_end = max(_shared_lines(old[start:][::-1], new[start:][::-1]) - 2 * _CONTEXT, 0)
    old, new = (side[start : len(side) - same_at_end] for side in (old, new))
    limit = _MAX_COMPARED_LINES
    lines = list(difflib.unified_diff(old[:limit], new[:limit], "last build", "now", n=_CONTEXT, lineterm=""))

    # The common start was cut off before comparing, so each hunk's line numbers are moved back.
    def placed(header: str) -> str:
        return re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), header)

    shown = [placed(line) if line.startswith("@@") else _shortened(line) for line in lines[:_MAX_SHOWN_LINES]]
    is_cut = len(lines) > _MAX_SHOWN_LINES or old[limit:] != new[limit:]
    return "\n".join(shown + ["… and more"] * is_cut)


def _shared_lines(old: list[str], new: list[str]) -> int:
    """Count the lines at the start that are the same in both."""
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(old), len(new)))


def _shortened(line: str) -> str:
    """Cut a long line, and add its digest, which tells apart two large constants that start alike."""
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    # The first character is the diff's own mark, so it is neither counted nor hashed.
    return f"{line[:_MAX_LINE_LENGTH]}… ({len(line) - 1:,} characters, SHA-256 {digest_of(line[1:].encode())[:12]})"


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            yield name, before.get(name), after.get(name)


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested options into dotted names, such as `device.cores`."""
    tables = {name: value for name, value in options.items() if isinstance(value, dict)}
    inner = {f"{name}.{field}": value for name, table in tables.items() for field, value in _flat(table).items()}
    return {name: value for name, value in options.items() if name not in tables} | inner


def _value(value: Any) -> str:
    return "unset" if value in (None, []) else json.dumps(value)


def _version(version: str | None) -> str:
    """Format a tool's version. One without a version goes by the start of the digest of its contents."""
    return "unused" if version is None else version[:12] if re.fullmatch(DIGEST_PATTERN, str(version)) else version
