"""The stages that take GPU kernels to an hsaco: lowlevel, which makes ROCDL, then llvm and device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgpack

from workers.compiler.backends.amd import primitives
from workers.compiler.backends.gpu import lower, resident_blocks
from workers.compiler.backends.image import Image, Usage, describe
from workers.compiler.backends.optimizer import Optimized, OptimizerSettings, link_and_optimize
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, symbol_of
from workers.compiler.schedules.gpu.shuffles import indexed_shuffles
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.tools import llvm
from workers.compiler.tools.elf import first_note
from workers.compiler.tools.lld import link, within_limit
from workers.spec.targets import Target

_TRIPLE = "amdgcn-amd-amdhsa"
# Version 5 loads on ROCm 5.3 and later; LLVM's default, 6, needs ROCm 6.3.
_CODE_OBJECT_VERSION = '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
_BYTES_PER_REGISTER = 4


def machine_for(target: Target) -> llvm.Machine:
    return llvm.Machine(_TRIPLE, target.processor, target.llvm_features)


def to_rocdl(gpu: DeviceModule, chipset: str) -> DeviceModule:
    # With `math` allowed here, tanh becomes an intrinsic that the AMDGPU back end has no code for, and LLVM exits.
    dialects = "arith,cf,complex,func,memref,ub,vector"
    conversion = f"convert-gpu-to-rocdl{{allowed-dialects={dialects} chipset={chipset}}}"
    lowered = lower(gpu, primitives.define, _widen_indexed_shuffles, conversion)
    sizes = {function.name: function.block_size for function in gpu.functions}
    for kernel, blocks in resident_blocks(lowered):
        # LLVM wants the waves of each SIMD. Four of those make a core, and a wave has at most 64 lanes.
        waves = max(blocks * sizes[symbol_of(kernel)] // (4 * 64), 1)
        kernel.attributes["rocdl.waves_per_eu"] = back.attribute(f"{waves} : i32")
    return lowered


def _widen_indexed_shuffles(kernel: Op) -> None:
    """Let each shuffle read any lane. A wave runs in lockstep, so AMD has no need to know which lanes take part."""
    for op in indexed_shuffles(kernel):
        with back.at(op):
            # Operand 2 is the shuffle's width, and no wave has more than 64 lanes.
            op.operands[2] = back.constant(64, "i32")


def optimize(amended: DeviceModule, settings: OptimizerSettings) -> Optimized:
    machine = llvm.Machine(_TRIPLE, settings.processor)
    return link_and_optimize(amended, machine, "ocml", _library_settings(settings.processor, settings.enable_ftz))


def _library_settings(processor: str, enable_ftz: bool) -> str:
    """Return LLVM IR that defines the globals from which OCML reads its settings."""
    # A name such as gfx90a or gfx1100 is "gfx", the major version, and one hexadecimal digit for each of the others.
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


def hsaco_image(optimized: Optimized, machine: llvm.Machine) -> Image:
    relocatable = hsaco_object(optimized, machine)
    return dataclasses.replace(relocatable, artifacts={"hsaco": link_hsaco([relocatable.artifacts["object"]])})


def link_hsaco(objects: Sequence[bytes]) -> bytes:
    """Link a code object. It keeps each object's metadata note, and ROCm's loader merges those."""
    return link(["-shared", "--no-undefined"], within_limit(objects))


def hsaco_object(optimized: Optimized, machine: llvm.Machine) -> Image:
    relocatable = llvm.emit_object(optimized.module, machine)
    kernels = _kernel_notes(relocatable)

    def usage(function: str) -> Usage:
        note = kernels[function]
        return Usage(
            registers=note[".vgpr_count"],
            shared_memory=note[".group_segment_fixed_size"],
            spill_bytes=_BYTES_PER_REGISTER * (note[".vgpr_spill_count"] + note[".sgpr_spill_count"]),
            stack_bytes=note[".private_segment_fixed_size"],
        )

    functions = describe(optimized.functions, usage)
    return Image({"object": relocatable}, functions, lambda: llvm.emit_assembly(optimized.module, machine))


def _kernel_notes(code_object: bytes) -> dict[str, dict[str, Any]]:
    """Return what the code object's metadata note says of each kernel, by name."""
    metadata = msgpack.unpackb(first_note(code_object))
    return {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}
