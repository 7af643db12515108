"""The schedule and gpu stages: each kernel gets a configuration, and becomes a `gpu.func` with a one-dimensional grid.

`plan_kernels` makes every choice that depends on the target. `to_gpu` only emits a plan, so targets whose plans are
equal share its result.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, Value, body_of, integer_array, ops_in, symbol_of
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.body import Body
from workers.compiler.kernels.kernel import GLOBAL_POINTER, MAX_ELEMENTS_32_BIT, Kernel, KernelGroup, KernelModule
from workers.compiler.schedules.gpu.block import RESIDENT_BLOCKS, ThreadBlock, allocate_shared, gpu_index
from workers.compiler.schedules.gpu.grid import WORKSPACE_ALIGNMENT, Grid
from workers.compiler.schedules.gpu.groups import SharedLaunch
from workers.compiler.schedules.gpu.primitives import Primitive
from workers.compiler.schedules.gpu.registry import SCHEDULES
from workers.compiler.schedules.gpu.schedule import GpuSchedule, Launch
from workers.compiler.schedules.gpu.target import GpuTarget
from workers.compiler.schedules.tuning import matching, tuned_name
from workers.spec.tuning import Config

# This emits the body of a primitive's function from its arguments, and returns its results.
Definition: TypeAlias = Callable[[Primitive, Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class DeviceFunction:
    """What a runtime must know to launch a kernel. It is stored with the device image, not in the host code."""

    name: str
    block_size: int
    elements_per_thread: int
    max_blocks: int
    # The bytes of shared memory to ask for at launch.
    dynamic_shared_memory: int = 0


@dataclass(frozen=True)
class KernelPlan:
    config: GpuSchedule[Any]
    launch: Launch
    function: DeviceFunction


@dataclass(frozen=True)
class GpuPlan:
    """All that the generated code depends on besides the kernels. `kernels` is in the order of the module's."""

    kernels: tuple[KernelPlan, ...]
    warp_size: int
    index_type: str
    # These kernels got the configurations that the option `tuning` asks for.
    tuned: tuple[str, ...]

    @property
    def grids(self) -> tuple[Grid, ...]:
        return tuple(kernel.launch.grid for kernel in self.kernels)

    def __str__(self) -> str:
        return "".join(f"{each.function.name}: {each.config}\n  {each.launch}\n" for each in self.kernels)


@dataclass(frozen=True)
class DeviceModule:
    # This is a builtin module around one `gpu.module`, which is `inner`.
    module: Op
    functions: tuple[DeviceFunction, ...]
    # The module declares these, and a backend's lowlevel stage must define them.
    primitives: tuple[Primitive, ...] = ()

    @property
    def inner(self) -> Op:
        return ops_in(body_of(self.module))[0]

    def copy(self) -> "DeviceModule":
        return DeviceModule(back.copy_of(self.module), self.functions, self.primitives)

    def __str__(self) -> str:
        return str(self.module)


def plan_kernels(loops: KernelModule, target: GpuTarget, requests: Sequence[Config | None]) -> GpuPlan:
    """Give each kernel the configuration that `tuning` requests, or else the first that any schedule offers for it."""
    plans, tuned = [], []
    for kernel, request in zip(loops.kernels, requests, strict=True):
        if isinstance(kernel.count, int) and kernel.count > target.max_elements:
            message = f"a tensor has {kernel.count} elements, and 32-bit indices reach {MAX_ELEMENTS_32_BIT}"
            raise Diagnostic(message, "Set the option `index_64bit`.")
        chosen = next(matching(request, configs_for(kernel, target), kernel, target), None) if request else None
        if chosen:
            tuned.append(tuned_name(kernel))
        plans.append(_plan_kernel(kernel, chosen or next(configs_for(kernel, target)), target))
    return GpuPlan(tuple(plans), target.warp_size, target.index_type, tuple(tuned))


def configs_for(kernel: Kernel, target: GpuTarget) -> Iterator[GpuSchedule[Any]]:
    """Yield the configurations that the schedules offer for a kernel, best guess first."""
    if isinstance(kernel, KernelGroup):
        return SharedLaunch.candidates(kernel, target)
    return SCHEDULES.candidates(kernel, target)


def _plan_kernel(kernel: Kernel, config: GpuSchedule[Any], target: GpuTarget) -> KernelPlan:
    launch = config.launch(kernel, target)
    dynamic_bytes = launch.shared_bytes if launch.shared_bytes > target.max_static_shared_bytes else 0
    max_blocks = target.max_blocks(launch.block_size)
    function = DeviceFunction(kernel.name, launch.block_size, launch.elements_per_thread, max_blocks, dynamic_bytes)
    return KernelPlan(config, launch, function)


