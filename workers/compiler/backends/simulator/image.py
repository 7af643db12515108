"""Turns GPU kernels in LLVM IR into a library that runs them on the simulator.

The kernels may be the simulator's own, or a real target's under emulation. They reach the GPU only through the
functions of `simulator/runtime/device.ll`. Each is inlined into a coroutine, NAME_thread, that the scheduler starts
once for each thread. Switching coroutines costs a hundredth of what switching stacks does.
"""

import ctypes
import dataclasses
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from workers.compiler.backends.image import Image, Usage, describe
from workers.compiler.backends.simulator.checks import instrument, lay_out_shared_memory
from workers.compiler.backends.simulator.primitives import definitions_of
from workers.compiler.backends.simulator.runtime.build import device_functions, runtime_objects
from workers.compiler.ir.contexts import to_llvm_ir
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.tools import llvm, llvm_c, native
from workers.compiler.tools.lld import within_limit
from workers.compiler.tools.llvm_c import ON_FUNCTION, Module, ask, call

_COROUTINE = """
declare void @"{name}"({types})

define void @"{name}_thread"(ptr %thread) presplitcoroutine nounwind {{
  %id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %size = call i64 @llvm.coro.size.i64()
  %frame = call ptr @farm_sim_frame(ptr %thread, i64 %size)
  %has_failed = icmp eq ptr %frame, null
  br i1 %has_failed, label %refuse, label %start
refuse:
  ret void
start:
  %handle = call ptr @llvm.coro.begin(token %id, ptr %frame)
{loads}
  call void @"{name}"({arguments})
  br label %leave
leave:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret void
}}
"""
_ARGUMENT = """  %at{number} = call ptr @farm_sim_argument(i64 {number})
  %argument{number} = load {type}, ptr %at{number}, align 1"""


@dataclass(frozen=True)
class SimulatorLibrary:
    """Kernels as CPU code, which `library` links with the simulator's runtime."""

    object_file: bytes
    triple: str
    # This is each kernel's static shared memory, in bytes.
    shared_memory: dict[str, int]
    code: llvm.Module

    @functools.cached_property
    def library(self) -> bytes:
        return link_library([self.object_file], self.triple)

    def __str__(self) -> str:
        return str(self.code)


def simulator_image(amended: DeviceModule, triple: str) -> Image:
    """Run the simulator's device stage: compile the kernels, and link them with the simulator's runtime."""
    relocatable = simulator_object(amended, triple)
    return dataclasses.replace(relocatable, artifacts={"sim": link_library([relocatable.artifacts["object"]], triple)})


def link_library(objects: Sequence[bytes], triple: str) -> bytes:
    return native.shared_library([*within_limit(objects), *runtime_objects(objects, triple)], triple, computes=True)


def simulator_object(amended: DeviceModule, triple: str) -> Image:
    with host_module(to_llvm_ir(amended.module), triple) as module:
        if amended.primitives:
            module.link(definitions_of(amended.primitives))
        built = simulator_library(module, [each.name for each in amended.functions], triple)
    functions = describe(amended.functions, lambda name: Usage(shared_memory=built.shared_memory[name]))
    return Image({"object": built.object_file}, functions, built.__str__)


def host_module(source: str | bytes, triple: str) -> Module:
    """Parse LLVM IR, as text or bitcode, and give it the triple and the data layout of the CPU that will run it."""
    return Module(source, triple, llvm.data_layout(llvm.Machine.baseline(triple)))


def simulator_library(
    module: Module, kernels: Collection[str], triple: str, *, repeats_stores: bool = False
) -> SimulatorLibrary:
    """Build the library. A function that is marked `noinline` stays one, and must not touch memory or wait.

    The code is hardly optimized. A kernel spends its time in the runtime's checks, so optimizing would make it no
    faster, and it could hide the faults of a real target's code. `repeats_stores` is explained at `checks.instrument`.
    """
    _hoist_allocas(module)
    _inline_into(module, kernels)
    shared_memory = lay_out_shared_memory(module)
    for name in kernels:
        instrument(module, module.function(name), repeats_stores=repeats_stores)
    module.run("function(lower-atomic)")

    entries = [f"{name}_thread" for name in kernels]
    coroutines = (_coroutine(module.function(name)) for name in kernels)
    declarations = "declare hidden ptr @farm_sim_frame(ptr, i64)"
    module.link("\n".join([device_functions(), declarations, *coroutines]))
    _inline_into(module, entries)
    _fill_placeholders(module)
    module.run("function(early-cse),coro-early,cgscc(coro-split),coro-cleanup")
    # Splitting leaves three whole copies of each kernel, to start, resume and destroy it. Most of that is unreachable.
    module.run("function(instsimplify,simplifycfg),globaldce")

    # At level 0, the x86 back end loses a bfloat that passes from one block to another.
    machine = llvm.Machine.baseline(triple, level=1)
    code = llvm.parse("", machine, llvm_c.bitcode_of(module.address))
    with llvm.without_strength_reduction():
        object_file = llvm.emit_object(code, machine)
    return SimulatorLibrary(object_file, triple, {name: shared_memory[name] for name in kernels}, code)


