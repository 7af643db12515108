"""Rewrites AMD's optimized LLVM IR so that it compiles for a CPU and runs on the simulator.

    %id = call i32 @llvm.amdgcn.workitem.id.x()

becomes a call of an ordinary function, which is defined from the intrinsic's row in `amdgpu_intrinsics`:

    define i32 @"emulated llvm.amdgcn.workitem.id.x"() { %v0 = call i32 @farm_sim_thread_id(i32 0) ... }

A matrix instruction is defined from `matrix_models` instead. Functions that ask the GPU to flush f32 subnormals get
explicit flushes.
"""

import ctypes
import inspect
import re
from collections.abc import Callable

from workers.compiler.backends.emulation import values
from workers.compiler.backends.emulation.amdgpu_buffers import define_buffer_accesses
from workers.compiler.backends.emulation.amdgpu_intrinsics import BYTEWISE_LOOPS, INTRINSICS
from workers.compiler.backends.emulation.device import DECLARATIONS, NotModelled
from workers.compiler.backends.emulation.matrix_models import amd_model
from workers.compiler.backends.emulation.values import BF16, F16, F32, F64, Type, Value
from workers.compiler.backends.simulator.fragments import multiply_function
from workers.compiler.tools import llvm_c
from workers.compiler.tools.llvm_c import ON_FUNCTION, Module, ask, call

_KERNEL_CALLING_CONVENTION = 91
_FLOATS = {each.llvm: each for each in (F16, BF16, F32, F64)}
# This matches the types that end an overloaded intrinsic's name, such as `.v2f16`.
_OVERLOADS = re.compile(r"(\.(v\d+)?([ifp]\d+|bf16))+$")
# A matrix instruction's own name may end in a scalar type, so there only the vectors are overloads.
_VECTOR_OVERLOADS = re.compile(r"(\.v\d+\w+)+$")
# These intrinsics take a pointer and do nothing with what it points to.
_MARKERS = ("lifetime.", "invariant.", "ptrmask")
_FLUSH_MODE = b"denormal-fp-math-f32"
# These are LLVM's opcode numbers for fadd, fsub, fmul, fdiv, fptrunc, fpext and fcmp.
_FLOAT_OPCODES = {9, 11, 13, 16, 37, 38, 43}
# These intrinsics only move bits, or do their own flushing.
_NOT_FLUSHED = ("llvm.fabs", "llvm.copysign", "llvm.is.fpclass", "llvm.amdgcn")


def prepare(module: Module, lanes: int, processor: str) -> list[str]:
    """Rewrite the module in place for a processor's wavefronts of this many lanes, and return its kernels' names."""
    call.StripModuleDebugInfo(module.address)
    defined = [each for each in module.functions() if not ask.IsDeclaration(each)]
    kernels = [llvm_c.name_of(each) for each in defined if ask.GetFunctionCallConv(each) == _KERNEL_CALLING_CONVENTION]
    flushing = [each for each in defined if _flushes(each)]
    # The table's rows and the flushing handle only scalars, so vector ops are split first.
    module.run("function(scalarize-masked-mem-intrin,scalarizer)")
    for function in defined:
        # The simulator checks only what it can inline into a kernel.
        call.RemoveEnumAttributeAtIndex(function, ON_FUNCTION, llvm_c.attribute_kind("noinline"))
        _refuse_assembly(function)
    for function in flushing:
        _flush_subnormals(module, function)
    define_buffer_accesses(module)
    declared = [each for each in module.functions() if ask.IsDeclaration(each) and call.GetFirstUse(each)]
    definitions = [_definition(each, lanes, processor) for each in declared if llvm_c.name_of(each) != "farm_flush"]
    flush = values.define("farm_flush", [F32], lambda a: [a.flushed], "noinline")
    module.link("\n".join([DECLARATIONS, BYTEWISE_LOOPS, flush, *definitions]))
    return kernels


def _refuse_assembly(function: int) -> None:
    for instruction in llvm_c.instructions_of(function):
        if call.IsACallInst(instruction) and call.IsAInlineAsm(callee := call.GetCalledValue(instruction)):
            raise NotModelled(f"the inline assembly `{llvm_c.text_of(callee)[:120]}`")


def _type_of(type_: int) -> Type:
    """Convert a type of LLVM's C interface to one of `values`. A vector or a struct gets 0 bits."""
    name = llvm_c.type_name(type_)
    if name.startswith("ptr"):
        return values.pointer(ask.GetPointerAddressSpace(type_))
    return values.unsigned(int(name[1:])) if name[1:].isdigit() else _FLOATS.get(name, Type("unsigned", 0, name))


