"""Gives NVRTC a file system of its own, so that a source can read nothing else of the worker's disk.

NVRTC opens whatever path an `#include` or a `#line` names, and has no option against that. But it reaches the system
only through libc, so this replaces those of its imports that take a path, in its global offset table. It then sees:

    /src            the working folder, with the shard's headers, which are in memory
    /cuda/include   the headers of the toolchain's wheels, and those of `standard_headers.py`
    /RANDOM.pch     the precompiled header, if there is one

Every other path does not exist. The clock stands at the start of 1970, in UTC, and the environment is empty. So
`__FILE__`, `__DATE__` and line information are the same on every worker.
"""

import ctypes
import errno
import functools
import os
import posixpath
import stat
import struct
import uuid
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from typing import Any, BinaryIO

from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import redirect
from workers.languages.cuda.standard_headers import STANDARD_HEADERS
from workers.spec.toolchain import file_in_package

TOOLCHAIN_FOLDER = "/cuda/include"
# This file exists only in some compiles of a shard, so no source may be able to name it.
PRECOMPILED_HEADER = f"/{uuid.uuid4().hex}.pch"
_WORKING_FOLDER = "/src"
_WHEELS = ("runtime", "cccl", "nvcc")
# This is x86-64's `struct stat`, with only the device, the inode, the link count, the mode and the size filled in.
_STAT = struct.Struct("<QQQI20xq88x")
_START_OF_TIME = ctypes.create_string_buffer(b"Thu Jan  1 00:00:00 1970\n")
# These imports take a path or start a program, and compiling needs none of them. The second group returns pointers.
_FAILING = ("open", "access", "readlink", "statfs", "chdir", "mkdir", "rmdir", "system", "fork")
_GIVING_NULL = ("opendir", "realpath", "getenv")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fdopen.restype = _libc.fopen.restype = c_void_p


@functools.cache
def _wheel_folders() -> list[Path]:
    return [file_in_package(f"nvidia-cuda-{each}-cu12", f"nvidia/cuda_{each}/include") for each in _WHEELS]


@functools.lru_cache(maxsize=8192)
def _in_toolchain(path: str) -> Path | None:
    """Return the real file or folder for a normalized path, if it is the toolchain's."""
    if not f"{path}/".startswith(f"{TOOLCHAIN_FOLDER}/") or path.endswith((".py", ".pyc", "__pycache__")):
        return None
    candidates = (folder / path[len(TOOLCHAIN_FOLDER) + 1 :] for folder in _wheel_folders())
    # Unlike `Path.exists`, this takes a name that is too long for a missing file.
    return next(filter(os.path.exists, candidates), None)


class FileView:
    """Takes over a library's view of the system, for the life of the process."""

    def __init__(self, library: Path) -> None:
        self._files: dict[str, bytes] = {}
        self._folders: set[str] = set()
        self._inodes: dict[str, int] = {}
        self._precompiled: Path | None = None
        self._fault: Exception | None = None
        describe = self._callback(self._stat, -1, c_int, c_int, c_char_p, c_void_p)
        open_stream = self._callback(self._fopen, None, c_void_p, c_char_p, c_char_p)
        # The library holds only the addresses of these, so this keeps them alive.
        self._replacements = {
            **dict.fromkeys(_FAILING, self._callback(lambda: _missing(-1), -1, c_long)),
            **dict.fromkeys(_GIVING_NULL, self._callback(lambda: _missing(None), None, c_void_p)),
            # What NVRTC writes is in memory, and has no name to remove.
            **dict.fromkeys(("unlink", "remove"), self._callback(lambda: 0, -1, c_int)),
            **dict.fromkeys(("__xstat", "__lxstat"), describe),
            **dict.fromkeys(("fopen", "fopen64"), open_stream),
            "getcwd": self._callback(_getcwd, None, c_void_p, c_void_p, c_size_t),
            "time": self._callback(_time, 0, c_long, c_void_p),
            "ctime": self._callback(lambda: ctypes.addressof(_START_OF_TIME), None, c_void_p),
            "localtime_r": _libc.gmtime_r,
        }
        found = redirect(library, {name.encode(): each for name, each in self._replacements.items()})
        if absent := self._replacements.keys() - {name.decode() for name in found}:
            raise ToolError(f"{library.name} does not import {min(absent)}, so its access to files cannot be confined")

    def show(self, headers: Mapping[str, bytes], precompiled: BinaryIO | None) -> None:
        """Make these the only files in the working folder."""
        self._files = {f"{TOOLCHAIN_FOLDER}/{name}": text.encode() for name, text in STANDARD_HEADERS.items()}
        self._files |= {f"{_WORKING_FOLDER}/{path}": text for path, text in headers.items()}
        self._folders = {_WORKING_FOLDER, *(str(each) for path in self._files for each in Path(path).parents)}
        self._precompiled = Path(f"/proc/self/fd/{precompiled.fileno()}") if precompiled else None
        self._inodes, self._fault = {}, None

    def check(self) -> None:
        """Raise what went wrong in a callback. The library took it for a missing file, so its error misleads."""
        if self._fault:
            raise self._fault

    def _callback(self, function: Callable[..., Any], on_fault: int | None, *types: Any) -> Any:
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                self._fault = error
                return _missing(on_fault)

        return ctypes.CFUNCTYPE(*types, use_errno=True)(guarded)

    def _stat(self, version: int, name: bytes, into: int) -> int | None:
        path = _normalized(name)
        if path in self._files or path in self._folders:
            is_folder, size = path not in self._files, len(self._files.get(path, b""))
        elif real := self._precompiled if path == PRECOMPILED_HEADER else _in_toolchain(path):
            is_folder, size = real.is_dir(), real.stat().st_size
        else:
            return _missing(-1)
        # `#pragma once` knows a file by its inode.
        inode = self._inodes.setdefault(path, len(self._inodes) + 1)
        mode = stat.S_IFDIR | 0o555 if is_folder else stat.S_IFREG | 0o444
        ctypes.memmove(into, _STAT.pack(1, inode, 1, mode, 0 if is_folder else size), _STAT.size)
        return 0

    def _fopen(self, name: bytes, mode: bytes) -> int | None:
        path = _normalized(name)
        if path == PRECOMPILED_HEADER and self._precompiled:
            stream: int | None = _libc.fopen(bytes(self._precompiled), mode)
            return stream
        if mode not in (b"r", b"rb"):
            # Only a temporary file is written, and it is read back through the same stream.
            descriptor = os.memfd_create("temporary")
        elif path in self._files:
            descriptor = os.memfd_create("header")
            os.pwrite(descriptor, self._files[path], 0)
        elif (real := _in_toolchain(path)) and real.is_file():
            descriptor = os.open(real, os.O_RDONLY)
        else:
            return _missing(None)
        return int(_libc.fdopen(descriptor, mode))


def _normalized(name: bytes) -> str:
    """Resolve `..` in the text of a path, so that it cannot lead out of a real folder."""
    return posixpath.normpath(posixpath.join(_WORKING_FOLDER, name.decode(errors="surrogateescape")))


def _missing(result: int | None) -> int | None:
    ctypes.set_errno(errno.ENOENT)
    return result


def _getcwd(into: int | None, size: int) -> int | None:
    if not into or size <= len(_WORKING_FOLDER):
        return _missing(None)
    ctypes.memmove(into, f"{_WORKING_FOLDER}\0".encode(), len(_WORKING_FOLDER) + 1)
    return into


def _time(into: int | None) -> int:
    if into:
        c_long.from_address(into).value = 0
    return 0
