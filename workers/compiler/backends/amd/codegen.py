"""ROCDL to an hsaco."""

from typing import Any

import msgpack

from workers.compiler.backends.device_libraries import library_for
from workers.compiler.backends.image import Image, Optimized, Usage, describe
from workers.compiler.ir.contexts import to_llvm_ir
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.tools import llvm
from workers.compiler.tools.elf import first_note
from workers.compiler.tools.lld import link
from workers.spec.targets import Target

_TRIPLE = "amdgcn-amd-amdhsa"
# OCML, and the optimizer's cost model, treat these as they do gfx90a, so a build for several optimizes once.
_OPTIMIZED_AS = {"gfx942": "gfx90a", "gfx950": "gfx90a"}
# Version 5 loads on ROCm 5.5 and later; LLVM's default, 6, needs ROCm 6.3.
_CODE_OBJECT_VERSION = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
_BYTES_PER_REGISTER = 4


def machine_for(target: Target) -> llvm.Machine:
    # LLVM 22 aborts when it tries to make a `v_dot4` of a sum of vectors of 8-bit products.
    return llvm.Machine(_TRIPLE, target.processor, "-dot7-insts")


def optimizing_machine_for(target: Target) -> llvm.Machine:
    return llvm.Machine(_TRIPLE, _OPTIMIZED_AS.get(target.processor, target.processor))


def _library_settings(processor: str, enable_ftz: bool) -> str:
    """OCML reads its settings from these globals."""
    major, minor, stepping = int(processor[3:-2]), int(processor[-2], 16), int(processor[-1], 16)
    settings = {
        "ISA_version": f"i32 {major * 1000 + minor * 100 + stepping}",
        "correctly_rounded_sqrt32": "i8 1",
        "daz_opt": f"i8 {int(enable_ftz)}",
        "finite_only_opt": "i8 0",
        "unsafe_math_opt": "i8 0",
    }
    definitions = [f"@__oclc_{name} = addrspace(4) constant {value}" for name, value in settings.items()]
    return "\n".join([*definitions, _CODE_OBJECT_VERSION])


def optimize(amended: DeviceModule, settings: tuple[llvm.Machine, bool]) -> Optimized:
    machine, enable_ftz = settings
    library_settings = _library_settings(machine.processor, enable_ftz)
    module = llvm.parse(to_llvm_ir(amended.inner), machine, *library_for(amended.inner, "ocml"), library_settings)
    llvm.optimize(module, machine, {function.name for function in amended.functions})
    return Optimized(module, amended.functions)


def hsaco_image(optimized: Optimized, machine: llvm.Machine) -> Image:
    hsaco = link(["-shared", "--no-undefined"], [llvm.emit_object(optimized.module, machine)])
    kernels = _kernel_notes(hsaco)

    def usage(function: str) -> Usage:
        note = kernels[function]
        return Usage(
            registers=note[".vgpr_count"],
            shared_memory=note[".group_segment_fixed_size"],
            spill_bytes=_BYTES_PER_REGISTER * (note[".vgpr_spill_count"] + note[".sgpr_spill_count"]),
            stack_bytes=note[".private_segment_fixed_size"],
        )

    functions = describe(optimized.functions, usage)
    return Image({"hsaco": hsaco}, functions, lambda: llvm.emit_assembly(optimized.module, machine))


def _kernel_notes(hsaco: bytes) -> dict[str, dict[str, Any]]:
    metadata = msgpack.unpackb(first_note(hsaco))
    return {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}