def _hoist_allocas(module: Module) -> None:
    """Move each `alloca` of a fixed size to its function's entry block.

    Otherwise inlining would save and restore the stack pointer around the function, and a thread that has been resumed
    in between runs at another depth of the stack.
    """
    for function in module.functions():
        for instruction in llvm_c.instructions_of(function):
            if call.IsAAllocaInst(instruction) and call.IsAConstantInt(call.GetOperand(instruction, 0)):
                first = call.GetFirstInstruction(call.GetFirstBasicBlock(function))
                if instruction != first:
                    call.InstructionRemoveFromParent(instruction)
                    call.InsertIntoBuilder(module.before(first), instruction)


def _inline_into(module: Module, outermost: Collection[str]) -> None:
    """Inline every other function into these, so that all of a thread's accesses and waits are in one body."""
    for function in module.functions():
        if ask.IsDeclaration(function) or llvm_c.name_of(function) in outermost:
            continue
        call.SetLinkage(function, llvm_c.INTERNAL_LINKAGE)
        if llvm_c.attribute_of(function, ON_FUNCTION, "noinline") is None:
            _drop_attributes(function)
            module.add_attribute(function, "alwaysinline")
    module.run("always-inline,function(sroa),globaldce")
    for function in module.functions():
        if llvm_c.attribute_of(function, ON_FUNCTION, "alwaysinline") is not None:
            raise Diagnostic(f"emulation does not model recursion in `{llvm_c.name_of(function)}`", "Use a loop.")


def _drop_attributes(function: int) -> None:
    """Drop what a function claims of itself and its parameters, with which LLVM could remove the checks of it."""
    call.SetFunctionCallConv(function, 0)
    # Index 0 is the result, and the parameters follow it.
    for index in (ON_FUNCTION, *range(ask.CountParams(function) + 1)):
        attributes = (ctypes.c_size_t * ask.GetAttributeCountAtIndex(function, index))()
        call.GetAttributesAtIndex(function, index, attributes)
        for attribute in attributes:
            if ask.IsStringAttribute(attribute):
                length = ctypes.c_uint()
                key = call.GetStringAttributeKind(attribute, ctypes.byref(length))
                call.RemoveStringAttributeAtIndex(function, index, key, length.value)
            else:
                call.RemoveEnumAttributeAtIndex(function, index, ask.GetEnumAttributeKind(attribute))


def _coroutine(kernel: int) -> str:
    """Return a function that unpacks the launch's arguments, as a driver would, and calls the kernel."""
    _drop_attributes(kernel)
    types = [llvm_c.type_name(call.TypeOf(each)) for each in llvm_c.parameters_of(kernel)]
    return _COROUTINE.format(
        name=llvm_c.name_of(kernel),
        types=", ".join(types),
        loads="\n".join(_ARGUMENT.format(number=number, type=type_) for number, type_ in enumerate(types)),
        arguments=", ".join(f"{type_} %argument{number}" for number, type_ in enumerate(types)),
    )


def _fill_placeholders(module: Module) -> None:
    """Replace the calls that stand, in `device.ll`, for what only the coroutine has."""

    def calls_of(name: str) -> list[int]:
        declared = module.function(name)
        return llvm_c.users_of(declared) if declared else []

    def replace(placeholder: int, value: int) -> None:
        call.ReplaceAllUsesWith(placeholder, value)
        call.InstructionEraseFromParent(placeholder)

    for placeholder in calls_of("farm_sim_thread"):
        replace(placeholder, call.GetFirstParam(llvm_c.function_of(placeholder)))
    sites = set(calls_of("farm_sim_site"))
    in_order = [each for function in module.functions() for each in llvm_c.instructions_of(function) if each in sites]
    for number, placeholder in enumerate(in_order, 1):
        replace(placeholder, module.integer(number))
    ends = {llvm_c.function_of(each): call.GetInstructionParent(each) for each in calls_of("llvm.coro.end")}
    for placeholder in calls_of("farm_sim_leave"):
        # An `unreachable` follows the call, and the branch takes its place as the block's terminator.
        call.InstructionEraseFromParent(call.GetNextInstruction(placeholder))
        call.BuildBr(module.before(placeholder), ends[llvm_c.function_of(placeholder)])
        call.InstructionEraseFromParent(placeholder)
