"""The gpu stage: each kernel gets a one-dimensional grid."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, body_of, integer_array, ops_in, symbol_of
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import MAX_ELEMENTS
from workers.compiler.kernels.kernel import ALIGNMENT, GLOBAL_POINTER, PRODUCT_THREADS, Kernel, Parameter
from workers.compiler.memory.stage import Loops
from workers.compiler.schedules.gpu.block import Block, emit_rows, gpu_index, shared_memory_type, shared_pointer
from workers.compiler.schedules.gpu.iteration import Iterations, parameter_types
from workers.compiler.schedules.gpu.matmul import emit_product, emit_transpose, product_bytes, transpose_shape
from workers.compiler.schedules.gpu.reduction import emit_teams, plan_teams
from workers.compiler.schedules.gpu.user_kernel import USER_KERNEL, emit_given, parse_given, shared_memory_of
from workers.compiler.schedules.vectorize.loops import ROLLED, Num
from workers.compiler.schedules.vectorize.nest import Body, Nest, threads_of, turned_inputs
from workers.spec.options import Amount, Options
from workers.spec.targets import Device, Target

MAX_ELEMENTS_32_BIT = 2**31 - 1

_DEFAULT_THREADS = 256
_RESIDENT_THREADS_PER_CORE = 2048
# A thread with more instructions than this is bound by arithmetic, and wider accesses would only cost compile time.
_UNROLL_BUDGET = 256
# A transpose with a shorter side would leave most of a tile empty.
_LEAST_TILED = 16
# An unranked broadcast has more, and is seldom run, so it stays cheap to compile.
_MOST_WIDE_LOOPS = 4


@dataclass(frozen=True)
class Schedule:
    tile_size: Amount | None
    unroll_factor: Amount | None
    index_64bit: bool
    device: Device
    # The hardware's own, which no option changes.
    warp_size: int
    # What the `device` option allows, but never more than the hardware does.
    static_shared_bytes: int

    @property
    def max_elements(self) -> int:
        return MAX_ELEMENTS if self.index_64bit else MAX_ELEMENTS_32_BIT


def schedule_for(target: Target, options: Options) -> Schedule:
    tile_size, unroll_factor = (next(iter(each), None) for each in (options.tile_sizes, options.unroll_factors))
    device = options.device_of(target)
    hardware = options.hardware_of(target)
    shared_bytes = min(device.shared_memory_per_block, hardware.shared_memory_per_block)
    return Schedule(tile_size, unroll_factor, options.index_64bit, device, hardware.warp_size, shared_bytes)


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


@dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    shared_bytes: int = 0
    # Without one, each thread calls the body for its own elements.
    emit: Callable[[Nest, Block], None] | None = None


def to_gpu(loops: Loops, schedule: Schedule) -> DeviceModule:
    module = back.module()
    with back.at(body_of(module)):
        inner = back.op("gpu.module", regions=1, sym_name='"kernels"')
    bodies = {symbol_of(function): function for function in ops_in(body_of(loops.bodies))}
    plans = {kernel: _plan(kernel, bodies, schedule) for kernel in loops.kernels}
    with back.at(back.block(inner.regions[0])):
        for name in dict.fromkeys(kernel.body for kernel, plan in plans.items() if not (plan.emit or kernel.given)):
            back.clone(bodies[name])
        for kernel, plan in plans.items():
            _emit(kernel, plan, bodies, schedule)
    return DeviceModule(module, tuple(plan.geometry for plan in plans.values()))


def _plan(kernel: Kernel, bodies: Mapping[str, Op], schedule: Schedule) -> _Plan:
    """A schedule that the device has no room for gives way to a plainer one."""
    device, geometry = schedule.device, _geometry(kernel, schedule)
    room = schedule.static_shared_bytes
    if kernel.form != "map":
        body = Body(bodies[kernel.body])
        fits = device.max_threads_per_block >= PRODUCT_THREADS and product_bytes(kernel) <= room
        if kernel.form == "product" and fits and body.folds and body.is_straight:
            geometry = Geometry(kernel.name, PRODUCT_THREADS, 1, _max_blocks(PRODUCT_THREADS, device))
            return _Plan(geometry, product_bytes(kernel), emit_product)
        teams = plan_teams(kernel, body, geometry.block_size, device, schedule.warp_size)
        geometry = replace(geometry, elements_per_thread=teams.width if kernel.form == "columns" else 1)
        return _Plan(geometry, teams.shared_bytes, functools.partial(emit_teams, teams=teams))
    if (found := turned_inputs(kernel, least=_LEAST_TILED)) and Body(bodies[kernel.body]).is_straight:
        across, turned = found
        side, width, shared_bytes = transpose_shape(kernel, turned)
        if shared_bytes <= room and width * kernel.cost <= _UNROLL_BUDGET:
            geometry = replace(geometry, elements_per_thread=max(side * side // geometry.block_size, 1))
            return _Plan(geometry, shared_bytes, functools.partial(emit_transpose, across=across, turned=turned))
    if _is_wide_broadcast(kernel, schedule) and Body(bodies[kernel.body]).is_straight:
        width = ALIGNMENT // max(access.element.bytes for access in (*kernel.inputs, *kernel.outputs))
        return _Plan(replace(geometry, elements_per_thread=width), 0, functools.partial(emit_rows, width=width))
    return _Plan(geometry)


def _is_wide_broadcast(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether its rows have a run-time length, and it is so light that memory would bound it."""
    elements = [access.element for access in (*kernel.inputs, *kernel.outputs)]
    widest = max((element.bytes for element in elements), default=ALIGNMENT)
    return (
        1 < len(kernel.extents) <= _MOST_WIDE_LOOPS
        and not isinstance(kernel.extents[-1], int)
        and not schedule.unroll_factor
        and widest < ALIGNMENT
        and all(element.lanes == 1 for element in elements)
        and ALIGNMENT // widest * kernel.cost <= _UNROLL_BUDGET
    )


