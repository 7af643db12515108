"""The schedule of a `gpu.func` that the user wrote: it is wrapped in a kernel with a one-dimensional grid.

    for block in range(block_id, grid_x * grid_y * grid_z, max_blocks):
        the user's body, with each `gpu.block_id` and `gpu.thread_id` computed from the flat numbers

Blocks and threads are numbered as a GPU numbers them, x fastest, so the user's warps stay the same.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workers.compiler.ir.buffers import as_buffer
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Type, Value, body_of, ops_in, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import ALIGNMENT, UserKernel
from workers.compiler.schedules.gpu.atomics import rewrite_user_atomic
from workers.compiler.schedules.gpu.block import ThreadBlock, add_workgroup_buffer, barrier, gpu_index
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.shuffles import rewrite_user_shuffle
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.vectorize.loops import trip_count

# This attribute marks a function that holds a user's kernel, about which later stages may assume less.
USER_KERNEL = "farm.user_kernel"


def is_user_kernel(function: Op) -> bool:
    return USER_KERNEL in function.attributes


@dataclass(frozen=True)
class AsWritten(GpuSchedule[UserKernel]):
    """The user has made every choice, so there is one configuration, and a launch that does not fit is an error."""

    kernel_types = (UserKernel,)

    @classmethod
    def candidates(cls, kernel: UserKernel, target: GpuTarget) -> Iterator[Self]:
        if (threads := math.prod(kernel.block)) > (limit := target.device.max_threads_per_block):
            message = f"a launch has {threads} threads, but the device allows {limit} a block"
            raise Diagnostic(message, "Use smaller blocks.")
        types = _workgroup_types(kernel, _parse(kernel))
        sizes = [math.prod(each.shape) * ELEMENTS[str(each.element_type)].bytes for each in types]
        total = sum(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)
        if total > (room := target.max_static_shared_bytes):
            message = f"a kernel has {total} bytes of workgroup memory, but the device allows {room} a block"
            raise Diagnostic(message, "Use smaller workgroup buffers.")
        yield cls()

    def launch(self, kernel: UserKernel, target: GpuTarget) -> Launch:
        return Launch(math.prod(kernel.block))

    def emit(self, kernel: UserKernel, block: ThreadBlock) -> None:
        module = _parse(kernel)
        _legalize(module, block.warp_size)
        block.function.attributes[USER_KERNEL] = back.attribute("unit")
        source = body_of(ops_in(body_of(module))[0])
        shared = [add_workgroup_buffer(block.function, str(each)) for each in _workgroup_types(kernel, module)]
        # The function's block has further arguments after these: its workgroup buffers, which `shared` replaces.
        arguments = [
            _argument(argument.type, [block.parameters[each.position] for each in parameters])
            for argument, parameters in zip(source.arguments, kernel.arguments, strict=False)
        ]
        grid_dim = [Unsigned(back.resize(block.parameters[each.position], "index")) for each in kernel.grid]
        block_dim = list(map(Unsigned, kernel.block))
        thread_id = _xyz(gpu_index("thread_id"), block_dim)
        bounds = (gpu_index("block_id"), trip_count(grid_dim), Unsigned(block.max_blocks))
        with back.loop(*(each.value for each in bounds)) as flat_block:
            block_id = _xyz(Unsigned(flat_block), grid_dim)
            positions = {
                "gpu.block_dim": block_dim,
                "gpu.block_id": block_id,
                "gpu.global_id": [
                    index * size + thread for index, size, thread in zip(block_id, block_dim, thread_id, strict=True)
                ],
                "gpu.grid_dim": grid_dim,
                "gpu.thread_id": thread_id,
            }
            back.clone_block(source, dict(zip(source.arguments, (*arguments, *shared), strict=True)))
            # The next block of this loop reuses the shared memory.
            if shared and block.size > 1:
                barrier()
        # Only the loop is searched, since the ops before it read the real, flat positions.
        block_loop = ops_in(body_of(block.function))[-1]
        for op in walk(block_loop):
            if op.name in positions:
                # The attribute prints as `#gpu<dim x>`.
                axis = "xyz".index(str(op.attributes["dimension"])[-2])
                with back.at(op):
                    replace(op, [positions[op.name][axis].value])


def _parse(kernel: UserKernel) -> Op:
    """Return a module that holds the user's function. The function lives only as long as the module does."""
    return back.parse(f"gpu.module @user {{ {kernel.text} }}")


def _workgroup_types(kernel: UserKernel, module: Op) -> list[Type]:
    """Return the types of the function's workgroup buffers, which follow its own arguments in its block."""
    function = ops_in(body_of(module))[0]
    return [each.type for each in list(body_of(function).arguments)[len(kernel.arguments) :]]


def _legalize(module: Op, warp_size: int) -> None:
    """Rewrite the ops that some backend cannot lower, or that the backends would lower differently."""
    back.run(module, "arith-expand", "math-extend-to-supported-types{target-type=f32}")
    for op in list(walk(module)):
        if op.name == "gpu.shuffle":
            rewrite_user_shuffle(op, warp_size)
        elif op.name == "memref.atomic_rmw":
            rewrite_user_atomic(op)


def _xyz(flat: Unsigned, sizes: Sequence[Unsigned]) -> list[Unsigned]:
    rest = flat // sizes[0]
    return [flat % sizes[0], rest % sizes[1], rest // sizes[1]]


def _argument(type_: Type, parameters: Sequence[Value]) -> Value:
    """Rebuild one of the user's arguments from the kernel parameters that carry it."""
    first, *sizes = parameters
    if isinstance(type_, back.ir.MemRefType):
        dynamic_sizes = [size for size, declared in zip(sizes, type_.shape, strict=True) if declared < 0]
        return as_buffer(back.value("llvm.addrspacecast", [first], POINTER), type_, dynamic_sizes)
    # A scalar that was computed on the device arrives as a buffer of one element.
    if str(first.type).startswith(POINTER):
        first = back.value("llvm.load", [first], "i64" if str(type_) == "index" else type_)
    return back.resize(first, type_)
