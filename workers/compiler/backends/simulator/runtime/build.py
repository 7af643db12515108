"""Makes the `.ll` files of this folder into the two parts that a simulator image takes from them."""

import functools
from pathlib import Path

from workers.compiler.tools import llvm

# The address at which a kernel sees its shared memory. It fits in 32 bits, as on a GPU, and lies below where Linux
# puts programs and buffers. farm/runtime, which imports nothing of the compiler, repeats it to describe faults.
SHARED_START = 2**20


@functools.cache
def device_functions() -> str:
    """Return the LLVM IR of the functions that are inlined into each kernel."""
    return _text_of("device")


@functools.cache
def runtime_object(triple: str) -> bytes:
    """Return the object file of the scheduler and the checks. A process compiles it once, for all its kernels."""
    machine = llvm.Machine.baseline(triple, level=1)
    module = llvm.parse(_text_of("accesses", "races", "warps", "blocks"), machine)
    # Code generation cannot handle the coroutine intrinsics, which the optimizer lowers.
    llvm.optimize(module, machine)
    return llvm.emit_object(module, machine)


def _text_of(*names: str) -> str:
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text("utf-8") for name in ("records", *names))
    return text.replace("$SHARED_START", str(SHARED_START))
