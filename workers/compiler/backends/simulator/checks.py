"""Sends a kernel's accesses through the simulator's checks, and keeps its divisions from trapping on a CPU.

    %value = load float, ptr addrspace(1) %pointer, align 4

becomes

    %address = ptrtoint ptr addrspace(1) %pointer to i64
    %real = call i64 @farm_sim_access(i64 <origin>, i64 %address, i64 4, i64 4, i64 <kind>)
    %checked = inttoptr i64 %real to ptr addrspace(1)
    %value = load float, ptr addrspace(1) %checked, align 4

An address's origin is the position, among all of the kernel's parameters, of the pointer that it was computed from. The
access must stay inside that parameter's buffer. If the origin is unknown, any of the launch's buffers will do. Accesses
to the thread's stack and to tables of constants are not checked at all.

This works through LLVM's C API, so an instruction, a value or a function is an `int`: its address.
"""

from collections import defaultdict
from collections.abc import Mapping

from workers.compiler.backends.simulator.runtime.build import SHARED_START
from workers.compiler.tools import llvm_c
from workers.compiler.tools.llvm_c import Module, ask, call

# These are LLVM's numbers for opcodes and comparisons.
_ADD, _SUB, _UDIV, _SDIV, _UREM, _SREM, _OR, _ALLOCA, _LOAD, _STORE = 8, 10, 14, 15, 17, 18, 24, 26, 27, 28
_GEP, _PTR_TO_INT, _INT_TO_PTR, _BITCAST, _PHI, _SELECT, _CMPXCHG, _RMW = 29, 39, 40, 41, 44, 46, 56, 57
_ADDRESS_SPACE_CAST, _FREEZE = 60, 68
_EQUAL = 32
_DERIVES_ADDRESS = {_ADD, _SUB, _OR, _GEP, _PTR_TO_INT, _INT_TO_PTR, _BITCAST, _PHI, _SELECT}
_DERIVES_ADDRESS |= {_ADDRESS_SPACE_CAST, _FREEZE}
# This says which operand of each access is its address, and which is its value, if it has one.
_ACCESSES = {_LOAD: (0, None), _STORE: (1, 0), _RMW: (0, 1), _CMPXCHG: (0, 1)}

# Both vendors number their address spaces alike.
SHARED_SPACE, _CONSTANT_SPACE, _PRIVATE_SPACE = 3, 4, 5
# These are the kinds of access, a flag and the special origins that `runtime/accesses.ll` explains.
_READ, _WRITE, _ATOMIC, _CACHED_READ, _REPEATED_WRITE, _LOOK = range(6)
_TO_END_OF_WORD = 24
_UNKNOWN, _SHARED = -1, -2
# An address on the thread's stack or in a table of constants has this origin, and is not checked.
_UNCHECKED = -3


