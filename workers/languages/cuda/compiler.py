"""The compiler of CUDA C++: a source and its headers go in, and a cubin or PTX comes out, with its kernels described.

One call of NVRTC makes both the PTX and the cubin, so the stage `ptx` has nearly all the time. The stage `device` only
reads the assembler's report.
"""

import codecs
import dataclasses

from workers.compiler.tools.elf import check_whole
from workers.languages.cuda import nvrtc
from workers.languages.cuda.errors import first_error
from workers.languages.cuda.file_view import TOOLCHAIN_FOLDER
from workers.languages.cuda.precompiled import compile_sharing_headers
from workers.languages.cuda.signatures import with_signature
from workers.languages.cuda.standard_headers import IMPLICIT_HEADER
from workers.languages.ptx_functions import functions_in
from workers.languages.unit import CodeError, DeviceCode, Unit
from workers.spec.languages.cuda import Cuda
from workers.spec.languages.language import SourceError

# Without a seed, the names of what has internal linkage hold a random number. The cache is a folder of the driver's.
# Without the last flag, a host function that is only declared, as those of cuda.h are, would be an error.
_ALWAYS = ("--frandom-seed=1", "--no-cache", "--device-int128", "--device-as-default-execution-space")


def compile_cuda(unit: Unit[Cuda]) -> DeviceCode:
    compiled = unit.stage("ptx", "ptx", lambda: _compile(unit), lambda made: made.ptx)
    return unit.stage("device", "txt", lambda: _describe(unit, compiled), lambda _: compiled.log)


def _compile(unit: Unit[Cuda]) -> nvrtc.Compiled:
    settings = unit.settings
    for path, text in {"": unit.source, **unit.files}.items():
        # NVRTC takes a C string, and would silently compile only what comes before the zero.
        if (zero := text.find(0)) >= 0:
            message, line = "the file has a zero byte, as UTF-16 and binary files do", text.count(b"\n", 0, zero) + 1
            raise CodeError(SourceError(message=message, hint="Save it as UTF-8.", file=path, line=line))
    source = unit.source.removeprefix(codecs.BOM_UTF8)
    program = nvrtc.Program(settings.path, source, tuple(unit.files.items()), _flags(unit), settings.instantiations)
    try:
        return compile_sharing_headers(program)
    except nvrtc.Rejected as rejected:
        raise CodeError(first_error(rejected.log, settings)) from None


def _flags(unit: Unit[Cuda]) -> tuple[str, ...]:
    settings = unit.settings
    flushes = unit.options.enable_ftz and not any(flag.startswith("--ftz") for flag in settings.flags)
    return (
        f"--gpu-architecture={unit.target.name}",
        *_ALWAYS,
        *(["--ptxas-options=-v"] if unit.target.kind == "cubin" else []),
        *(["--ftz=true"] if flushes else []),
        *settings.flags,
        *(f"--include-path={folder}" for folder in (*settings.include_dirs, TOOLCHAIN_FOLDER)),
        f"--pre-include={TOOLCHAIN_FOLDER}/{IMPLICIT_HEADER}",
        *(f"--define-macro={name}={value}" for name, value in settings.defines.items()),
    )


def _describe(unit: Unit[Cuda], compiled: nvrtc.Compiled) -> DeviceCode:
    is_cubin = unit.target.kind == "cubin"
    if is_cubin:
        check_whole(compiled.cubin, "NVRTC")
    functions = [with_signature(each) for each in functions_in(compiled.ptx, compiled.log if is_cubin else None)]
    if not functions:
        hint = 'A template needs `instantiations`, such as ["scale<float, 4>"].'
        raise CodeError(SourceError(message="the source has no `__global__` function to build", hint=hint))
    spellings = {symbol: instantiation for instantiation, symbol in compiled.symbols.items()}
    named = (dataclasses.replace(each, source_name=spellings.get(each.name, each.source_name)) for each in functions)
    image = compiled.cubin if is_cubin else compiled.ptx.encode()
    return DeviceCode(image, tuple(named), compiled.ptx, metadata={"instantiations": compiled.symbols})
