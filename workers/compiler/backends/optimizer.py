"""The llvm stage of a real GPU: the kernels leave MLIR, are linked with the vendor's math library and are optimized."""

import re
from dataclasses import dataclass

from workers.compiler.backends.device_libraries import library_for
from workers.compiler.ir.contexts import to_llvm_ir
from workers.compiler.schedules.gpu.stage import DeviceFunction, DeviceModule
from workers.compiler.tools import llvm
from workers.spec.options import Options
from workers.spec.targets import Target

# All lanes of a warp must run these together: NVIDIA's `mma.sync`, and inline PTX with `.aligned`. LLVM does not know
# that, and could move or copy one into a branch that only some lanes take. MLIR cannot mark either call as convergent.
_ALIGNED_CALL = re.compile(r' call [^@"\n]*(?:@llvm\.nvvm\.mma\.|"[^"\n]*\.aligned).*\)')


@dataclass(frozen=True)
class OptimizerSettings:
    processor: str
    enable_ftz: bool


def optimizer_settings(target: Target, options: Options) -> OptimizerSettings:
    return OptimizerSettings(target.optimized_as or target.processor, options.enable_ftz)


@dataclass(frozen=True)
class Optimized:
    """LLVM IR in which the kernels are the only functions that are visible."""

    module: llvm.Module
    functions: tuple[DeviceFunction, ...]

    def __str__(self) -> str:
        return str(self.module)


def link_and_optimize(amended: DeviceModule, machine: llvm.Machine, library: str, *configuration: str) -> Optimized:
    """Link in what the kernels call of a device library, and optimize. `configuration` is LLVM IR that sets it up."""
    code = _ALIGNED_CALL.sub(r"\g<0> convergent", to_llvm_ir(amended.inner))
    module = llvm.parse(code, machine, *library_for(amended.inner, library), *configuration)
    llvm.optimize(module, machine, {function.name for function in amended.functions})
    return Optimized(module, amended.functions)
