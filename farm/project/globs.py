"""Expands the paths in a manifest, which may hold wildcards, into files."""

import glob
import re
from pathlib import Path

from farm.errors import UsageError

_MAX_PATTERN_LENGTH, _MAX_PATTERN_PARTS, _MAX_RECURSIONS = 4096, 100, 3


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files that match a pattern relative to a folder, in order. Raise if there are none."""
    if not pattern.isprintable():
        raise UsageError(f"{pattern!r} holds a control character. Write paths with / between folders.")
    pattern = pattern.replace("\\", "/")
    _check_pattern(pattern)
    # The literal path is tried first, since a file's own name may hold a wildcard such as `[`.
    for each in (glob.escape(pattern), pattern):
        matches = sorted(glob.glob(each, root_dir=folder, recursive=True))  # noqa: PTH207
        if files := [folder / match for match in matches if (folder / match).is_file()]:
            return files
    raise UsageError(f"no file matches '{pattern}'. Paths are relative to the manifest's folder.")


def _check_pattern(pattern: str) -> None:
    """Refuse a glob that would take exponential time, by visiting the same folders again and again."""
    parts = pattern.split("/")
    if len(pattern) > _MAX_PATTERN_LENGTH or len(parts) > _MAX_PATTERN_PARTS:
        raise UsageError(f"a path has at most {_MAX_PATTERN_LENGTH:,} characters and {_MAX_PATTERN_PARTS} folders")
    if parts.count("**") > _MAX_RECURSIONS or re.search(r"[*?].*/\.\./.*[*?]", pattern):
        raise UsageError(f"a path has at most {_MAX_RECURSIONS} of `**`, and no `..` between wildcards")
