"""The exception for an error in the user's source, and the helpers that find its line and column."""

import re
from dataclasses import dataclass

from workers.compiler.ir.core import Location

# MLIR gives this name to text that is parsed from memory.
_OWN_FILE = "-"
_FILE_LOCATION = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)')
# This matches a string, a comment, the start of a `loc(…)` with any `#alias =` before it, or a parenthesis. Strings and
# comments are matched so that whatever is inside them is skipped.
_LOCATION_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|(?:#[\w.]+\s*=\s*)?\bloc\(|[()]')
_MAX_MESSAGE_LENGTH = 2000


@dataclass(frozen=True)
class Position:
    file: str
    line: int
    column: int

    @property
    def is_in_source(self) -> bool:
        """Whether this is in the text being compiled, and not in a file that a `loc(…)` annotation names."""
        return self.file == _OWN_FILE


def position_of(location: Location | None) -> Position | None:
    """Return the innermost file position in an MLIR location, if it has one."""
    match = _FILE_LOCATION.search(str(location))
    return Position(match[1], int(match[2]), int(match[3])) if match else None


def positions_in(printed: str) -> list[Position]:
    """Return all the file positions in a printed location, with the innermost first."""
    return [Position(file, int(line), int(column)) for file, line, column in _FILE_LOCATION.findall(printed)]


def op_name_in(printed: str) -> str | None:
    """Return the name of the source's op, which `legalize` puts into a location, from the location's printed form."""
    match = re.match(r'loc\("(\w+\.[\w.]+)"[()]', printed)
    return match[1] if match else None


def position_in_source(line: int, column: int) -> Position:
    return Position(_OWN_FILE, line, column)


class Diagnostic(Exception):
    """The source or its options cannot be compiled, for a reason that the user can act on."""

    def __init__(self, message: str, hint: str, at: Position | Location | None = None) -> None:
        self.message = message if len(message) <= _MAX_MESSAGE_LENGTH else message[:_MAX_MESSAGE_LENGTH] + "…"
        self.hint = hint
        self.position = at if isinstance(at, Position) else position_of(at)
        super().__init__(self.message)


def blank_locations(text: str) -> str:
    """Overwrite `loc(…)` annotations with spaces, so that a parse records where each op stands in the text itself."""
    pieces: list[str] = []
    # `depth` counts the open parentheses of the annotation that begins at `start`, and is 0 outside one.
    kept_from = start = depth = 0
    for token in _LOCATION_TOKEN.finditer(text):
        if depth == 0 and token[0].endswith("loc(") and not token[0].startswith("//"):
            start, depth = token.start(), 1
        elif depth and token[0] in ("(", ")", "loc("):
            depth += -1 if token[0] == ")" else 1
            if depth == 0:
                pieces += [text[kept_from:start], re.sub(r"[^\n]", " ", text[start : token.end()])]
                kept_from = token.end()
    return "".join([*pieces, text[kept_from:]])
