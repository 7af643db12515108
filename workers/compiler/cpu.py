"""The cpu stage: each kernel becomes a function of plain loops, which LLVM vectorizes where it can."""

import contextlib
from dataclasses import dataclass

from workers.compiler import llvm
from workers.compiler.amend import annotate_buffers
from workers.compiler.contexts import back, to_llvm_ir
from workers.compiler.cpu_math import TO_LLVM, lower_math
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.ir import POINTER, body_of
from workers.compiler.iteration import Iterations, parameter_types
from workers.compiler.kernel import SHARED_POINTER, Kernel
from workers.compiler.loops import Loops
from workers.compiler.teams import define_lone_exchange
from workers.options import Options
from workers.targets import Target


@dataclass(frozen=True)
class CpuCode:
    loops: Loops
    module: llvm.Module
    object_file: bytes

    def __str__(self) -> str:
        return str(self.module)


def cpu_settings(target: Target, options: Options) -> tuple[llvm.Machine, bool]:
    return llvm.Machine(str(target.triple), target.processor), options.enable_ftz


def to_cpu(loops: Loops, settings: tuple[llvm.Machine, bool]) -> CpuCode:
    machine, enable_ftz = settings
    if any(kernel.given for kernel in loops.kernels):
        raise Diagnostic("a `gpu.func` cannot be built for a CPU", "Build it for a GPU, or run it on the target `sim`.")
    module = back.copy_of(loops.bodies)
    lower_math(module, enable_ftz)
    with back.at(body_of(module)):
        define_lone_exchange()
        for kernel in loops.kernels:
            _emit(kernel)
    back.run(module, *TO_LLVM)
    exported = {kernel.name for kernel in loops.kernels}
    annotate_buffers(module, exported)
    code = llvm.parse(to_llvm_ir(module), machine)
    llvm.optimize(code, machine, exported)
    return CpuCode(loops, code, llvm.emit_object(code, machine))


def _emit(kernel: Kernel) -> None:
    function = back.function(kernel.name, parameter_types(kernel, POINTER, "i64"), public=True)
    iterations = Iterations(kernel, list(body_of(function).arguments), "i64")
    with back.at(body_of(function)), contextlib.ExitStack() as nest:
        index = zero = iterations.size(0)
        counters = []
        for extent in map(iterations.size, kernel.extents or (kernel.count,)):
            row = back.value("arith.muli", [index, extent])
            counters.append(nest.enter_context(back.loop(zero, extent, iterations.size(1))))
            index = back.value("arith.addi", [row, counters[-1]])
        alone = [zero, iterations.size(1), back.value("llvm.mlir.zero", [], SHARED_POINTER)]
        iterations.one(index, counters, alone if kernel.team > 1 else ())
    back.finish(function)
