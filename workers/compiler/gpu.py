"""The gpu stage: each kernel gets a one-dimensional grid."""

import functools
import math
from dataclasses import dataclass

from workers.compiler.contexts import back
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.given_kernels import emit_given, parse_given, shared_memory_of
from workers.compiler.ir import Op, body_of, integer_array, ops_in
from workers.compiler.iteration import Iterations, parameter_types
from workers.compiler.kernel import ALIGNMENT, GLOBAL_POINTER, Kernel
from workers.compiler.loops import Loops
from workers.compiler.signature import MAX_ELEMENTS
from workers.compiler.teams import define_exchange, emit_teams, gpu_index, shared_memory_type
from workers.options import Amount, Options
from workers.targets import Device, Target

MAX_ELEMENTS_32_BIT = 2**31 - 1

_DEFAULT_THREADS = 256
_RESIDENT_THREADS_PER_CORE = 2048
# A thread with more instructions than this is bound by arithmetic, and wider accesses would only cost compile time.
_UNROLL_BUDGET = 256
_ROLLED = "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <disable = true>>"


@dataclass(frozen=True)
class Schedule:
    tile_size: Amount | None
    unroll_factor: Amount | None
    index_64bit: bool
    device: Device
    # The hardware's own, which no option changes.
    warp_size: int

    @property
    def max_elements(self) -> int:
        return MAX_ELEMENTS if self.index_64bit else MAX_ELEMENTS_32_BIT


def schedule_for(target: Target, options: Options) -> Schedule:
    tile_size, unroll_factor = (next(iter(each), None) for each in (options.tile_sizes, options.unroll_factors))
    device = options.device_of(target)
    hardware = device if target.kind == "sim" else Options().device_of(target)
    return Schedule(tile_size, unroll_factor, options.index_64bit, device, hardware.warp_size)


@dataclass(frozen=True)
class Geometry:
    """What a launch needs to know of a device function. It travels with the image, not with the host code."""

    name: str
    block_size: int
    elements_per_thread: int
    max_blocks: int


@dataclass(frozen=True)
class DeviceModule:
    # Holds one `gpu.module`.
    module: Op
    functions: tuple[Geometry, ...]

    @property
    def inner(self) -> Op:
        return ops_in(body_of(self.module))[0]

    def copy(self) -> "DeviceModule":
        return DeviceModule(back.copy_of(self.module), self.functions)

    def __str__(self) -> str:
        return str(self.module)


def to_gpu(loops: Loops, schedule: Schedule) -> DeviceModule:
    module = back.module()
    with back.at(body_of(module)):
        inner = back.op("gpu.module", regions=1, sym_name='"kernels"')
    functions = tuple(_geometry(kernel, schedule) for kernel in loops.kernels)
    with back.at(back.block(inner.regions[0])):
        if any(kernel.team > 1 for kernel in loops.kernels):
            define_exchange(schedule.warp_size)
        for body in ops_in(body_of(loops.bodies)):
            back.clone(body)
        for kernel, geometry in zip(loops.kernels, functions, strict=True):
            _emit(kernel, geometry, schedule)
    return DeviceModule(module, functions)


