"""Formats a `Failure` as a compiler's error message.

add.mlir:3:8: error [parse]: use of undeclared SSA value name
  3 |   %y = negate %z
    |        ^
  The hint says what to do.
"""

from collections.abc import Mapping
from typing import Any

from farm.spec.kernels import Origin
from workers.spec.messages import Failure

_EXCERPT_WIDTH = 120
_MAX_STALE = 5


def headline(failure: Failure, label: str, position: tuple[int, int] | None = None) -> str:
    """Format the first line. A `position` takes the place of the failure's own file, line and column."""
    if not position and failure.line:
        label, position = failure.file or label, (failure.line, failure.column or 1)
    place = f"{label}:{position[0]}:{position[1]}" if position else label
    return f"{place}: error{f' [{failure.stage}]' if failure.stage else ''}: {failure.message}"


def summary(failure: Failure, label: str) -> str:
    """Format the first line and the hint, for a caller that does not have the source."""
    return f"{headline(failure, label)}\n  {failure.hint}".rstrip()


def report(failure: Failure, origin: Origin) -> str:
    """Format the whole message, with the line of the user's own file that it points to."""
    if failure.line is None:
        return printable(summary(failure, origin.label))
    if failure.file:
        origin = origin.others.get(failure.file) or Origin(failure.file, b"")
    line, column = origin.locate(failure.line, failure.column or 1)
    # The slice is empty for a line past the end of the file, which then has no excerpt.
    text = b"".join(origin.text.split(b"\n", line)[line - 1 : line]).decode("utf-8-sig", "replace").rstrip()
    # A line of UTF-16 or of binary data would show as noise.
    text = "" if "\0" in text else text
    # A long line is cut to a window around the column.
    start = max(column - 1 - _EXCERPT_WIDTH // 2, 0) if len(text) > _EXCERPT_WIDTH else 0
    excerpt = text[start : start + _EXCERPT_WIDTH].replace("\t", " ")
    pointer = [f"  {line} | {excerpt}", f"  {' ' * len(str(line))} | {' ' * (column - 1 - start)}^"] if excerpt else []
    lines = [headline(failure, origin.label, (line, column)), *pointer, f"  {failure.hint}"]
    return printable("\n".join(lines).rstrip())


def stale_tuning(metadata: Mapping[str, Any]) -> str | None:
    """Name the entries of a built shard's tuning that were not used, if there are any."""
    if not (stale := metadata.get("tuning", {}).get("stale")):
        return None
    names = ", ".join(stale[:_MAX_STALE]) + f" and {len(stale) - _MAX_STALE:,} more" * (len(stale) > _MAX_STALE)
    cause = "the program has no such kernel, or the compiler offers no such configuration"
    return f"the tuning of {names} is stale, and was not used: {cause}. Run `farm tune` again."


def printable(text: str) -> str:
    """Replace control characters, so that a source cannot send escape codes to the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
