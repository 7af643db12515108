"""An object store in a folder."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from cache.errors import CacheError


class DirectoryStore:
    """Nothing is synced to disk: every read is checked against its digest, so a torn file is only a miss."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, name: str, data: bytes) -> None:
        try:
            _write_atomically(self._root / name, data)
        except OSError as error:
            raise CacheError(f"cannot write to the store {self._root}: {error.strerror}") from error

    def get(self, name: str) -> bytes | None:
        try:
            return (self._root / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CacheError(f"cannot read from the store {self._root}: {error.strerror}") from error

    def lacks(self, sizes: Mapping[str, int]) -> set[str]:
        return {name for name, size in sizes.items() if self._size_of(name) != size}

    def _size_of(self, name: str) -> int | None:
        try:
            # A warm build asks this thousands of times, and pathlib would triple its cost.
            return os.stat(f"{self._root}/{name}").st_size  # noqa: PTH116
        except OSError:
            return None


def _write_atomically(path: Path, data: bytes) -> None:
    """Compares first: an object is usually there already, but one that is damaged must be replaced."""
    try:
        if path.read_bytes() == data:
            return
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
