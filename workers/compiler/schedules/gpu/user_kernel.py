"""A `gpu.func` of the user's, inside a kernel that has the farm's arguments and one-dimensional grid.

Blocks and threads are numbered as a GPU numbers them, x fastest, so its warps are the same.
"""

import math
from collections.abc import Sequence

from workers.compiler.ir.buffers import as_buffer
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Value, body_of, ops_in, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.kernels.kernel import ALIGNMENT, GivenKernel, Kernel, Parameter
from workers.compiler.schedules.gpu.atomics import rewrite_user_atomic
from workers.compiler.schedules.gpu.block import gpu_index
from workers.compiler.schedules.gpu.shuffles import rewrite_user_shuffle

# Marks the function that holds a user's kernel, of which later stages may assume less.
USER_KERNEL = "farm.user_kernel"
_POSITIONS = ("gpu.block_dim", "gpu.block_id", "gpu.global_id", "gpu.grid_dim", "gpu.thread_id")


def is_user_kernel(function: Op) -> bool:
    return USER_KERNEL in function.attributes


def parse_given(given: GivenKernel, warp_size: int) -> Op:
    """Gives the module, which keeps its one function alive."""
    module = back.ir.Operation.parse(f"gpu.module @given {{ {given.text} }}", context=back.context).operation
    back.run(module, "arith-expand", "math-extend-to-supported-types{target-type=f32}")
    for op in list(walk(module)):
        if op.name == "gpu.shuffle":
            rewrite_user_shuffle(op, warp_size)
        elif op.name == "memref.atomic_rmw":
            rewrite_user_atomic(op)
    return module


def shared_memory_of(module: Op, kernel: Kernel, limit: int) -> list[str]:
    """Return the types of the kernel's workgroup memory, which together may take `limit` bytes."""
    assert kernel.given
    types = [each.type for each in list(body_of(ops_in(body_of(module))[0]).arguments)[len(kernel.given.arguments) :]]
    sizes = [math.prod(each.shape) * ELEMENTS[str(each.element_type)].bytes for each in types]
    if (total := sum(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)) > limit:
        message = f"a kernel has {total} bytes of workgroup memory, but the device allows {limit} a block"
        raise Diagnostic(message, "Use smaller workgroup buffers.")
    return list(map(str, types))


def emit_given(module: Op, kernel: Kernel, parameters: Sequence[Value], max_blocks: int) -> None:
    """`parameters` end with its shared memory."""
    given, block = kernel.given, body_of(ops_in(body_of(module))[0])
    assert given
    arguments = [
        _argument(argument.type, [parameters[each.position] for each in own])
        for argument, own in zip(block.arguments, given.arguments, strict=False)
    ]
    shared = parameters[len(kernel.parameters) :]
    grid = [back.resize(parameters[each.position], "index") for each in kernel.extents if isinstance(each, Parameter)]
    sizes = [back.constant(size, "index") for size in given.block]
    blocks = back.value("arith.muli", [back.value("arith.muli", grid[:2]), grid[2]])
    threads = _coordinates(gpu_index("thread_id", "index"), sizes)
    with back.loop(gpu_index("block_id", "index"), blocks, back.constant(max_blocks, "index")) as number:
        places = _coordinates(number, grid)
        starts = [back.value("arith.muli", pair) for pair in zip(places, sizes, strict=True)]
        overall = [back.value("arith.addi", pair) for pair in zip(starts, threads, strict=True)]
        back.clone_block(block, dict(zip(block.arguments, (*arguments, *shared), strict=True)))
        if shared and math.prod(given.block) > 1:
            back.op("gpu.barrier")
    by_name = dict(zip(_POSITIONS, (sizes, places, overall, grid, threads), strict=True))
    for op in walk(number.owner.owner.operation):
        if op.name in by_name:
            replace(op, [by_name[op.name]["xyz".index(str(op.attributes["dimension"])[-2])]])


def _coordinates(number: Value, sizes: Sequence[Value]) -> list[Value]:
    rest = back.value("arith.divui", [number, sizes[0]])
    later = [back.value(f"arith.{name}", [rest, sizes[1]]) for name in ("remui", "divui")]
    return [back.value("arith.remui", [number, sizes[0]]), *later]


def _argument(type_: Op, words: Sequence[Value]) -> Value:
    first, *sizes = words
    if isinstance(type_, back.ir.MemRefType):
        return as_buffer(
            back.value("llvm.addrspacecast", [first], POINTER),
            type_,
            [size for size, declared in zip(sizes, type_.shape, strict=True) if declared < 0],
        )
    if str(first.type).startswith(POINTER):
        first = back.value("llvm.load", [first], "i64" if str(type_) == "index" else type_)
    return back.resize(first, type_)
