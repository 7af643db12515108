"""The simulator's device stage: accesses are checked, threads that wait become coroutines, and a library is linked."""

from workers.compiler import llvm, native
from workers.compiler.contexts import back, to_llvm_ir
from workers.compiler.device.image import Image, Usage, describe
from workers.compiler.device.simulator import ARGUMENTS, COROUTINE, LAUNCH, SHARED_BYTES, SUSPEND
from workers.compiler.gpu import DeviceModule
from workers.compiler.ir import (
    POINTER,
    Block,
    Op,
    Value,
    body_of,
    defining_op,
    definitions_in,
    integer_array,
    ops_in,
    symbol_of,
    walk,
)

# Each op that touches memory: its address operand, and its value operand if it has one.
_ACCESSES = {"llvm.load": (0, None), "llvm.store": (1, 0), "llvm.atomicrmw": (0, 1), "llvm.cmpxchg": (0, 1)}
_DERIVES_POINTER = ("llvm.getelementptr", "llvm.addrspacecast")
_DECLARATIONS = {"farm_sim_access": "i64 (ptr, i64, i64, i64, i64)", "malloc": "ptr (i64)", "free": "void (ptr)"}
_TOKEN = "!llvm.token"


def simulator_image(amended: DeviceModule, triple: str) -> Image:
    module = amended.copy().module
    with back.at(body_of(module)):
        for name, type_ in _DECLARATIONS.items():
            back.op("llvm.func", regions=1, sym_name=back.string(name), function_type=f"!llvm.func<{type_}>")
    kernels = {symbol_of(op): op for op in definitions_in(module, "llvm.func") if SHARED_BYTES in op.attributes}
    for kernel in kernels.values():
        _check_accesses(kernel)
        _make_coroutine(kernel)
        _add_thread_entry(kernel)
    module.verify()

    machine = llvm.Machine.baseline(triple, level=1)
    code = llvm.parse(to_llvm_ir(module), machine)
    for name in kernels:
        code.get_function(name).add_function_attribute("noinline")
    llvm.optimize(code, machine, {f"{name}_thread" for name in kernels})
    objects = [llvm.emit_object(code, machine), native.support_object("simulator", triple)]
    functions = describe(
        amended.functions, lambda name: Usage(shared_memory=kernels[name].attributes[SHARED_BYTES].value)
    )
    return Image({"sim": native.shared_library(objects, triple, computes=True)}, functions, lambda: str(code))


def _call(name: str, arguments: list[Value], *results: str) -> Op:
    segments = integer_array([len(arguments), 0], "i32")
    return back.op(
        "llvm.call", arguments, results, callee=f"@{name}", operandSegmentSizes=segments, op_bundle_sizes="array<i32>"
    )


def _constant(number: int, type_: str = "i64") -> Value:
    return back.value("llvm.mlir.constant", [], type_, value=f"{number} : {type_}")


def _checked(thread: Value, base: Value, address: Value, size: int, alignment: int) -> Value:
    words = [back.value("llvm.ptrtoint", [pointer], "i64") for pointer in (base, address)]
    allowed = _call("farm_sim_access", [thread, *words, _constant(size), _constant(alignment)], "i64")
    return back.value("llvm.inttoptr", allowed.results, address.type)


