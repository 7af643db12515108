"""The emulation stage: a GPU target's final code goes in, and a library that the simulator can launch comes out.

`triple` names the CPU that will run the library. With `repeats_stores`, it is not a data race for several threads to
store the same value at one address in shared memory. Triton's code relies on that, and the farm's own builds do not
set it.
"""

from collections.abc import Sequence

from workers.compiler.backends.emulation import amdgpu
from workers.compiler.backends.emulation.ptx import translate
from workers.compiler.backends.emulation.ptx_syntax import parse_ptx
from workers.compiler.backends.simulator.image import SimulatorLibrary, host_module, link_library, simulator_library


def emulate_ptx(text: str, triple: str, *, repeats_stores: bool = False) -> SimulatorLibrary:
    parsed = parse_ptx(text)
    kernels = [function.name for function in parsed.functions.values() if function.is_kernel]
    with host_module(translate(parsed), triple) as module:
        return simulator_library(module, kernels, triple, repeats_stores=repeats_stores)


def emulate_amdgpu(
    code: str | bytes, processor: str, lanes: int, triple: str, *, repeats_stores: bool = False
) -> SimulatorLibrary:
    """Build a library from AMD's optimized LLVM IR, as text or bitcode, for wavefronts of `lanes` threads.

    The processor matters because the same matrix intrinsic has different layouts or types on different ones.
    """
    with host_module(code, triple) as module:
        return simulator_library(
            module, amdgpu.prepare(module, lanes, processor), triple, repeats_stores=repeats_stores
        )


def link_emulation(objects: Sequence[bytes], triple: str) -> bytes:
    """Join the `object_file` of each of a model's emulated kernels into one library."""
    return link_library(objects, triple)
