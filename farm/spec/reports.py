"""Failures as people read them."""

from farm.spec.kernels import Origin
from workers.spec.messages import Failure

_EXCERPT_WIDTH = 120


def headline(failure: Failure, label: str, position: tuple[int, int] | None = None) -> str:
    position = position or (failure.line and (failure.line, failure.column or 1)) or None
    place = f"{label}:{position[0]}:{position[1]}" if position else label
    return f"{place}: error{f' [{failure.stage}]' if failure.stage else ''}: {failure.message}"


def summary(failure: Failure, label: str) -> str:
    return f"{headline(failure, label)}\n  {failure.hint}".rstrip()


def report(failure: Failure, origin: Origin) -> str:
    """With the user's own file, line and column, and that line."""
    if failure.line is None:
        return printable(summary(failure, origin.label))
    line, column = origin.locate(failure.line, failure.column or 1)
    text = b"".join(origin.text.split(b"\n", line)[line - 1 : line]).decode("utf-8-sig", "replace").rstrip()
    start = max(column - 1 - _EXCERPT_WIDTH // 2, 0) if len(text) > _EXCERPT_WIDTH else 0
    excerpt = text[start : start + _EXCERPT_WIDTH].replace("\t", " ")
    pointer = [f"  {line} | {excerpt}", f"  {' ' * len(str(line))} | {' ' * (column - 1 - start)}^"] if excerpt else []
    return printable("\n".join([headline(failure, origin.label, (line, column)), *pointer, f"  {failure.hint}"]))


def printable(text: str) -> str:
    """A source must not be able to drive the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
