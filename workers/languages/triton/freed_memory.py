"""Keeps Triton's LLVM from giving a deleted instruction's address to a new one during a compile.

LLVM's uniformity analysis is a set of addresses, which the pass `reassociate` does not update as it deletes. A new
instruction that gets such an address counts as uniform, and the operands of its users are then put in another order.
Whether that happens depends on all that the process has allocated before, so Triton alone compiles some kernels for AMD
in two ways. Here a library's unsized `operator delete`, which is the one that instructions use, only links each block
into a list. So no address is reused, and no pass can mistake a new instruction for a deleted one.
"""

import ctypes
from pathlib import Path

from llvmlite import binding

from workers.compiler.tools.errors import ToolError
from workers.compiler.tools.libm.binding import redirect

_OPERATOR_DELETE = b"_ZdlPv"
# One compile deletes tens of thousands of blocks, so a callback in Python would slow it by a tenth.
_CODE = """
@held = internal global ptr null
declare void @free(ptr)

define void @hold(ptr %block) {
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %done, label %link
link:
  %next = atomicrmw xchg ptr @held, ptr %block monotonic
  store ptr %next, ptr %block
  br label %done
done:
  ret void
}

define void @release() {
start:
  %first = atomicrmw xchg ptr @held, ptr null monotonic
  br label %test
test:
  %block = phi ptr [%first, %start], [%next, %unlink]
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %done, label %unlink
unlink:
  %next = load ptr, ptr %block
  call void @free(ptr %block)
  br label %test
done:
  ret void
}
"""
binding.initialize_native_target()
binding.initialize_native_asmprinter()
_engine = binding.create_mcjit_compiler(
    binding.parse_assembly(_CODE), binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
)
_engine.finalize_object()
_hold = ctypes.c_void_p(_engine.get_function_address("hold"))
_release = ctypes.CFUNCTYPE(None)(_engine.get_function_address("release"))
# The libraries still delete as the process exits, so the code must never be unloaded.
_engine.detach()


def hold_deleted_blocks(library: Path) -> None:
    """Make what this library deletes stay allocated until the next call of `release_blocks`."""
    if not redirect(library, {_OPERATOR_DELETE: _hold}):
        raise ToolError(f"{library.name} does not import operator delete, so its results cannot be made repeatable")


def release_blocks() -> None:
    _release()
