"""Finds the line and column of a value in a TOML file.

`tomllib` keeps no positions, so this searches for the shortest prefix of the file that holds the value.
"""

import bisect
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from farm.project.toml_scanner import statement_ends

KeyPath = Sequence[str | int]


def position_of(text: str, path: KeyPath) -> tuple[int, int]:
    """Return the line and column of the deepest part of `path` that the valid document `text` has.

    The line is the first of the statement that holds the value. The column is that of its key, or 1 if that is not on
    this line.
    """
    lines = text.split("\n")
    document = tomllib.loads(text)
    while not _has(document, path):
        path = path[:-1]

    cuts = [0, *statement_ends(text)]
    first_with = bisect.bisect_left(cuts, True, lo=1, key=lambda cut: _has(tomllib.loads(text[:cut]), path))
    # The statement starts where the last prefix without the value ends.
    line_index = text.count("\n", 0, cuts[first_with - 1])
    key = re.search(rf"(?<![\w-]){re.escape(str(path[-1]))}(?![\w-])", lines[line_index]) if path else None
    return line_index + 1, key.start() + 1 if key and isinstance(path[-1], str) else 1


def _has(node: Any, path: KeyPath) -> bool:
    for step in path:
        if not (step in node if isinstance(node, dict) else isinstance(node, list) and step in range(len(node))):
            return False
        node = node[step]
    return True