def _size_of(type_: Op) -> int:
    if isinstance(type_, back.ir.VectorType):
        return int(type_.shape[0]) * _size_of(type_.element_type)
    return max(getattr(type_, "width", 64) // 8, 1)


def _check_accesses(kernel: Op) -> None:
    *parameters, thread = body_of(kernel).arguments
    records = {thread, *(use.owner.results[0] for use in thread.uses if use.owner.operation.name == "llvm.load")}
    for op in list(walk(kernel)):
        if op.name not in _ACCESSES:
            continue
        position, value = _ACCESSES[op.name]
        base = address = op.operands[position]
        while (origin := defining_op(base)) is not None and origin.name in _DERIVES_POINTER:
            base = origin.operands[0]
        if base in records or (origin is not None and origin.name in ("llvm.alloca", "llvm.mlir.addressof")):
            continue
        type_ = op.results[0].type if value is None else op.operands[value].type
        claimed = op.attributes["alignment"].value if "alignment" in op.attributes else _size_of(type_)
        with back.at(op):
            op.operands[position] = _checked(thread, base, address, _size_of(type_), claimed)

    facts = kernel.attributes["arg_attrs"]
    with back.at(ops_in(body_of(kernel))[0]):
        for parameter, known in zip(parameters, facts, strict=False):
            if "llvm.align" in known:
                _checked(thread, parameter, parameter, 0, known["llvm.align"].value)
    # With these facts, LLVM could drop the checks of them.
    del kernel.attributes["arg_attrs"]


def _split_after(op: Op) -> Block:
    ops = ops_in(op.block)
    rest = op.block.create_after()
    for later in ops[ops.index(op) + 1 :]:
        rest.append(later)
    return rest


def _make_coroutine(kernel: Op) -> None:
    """A coroutine costs a hundredth of a stack switch. A kernel that never waits stays a plain function."""
    ops = list(walk(kernel))
    suspends = [op for op in ops if op.name == "llvm.call" and op.attributes["callee"].value == SUSPEND]
    if not suspends:
        return
    returns = [op for op in ops if op.name == "llvm.return"]
    kernel.attributes["passthrough"] = back.attribute('["presplitcoroutine"]')
    thread = list(body_of(kernel).arguments)[-1]
    with back.at(ops[0]):
        null, false = back.value("llvm.mlir.zero", [], POINTER), _constant(0, "i1")
        none = back.value("llvm.mlir.none", [], _TOKEN)
        identity = back.value("llvm.intr.coro.id", [_constant(0, "i32"), null, null, null], _TOKEN)
        frame = _call("malloc", [back.value("llvm.intr.coro.size", [], "i64")], POINTER).results[0]
        handle = back.value("llvm.intr.coro.begin", [identity, frame], POINTER)
        back.store_word(thread, COROUTINE, handle)
    leave = body_of(kernel).create_after()
    with back.at(leave):
        back.op("llvm.intr.coro.end", [handle, false, none], ["i1"])
        back.op("llvm.return")

    for op in suspends:
        rest = _split_after(op)
        with back.at(op):
            outcome = back.value("llvm.intr.coro.suspend", [none, false], "i8")
            is_resumed = back.value("llvm.icmp", [outcome, _constant(0, "i8")], "i1", predicate=0)
            segments = integer_array([1, 0, 0], "i32")
            back.op("llvm.cond_br", [is_resumed], successors=[rest, leave], operandSegmentSizes=segments)
        op.erase()
    for op in returns:
        with back.at(op):
            _call("free", [back.value("llvm.intr.coro.free", [identity, handle], POINTER)])
            back.op("llvm.br", successors=[leave])
        op.erase()


def _add_thread_entry(kernel: Op) -> None:
    """What the scheduler calls: it unpacks the launch's arguments, as a driver would."""
    with back.at(kernel):
        name = back.string(f"{symbol_of(kernel)}_thread")
        entry = back.op("llvm.func", regions=1, sym_name=name, function_type="!llvm.func<void (ptr)>")
    block = back.block(entry.regions[0], [POINTER])
    thread = block.arguments[0]
    with back.at(block):
        pointers = back.load_word(back.load_word(thread, LAUNCH, POINTER), ARGUMENTS, POINTER)
        arguments = [
            back.load_word(back.load_word(pointers, number, POINTER), 0, parameter.type)
            for number, parameter in enumerate(list(body_of(kernel).arguments)[:-1])
        ]
        _call(symbol_of(kernel), [*arguments, thread])
        back.op("llvm.return")
