"""Reads a manifest's TOML into values that are looked up by their path of keys, and checked for their type.

An error about a value, whoever raises it, gets the file's name and that key's line and column. What the keys mean is
left to `manifest`.
"""

import contextlib
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from farm.errors import UsageError
from farm.project.toml_positions import KeyPath, position_of
from farm.project.toml_scanner import first_excess
from farm.spec.kernels import BadOption, read_source, split_list
from workers.spec.spelling import suggest

_KINDS: dict[type, str] = {dict: "a table", list: "a list", str: "text in quotes"}


class _Located(UsageError):
    """An error that already has its position in the manifest."""


class LocatedToml:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.contents = read_source(path)
        try:
            self._text = self.contents.decode("utf-8-sig")
            if excess := first_excess(self._text):
                line, column, problem = excess
                raise UsageError(f"{path}:{line}:{column}: error [manifest]: {problem}. Shorten it.")
            self._document = tomllib.loads(self._text)
        except UnicodeDecodeError:
            raise UsageError(f"{path}: error [manifest]: the file is not UTF-8 text. Save it as UTF-8.") from None
        except RecursionError:
            raise UsageError(f"{path}: error [manifest]: its values are nested too deeply") from None
        except tomllib.TOMLDecodeError as error:
            problem, _, where = str(error).rpartition(" (at ")
            place = ":".join(re.findall(r"\d+", where)) or f"{self._text.count(chr(10)) + 1}:1"
            raise UsageError(f"{path}:{place}: error [manifest]: {problem}. {_toml_advice(self._text)}") from None

    def position_of(self, path: KeyPath) -> tuple[int, int]:
        """Return the line and column of a key."""
        return position_of(self._text, path)

    @contextlib.contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Give a usage error from the block the position of this key, unless an inner block has given it one."""
        try:
            yield
        except _Located:
            raise
        except UsageError as error:
            line, column = self.position_of((*path, *(error.path if isinstance(error, BadOption) else ())))
            raise _Located(f"{self._path}:{line}:{column}: error [manifest]: {error}") from None

    def value(self, path: KeyPath, *kinds: type) -> Any:
        """Return the value at `path`, or None if it is absent. Raise unless it is of one of these types."""
        value: Any = self._document
        for step in path:
            value = value[step] if isinstance(step, int) else value.get(step)
            if value is None:
                return None
        if not isinstance(value, kinds):
            with self.at(*path):
                name = next(step for step in reversed(path) if isinstance(step, str))
                raise UsageError(f"`{name}` must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return value

    def names(self, path: KeyPath) -> list[str]:
        """Return the names at `path`, which has a list of them or one comma-separated string."""
        value = self.value(path, list, str) or []
        return split_list(
            value if isinstance(value, str) else [self.value((*path, at), str) for at in range(len(value))]
        )

    def check_keys(self, path: KeyPath, known: Sequence[str]) -> None:
        """Raise if the table at `path` has any key but the known ones."""
        for key in self.value(path, dict) or {}:
            if key not in known:
                with self.at(*path, key):
                    advice = suggest(key, known, f"The keys here are {', '.join(known)}.")
                    raise UsageError(f"unknown key '{key}'. {advice}")


def _toml_advice(text: str) -> str:
    """Give a hint for a syntax error, naming any character that an editor would not show."""
    if hidden := re.search(r"\r(?!\n)|[\xa0\u200b\u2018\u2019\u201c\u201d]", text):
        return f"The file holds a {unicodedata.name(hidden[0], 'lone carriage return').lower()}: retype it."
    return "Correct the TOML here."
