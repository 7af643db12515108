"""The emulation stage: a target's final code becomes a library with the interface of a simulator image.

`repeats_stores` is for code such as Triton's, in which every lane that holds a value stores it in shared memory.
"""

from workers.compiler.backends.emulation import amdgpu
from workers.compiler.backends.emulation.ptx import translate
from workers.compiler.backends.emulation.ptx_syntax import parse_ptx
from workers.compiler.backends.simulator.image import SimulatorLibrary, host_module, simulator_library


def emulate_ptx(text: str, triple: str, *, repeats_stores: bool = False) -> SimulatorLibrary:
    parsed = parse_ptx(text)
    kernels = [function.name for function in parsed.functions.values() if function.is_kernel]
    with host_module(translate(parsed), triple) as module:
        return simulator_library(module, kernels, triple, repeats_stores=repeats_stores)


def emulate_amdgpu(code: str | bytes, lanes: int, triple: str, *, repeats_stores: bool = False) -> SimulatorLibrary:
    """`code` is LLVM IR, as text or bitcode."""
    with host_module(code, triple) as module:
        return simulator_library(module, amdgpu.prepare(module, lanes), triple, repeats_stores=repeats_stores)
