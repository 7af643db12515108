"""The llvm stage of a real GPU: the kernels leave MLIR, are linked with the vendor's math library and are optimized."""

from dataclasses import dataclass

from workers.compiler.backends.device_libraries import library_for
from workers.compiler.ir.contexts import to_llvm_ir
from workers.compiler.schedules.gpu.stage import DeviceFunction, DeviceModule
from workers.compiler.tools import llvm
from workers.spec.options import Options
from workers.spec.targets import Target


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
    module = llvm.parse(to_llvm_ir(amended.inner), machine, *library_for(amended.inner, library), *configuration)
    llvm.optimize(module, machine, {function.name for function in amended.functions})
    return Optimized(module, amended.functions)