def _definition(function: int, lanes: int, processor: str) -> str:
    """Return the definition of a function that the module calls, or "" if the CPU's back end can compile it.

    A function that has a row is renamed to match its definition. Raise `NotModelled` if neither applies.
    """
    name = llvm_c.name_of(function)
    stem = _OVERLOADS.sub("", name.removeprefix("llvm."))
    parameters = [_type_of(call.TypeOf(each)) for each in llvm_c.parameters_of(function)]
    result = _type_of(call.GetReturnType(call.GlobalGetValueType(function)))
    if name.startswith(("llvm.amdgcn.mfma.", "llvm.amdgcn.wmma.")):
        return _matrix_definition(function, parameters, lanes, processor)
    # The rows take no vectors.
    rows = INTRINSICS if name.startswith("llvm.") and all(each.bits for each in parameters) else {}
    for pattern, compute in rows.items():
        if match := re.fullmatch(pattern.replace(".", r"\."), stem):
            keywords: dict[str, object] = {**match.groupdict()}
            if "lanes" in inspect.signature(compute).parameters:
                keywords["lanes"] = lanes
            # LLVM does not let a function whose name starts with `llvm.` have a body.
            llvm_c.rename(function, f"emulated {name}")
            return values.define(f"emulated {name}", parameters, _body(compute, keywords, result))
    # An intrinsic that reads or writes memory would get past the simulator's checks.
    touches_memory = any(each.kind == "pointer" for each in parameters) and not stem.startswith(_MARKERS)
    if not name.startswith("llvm.") or stem.startswith(("amdgcn.", "readcycle")) or touches_memory:
        raise NotModelled(f"`{name}`")
    return ""


def _matrix_definition(function: int, parameters: list[Type], lanes: int, processor: str) -> str:
    """Define an MFMA or a WMMA. Beside its three fragments it has flags, which must all ask for the plain product."""
    name = llvm_c.name_of(function)
    model = amd_model(_VECTOR_OVERLOADS.sub("", name.removeprefix("llvm.amdgcn.")), processor)
    if not model or len(model.sums.places) != lanes:
        raise NotModelled(f"`{name}` on {processor} with {lanes} lanes")
    # An integer WMMA has a flag before each operand, which says that it is signed. Every other flag follows the sums.
    positions = (1, 3, 4) if ".iu8" in name else (0, 1, 2)
    flags = {at: at < positions[2] for at in range(len(parameters)) if at not in positions}
    for user in llvm_c.users_of(function):
        if any(bool(call.ConstIntGetZExtValue(call.GetOperand(user, at))) != is_set for at, is_set in flags.items()):
            raise NotModelled(f"the flags of `{llvm_c.text_of(user)[:200]}`")

    def body(*arguments: Value) -> list[Value]:
        return [values.call(f"model of {name}", parameters[positions[2]], *(arguments[at] for at in positions))]

    llvm_c.rename(function, f"emulated {name}")
    product = multiply_function(f"model of {name}", model, [parameters[at].llvm for at in positions])
    return "\n".join([product, values.define(f"emulated {name}", parameters, body)])


def _body(
    compute: Callable[..., Value | tuple[Value, ...] | None], keywords: dict[str, object], result: Type
) -> Callable[..., list[Value]]:
    """Wrap a row's function as the body that `values.define` takes."""

    def body(*arguments: Value) -> list[Value]:
        computed = compute(*arguments, **keywords)
        if isinstance(computed, tuple):
            return list(computed)
        if not computed:
            return []
        # A row returns a vector as one integer.
        return [computed.to(result) if result.bits else computed.bitcast(result)]

    return body


def _flushes(function: int) -> bool:
    """Say whether a function asks the GPU to flush f32 subnormals."""
    attribute = call.GetStringAttributeAtIndex(function, ON_FUNCTION, _FLUSH_MODE, len(_FLUSH_MODE))
    if not attribute:
        return False
    length = ctypes.c_uint()
    mode = call.GetStringAttributeValue(attribute, ctypes.byref(length))
    return not ctypes.string_at(mode, length.value).startswith(b"ieee")


def _is_float_arithmetic(instruction: int) -> bool:
    callee = llvm_c.name_of(call.GetCalledValue(instruction)) if call.IsACallInst(instruction) else ""
    is_intrinsic = callee.startswith("llvm.") and not callee.startswith(_NOT_FLUSHED)
    return is_intrinsic or ask.GetInstructionOpcode(instruction) in _FLOAT_OPCODES


def _flush_subnormals(module: Module, function: int) -> None:
    """Flush the f32 operands and result of each op. The CPU's own flush mode would reach f64 as well."""
    f32 = call.FloatTypeInContext(module.context)
    for instruction in filter(_is_float_arithmetic, llvm_c.instructions_of(function)):
        module.before(instruction)
        for position in range(ask.GetNumOperands(instruction)):
            if call.TypeOf(operand := call.GetOperand(instruction, position)) == f32:
                call.SetOperand(instruction, position, module.build_call("farm_flush", [operand], f32))
        if call.TypeOf(instruction) == f32:
            module.before(call.GetNextInstruction(instruction))
            flushed = module.build_call("farm_flush", [instruction], f32)
            call.ReplaceAllUsesWith(instruction, flushed)
            # That replaced the operand of the flush itself too.
            call.SetOperand(flushed, 0, instruction)