def lay_out_shared_memory(module: Module) -> dict[str, int]:
    """Give each array of shared memory its address, and return how many bytes each kernel uses."""
    used: dict[str, int] = defaultdict(int)
    arrays = [each for each in module.variables() if ask.GetPointerAddressSpace(call.TypeOf(each)) == SHARED_SPACE]
    # An array of no size is the dynamic shared memory, which follows the rest.
    for array in sorted(arrays, key=lambda each: not module.size_of(call.GlobalGetValueType(each))):
        kernels, alignment = _functions_using(array), ask.GetAlignment(array) or 16
        # An array has one address, so it must follow what is already laid out in every kernel that uses it.
        first_free = max((used[each] for each in kernels), default=0)
        offset = -(-first_free // alignment) * alignment
        used.update(dict.fromkeys(kernels, offset + module.size_of(call.GlobalGetValueType(array))))
        call.ReplaceAllUsesWith(array, call.ConstIntToPtr(module.integer(SHARED_START + offset), call.TypeOf(array)))
        call.DeleteGlobal(array)
    return used


def _functions_using(constant: int) -> set[str]:
    return {
        name
        for user in llvm_c.users_of(constant)
        for name in (
            [llvm_c.name_of(llvm_c.function_of(user))] if call.IsAInstruction(user) else _functions_using(user)
        )
    }


def instrument(module: Module, kernel: int, *, repeats_stores: bool) -> None:
    """Check the accesses of a kernel into which everything has been inlined, and guard its divisions.

    With `repeats_stores`, it is no race for several threads to store one value at one place in shared memory.
    """
    opcodes = {each: ask.GetInstructionOpcode(each) for each in llvm_c.instructions_of(kernel)}
    pointers = {
        parameter: position
        for position, parameter in enumerate(llvm_c.parameters_of(kernel))
        if llvm_c.type_name(call.TypeOf(parameter)).startswith("ptr")
    }
    stack_and_constants = [*(each for each, opcode in opcodes.items() if opcode == _ALLOCA), *module.variables()]
    origins = _origins(pointers | dict.fromkeys(stack_and_constants, _UNCHECKED), opcodes)
    # These are the places that some compare-and-swap updates.
    swapped = {_place(call.GetOperand(each, 0)) for each, opcode in opcodes.items() if opcode == _CMPXCHG}
    for instruction, opcode in opcodes.items():
        if opcode in _ACCESSES:
            _check(module, instruction, opcode, origins, swapped, repeats_stores)
        elif opcode in (_UDIV, _SDIV, _UREM, _SREM):
            _guard_division(module, instruction, is_signed=opcode in (_SDIV, _SREM))
    # The runtime checks an asynchronous copy itself, and needs to be told the origin of its source.
    copy = module.function("farm_sim_copy")
    for each in llvm_c.users_of(copy) if copy else []:
        if each in opcodes:
            call.SetOperand(each, 0, module.integer(origins.get(call.GetOperand(each, 1), _UNKNOWN)))
    # An access of no bytes checks that each argument is as aligned as it claims to be.
    for parameter, position in pointers.items():
        # LLVM's attribute index 0 is the result, so the parameters count from 1.
        if alignment := llvm_c.attribute_of(kernel, position + 1, "align"):
            module.before(next(iter(opcodes)))
            _checked(module, parameter, position, 0, alignment, module.integer(_LOOK))


def _origins(roots: Mapping[int, int], opcodes: Mapping[int, int]) -> dict[int, int]:
    """Return the origin of each value that is computed from a root, so that an overrun into another buffer shows."""
    origins = dict(roots)
    _propagate(origins, list(roots), opcodes)
    # A choice between an argument and an address that came from elsewhere, such as from memory, could be in any buffer.
    mixed = [
        value
        for value, origin in origins.items()
        if origin >= 0
        and opcodes.get(value) in (_PHI, _SELECT)
        and any(call.IsAInstruction(choice) and choice not in origins for choice in _choices(value, opcodes[value]))
    ]
    origins.update(dict.fromkeys(mixed, _UNKNOWN))
    _propagate(origins, mixed, opcodes)
    return origins


def _choices(instruction: int, opcode: int) -> list[int]:
    """Return the values that a phi or a select chooses among. A select's first operand is its condition."""
    first = 1 if opcode == _SELECT else 0
    return [call.GetOperand(instruction, position) for position in range(first, ask.GetNumOperands(instruction))]


def _propagate(origins: dict[int, int], pending: list[int], opcodes: Mapping[int, int]) -> None:
    """Pass the origins of these values on to the addresses computed from them. Two different ones make it unknown."""
    while pending:
        value = pending.pop()
        for user in llvm_c.users_of(value):
            if opcodes.get(user) in _DERIVES_ADDRESS or (user not in opcodes and call.IsAConstantExpr(user)):
                conflicts = user in origins and origins[user] != origins[value]
                merged = _UNKNOWN if conflicts else origins[value]
                if origins.get(user) != merged:
                    origins[user] = merged
                    pending.append(user)


def _place(pointer: int) -> object:
    """Return something that is equal for two pointers that are made in the same way from the same values."""
    if call.IsACastInst(pointer):
        return _place(call.GetOperand(pointer, 0))
    if call.IsAGetElementPtrInst(pointer):
        return tuple(_place(call.GetOperand(pointer, each)) for each in range(ask.GetNumOperands(pointer)))
    return pointer


def _is_marked(module: Module, access: int, name: str) -> bool:
    return bool(call.GetMetadata(access, ask.GetMDKindIDInContext(module.context, name.encode(), len(name))))


def _check(
    module: Module, access: int, opcode: int, origins: Mapping[int, int], swapped: set[object], repeats_stores: bool
) -> None:
    """Put a call of the simulator's check before one access, and make the access use the address that it returns."""
    position, value = _ACCESSES[opcode]
    pointer = call.GetOperand(access, position)
    space = ask.GetPointerAddressSpace(call.TypeOf(pointer))
    origin = _SHARED if space == SHARED_SPACE else origins.get(pointer, _UNKNOWN)
    if origin == _UNCHECKED or space in (_CONSTANT_SPACE, _PRIVATE_SPACE):
        return
    # A compare-and-swap loop starts from a plain load, whose value the swap then verifies.
    if ask.IsAtomic(access) or (opcode == _LOAD and swapped and _place(pointer) in swapped):
        kind = _ATOMIC
    elif opcode == _STORE:
        kind = _WRITE
    else:
        kind = _CACHED_READ if _is_marked(module, access, "invariant.load") else _READ
    size = module.size_of(call.TypeOf(access if value is None else call.GetOperand(access, value)))
    module.before(access)
    # A back end makes a narrow atomic into one on the word around it, and pads a narrow load to whole words. Such an
    # access may reach past the buffer's last byte, to the end of that word.
    overhangs = size >= 4 and (kind == _ATOMIC or _is_marked(module, access, "farm.padded"))
    kind_word = module.integer(kind + _TO_END_OF_WORD * overhangs)
    if repeats_stores and kind == _WRITE and origin == _SHARED:
        # The store is a repeat if the place already holds the same bits.
        bits = call.IntTypeInContext(module.context, 8 * size)
        old = call.BuildLoad2(
            module.builder, bits, _checked(module, pointer, origin, size, 1, module.integer(_LOOK)), b""
        )
        call.SetAlignment(old, 1)
        new = call.BuildBitCast(module.builder, call.GetOperand(access, 0), bits, b"")
        is_repeat = call.BuildICmp(module.builder, _EQUAL, old, new, b"")
        kind_word = call.BuildSelect(module.builder, is_repeat, module.integer(_REPEATED_WRITE), kind_word, b"")
    call.SetOperand(access, position, _checked(module, pointer, origin, size, ask.GetAlignment(access), kind_word))


def _checked(module: Module, pointer: int, origin: int, size: int, alignment: int, kind: int) -> int:
    """Emit the call that checks an access, and return the pointer to use. `kind` is an LLVM value."""
    word = call.Int64TypeInContext(module.context)
    address = call.BuildPtrToInt(module.builder, pointer, word, b"")
    if origin == _SHARED:
        # On a GPU these addresses have 32 bits, and arithmetic on them may rely on wrapping round.
        address = call.BuildAnd(module.builder, address, module.integer(2**32 - 1), b"")
    arguments = [module.integer(origin), address, module.integer(size), module.integer(alignment), kind]
    real = module.build_call("farm_sim_access", arguments, word)
    return call.BuildIntToPtr(module.builder, real, call.TypeOf(pointer), b"")


def _guard_division(module: Module, division: int, is_signed: bool) -> None:
    """Divide by 1 where a CPU would trap. A GPU gives some value, and code may compute one that it never uses."""
    dividend, divisor = call.GetOperand(division, 0), call.GetOperand(division, 1)
    # Only 0 and -1 can trap, and `call` returns -1 as an unsigned word.
    if call.IsAConstantInt(divisor) and call.ConstIntGetSExtValue(divisor) not in (0, 2**64 - 1):
        return
    builder, type_ = module.before(division), call.TypeOf(divisor)
    zero, minus_one = call.ConstNull(type_), call.ConstAllOnes(type_)
    one = call.ConstNeg(minus_one)
    traps = call.BuildICmp(builder, _EQUAL, divisor, zero, b"")
    if is_signed:
        lowest = call.BuildNot(builder, call.BuildLShr(builder, minus_one, one, b""), b"")
        pairs = ((dividend, lowest), (divisor, minus_one))
        overflows = call.BuildAnd(builder, *(call.BuildICmp(builder, _EQUAL, *pair, b"") for pair in pairs), b"")
        traps = call.BuildOr(builder, traps, overflows, b"")
    call.SetOperand(division, 1, call.BuildSelect(builder, traps, one, divisor, b""))
