"""The gpu stage: each kernel gets a one-dimensional grid."""

from dataclasses import dataclass

from workers.compiler.builder import Op, Value, body_of, integer_array, ops_in
from workers.compiler.contexts import back
from workers.compiler.diagnostics import Diagnostic
from workers.compiler.iteration import Iterations, parameter_types
from workers.compiler.kernel import ALIGNMENT, Kernel
from workers.compiler.loops import Loops
from workers.compiler.signature import MAX_ELEMENTS
from workers.options import Amount
from workers.targets import Device

GLOBAL_POINTER = "!llvm.ptr<1>"
MAX_ELEMENTS_32_BIT = 2**31 - 1

_DEFAULT_THREADS = 256
_RESIDENT_THREADS_PER_CORE = 2048
# A thread with more instructions than this is bound by arithmetic, and wider accesses would only cost compile time.
_UNROLL_BUDGET = 256


@dataclass(frozen=True)
class Schedule:
    tile_size: Amount | None
    unroll_factor: Amount | None
    index_64bit: bool
    device: Device

    @property
    def max_elements(self) -> int:
        return MAX_ELEMENTS if self.index_64bit else MAX_ELEMENTS_32_BIT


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
        for body in ops_in(body_of(loops.bodies)):
            back.clone(body)
        for kernel, geometry in zip(loops.kernels, functions, strict=True):
            _emit(kernel, geometry, schedule)
    return DeviceModule(module, functions)


def _geometry(kernel: Kernel, schedule: Schedule) -> Geometry:
    device = schedule.device
    if isinstance(kernel.count, int) and kernel.count > schedule.max_elements:
        message = f"a tensor has {kernel.count} elements, and 32-bit indices reach {MAX_ELEMENTS_32_BIT}"
        raise Diagnostic(message, "Set the option `index_64bit`.")
    widest = max(access.element.bytes for access in (*kernel.inputs, *kernel.outputs))

    def elements(amount: Amount) -> int:
        return amount if isinstance(amount, int) else max(int(amount[:-1]) // widest, 1)

    if not all(isinstance(extent, int) for extent in kernel.extents[1:]):
        # Each element would divide by run-time extents, and no load could be wide.
        unroll = 1
    elif schedule.unroll_factor:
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
    max_blocks = min(device.max_blocks, device.max_threads_per_grid // threads)
    if device.cores:
        max_blocks = min(max_blocks, device.cores * (_RESIDENT_THREADS_PER_CORE // threads))
    return Geometry(kernel.name, threads, unroll, max_blocks)


def _default_threads(kernel: Kernel, unroll: int, device: Device) -> int:
    threads = min(_DEFAULT_THREADS, device.max_threads_per_block)
    if isinstance(kernel.count, int):
        warps = max(-(-kernel.count // (unroll * device.warp_size)), 1)
        threads = min(threads, warps * device.warp_size)
    return threads


def _emit(kernel: Kernel, geometry: Geometry, schedule: Schedule) -> None:
    index_type = "i64" if schedule.index_64bit else "i32"
    types = parameter_types(kernel, GLOBAL_POINTER, index_type)
    function = back.op(
        "gpu.func",
        regions=1,
        sym_name=back.string(kernel.name),
        function_type=back.function_type(types, []),
        known_block_size=integer_array([geometry.block_size, 1, 1], "i32"),
        **{"gpu.kernel": "unit"},
    )
    block = back.block(function.regions[0], types)
    iterations = Iterations(kernel, list(block.arguments), index_type)
    unroll = geometry.elements_per_thread

    def work_from(first: Value) -> None:
        def tail() -> None:
            rolled = "#llvm.loop_annotation<unroll = <disable = true>>"
            with back.loop(first, count, iterations.size(1), loop_annotation=rolled) as index:
                iterations.one(index)

        is_whole = back.compare("ule", back.value("arith.addi", [first, iterations.size(unroll)]), count)
        if unroll == 1:
            back.branch(is_whole, lambda: iterations.one(first))
        else:
            has_tail = not isinstance(kernel.count, int) or kernel.count % unroll
            back.branch(is_whole, lambda: iterations.several(first, unroll), tail if has_tail else None)

    with back.at(block):
        block_id, thread_id = (
            back.resize(back.value(f"gpu.{name}", [], "index", dimension="#gpu<dim x>"), index_type)
            for name in ("block_id", "thread_id")
        )
        before = back.value("arith.muli", [block_id, iterations.size(geometry.block_size)])
        start = back.value("arith.muli", [back.value("arith.addi", [before, thread_id]), iterations.size(unroll)])
        count = iterations.size(kernel.count)
        per_grid = geometry.max_blocks * geometry.block_size * unroll
        if per_grid >= (kernel.count if isinstance(kernel.count, int) else schedule.max_elements):
            work_from(start)
        else:
            # A thread comes round again only when the grid is at its limit, so the stride is a constant.
            with back.loop(start, count, iterations.size(per_grid)) as first:
                work_from(first)
        back.op("gpu.return")
