"""The device stage of an `sm_NN` target: nvJitLink assembles the PTX, and reports each function's resources."""

import ctypes
import functools
import re

from workers.compiler.backends.image import Image, Usage, describe
from workers.compiler.backends.nvidia.ptx import Ptx
from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import replace_libm
from workers.spec.toolchain import tool_path

# This is NVJITLINK_INPUT_PTX.
_PTX_INPUT = 2


def cubin_image(ptx: Ptx, processor: str) -> Image:
    cubin, report = _assemble(ptx.text, processor)
    check_whole(cubin, "nvJitLink")
    return Image({"cubin": cubin}, describe(ptx.functions, functools.partial(_usage, report)), lambda: report)


def _usage(report: str, function: str) -> Usage:
    """Read one function's figures from the report that `ptxas -v` prints."""
    section = report.partition(f"Function properties for {function}\n")[2].partition("Compiling entry function")[0]

    def figure(pattern: str) -> int | None:
        return int(match[1]) if (match := re.search(pattern, section)) else None

    return Usage(
        registers=figure(r"Used (\d+) registers"),
        shared_memory=figure(r"(\d+) bytes smem") or 0,
        spill_bytes=figure(r"(\d+) bytes spill stores"),
        stack_bytes=figure(r"(\d+) bytes stack frame"),
    )


@functools.cache
def _nvjitlink() -> ctypes.CDLL:
    replace_libm(tool_path("nvjitlink"))
    return ctypes.CDLL(str(tool_path("nvjitlink")))


def _assemble(ptx: str, processor: str) -> tuple[bytes, str]:
    """Return the cubin, and the assembler's report on it."""
    library, handle = _nvjitlink(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvJitLinkGet{what}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvJitLinkGet{what}")(handle, buffer)
        return buffer.raw[: size.value]

    options = [f"-arch={processor}".encode(), b"-no-cache", b"-verbose", b"-Xptxas=-v"]
    source = ptx.encode()
    try:
        # Each call returns 0 on success, so the first failure ends the chain.
        status = (
            library.nvJitLinkCreate(ctypes.byref(handle), len(options), (ctypes.c_char_p * len(options))(*options))
            or library.nvJitLinkAddData(handle, _PTX_INPUT, source, ctypes.c_size_t(len(source) + 1), b"kernels.ptx")
            or library.nvJitLinkComplete(handle)
        )
        if status:
            errors = fetch("ErrorLog").decode(errors="replace").strip("\0\n")
            raise ToolError(f"nvJitLink failed for {processor} with status {status}: {errors}")
        return fetch("LinkedCubin"), fetch("InfoLog").decode(errors="replace").rstrip("\0")
    finally:
        library.nvJitLinkDestroy(ctypes.byref(handle))