def _max_blocks(threads: int, device: Device) -> int:
    most = min(device.max_blocks, device.max_threads_per_grid // threads)
    return min(most, device.cores * (_RESIDENT_THREADS_PER_CORE // threads)) if device.cores else most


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

    if kernel.form != "map" or not all(isinstance(extent, int) for extent in kernel.extents[1:]):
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
    if kernel.form != "map":
        threads = 1 << (threads.bit_length() - 1)
    return Geometry(kernel.name, threads, unroll, _max_blocks(threads, device))


def _default_threads(kernel: Kernel, unroll: int, device: Device) -> int:
    threads = min(_DEFAULT_THREADS, device.max_threads_per_block)
    if isinstance(kernel.count, int):
        warps = max(-(-kernel.count * kernel.team // (unroll * device.warp_size)), 1)
        threads = min(threads, warps * device.warp_size)
    return threads


def _emit(kernel: Kernel, plan: _Plan, bodies: Mapping[str, Op], schedule: Schedule) -> None:
    index_type, geometry = "i64" if schedule.index_64bit else "i32", plan.geometry
    types = parameter_types(kernel, GLOBAL_POINTER, index_type)
    memory = [shared_memory_type(plan.shared_bytes)] if plan.shared_bytes else []
    if given := kernel.given and parse_given(kernel.given, schedule.warp_size):
        memory = shared_memory_of(given, kernel, schedule.static_shared_bytes)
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
    if plan.shared_bytes:
        function.attributes["workgroup_attrib_attrs"] = back.attribute(f"[{{llvm.align = {ALIGNMENT} : i64}}]")
    with back.at(block):
        if given:
            function.attributes[USER_KERNEL] = back.attribute("unit")
            emit_given(given, kernel, arguments, geometry.max_blocks)
        elif plan.emit:
            nest, thread = Nest(kernel, Body(bodies[kernel.body]), arguments), Num(gpu_index("thread_id", "index"))
            shared = shared_pointer(arguments[-1]) if memory else None
            blocks = _blocks(nest, geometry)
            plan.emit(nest, Block(geometry.block_size, schedule.warp_size, index_type, thread, blocks, shared))
        else:
            _emit_threads(Iterations(kernel, arguments, index_type), kernel, geometry, schedule)
        back.op("gpu.return")


def _blocks(nest: Nest, geometry: Geometry) -> Num:
    """As the host works it out. On AMD, asking for the grid's size takes another device library."""
    kernel = nest.kernel
    threads = nest.size(Parameter(0))
    if isinstance(kernel.count, int):
        threads = threads_of(kernel.form, kernel.team, nest.extents)
    return threads.divided_up(geometry.block_size * geometry.elements_per_thread).at_most(geometry.max_blocks)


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
        with back.loop(first, in_groups, size(per_grid), loop_annotation=ROLLED) as index:
            iterations.several(index, unroll)

    most_left_over = kernel.count % unroll if isinstance(kernel.count, int) else unroll - 1
    for done in range(0, most_left_over, threads):
        index = back.value("arith.addi", [back.value("arith.addi", [in_groups, size(done)]), thread_id])
        takes_one = back.value("arith.andi", [back.compare("eq", block_id, 0), back.compare("ult", index, count)])
        back.branch(takes_one, functools.partial(iterations.one, index))
