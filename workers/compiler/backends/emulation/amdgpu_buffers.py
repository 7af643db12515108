"""Models AMD's loads and stores through raw buffers, which Triton uses for tensors under 2 GiB.

A resource is a base address and a size. An access at an offset past that size reads zeros or writes nothing, which is
how a mask is applied. Here a resource is just its base, so all of a module's must have one constant size.
"""

from workers.compiler.backends.emulation.device import NotModelled
from workers.compiler.tools import llvm_c
from workers.compiler.tools.llvm_c import Module, call

_MAKE, _LOAD, _STORE = (
    f"llvm.amdgcn.{each}." for each in ("make.buffer.rsrc", "raw.ptr.buffer.load", "raw.ptr.buffer.store")
)
_RESOURCE, _GLOBAL = "ptr addrspace(8)", "ptr addrspace(1)"


def define_buffer_accesses(module: Module) -> None:
    """Give a body to each of these intrinsics that the module calls. The names that go on, as for LDS, are left."""
    named = {each: llvm_c.name_of(each) for each in module.functions() if call.GetFirstUse(each)}
    if not (makers := [each for each, name in named.items() if name.startswith(_MAKE)]):
        return
    # Operands 1 and 2 are the stride, which a raw buffer does not have, and the size.
    layouts = {(_constant(user, 1), _constant(user, 2)) for each in makers for user in llvm_c.users_of(each)}
    (stride, size), *others = layouts
    if others or stride != 0 or size is None:
        raise NotModelled("buffer resources that have a stride, or sizes that vary")
    definitions = []
    for function, name in named.items():
        is_access = name.startswith((_LOAD, _STORE)) and name.count(".") == _LOAD.count(".") and "lds" not in name
        if function in makers or is_access:
            llvm_c.rename(function, f"emulated {name}")
            definitions.append(_definition(function, name, size))
    module.link("\n".join(definitions))


def _constant(user: int, position: int) -> int | None:
    operand = call.GetOperand(user, position)
    return call.ConstIntGetZExtValue(operand) if call.IsAConstantInt(operand) else None


def _definition(function: int, name: str, size: int) -> str:
    types = [llvm_c.type_name(call.TypeOf(each)) for each in llvm_c.parameters_of(function)]
    result = llvm_c.type_name(call.GetReturnType(call.GlobalGetValueType(function)))
    head = f'define {result} @"emulated {name}"'
    if name.startswith(_MAKE):
        return f"""{head}({types[0]} %base, {", ".join(types[1:])}) alwaysinline {{
  %address = ptrtoint {types[0]} %base to i64
  %resource = inttoptr i64 %address to {_RESOURCE}
  ret {_RESOURCE} %resource
}}"""
    if name.startswith(_LOAD):
        value, outside = "", f"ret {result} zeroinitializer"
        access = f"%value = load {result}, {_GLOBAL} %place, align 1\n  ret {result} %value"
    else:
        value, outside = f"{types[0]} %value, ", "ret void"
        access = f"store {types[0]} %value, {_GLOBAL} %place, align 1\n  ret void"
    # The hardware checks each lane's own offset, and not the one that the lanes share.
    return f"""{head}({value}{_RESOURCE} %resource, i32 %offset, i32 %shared, i32 %caching) alwaysinline {{
  %wide = zext i32 %offset to i64
  %is_inside = icmp ult i64 %wide, {size}
  br i1 %is_inside, label %inside, label %outside
inside:
  %base = ptrtoint {_RESOURCE} %resource to i64
  %shift = zext i32 %shared to i64
  %distance = add i64 %wide, %shift
  %address = add i64 %base, %distance
  %place = inttoptr i64 %address to {_GLOBAL}
  {access}
outside:
  {outside}
}}"""
