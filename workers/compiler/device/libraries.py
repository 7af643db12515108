"""libdevice and OCML, cut down to the functions that a kernel calls.

Parsing a whole library costs more than compiling a kernel. llvmlite cannot read bitcode lazily, so this goes through
the C interface of the LLVM that MLIR has already loaded.
"""

import ctypes
import functools
from typing import Any

from workers.compiler.diagnostics import ToolError
from workers.compiler.ir import Op, body_of, ops_in, symbol_of
from workers.toolchain import tool_path

_LINK_ONCE_ODR = 3
_llvm = ctypes.CDLL(str(tool_path("libllvm")))


def _call(name: str, *arguments: Any, returns: Any = ctypes.c_size_t) -> Any:
    function = getattr(_llvm, f"LLVM{name}")
    function.restype = returns
    return function(*(ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments))


def _make_link_once(module: int) -> None:
    """The linker takes a link-once function only when something asks for it. OCML's are so already."""
    function = _call("GetFirstFunction", module)
    while function:
        if not _call("IsDeclaration", function, returns=ctypes.c_int):
            _call("SetLinkage", function, _LINK_ONCE_ODR)
        function = _call("GetNextFunction", function)


def library_for(module: Op, library: str) -> list[bytes]:
    """Bitcode that defines what `module` declares: one piece, or none if it declares nothing."""
    declared = [op for op in ops_in(body_of(module)) if op.name == "llvm.func" and not len(op.regions[0].blocks)]
    return [_extract(library, tuple(sorted(map(symbol_of, declared))))] if declared else []


@functools.cache
def _contents(library: str) -> bytes:
    return tool_path(library).read_bytes()


@functools.lru_cache(maxsize=512)
def _extract(library: str, names: tuple[str, ...]) -> bytes:
    context, bitcode = _call("ContextCreate"), _contents(library)
    try:
        buffer = _call("CreateMemoryBufferWithMemoryRange", bitcode, len(bitcode), b"", 0)
        lazy = ctypes.c_size_t()
        if _call("GetBitcodeModuleInContext2", context, buffer, ctypes.byref(lazy), returns=ctypes.c_int):
            raise ToolError(f"{tool_path(library)} is not readable bitcode")
        if library != "ocml":
            _make_link_once(lazy.value)
        wanted = _call("ModuleCreateWithNameInContext", b"", context)
        any_type = _call("FunctionType", _call("VoidTypeInContext", context), 0, 0, 0)
        for name in names:
            if not _call("GetNamedFunction", lazy.value, name.encode()):
                raise ToolError(f"{library} has no function {name}")
            _call("AddFunction", wanted, name.encode(), any_type)
        if _call("LinkModules2", wanted, lazy.value, returns=ctypes.c_int):
            raise ToolError(f"cannot link {', '.join(names)} from {library}")
        written = _call("WriteBitcodeToMemoryBuffer", wanted)
        extracted = ctypes.string_at(_call("GetBufferStart", written), _call("GetBufferSize", written))
        _call("DisposeMemoryBuffer", written)
        return extracted
    finally:
        _call("ContextDispose", context)
