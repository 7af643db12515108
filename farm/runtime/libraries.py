"""Loads shared libraries from bytes. They stay loaded until the process ends, since ctypes never unloads one."""

import ctypes
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from farm.errors import ArtifactError


@functools.lru_cache(maxsize=4096)
def load_library(contents: bytes) -> ctypes.CDLL:
    """Load a shared library from a file in memory, which works even where temporary files may not be executed."""
    with os.fdopen(os.memfd_create("kernel-farm"), "wb") as file, tempfile.TemporaryDirectory() as folder:
        file.write(contents)
        file.flush()
        # Given a path that it has seen, the loader returns the library that it saw there. Descriptors' numbers are
        # reused, so each library is opened through a link that is named after its contents.
        unique = Path(folder, hashlib.sha256(contents).hexdigest())
        unique.symlink_to(f"/proc/self/fd/{file.fileno()}")
        try:
            return ctypes.CDLL(str(unique))
        except OSError as error:
            raise ArtifactError(f"cannot load the kernel's library: {error}") from None
