"""Compiles a program that has instantiations from a precompiled header, which its other instantiations then share.

Parsing a header such as cooperative_groups.h takes several times as long as compiling a small kernel. But NVRTC names
some symbols differently with a precompiled header than without. So whether one is used depends on the program alone,
and never on what this process has compiled before: one that is not in memory is made first, in a pass of its own.
"""

import contextlib
import dataclasses
import os
from typing import BinaryIO

from cachetools import LRUCache, cached

from workers.languages.cuda.file_view import PRECOMPILED_HEADER
from workers.languages.cuda.nvrtc import Compiled, Program, Rejected, compile_program

# A header counts as at least the second size, which bounds the open files. NVRTC makes none of over 256 MiB.
_MAX_BYTES, _LEAST_BYTES = 512 * 2**20, 8 * 2**20


def compile_sharing_headers(program: Program) -> Compiled:
    if program.instantiations and (header := _precompiled(dataclasses.replace(program, instantiations=()))):
        # An error is reported from a plain compile, so that no fault of precompiling can fail a valid source.
        with contextlib.suppress(Rejected):
            return compile_program(program, header, f"--use-pch={PRECOMPILED_HEADER}")
    return compile_program(program)


def _size(header: BinaryIO | None) -> int:
    return os.fstat(header.fileno()).st_size if header else 0


@cached(LRUCache(_MAX_BYTES, lambda header: max(_size(header), _LEAST_BYTES)))
def _precompiled(program: Program) -> BinaryIO | None:
    """Return a file in memory with the headers that the source starts with, or None if NVRTC makes none."""
    header = os.fdopen(os.memfd_create("precompiled"), "rb")
    with contextlib.suppress(Rejected):
        compile_program(program, header, f"--create-pch={PRECOMPILED_HEADER}")
        return header if _size(header) else None
    return None
