"""Loads Triton so that its output depends on nothing of the worker's: no environment variable, libm, file or heap.

The IR can name any path. MLIR quotes the source line of a diagnostic's location, and AMD's assembler obeys `.incbin` in
inline assembly. Both open files through libc, so that import is replaced in their libraries' global offset tables. They
can then open only Triton's own device libraries, and what is in the compile's scratch folder.
"""

import contextlib
import ctypes
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from ctypes import c_char_p, c_int
from pathlib import Path

from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import redirect, replace_libm
from workers.languages.triton.freed_memory import hold_deleted_blocks, release_blocks
from workers.spec.languages.triton import KNOBS

# Triton reads some of its knobs as it is imported.
for _name in [name for name in os.environ if re.fullmatch(KNOBS, name)]:
    del os.environ[_name]
# The farm has a process for each core already. The second keeps out any other package's back end for Triton.
os.environ.update(MLIR_DISABLE_MULTITHREADING="1", TRITON_BACKENDS_IN_TREE="1")

import triton  # noqa: E402
from triton import knobs  # noqa: E402
from triton._C import libtriton  # noqa: E402
from triton.backends.amd.compiler import get_amd_codegen_path  # noqa: E402
from triton.backends.compiler import GPUTarget, Language  # noqa: E402
from triton.compiler import make_backend  # noqa: E402

__all__ = ["GPUTarget", "Language", "confined", "ir", "knobs", "make_backend"]

ir = libtriton.ir
_libc = ctypes.CDLL(None, use_errno=True)
_open_folders = [Path(triton.__file__).parent.resolve() / "backends"]


def _open(name: bytes, flags: int, mode: int) -> int:
    # An exception must not leave a callback, since the caller would get an arbitrary descriptor.
    with contextlib.suppress(Exception):
        if any(map(Path(os.fsdecode(name)).resolve().is_relative_to, _open_folders)):
            return int(_libc.open(name, flags, mode))
    ctypes.set_errno(errno.ENOENT)
    return -1


_OPEN = ctypes.CFUNCTYPE(c_int, c_char_p, c_int, c_int, use_errno=True)(_open)
for _library in map(Path, (libtriton.__file__, get_amd_codegen_path())):
    replace_libm(_library)
    hold_deleted_blocks(_library)
    if not redirect(_library, {b"open": _OPEN}):
        raise ToolError(f"{_library.name} does not import open, so its access to files cannot be confined")
# Only the assembler's report says how many registers a kernel uses and spills.
knobs.nvidia.dump_ptxas_log = True


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """Run one compile. A new empty folder is the working one, holds Triton's temporary files, and may be read."""
    with tempfile.TemporaryDirectory(prefix="farm-triton-") as scratch, contextlib.chdir(scratch):
        _open_folders.append(Path(scratch).resolve())
        before, tempfile.tempdir = tempfile.tempdir, scratch
        try:
            yield
        finally:
            tempfile.tempdir = before
            _open_folders.pop()
            release_blocks()
