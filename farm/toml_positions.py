"""Where a value stands in a TOML file. `tomllib` keeps no positions, so it is asked about prefixes of the file."""

import bisect
import contextlib
import re
import tomllib
from collections.abc import Sequence
from typing import Any

KeyPath = Sequence[str | int]


def position_of(text: str, path: KeyPath) -> tuple[int, int]:
    """The line and column of the deepest part of `path` that the valid document `text` has."""
    lines = text.split("\n")
    document = tomllib.loads(text)
    while not _has(document, path):
        path = path[:-1]

    def appears_by(count: int) -> bool:
        """Whether the statement that holds line `count`, or an earlier one, defines the path."""
        for end in range(count, len(lines) + 1):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return _has(tomllib.loads("\n".join(lines[:end]) + "\n"), path)
        return True

    index = bisect.bisect_left(range(1, len(lines) + 1), True, key=appears_by)
    key = re.search(rf"(?<![\w-]){re.escape(str(path[-1]))}(?![\w-])", lines[index]) if path else None
    return index + 1, key.start() + 1 if key and isinstance(path[-1], str) else 1


def _has(node: Any, path: KeyPath) -> bool:
    for step in path:
        if not (step in node if isinstance(node, dict) else isinstance(node, list) and step in range(len(node))):
            return False
        node = node[step]
    return True
