"""What every GPU backend starts with: the schedule and gpu stages, and the lowering of their `gpu.module`."""

import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, body_of, definitions_in, ops_in, symbol_of
from workers.compiler.kernels.kernel import ALIGNMENT, KernelModule
from workers.compiler.schedules.gpu.block import RESIDENT_BLOCKS
from workers.compiler.schedules.gpu.stage import (
    Definition,
    DeviceModule,
    GpuPlan,
    configs_for,
    define_primitives,
    plan_kernels,
    to_gpu,
)
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.gpu.user_kernel import is_user_kernel
from workers.compiler.schedules.tuning import Candidates, requested_configs, tunable, tuned_name
from workers.compiler.stages import Input, Stage
from workers.spec.matrix_instructions import MATRIX_INSTRUCTIONS
from workers.spec.options import Options
from workers.spec.targets import Target
from workers.spec.tuning import Tuning

# The best guesses come first, and the tuner is shown this many for a kernel.
_MAX_LISTED = 48


@dataclass(frozen=True)
class _Settings:
    target: GpuTarget
    # If set, a program whose types already show that it is too large for 32-bit indices gets 64-bit ones.
    may_widen: bool
    tuning: Tuning

    def target_for(self, loops: KernelModule) -> GpuTarget:
        return replace(self.target, index_64bit=True) if self.may_widen and loops.has_huge_tensors else self.target


def _settings(target: Target, options: Options) -> _Settings:
    # Grids and blocks have one dimension, so only the first entry of each option counts.
    tile_size, unroll_factor = (next(iter(each), None) for each in (options.tile_sizes, options.unroll_factors))
    hardware, device = options.hardware_of(target), options.device_of(target)
    instructions = tuple(MATRIX_INSTRUCTIONS[name] for name in target.matrix_instructions)
    gpu = GpuTarget(hardware, device, target.features, instructions, tile_size, unroll_factor, options.index_64bit)
    if options.plain_launches:
        # With nothing left that tells a vendor's generations apart, their schedules choose the same grids and blocks.
        device = replace(device, max_dynamic_shared_memory=gpu.max_static_shared_bytes)
        gpu = replace(gpu, device=device, features=(), matrix_instructions=())
    return _Settings(gpu, options.widens_on(target), options.tuning)


def _schedule(loops: KernelModule, settings: _Settings) -> GpuPlan:
    return plan_kernels(loops, settings.target_for(loops), requested_configs(loops.kernels, settings.tuning))


def _list_candidates(loops: KernelModule, settings: _Settings) -> Candidates:
    target, listed = settings.target_for(loops), []
    for kernel in loops.kernels:
        default, *others = itertools.islice(configs_for(kernel, target), _MAX_LISTED)
        listed.append(tunable(tuned_name(kernel), kernel, default, others, target))
    return Candidates(listed)


def fingerprint(module: DeviceModule) -> object:
    """Return a `Stage.fingerprint`: every field, with the IR as bytecode.

    AMD's lowering takes the chipset, but gives the same result on all of them for most kernels. With this, those
    targets go back to sharing the stages that follow.
    """
    module.module.write_bytecode(bytecode := io.BytesIO())
    return vars(module) | {"module": bytecode.getvalue()}


SCHEDULE = Stage("schedule", _schedule, _settings, fingerprint=lambda plan: plan, suffix="txt")
CANDIDATES = Stage("candidates", _list_candidates, _settings, inputs=(Input("loops"),), suffix="txt")
GPU_STAGES = (SCHEDULE, Stage("gpu", to_gpu, inputs=(Input("loops"), Input("schedule"))))


def lower(gpu: DeviceModule, define: Definition, lower_shuffles: Callable[[Op], None], conversion: str) -> DeviceModule:
    """Lower a copy of the kernels to the LLVM dialect, with a vendor's conversion pass.

    Before that, `define` gives each primitive its body, and `lower_shuffles` rewrites the shuffles of each user kernel,
    which that pass would get wrong.
    """
    lowered = gpu.copy()
    define_primitives(lowered, define)
    for kernel in filter(is_user_kernel, definitions_in(lowered.inner, "gpu.func")):
        lower_shuffles(kernel)
    # A device library has no call for some math ops, such as `ctpop`, and one that is left crashes the translation.
    passes = f"convert-scf-to-cf,{conversion},convert-math-to-llvm,reconcile-unrealized-casts"
    back.run(lowered.module, f"gpu.module({passes})", "strip-debuginfo")
    if any(function.dynamic_shared_memory for function in gpu.functions):
        _declare_dynamic_shared_memory(lowered.inner)
    return lowered


def resident_blocks(lowered: DeviceModule) -> list[tuple[Op, int]]:
    """Return each kernel whose launch has `resident_blocks`, with that number."""
    kernels = definitions_in(lowered.inner, "llvm.func")
    return [(each, each.attributes[RESIDENT_BLOCKS].value) for each in kernels if RESIDENT_BLOCKS in each.attributes]


def _declare_dynamic_shared_memory(module: Op) -> None:
    """Make the array that `gpu.dynamic_shared_memory` became external, and align it for vector accesses.

    MLIR defines an internal array of no bytes, which NVIDIA's back end turns into one byte of static shared memory.
    """
    for op in ops_in(body_of(module)):
        if op.name == "llvm.mlir.global" and symbol_of(op).startswith("__dynamic_shmem__"):
            op.attributes["linkage"] = back.attribute("#llvm.linkage<external>")
            op.attributes["alignment"] = back.attribute(ALIGNMENT)
