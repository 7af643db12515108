"""The lowlevel stage for real GPUs: NVVM or ROCDL."""

from collections.abc import Callable

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, definitions_in
from workers.compiler.schedules.gpu.shuffles import segments_to_nvvm, segments_to_rocdl
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.schedules.gpu.user_kernel import is_user_kernel


def _lower(gpu: DeviceModule, lower_segments: Callable[[Op], None], *conversions: str) -> DeviceModule:
    lowered = gpu.copy()
    for kernel in filter(is_user_kernel, definitions_in(lowered.inner, "gpu.func")):
        lower_segments(kernel)
    nested = ",".join(["convert-scf-to-cf", *conversions, "reconcile-unrealized-casts"])
    back.run(lowered.module, f"gpu.module({nested})", "strip-debuginfo")
    return lowered


def to_nvvm(gpu: DeviceModule, _: None) -> DeviceModule:
    # libdevice has no call for `ctpop`, and a math op that is left over crashes the translation.
    return _lower(gpu, segments_to_nvvm, "convert-gpu-to-nvvm", "convert-math-to-llvm")


def to_rocdl(gpu: DeviceModule, _: None) -> DeviceModule:
    # With `math` allowed here, tanh becomes an intrinsic that the AMDGPU back end has no code for, and LLVM exits.
    dialects = "allowed-dialects=arith,cf,complex,func,memref,ub,vector"
    return _lower(gpu, segments_to_rocdl, f"convert-gpu-to-rocdl{{{dialects} chipset=gfx900}}", "convert-math-to-llvm")
