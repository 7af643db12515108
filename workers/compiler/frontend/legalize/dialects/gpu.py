"""Legalizes launches of user kernels, which are `gpu.func`s in the source.

The kernel is not lowered here. It is checked, and travels as text in an attribute until the gpu stage:

    gpu.launch_func @kernels::@scale blocks in (...) threads in (...) args(%x : memref<?xf32>, %by : f32)

becomes

    %new_x = "farm.gpu.launch_func"(grid..., block..., %x, %by) {kernel = "gpu.func @scale...", written = [0], ...}

The op has a result for each memref that the kernel writes. Three attributes hold positions among the operands that
follow the six sizes: `arguments` has one for each of the kernel's parameters, `written` lists the memrefs that it
writes, and `scalars` lists the operands that are not memrefs.

`ops/host/user_kernel.py` lowers the op. It requires constant block sizes, and gives the kernel a copy of each memref
that it writes.
"""

from collections.abc import Sequence

from workers.compiler.frontend.legalize.dialects import tensor
from workers.compiler.frontend.legalize.source_op import Lowering, SourceOp, is_buffer
from workers.compiler.frontend.legalize.tuples import Legalized
from workers.compiler.frontend.scalar.defined_arithmetic import define_arithmetic
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import (
    Op,
    TensorType,
    Value,
    body_of,
    definitions_in,
    integer_array,
    parent_of,
    symbol_of,
    walk,
)
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import checked_type

_READS = ("memref.dim", "memref.load")
_ALLOWED_IN_KERNELS = {
    *(f"gpu.{name}" for name in ("barrier", "block_dim", "block_id", "global_id", "grid_dim", "lane_id", "return")),
    *("gpu.shuffle", "gpu.thread_id", "memref.atomic_rmw", "memref.store", *_READS),
}
_KERNEL_ELEMENTS = ("i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64")
# A launch's first operands are the three sizes of the grid and the three of a block.
_SIZE_OPERANDS = 6


def _allocate(source: SourceOp) -> Sequence[Legalized]:
    if len(source.op.results) != 1:
        raise source.error("is asynchronous", "Leave out `async`: launches run in order.")
    return tensor.LOWERINGS["tensor.empty"](source)


def _launched_kernel(source: SourceOp) -> Op:
    """Find the `gpu.func` that a launch names, and refuse it if it holds anything unsupported."""
    module, name = source.attribute("kernel").value
    root = parent_of(source.op)
    while root.name != "builtin.module":
        root = parent_of(root)
    modules = {symbol_of(each): each for each in definitions_in(root, "gpu.module")}
    kernels = (
        {symbol_of(each): each for each in definitions_in(modules[module], "gpu.func")} if module in modules else {}
    )
    if name not in kernels or len(kernels[name].regions[0].blocks) != 1:
        raise source.error(f"names no `gpu.func` of one block in @{module}", "Write the kernel with `scf`.")
    _check_kernel(kernels[name])
    return kernels[name]


def _check_kernel(kernel: Op) -> None:
    for op in walk(kernel):
        makes_buffer = any(map(is_buffer, op.results))
        if makes_buffer or (op.name not in _ALLOWED_IN_KERNELS and not op.name.startswith(("arith.", "math.", "scf."))):
            hint = "A kernel may hold arith, math and scf ops, loads, stores, atomics, indices, barriers and shuffles."
            raise Diagnostic(f"'{op.name}' is not supported inside a kernel", hint, op.location)
    for argument in body_of(kernel).arguments:
        element = TensorType.of(argument.type).element
        if (element not in _KERNEL_ELEMENTS and str(argument.type) != "index") or "<private>" in str(argument.type):
            hint = f"Use {', '.join(_KERNEL_ELEMENTS)}, in global or workgroup memory."
            raise Diagnostic(f"a kernel's {argument.type} is not supported", hint, kernel.location)


def _launch(source: SourceOp) -> list[Value]:
    # Each of these counts the operands of one kind. The grid, the block and the cluster have an x, a y and a z each.
    waits, *_, cluster_x, _, _, shared_memory, argument_count, stream = source.integers("operandSegmentSizes")
    if waits or cluster_x or shared_memory or stream or len(source.op.results):
        raise source.error("is asynchronous, or has clusters or dynamic shared memory", "Launch it plainly.")
    kernel, passed = _launched_kernel(source), list(source.op.operands)[_SIZE_OPERANDS:]
    # A memref that is passed twice must stay one buffer, so each value becomes one operand.
    distinct = list(dict.fromkeys(passed))

    def parameters_for(value: Value) -> list[Value]:
        # The kernel's block has more arguments than are passed if it declares workgroup memory.
        return [each for each, operand in zip(body_of(kernel).arguments, passed, strict=False) if operand == value]

    written = [value for value in distinct if is_buffer(value) and _is_written(parameters_for(value))]
    launch = front.op(
        "farm.gpu.launch_func",
        [*source.operands[:_SIZE_OPERANDS], *(source.legalized(value) for value in distinct)],
        [str(checked_type(value.type, source.op.location)) for value in written],
        kernel=front.string(_text_of(kernel)),
        arguments=integer_array([distinct.index(value) for value in passed[:argument_count]]),
        written=integer_array([distinct.index(value) for value in written]),
        scalars=integer_array([at for at, value in enumerate(distinct) if not is_buffer(value)]),
    )
    source.values.update(zip(written, launch.results, strict=True))
    return []


def _text_of(kernel: Op) -> str:
    # The source's module is shared with other targets, so the rewrite is done on a copy.
    copy = front.copy_of(kernel)
    define_arithmetic(copy)
    return str(copy.get_asm(use_local_scope=True, assume_verified=True))


def _is_written(arguments: Sequence[Value]) -> bool:
    """Whether the kernel does anything but read through these parameters."""
    return any(use.owner.operation.name not in _READS for argument in arguments for use in argument.uses)


LOWERINGS: dict[str, Lowering] = {
    "gpu.alloc": _allocate,
    "gpu.dealloc": lambda source: [None] * len(source.op.results),
    "gpu.launch_func": _launch,
}
