"""The files that a source may include, under the relative paths by which the compiler will know them.

Those are the files under the source's folder, the manifest's and each include directory. Their paths start from the
folder that holds all of these, so they are the same in every checkout. An absolute include directory that lies
elsewhere, such as a library's in /opt, is called `@1`, `@2` and so on, wherever it is installed.
"""

import codecs
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cache.keys import digest_of
from farm.frontends.languages.front_end import SourceFile
from farm.spec.kernels import BadOption, Origin, read_source


@dataclass(frozen=True, eq=False)
class TreeFile:
    path: str
    text: bytes
    digest: str
    origin: Origin

    @staticmethod
    def of(path: str, label: str, data: bytes) -> "TreeFile":
        """Drop what the compiler ignores, so that a checkout on Windows has the same keys."""
        text = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return TreeFile(path, text, digest_of(text), Origin(label, text))


@dataclass(frozen=True)
class Found:
    file: TreeFile
    # An `#include_next` in the file goes on from this position among the include directories.
    next_folder: int


class SourceTree:
    def __init__(self, file: SourceFile, include_dirs: Sequence[str]) -> None:
        given = [_absolute((file.manifest_folder or Path()) / each.replace("\\", "/")) for each in include_dirs]
        for name, folder in zip(include_dirs, given, strict=True):
            if not os.path.isdir(folder):  # noqa: PTH112
                raise BadOption(f"the include directory {name[:200]!r} is not a folder", ("include_dirs",))
        own = [_absolute(each) for each in (file.path and file.path.parent, file.manifest_folder) if each]
        own += [folder for name, folder in zip(include_dirs, given, strict=True) if not Path(name).is_absolute()]
        own += [folder for folder in given if any(each.is_relative_to(folder) for each in own)]
        self._root = Path(os.path.commonpath(own)) if own else None
        # This maps the first part of a path, if that stands for a folder outside the root, to that folder.
        self._mounts: dict[str, Path] = {}
        self.include_dirs = tuple(map(self._path_of, given))
        self._allowed = [*own, *given]
        self._files: dict[str, TreeFile | None] = {}
        path = self._path_of(_absolute(file.path)) if file.path else "kernel.cu"
        self.source = TreeFile.of(path, file.label, file.text)

    def find(self, name: str, beside: TreeFile | None, first_folder: int = 0) -> Found | None:
        """Search as the compiler does: in the folder of `beside`, for a quoted name, and then the include directories.

        None means that the header is the toolchain's or is missing, which the compiler will tell.
        """
        if beside and (file := self._read(posixpath.join(posixpath.dirname(beside.path), name))):
            return Found(file, 0)
        for position, folder in enumerate(self.include_dirs[first_folder:], first_folder):
            if file := self._read(posixpath.join(folder, name)):
                return Found(file, position + 1)
        return None

    def _path_of(self, real: Path) -> str:
        for prefix, folder in {".": self._root, **self._mounts}.items():
            if folder and real.is_relative_to(folder):
                return posixpath.normpath(f"{prefix}/{real.relative_to(folder).as_posix()}")
        self._mounts[prefix := f"@{len(self._mounts) + 1}"] = real
        return prefix

    def _read(self, path: str) -> TreeFile | None:
        if (path := posixpath.normpath(path)) not in self._files:
            real = self._real(path)
            is_file = real and os.path.isfile(real)  # noqa: PTH113
            self._files[path] = TreeFile.of(path, _label(real), read_source(real)) if real and is_file else None
        return self._files[path]

    def _real(self, path: str) -> Path | None:
        first, _, rest = path.partition("/")
        if first in ("", "..") or not path.isprintable():
            return None
        real = self._mounts[first] / rest if first in self._mounts else self._root and self._root / path
        return real if real and any(map(real.is_relative_to, self._allowed)) else None


def _absolute(path: Path) -> Path:
    """Resolve `..` and not links, as the compiler's view of the tree does."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _label(real: Path) -> str:
    return str(real.relative_to(Path.cwd()) if real.is_relative_to(Path.cwd()) else real)
