"""Prints a command's results, as a table for people or as JSON for programs."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from pydantic_core import to_json


def print_json(value: object) -> None:
    print(to_json(value).decode())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells are never cut or wrapped, so that an id can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console(width=10_000).print(table)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def counted(count: int, one: str, many: str = "") -> str:
    """Return a count with its noun, such as `1 entry` or `1,024 entries`."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"
