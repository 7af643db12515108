"""Checks on output paths, which keep a slip such as `farm build --junit farm.toml` from destroying a file."""

from pathlib import Path
from typing import NamedTuple

from farm.errors import UsageError


class FileKind(NamedTuple):
    name: str
    suffix: str
    first_bytes: bytes

    def check_replaceable(self, path: Path) -> None:
        """Raise if the path is `-`, or a file that is not empty and has neither this kind's suffix nor first bytes."""
        if str(path) == "-":
            raise UsageError(f"{self.name} needs a file's name: `-` does not stand for standard output")
        if path.is_file() and path.suffix != self.suffix:
            with path.open("rb") as file:
                if file.read(len(self.first_bytes)) not in (b"", self.first_bytes):
                    raise UsageError(f"{path} is not {self.name}, so it is not overwritten: give another name")


REPORT = FileKind("a JUnit report", ".xml", b"<?xml")
LOCK_FILE = FileKind("a lock file", ".lock", b"{")
ARCHIVE = FileKind("an archive", ".zip", b"PK")


def clear_report(path: Path | None) -> None:
    """Delete an earlier JUnit report, so that it is not mistaken for that of a build which breaks off."""
    if path:
        REPORT.check_replaceable(path)
        if path.is_file():
            path.unlink()
