"""Programs on memrefs. No op here makes a view, so a buffer is just a name for the latest tensor that was put in it."""

from collections.abc import Sequence
from typing import Any

from workers.compiler.frontend.legalize.dialects import linalg as from_linalg
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp, is_buffer
from workers.compiler.frontend.scalar.defined_arithmetic import define_arithmetic
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, TensorType, Value, body_of, definitions_in, integer_array, symbol_of, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import checked_type

_READS = ("memref.dim", "memref.load")
_IN_A_KERNEL = {
    *(f"gpu.{name}" for name in ("barrier", "block_dim", "block_id", "global_id", "grid_dim", "lane_id", "return")),
    *("gpu.shuffle", "gpu.thread_id", "memref.atomic_rmw", "memref.store", *_READS),
}
_KERNEL_ELEMENTS = ("i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64")


def _copy(source: SourceOp) -> list[Value]:
    given, old = source.operands
    type_ = TensorType.of(old.type)
    source.values[source.op.operands[1]] = source.maps.of_values(source.name, None, lambda x, _: x, [given, old], type_)
    return []


def _allocate(source: SourceOp) -> list[Value]:
    if len(source.op.results) != 1:
        raise source.error("is asynchronous", "Leave out `async`: launches run in order.")
    return from_linalg.LOWERINGS["tensor.empty"](source)


def _kernel_of(source: SourceOp) -> Op:
    module, name = source.attribute("kernel").value
    root = source.op.parent
    while root.name != "builtin.module":
        root = root.parent
    modules = {symbol_of(each): each for each in definitions_in(root, "gpu.module")}
    kernels = (
        {symbol_of(each): each for each in definitions_in(modules[module], "gpu.func")} if module in modules else {}
    )
    if name not in kernels or len(kernels[name].regions[0].blocks) != 1:
        raise source.error(f"names no `gpu.func` of one block in @{module}", "Write the kernel with `scf`.")
    for op in walk(kernels[name]):
        makes_buffer = any(map(is_buffer, op.results))
        if makes_buffer or (op.name not in _IN_A_KERNEL and not op.name.startswith(("arith.", "math.", "scf."))):
            hint = "A kernel may hold arith, math and scf ops, loads, stores, atomics, indices, barriers and shuffles."
            raise Diagnostic(f"'{op.name}' is not supported inside a kernel", hint, op.location)
    for argument in body_of(kernels[name]).arguments:
        element = TensorType.of(argument.type).element
        if (element not in _KERNEL_ELEMENTS and str(argument.type) != "index") or "<private>" in str(argument.type):
            hint = f"Use {', '.join(_KERNEL_ELEMENTS)}, in global or workgroup memory."
            raise Diagnostic(f"a kernel's {argument.type} is not supported", hint, kernels[name].location)
    return kernels[name]


def _launch(source: SourceOp) -> list[Value]:
    waits, *_, cluster, _, _, shared_memory, count, stream = source.integers("operandSegmentSizes")
    if waits or cluster or shared_memory or stream or len(source.op.results):
        raise source.error("is asynchronous, or has clusters or dynamic shared memory", "Launch it plainly.")
    kernel, given = _kernel_of(source), list(source.op.operands)[6:]
    # A buffer that is passed twice is still one buffer.
    distinct = list(dict.fromkeys(given))
    written = [
        value
        for value in distinct
        if is_buffer(value)
        and _is_written([each for each, own in zip(body_of(kernel).arguments, given, strict=False) if own == value])
    ]
    launch = front.op(
        "farm.gpu.launch_func",
        [*source.operands[:6], *(source.values[value] for value in distinct)],
        [str(checked_type(value.type, source.op.location)) for value in written],
        kernel=front.string(_text_of(kernel)),
        arguments=integer_array([distinct.index(value) for value in given[:count]]),
        written=integer_array([distinct.index(value) for value in written]),
        scalars=integer_array([at for at, value in enumerate(distinct) if not is_buffer(value)]),
    )
    source.values.update(zip(written, launch.results, strict=True))
    return []


def _text_of(kernel: Op) -> str:
    # Other targets may still need the source as it is.
    copy = front.copy_of(kernel)
    define_arithmetic(copy)
    return str(copy.get_asm(use_local_scope=True, assume_verified=True))


def _is_written(arguments: Sequence[Any]) -> bool:
    return any(use.owner.operation.name not in _READS for argument in arguments for use in argument.uses)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("gpu.alloc", "memref.alloc", "memref.alloca"), _allocate),
    **dict.fromkeys(("gpu.dealloc", "memref.dealloc"), lambda source: [None] * len(source.op.results)),
    "gpu.launch_func": _launch,
    "memref.copy": _copy,
    "memref.dim": from_linalg.LOWERINGS["tensor.dim"],
}
