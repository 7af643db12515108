"""libdevice and OCML, cut down to the functions that a kernel calls.

Parsing a whole library costs more than compiling a kernel, so its bitcode is read lazily.
"""

import ctypes
import functools

from workers.compiler.ir.core import Op, body_of, ops_in, symbol_of
from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.llvm_c import LINK_ONCE_LINKAGE, ask, bitcode_of, call
from workers.spec.toolchain import tool_path


def _make_link_once(module: int) -> None:
    """Mark every definition link-once, so that the linker takes a function only when something calls it."""
    function = call.GetFirstFunction(module)
    while function:
        if not ask.IsDeclaration(function):
            call.SetLinkage(function, LINK_ONCE_LINKAGE)
        function = call.GetNextFunction(function)


def library_for(module: Op, library: str) -> list[bytes]:
    """Return bitcode that defines the functions that `module` declares, or an empty list if it declares none."""
    declared = [op for op in ops_in(body_of(module)) if op.name == "llvm.func" and not len(op.regions[0].blocks)]
    return [_extract(library, tuple(sorted(map(symbol_of, declared))))] if declared else []


@functools.cache
def _contents(library: str) -> bytes:
    return tool_path(library).read_bytes()


@functools.lru_cache(maxsize=512)
def _extract(library: str, names: tuple[str, ...]) -> bytes:
    """Link the library into a module that declares only these names, which pulls in them and what they call."""
    context, bitcode = call.ContextCreate(), _contents(library)
    try:
        buffer = call.CreateMemoryBufferWithMemoryRange(bitcode, len(bitcode), b"", 0)
        lazy = ctypes.c_size_t()
        if ask.GetBitcodeModuleInContext2(context, buffer, ctypes.byref(lazy)):
            raise ToolError(f"{tool_path(library)} is not readable bitcode")
        # OCML's functions are link-once already.
        if library != "ocml":
            _make_link_once(lazy.value)
        wanted = call.ModuleCreateWithNameInContext(b"", context)
        # The linker matches by name, and replaces a declaration whatever its type.
        any_type = call.FunctionType(call.VoidTypeInContext(context), 0, 0, 0)
        for name in names:
            if not call.GetNamedFunction(lazy.value, name.encode()):
                raise ToolError(f"{library} has no function {name}")
            call.AddFunction(wanted, name.encode(), any_type)
        if ask.LinkModules2(wanted, lazy.value):
            raise ToolError(f"cannot link {', '.join(names)} from {library}")
        return bitcode_of(wanted)
    finally:
        call.ContextDispose(context)
