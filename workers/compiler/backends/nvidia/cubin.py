"""The device stage of an `sm_NN` target: NVIDIA's assembler makes a cubin, and reports each function's resources.

nvJitLink assembles and links a whole program in this process. It cannot stop in between, so one kernel of a model goes
through the program `ptxas`, which makes a relocatable cubin. Linking those gives what nvJitLink makes of all their PTX.

In relocatable code, which nvJitLink makes too, the slow path of a division or a square root is an external function.
Wherever a kernel calls one, the assembler makes each of its `wgmma`s wait for the one before. So a program with
`wgmma` goes through `ptxas` alone, and such a kernel of a model becomes an *extensible whole program*, which has its
own copies of those functions and can still be linked.
"""

import ctypes
import functools
import os
import re
import subprocess
from collections.abc import Sequence

from workers.compiler.backends.image import Image, Usage, describe
from workers.compiler.backends.nvidia.ptx import Ptx
from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import replace_libm
from workers.spec.toolchain import tool_path

# These are NVJITLINK_INPUT_CUBIN and NVJITLINK_INPUT_PTX.
_CUBIN_INPUT, _PTX_INPUT = 1, 2
# An extensible whole program has this `e_type`, which is ET_LOPROC.
_TYPE_FIELD, _EXTENSIBLE = slice(16, 18), b"\x00\xff"
_DYNAMIC_SHARED_MEMORY = ".version 8.0\n.target sm_90a\n.address_size 64\n.extern .shared .align 16 .b8 dynamic[];\n"


def cubin_image(ptx: Ptx, processor: str) -> Image:
    if _has_wgmma(ptx):
        cubin, report = _assemble(ptx.text, processor)
    else:
        # PTX is passed with the zero that ends it.
        cubin, report = _link([ptx.text.encode() + b"\0"], _PTX_INPUT, processor)
    return Image({"cubin": cubin}, describe(ptx.functions, functools.partial(usage_in, report)), lambda: report)


def cubin_object(ptx: Ptx, processor: str) -> Image:
    cubin, report = _assemble(ptx.text, processor, "--extensible-whole-program" if _has_wgmma(ptx) else "-c")
    return Image({"object": cubin}, describe(ptx.functions, functools.partial(usage_in, report)), lambda: report)


def link_cubin(objects: Sequence[bytes], processor: str) -> bytes:
    if any(each[_TYPE_FIELD] == _EXTENSIBLE for each in objects):
        # On Hopper, a kernel's dynamic shared memory starts after 1 KiB that the system reserves. The linker adds that
        # to the kernel's size only if some relocatable object declares dynamic shared memory.
        objects = [*objects, _assemble(_DYNAMIC_SHARED_MEMORY, processor, "-c")[0]]
    return _link(objects, _CUBIN_INPUT, processor)[0]


def _assemble(text: str, processor: str, *flags: str) -> tuple[bytes, str]:
    """Return the cubin that `ptxas` makes of PTX, and its report on it."""
    with os.fdopen(os.memfd_create("cubin"), "rb") as output:
        path = f"/proc/self/fd/{output.fileno()}"
        command = [str(tool_path("ptxas")), *flags, "-v", f"-arch={processor}", "-o", path, "-"]
        done = subprocess.run(command, input=text.encode(), capture_output=True, pass_fds=[output.fileno()])
        cubin, report = output.read(), done.stderr.decode(errors="replace")
    if done.returncode < 0:
        # A killed assembler is a crash, which is tried again, just as if it had run in this process.
        os.kill(os.getpid(), -done.returncode)
    if done.returncode:
        raise ToolError(f"ptxas failed for {processor} with status {done.returncode}: {report.strip()}")
    check_whole(cubin, "ptxas")
    return cubin, report


def _has_wgmma(ptx: Ptx) -> bool:
    return "wgmma.mma_async" in ptx.text


def usage_in(report: str, function: str) -> Usage:
    """Read one function's figures from the report that `ptxas -v` prints."""
    section = report.partition(f"Function properties for {function}\n")[2].partition("Compiling entry function")[0]
    # The linker's report follows the last function's, and counts the shared memory that the system reserves.
    section = section.partition("\ninfo ")[0]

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


def _link(inputs: Sequence[bytes], kind: int, processor: str) -> tuple[bytes, str]:
    """Return the cubin that nvJitLink makes of inputs of one kind, and its report on it."""
    library, handle = _nvjitlink(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvJitLinkGet{what}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvJitLinkGet{what}")(handle, buffer)
        return buffer.raw[: size.value]

    options = [f"-arch={processor}".encode(), b"-no-cache", b"-verbose", b"-Xptxas=-v"]
    try:
        # Each call returns 0 on success, so the first failure ends the chain.
        status = library.nvJitLinkCreate(ctypes.byref(handle), len(options), (ctypes.c_char_p * len(options))(*options))
        for data in inputs:
            status = status or library.nvJitLinkAddData(handle, kind, data, ctypes.c_size_t(len(data)), b"kernels.ptx")
        if status := status or library.nvJitLinkComplete(handle):
            errors = fetch("ErrorLog").decode(errors="replace").strip("\0\n")
            raise ToolError(f"nvJitLink failed for {processor} with status {status}: {errors}")
        check_whole(cubin := fetch("LinkedCubin"), "nvJitLink")
        return cubin, fetch("InfoLog").decode(errors="replace").rstrip("\0")
    finally:
        library.nvJitLinkDestroy(ctypes.byref(handle))
