"""The cpu stage: kernels go in, and an object file with a function for each comes out.

It first replaces the math functions in each body by polynomials where it can, because a body that still calls libm
stays scalar. The CPU schedules then emit each kernel's loops, and LLVM optimizes them and generates code. A program
with a user's `gpu.func` is refused.
"""

import contextlib
from dataclasses import dataclass, replace

from workers.compiler.backends.amend import annotate_buffers
from workers.compiler.backends.cpu.approximations import approximate
from workers.compiler.backends.cpu.bfloat16 import keep_as_bits
from workers.compiler.backends.cpu.optimizer import optimize
from workers.compiler.ir.contexts import back, to_llvm_ir
from workers.compiler.ir.core import Op, body_of, definitions_in, symbol_of
from workers.compiler.ir.cpu_lowering import IN_LIBM, TO_LLVM, call_libm, flush_subnormals
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.kernels.body import Body
from workers.compiler.kernels.kernel import KernelModule, LoopNest
from workers.compiler.schedules.cpu.functions import declare_support, emit_functions, loops_function_name
from workers.compiler.schedules.cpu.registry import SCHEDULES
from workers.compiler.schedules.cpu.target import CpuTarget
from workers.compiler.schedules.tuning import Candidates, matching, requested_configs, tunable, tuned_name
from workers.compiler.tools import llvm
from workers.spec.cpu_options import CpuOptions
from workers.spec.options import Options
from workers.spec.targets import Target
from workers.spec.tuning import Tuning

# A body with more math ops than this calls libm for all of them. Each polynomial takes up to 30 ms and some megabytes
# to compile, where a call to libm takes next to nothing.
_MAX_APPROXIMATED_OPS = 48


@dataclass(frozen=True)
class CpuSettings:
    machine: llvm.Machine
    target: CpuTarget
    tuning: Tuning = ()


def cpu_settings(target: Target, options: Options) -> CpuSettings:
    assert target.cpu and target.triple
    cpu_options = CpuOptions(**{name: getattr(options, name) for name in CpuOptions.model_fields})
    machine = llvm.Machine(target.triple, target.processor, target.llvm_features)
    return CpuSettings(machine, CpuTarget(target.cpu, cpu_options, options.enable_ftz), options.tuning)


@dataclass(frozen=True)
class CpuCode:
    module: llvm.Module
    object_file: bytes
    # These kernels got the configurations that the option `tuning` asks for.
    tuned: tuple[str, ...]

    def __str__(self) -> str:
        return str(self.module)


@dataclass(frozen=True)
class _Prepared:
    """Kernels as the schedules get them, with copies of their bodies in which math functions are polynomials."""

    kernels: list[LoopNest]
    # This module owns the copies.
    bodies: Op


def _prepared(loops: KernelModule, target: CpuTarget) -> _Prepared:
    kernels = [kernel for kernel in loops.kernels if isinstance(kernel, LoopNest)]
    if len(kernels) < len(loops.kernels):
        raise Diagnostic("a `gpu.func` cannot be built for a CPU", "Build it for a GPU, or run it on the target `sim`.")
    scalar_module = back.copy_of(loops.bodies)
    if target.enable_ftz:
        flush_subnormals(scalar_module)
    copies = {symbol_of(function): function for function in definitions_in(scalar_module, "func.func")}
    originals = dict.fromkeys(kernel.body for kernel in kernels)
    bodies = {body: _approximated(body, copies[body.name], target) for body in originals}
    return _Prepared([replace(kernel, body=bodies[kernel.body]) for kernel in kernels], scalar_module)


def list_candidates(loops: KernelModule, settings: CpuSettings) -> Candidates:
    """List what the tuner may try. Only emitting a kernel's loops tells which configuration is its default."""
    target = settings.target
    prepared, scratch, listed = _prepared(loops, target), back.module(), []
    with back.at(body_of(scratch)):
        for original, kernel in zip(loops.kernels, prepared.kernels, strict=True):
            default, offers = emit_functions(kernel, target), list(SCHEDULES.candidates(kernel, target))
            listed.append(tunable(tuned_name(original), kernel, default, offers[offers.index(default) :], target))
    return Candidates(listed)


def to_cpu(loops: KernelModule, settings: CpuSettings) -> CpuCode:
    target, machine = settings.target, settings.machine
    prepared, module = _prepared(loops, target), back.module()
    kernels, scalar, tuned = prepared.kernels, [], []
    with back.at(body_of(module)):
        for original, kernel, request in zip(
            loops.kernels, kernels, requested_configs(loops.kernels, settings.tuning), strict=True
        ):
            wanted = list(matching(request, SCHEDULES.candidates(kernel, target), kernel, target)) if request else []
            if (config := emit_functions(kernel, target, wanted)) in wanted:
                tuned.append(tuned_name(original))
            if config.vector_width == 1:
                scalar.append(kernel)
    declare_support(module)
    if any(kernel.body.calls_libm for kernel in kernels):
        call_libm(module)
    if any(isinstance(each, LoopNest) and "bf16" in each.body.text for each in loops.kernels):
        keep_as_bits(module)
    back.run(module, *TO_LLVM)
    annotate_buffers(module, set(map(loops_function_name, kernels)))
    exported, vectorize = {kernel.name for kernel in kernels}, any(map(target.gains_by_vectors, scalar))
    code = optimize(to_llvm_ir(module), machine, exported, vectorize=vectorize)
    # Strength reduction is a fifth of code generation. With x86's addressing modes, it makes no vector loop faster.
    is_worthless = machine.is_x86 and not vectorize
    with llvm.without_strength_reduction() if is_worthless else contextlib.nullcontext():
        return CpuCode(code, llvm.emit_object(code, machine), tuple(tuned))


def _approximated(original: Body, copy: Op, target: CpuTarget) -> Body:
    """Replace the libm calls in a copy of a body's function, as far as possible, and return the body of that copy."""
    body = replace(original, function=copy)
    calls = [op for op in body.ops if op.name in IN_LIBM]
    if not calls:
        return body
    if target.options.approximate_math and not body.is_complex and len(calls) <= _MAX_APPROXIMATED_OPS:
        # `approximate` rewrites the op if it can, so this keeps those that it could not. An approximation may call
        # libm itself, but only for rare arguments, so that call does not count.
        calls = [op for op in calls if not approximate(op, target.cpu.has_scalef)]
    return replace(body, calls_libm=bool(calls))
