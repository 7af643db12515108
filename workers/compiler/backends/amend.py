"""The amend stage: what the host program guarantees goes onto the kernels' arguments.

    llvm.func @kernel(%input: !llvm.ptr<1> {llvm.align = 16 : i64, llvm.noalias}, ...)

Equal sizes and unit strides need no attribute, because outlining has already left them out of the arguments.
"""

from collections.abc import Collection

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, body_of, definitions_in, integers, symbol_of
from workers.compiler.kernels.kernel import ALIGNMENT
from workers.compiler.schedules.gpu.block import SHARED_PARAMETERS, SHARES_BUFFERS
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.schedules.gpu.user_kernel import is_user_kernel
from workers.compiler.stages import Stage


def amend(lowered: DeviceModule, enable_ftz: bool) -> DeviceModule:
    """Annotate a copy of the kernels. With `enable_ftz`, tell LLVM to flush f32 subnormals in every function."""
    amended = lowered.copy()
    annotate_buffers(amended.inner, {function.name for function in amended.functions})
    if enable_ftz:
        for function in definitions_in(amended.inner, "llvm.func"):
            function.attributes["denormal_fp_math_f32"] = back.string("preserve-sign,preserve-sign")
    return amended


AMEND = Stage("amend", amend, lambda _, options: options.enable_ftz)


def annotate_buffers(module: Op, kernels: Collection[str]) -> None:
    """Mark each buffer as aligned and, in the compiler's own kernels, as `noalias`.

    Two parameters may be the same buffer only if both are just read. A kernel that works in place takes that buffer as
    one parameter, for its input and its output. The CPU backend calls this too, for the functions that hold its loops.

    `noalias` also tells LLVM that no other thread changes the memory, so it moves accesses across barriers. Most
    kernels' threads pass values only through shared memory. Those of a routine or a user's kernel may use any buffer,
    and those of a chain use the one that links its kernels.
    """
    for function in definitions_in(module, "llvm.func"):
        if symbol_of(function) in kernels:
            is_shared = is_user_kernel(function) or SHARES_BUFFERS in function.attributes
            shared = (
                integers(function.attributes[SHARED_PARAMETERS]) if SHARED_PARAMETERS in function.attributes else ()
            )
            per_argument = []
            for position, argument in enumerate(body_of(function).arguments):
                alias = "" if is_shared or position in shared else ", llvm.noalias"
                is_buffer = str(argument.type).startswith(POINTER)
                per_argument.append(f"{{llvm.align = {ALIGNMENT} : i64{alias}}}" if is_buffer else "{}")
            function.attributes["arg_attrs"] = back.attribute(f"[{', '.join(per_argument)}]")