def to_gpu(loops: KernelModule, plan: GpuPlan) -> DeviceModule:
    module = back.module()
    with back.at(body_of(module)):
        inner = back.op("gpu.module", regions=1, sym_name='"kernels"')
    called_bodies: dict[Body, None] = {}
    primitives: dict[Primitive, None] = {}
    with back.at(back.block(inner.regions[0])):
        for kernel, kernel_plan in zip(loops.kernels, plan.kernels, strict=True):
            _emit_function(kernel, kernel_plan, plan, called_bodies, primitives)
        for body in called_bodies:
            back.clone(body.function)
        for primitive in primitives:
            back.declare(primitive.symbol, primitive.parameters, primitive.results)
    return DeviceModule(module, tuple(each.function for each in plan.kernels), tuple(primitives))


def define_primitives(module: DeviceModule, define: Definition) -> None:
    """Give each primitive's function a body, in place."""
    declarations = {symbol_of(op): op for op in ops_in(body_of(module.inner))} if module.primitives else {}
    for primitive in module.primitives:
        function = declarations[primitive.symbol]
        # Until it is inlined, this keeps LLVM from moving a call to where only some lanes would reach it.
        function.attributes["passthrough"] = back.attribute('["convergent"]')
        body = back.block(function.regions[0], primitive.parameters)
        with back.at(body):
            back.op("func.return", define(primitive, list(body.arguments)))


def _emit_function(
    kernel: Kernel,
    kernel_plan: KernelPlan,
    plan: GpuPlan,
    called_bodies: dict[Body, None],
    primitives: dict[Primitive, None],
) -> None:
    types, launch = kernel.parameter_types(GLOBAL_POINTER, plan.index_type), kernel_plan.launch
    workspace_bytes = launch.grid.workspace_per_thread * launch.block_size
    types += [GLOBAL_POINTER] * bool(workspace_bytes)
    function = back.op(
        "gpu.func",
        regions=1,
        sym_name=back.string(kernel.name),
        function_type=back.function_type(types, []),
        known_block_size=integer_array([launch.block_size, 1, 1], "i32"),
        workgroup_attributions=0,
        **{"gpu.kernel": "unit"},
    )
    if launch.resident_blocks:
        function.attributes[RESIDENT_BLOCKS] = back.attribute(launch.resident_blocks)
    entry = back.block(function.regions[0], types)
    parameters = list(entry.arguments)[: len(kernel.parameters)]
    with back.at(entry):
        is_dynamic = kernel_plan.function.dynamic_shared_memory > 0
        shared = allocate_shared(function, launch.shared_bytes, is_dynamic=is_dynamic) if launch.shared_bytes else None
        block = ThreadBlock(
            function=function,
            parameters=parameters,
            size=launch.block_size,
            warp_size=plan.warp_size,
            index_type=plan.index_type,
            max_blocks=kernel_plan.function.max_blocks,
            grid_size=functools.partial(_grid_size, kernel, kernel_plan, parameters),
            shared_memory=shared,
            workspace=_own_workspace(entry.arguments[-1], workspace_bytes) if workspace_bytes else None,
            called_bodies=called_bodies,
            primitives=primitives,
        )
        kernel_plan.config.emit(kernel, block)
        back.op("gpu.return")


def _own_workspace(allocated: Value, block_bytes: int) -> Value:
    padding = (0 - Unsigned(back.value("llvm.ptrtoint", [allocated], "i64"))) % WORKSPACE_ALIGNMENT
    return back.offset(allocated, (padding + gpu_index("block_id", "i64") * block_bytes).value, "i8")


def _grid_size(kernel: Kernel, plan: KernelPlan, parameters: Sequence[Value]) -> Unsigned:
    """Repeat the host's calculation of the number of blocks. On AMD, `gpu.grid_dim` would need another library."""
    # Host code passes the work as parameter 0. An empty kernel reads it too, so that its loops get no step of 0.
    is_static = isinstance(kernel.count, int) and kernel.count > 0
    work = plan.launch.grid.work(kernel, parameters) if is_static else Unsigned(back.resize(parameters[0], "index"))
    function = plan.function
    return work.divided_up(function.block_size * function.elements_per_thread).at_most(function.max_blocks)