def _geometry(kernel: Kernel, schedule: Schedule) -> Geometry:
    device = schedule.device
    if kernel.given:
        threads = math.prod(kernel.given.block)
        if threads > device.max_threads_per_block:
            message = f"a launch has {threads} threads, but the device allows {device.max_threads_per_block} a block"
            raise Diagnostic(message, "Use smaller blocks.")
        return Geometry(kernel.name, threads, 1, min(device.max_blocks, device.max_threads_per_grid // threads))
    if isinstance(kernel.count, int) and kernel.count > schedule.max_elements:
        message = f"a tensor has {kernel.count} elements, and 32-bit indices reach {MAX_ELEMENTS_32_BIT}"
        raise Diagnostic(message, "Set the option `index_64bit`.")
    widest = max(access.element.bytes for access in (*kernel.inputs, *kernel.outputs))

    def elements(amount: Amount) -> int:
        return amount if isinstance(amount, int) else max(int(amount[:-1]) // widest, 1)

    if kernel.team > 1 or not all(isinstance(extent, int) for extent in kernel.extents[1:]):
        # Each element would divide by run-time extents, and no load could be wide.
        unroll = 1
    elif schedule.unroll_factor and not kernel.tables:
        unroll = elements(schedule.unroll_factor)
    else:
        unroll = ALIGNMENT // widest
        while unroll > 1 and unroll * kernel.cost > _UNROLL_BUDGET:
            unroll //= 2

    threads = elements(schedule.tile_size) if schedule.tile_size else _default_threads(kernel, unroll, device)
    if threads > device.max_threads_per_block:
        message = (
            f"option `tile_sizes`: {threads} threads, but the device allows {device.max_threads_per_block} a block"
        )
        raise Diagnostic(message, "Lower the tile size.")
    if kernel.team > 1:
        threads = 1 << (threads.bit_length() - 1)
    max_blocks = min(device.max_blocks, device.max_threads_per_grid // threads)
    if device.cores:
        max_blocks = min(max_blocks, device.cores * (_RESIDENT_THREADS_PER_CORE // threads))
    return Geometry(kernel.name, threads, unroll, max_blocks)


def _default_threads(kernel: Kernel, unroll: int, device: Device) -> int:
    threads = min(_DEFAULT_THREADS, device.max_threads_per_block)
    if isinstance(kernel.count, int):
        warps = max(-(-kernel.count * kernel.team // (unroll * device.warp_size)), 1)
        threads = min(threads, warps * device.warp_size)
    return threads


def _emit(kernel: Kernel, geometry: Geometry, schedule: Schedule) -> None:
    index_type = "i64" if schedule.index_64bit else "i32"
    types = parameter_types(kernel, GLOBAL_POINTER, index_type)
    # A shuffle takes whole warps.
    lanes = min(kernel.team, geometry.block_size) if geometry.block_size >= schedule.warp_size else 1
    if 4 * geometry.block_size > schedule.device.shared_memory_per_block:
        lanes = min(lanes, schedule.warp_size)
    memory = [shared_memory_type(geometry.block_size)] if lanes > schedule.warp_size else []
    if given := kernel.given and parse_given(kernel.given):
        memory = shared_memory_of(given, kernel)
    function = back.op(
        "gpu.func",
        regions=1,
        sym_name=back.string(kernel.name),
        function_type=back.function_type(types, []),
        known_block_size=integer_array([geometry.block_size, 1, 1], "i32"),
        workgroup_attributions=len(memory),
        **{"gpu.kernel": "unit"},
    )
    block = back.block(function.regions[0], [*types, *memory])
    arguments = list(block.arguments)
    iterations = Iterations(kernel, arguments, index_type)
    with back.at(block):
        if given:
            emit_given(given, kernel, arguments, geometry.max_blocks)
        elif kernel.team > 1:
            emit_teams(
                iterations, kernel, geometry.block_size, geometry.max_blocks, lanes, arguments[-1] if memory else None
            )
        else:
            _emit_threads(iterations, kernel, geometry, schedule)
        back.op("gpu.return")


def _emit_threads(iterations: Iterations, kernel: Kernel, geometry: Geometry, schedule: Schedule) -> None:
    """Each thread takes one whole group of elements. The first block's threads share what is left over."""
    size, unroll, threads = iterations.size, geometry.elements_per_thread, geometry.block_size
    count = size(kernel.count)
    block_id, thread_id = (gpu_index(name, count.type) for name in ("block_id", "thread_id"))
    own_group = back.value("arith.addi", [back.value("arith.muli", [block_id, size(threads)]), thread_id])
    first = back.value("arith.muli", [own_group, size(unroll)])
    in_groups = back.value("arith.subi", [count, back.value("arith.remui", [count, size(unroll)])])

    per_grid = geometry.max_blocks * threads * unroll
    if per_grid >= (kernel.count if isinstance(kernel.count, int) else schedule.max_elements):
        back.branch(back.compare("ult", first, in_groups), lambda: iterations.several(first, unroll))
    else:
        # A thread comes round again only when the grid is at its limit, so the stride is a constant.
        with back.loop(first, in_groups, size(per_grid), loop_annotation=_ROLLED) as index:
            iterations.several(index, unroll)

    most_left_over = kernel.count % unroll if isinstance(kernel.count, int) else unroll - 1
    for done in range(0, most_left_over, threads):
        index = back.value("arith.addi", [back.value("arith.addi", [in_groups, size(done)]), thread_id])
        takes_one = back.value("arith.andi", [back.compare("eq", block_id, 0), back.compare("ult", index, count)])
        back.branch(takes_one, functools.partial(iterations.one, index))
