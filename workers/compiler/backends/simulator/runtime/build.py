"""Makes the `.ll` files of this folder into the parts that a simulator image takes from them."""

import functools
from collections.abc import Sequence
from pathlib import Path

from workers.compiler.tools import llvm

# The address at which a kernel sees its shared memory. It fits in 32 bits, as on a GPU, and lies below where Linux
# puts programs and buffers. farm/runtime, which imports nothing of the compiler, repeats it to describe faults.
SHARED_START = 2**20
_CORE = ("accesses", "races", "copies", "warps", "blocks", "extension")
# These files are linked only where a kernel names a symbol that starts like this, so no other kernel waits for them.
_OPTIONAL = {b"farm_sim_warp_": ("matrices",)}


@functools.cache
def device_functions() -> str:
    """Return the LLVM IR of the functions that are inlined into each kernel."""
    return _text_of("device")


def record_types() -> str:
    """Return the LLVM IR that defines the simulator's structures."""
    return _text_of()


def runtime_objects(kernels: Sequence[bytes], triple: str) -> list[bytes]:
    """Return the object files that these kernels' objects need: the scheduler and the checks, and what they call."""
    parts = [_CORE, *(names for symbol, names in _OPTIONAL.items() if any(symbol in each for each in kernels))]
    return [_object_of(names, triple) for names in dict.fromkeys(parts)]


@functools.cache
def _object_of(names: tuple[str, ...], triple: str) -> bytes:
    """Compile some of the files together. A process does that once, for all its kernels."""
    machine = llvm.Machine.baseline(triple, level=1)
    module = llvm.parse(_text_of(*names), machine)
    # Code generation cannot handle the coroutine intrinsics, which the optimizer lowers.
    llvm.optimize(module, machine)
    return llvm.emit_object(module, machine)


def _text_of(*names: str) -> str:
    text = "\n".join(Path(__file__).with_name(f"{name}.ll").read_text("utf-8") for name in ("records", *names))
    return text.replace("$SHARED_START", str(SHARED_START))
