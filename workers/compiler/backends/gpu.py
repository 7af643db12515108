"""The start of every GPU backend: the gpu stage, and the means to lower its `gpu.module` to a vendor's dialect."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, definitions_in
from workers.compiler.memory.stage import Loops
from workers.compiler.schedules.gpu.stage import MAX_ELEMENTS_32_BIT, DeviceModule, Schedule, schedule_for, to_gpu
from workers.compiler.schedules.gpu.user_kernel import is_user_kernel
from workers.compiler.stages import Stage
from workers.spec.options import Options
from workers.spec.targets import Target


@dataclass(frozen=True)
class _Settings:
    usual: Schedule
    # This is for a program whose types already show that it is too large for 32-bit indices.
    for_large: Schedule


def _settings(target: Target, options: Options) -> _Settings:
    for_large = options.model_copy(update={"index_64bit": True}) if options.widens_on(target) else options
    return _Settings(schedule_for(target, options), schedule_for(target, for_large))


def _to_gpu(loops: Loops, settings: _Settings) -> DeviceModule:
    is_large = loops.footprint.largest_static > MAX_ELEMENTS_32_BIT
    return to_gpu(loops, settings.for_large if is_large else settings.usual)


def fingerprint(module: DeviceModule) -> object:
    """Return every field, with the IR as text. Most kernels come out the same on architectures whose limits differ."""
    return vars(module) | {"module": str(module.module)}


GPU = Stage("gpu", _to_gpu, _settings, fingerprint=fingerprint)


def lower(gpu: DeviceModule, lower_shuffles: Callable[[Op], None], conversion: str) -> DeviceModule:
    """Lower a copy of the kernels to the LLVM dialect, with a vendor's conversion pass.

    `lower_shuffles` first rewrites the shuffles of each user kernel, which that pass would get wrong.
    """
    lowered = gpu.copy()
    for kernel in filter(is_user_kernel, definitions_in(lowered.inner, "gpu.func")):
        lower_shuffles(kernel)
    # A device library has no call for some math ops, such as `ctpop`, and one that is left crashes the translation.
    passes = f"convert-scf-to-cf,{conversion},convert-math-to-llvm,reconcile-unrealized-casts"
    back.run(lowered.module, f"gpu.module({passes})", "strip-debuginfo")
    return lowered
