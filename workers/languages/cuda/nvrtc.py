"""Calls NVRTC, from its pinned wheel: a `Program` goes in, and its PTX, its cubin and its symbols come out."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import replace_libm
from workers.languages.cuda.file_view import FileView
from workers.spec.toolchain import file_in_package

# These are values of `nvrtcResult`.
_OUT_OF_MEMORY, _INVALID_OPTION, _COMPILATION = 1, 5, 6


@dataclass(frozen=True)
class Program:
    path: str
    source: bytes
    # Each is a path and its bytes.
    headers: tuple[tuple[str, bytes], ...]
    flags: tuple[str, ...]
    instantiations: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    ptx: str
    # This is empty for a virtual architecture.
    cubin: bytes
    log: str
    # This maps each instantiation to its symbol.
    symbols: dict[str, str]


class Rejected(Exception):
    """NVRTC has found errors in the source or in its flags."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


@functools.cache
def _library() -> tuple[ctypes.CDLL, FileView]:
    path = file_in_package("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    # NVRTC opens its builtins by name, which would find a toolkit's on LD_LIBRARY_PATH unless these were loaded first.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    replace_libm(path)
    library = ctypes.CDLL(str(path))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library, FileView(path)


def compile_program(program: Program, precompiled: BinaryIO | None = None, *more_flags: str) -> Compiled:
    (library, view), handle = _library(), ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := library[f"nvrtc{name}"](*arguments):
            raise ToolError(f"nvrtc{name} failed: {library.nvrtcGetErrorString(status).decode()}")

    def fetch(what: str) -> bytes:
        call(f"Get{what}Size", handle, ctypes.byref(size := ctypes.c_size_t()))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            call(f"Get{what}", handle, buffer)
        return buffer.raw[: size.value]

    def symbol_of(instantiation: str) -> str:
        call("GetLoweredName", handle, instantiation.encode(), ctypes.byref(symbol := ctypes.c_char_p()))
        return (symbol.value or b"").decode()

    view.show(dict(program.headers), precompiled)
    call("CreateProgram", ctypes.byref(handle), program.source, program.path.encode(), 0, None, None)
    try:
        for instantiation in dict.fromkeys(program.instantiations):
            call("AddNameExpression", handle, instantiation.encode())
        flags = (*program.flags, *more_flags)
        status = library.nvrtcCompileProgram(handle, len(flags), _strings(flags))
        view.check()
        log = _text(fetch("ProgramLog"))
        if status == _OUT_OF_MEMORY:
            raise MemoryError
        if status in (_INVALID_OPTION, _COMPILATION):
            raise Rejected(log)
        if status:
            raise ToolError(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}: {log[:1000]}")
        symbols = {each: symbol_of(each) for each in program.instantiations}
        return Compiled(_text(fetch("PTX")), fetch("CUBIN"), log, symbols)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(handle))


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
