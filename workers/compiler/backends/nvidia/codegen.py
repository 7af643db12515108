"""NVVM to PTX, and PTX to a cubin."""

import ctypes
import functools
import re
from dataclasses import dataclass

from workers.compiler.backends.device_libraries import library_for
from workers.compiler.backends.image import Image, Optimized, Usage, describe
from workers.compiler.ir.contexts import to_llvm_ir
from workers.compiler.schedules.gpu.stage import DeviceModule, Geometry
from workers.compiler.tools import llvm
from workers.compiler.tools.elf import check_whole
from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import replace_libm
from workers.spec.targets import Target
from workers.spec.toolchain import tool_path

_TRIPLE = "nvptx64-nvidia-cuda"
# Versions that added instructions which these kernels use. PTX for one of them assembles for any later GPU, so a
# build for several GPUs runs LLVM once.
_PTX_GENERATIONS = (80, 70, 60, 53, 50)
_FLUSH_TO_ZERO = '!llvm.module.flags = !{!0}\n!0 = !{i32 4, !"nvvm-reflect-ftz", i32 1}'
_PTX_INPUT = 2
# Each matches a logical shift of 64 bits by a count that is not a constant.
_WIDE_SHIFT_IN_PTX = re.compile(r"\bsh[lr]\.[bu]64\s[^;]*%r\d+;")
_WIDE_SHIFT = re.compile(
    r"^(?P<start>  \S+ = (?:shl|lshr)(?: \w+)*? (?P<type>i64|<\d+ x i64>) .*, )(?P<count>%[\w.]+)", re.MULTILINE
)


@dataclass(frozen=True)
class Ptx:
    text: str
    functions: tuple[Geometry, ...]

    def __str__(self) -> str:
        return self.text


def machine_for(target: Target) -> llvm.Machine:
    version = int(target.processor.removeprefix("sm_").rstrip("af"))
    # Left alone, LLVM writes the oldest PTX that knows the processor, and shuffles need version 6.0.
    features = "+ptx60" if version < 70 else ""
    if target.kind == "ptx":
        return llvm.Machine(_TRIPLE, target.processor, features)
    return llvm.Machine(_TRIPLE, f"sm_{next(each for each in _PTX_GENERATIONS if each <= version)}", features)


def optimize(amended: DeviceModule, settings: tuple[llvm.Machine, bool]) -> Optimized:
    machine, enable_ftz = settings
    libraries: list[bytes | str] = [*library_for(amended.inner, "libdevice"), *[_FLUSH_TO_ZERO] * enable_ftz]
    module = llvm.parse(to_llvm_ir(amended.inner), machine, *libraries)
    llvm.optimize(module, machine, {function.name for function in amended.functions})
    return Optimized(module, amended.functions)


def to_ptx(optimized: Optimized, machine: llvm.Machine) -> Ptx:
    text = llvm.emit_assembly(optimized.module, machine)
    if _WIDE_SHIFT_IN_PTX.search(text) and (masked := _mask_wide_shifts(code := str(optimized.module))) != code:
        text = llvm.emit_assembly(llvm.parse(masked, machine), machine)
    return Ptx(text, optimized.functions)


def _mask_wide_shifts(code: str) -> str:
    """Mask each 64-bit shift's count that is also compared, which hides it from a faulty combine and changes no value.

    LLVM 22 turns `count < 64 ? x << count : 0` into PTX's clamping shift, which reads only 32 bits of the count. So a
    count of 2^32 + 1 would shift by 1. This must follow the optimizer, which would take the mask out again.
    """

    compared = set(re.findall(r"= icmp [^%\n]*(%[\w.]+)", code))

    def masked(shift: re.Match[str]) -> str:
        if shift["count"] not in compared:
            return shift[0]
        name, mask = f"%masked.{shift.start()}", "63" if shift["type"] == "i64" else "splat (i64 63)"
        return f"  {name} = and {shift['type']} {shift['count']}, {mask}\n{shift['start']}{name}"

    return _WIDE_SHIFT.sub(masked, code)


def ptx_image(ptx: Ptx, _: None) -> Image:
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)^}", ptx.text, re.DOTALL | re.MULTILINE))
    arrays = re.findall(r"\.shared \.align (\d+) \.[a-z](\d+) ([\w$]+)(?:\[(\d+)\])?;", ptx.text)

    def usage(function: str) -> Usage:
        names, end = set(re.findall(r"[\w$]+", bodies[function])) if arrays else (), 0
        for alignment, bits, name, count in arrays:
            if name in names:
                end += -end % int(alignment) + int(bits) // 8 * int(count or 1)
        return Usage(shared_memory=end)

    return Image({"ptx": ptx.text.encode()}, describe(ptx.functions, usage), lambda: ptx.text)


def cubin_image(ptx: Ptx, processor: str) -> Image:
    cubin, report = _assemble(ptx.text, processor)
    check_whole(cubin, "nvJitLink")
    return Image({"cubin": cubin}, describe(ptx.functions, functools.partial(_usage, report)), lambda: report)


def _usage(report: str, function: str) -> Usage:
    own = report.partition(f"Function properties for {function}\n")[2].partition("Compiling entry function")[0]

    def figure(pattern: str) -> int | None:
        return int(match[1]) if (match := re.search(pattern, own)) else None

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
    """The cubin, and the assembler's report on it."""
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
