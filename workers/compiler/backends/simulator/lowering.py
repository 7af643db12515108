"""The simulator's lowlevel stage. It takes the kernels that a real GPU gets, and lowers them to LLVM for a CPU.

Thread positions, barriers and shuffles become calls of the functions in `simulator/runtime/device.ll`, and each array
of workgroup memory becomes a global in address space 3, as it does for a real GPU. The primitives stay
declarations, until the device stage links in those of `primitives.py`.

    %thread = gpu.thread_id x    becomes    %thread = llvm.call @farm_sim_thread_id(%zero)
"""

import math
from dataclasses import dataclass

from workers.compiler.ir.buffers import as_buffer
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Type, Value, body_of, definitions_in, ops_in, replace, symbol_of, walk
from workers.compiler.ir.cpu_lowering import TO_LLVM, lower_math
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.kernels.kernel import ALIGNMENT, SHARED_POINTER
from workers.compiler.schedules.gpu.block import SHARED_PARAMETERS, SHARES_BUFFERS
from workers.compiler.schedules.gpu.shuffles import mode_of, segment_mask
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.schedules.gpu.user_kernel import USER_KERNEL

# These are the parameters and the results of each function, without the `farm_sim_` that starts its name.
_DEVICE_FUNCTIONS = {
    **{name: (["i32"], ["i32"]) for name in ("grid_dim", "block_dim", "block_id", "thread_id", "peek")},
    **{name: ([], ["i32"]) for name in ("lane_id", "subgroup_size")},
    "barrier": ([], []),
    "exchange": (["i32", "i64"], ["i64"]),
}


@dataclass(frozen=True)
class SimulatedModule(DeviceModule):
    """The kernels after this stage. They are plain functions, with no `gpu.module` around them."""

    @property
    def inner(self) -> Op:
        return self.module

    def copy(self) -> "SimulatedModule":
        return SimulatedModule(back.copy_of(self.module), self.functions, self.primitives)


def to_simulator(gpu: DeviceModule, enable_ftz: bool) -> SimulatedModule:
    module = back.module()
    with back.at(body_of(module)):
        for op in ops_in(body_of(gpu.inner)):
            back.clone(op)
    for kernel in definitions_in(module, "gpu.func"):
        _as_function(kernel)
    for op in walk(module):
        if op.name.startswith("gpu."):
            with back.at(op):
                replace(op, _simulate(op))
    with back.at(body_of(module)):
        for name, (inputs, results) in _DEVICE_FUNCTIONS.items():
            back.declare(f"farm_sim_{name}", inputs, results)
    lower_math(module, enable_ftz)
    back.run(module, *TO_LLVM, "canonicalize", "strip-debuginfo")
    return SimulatedModule(module, gpu.functions, gpu.primitives)


def _as_function(kernel: Op) -> None:
    """Replace a `gpu.func` by a `func.func`, and its shared memory by globals."""
    inputs = kernel.attributes["function_type"].value.inputs
    with back.at(kernel):
        function = back.function(symbol_of(kernel), inputs, public=True)
    for mark in (USER_KERNEL, SHARES_BUFFERS, SHARED_PARAMETERS):
        if mark in kernel.attributes:
            function.attributes[mark] = kernel.attributes[mark]
    parameters, arguments = list(body_of(function).arguments), list(body_of(kernel).arguments)
    # The block arguments after the inputs are the kernel's arrays of workgroup memory.
    for number, attribution in enumerate(arguments[len(inputs) :]):
        parameters.append(_static_shared(function, f"{symbol_of(function)}_shared_{number}", attribution.type))
    for number, op in enumerate([op for op in walk(kernel) if op.name == "gpu.dynamic_shared_memory"]):
        replace(op, [_dynamic_shared(function, f"{symbol_of(function)}_dynamic_shared_{number}")])
    back.finish(function)

    for argument, parameter in zip(arguments, parameters, strict=True):
        argument.replace_all_uses_with(parameter)
    end = ops_in(body_of(function))[-1]
    # The last op is the `gpu.return`, and the new function has a return already.
    for op in ops_in(body_of(kernel))[:-1]:
        op.move_before(end)
    kernel.erase()


def _static_shared(function: Op, name: str, type_: Type) -> Value:
    """Return a memref of a new shared array, of this type but without its memory space."""
    _declare_shared(function, name, math.prod(type_.shape) * ELEMENTS[str(type_.element_type)].bytes)
    plain = back.type(f"memref<{''.join(f'{size}x' for size in type_.shape)}{type_.element_type}>")
    with back.at(body_of(function)):
        return as_buffer(_address_of(name), plain, [])


def _dynamic_shared(function: Op, name: str) -> Value:
    """Return a memref of the launch's dynamic shared memory. As on a GPU, it is an array that claims no size."""
    _declare_shared(function, name, 0)
    with back.at(body_of(function)):
        return as_buffer(_address_of(name), back.type("memref<?xi8>"), [back.constant(0, "index")])


def _declare_shared(function: Op, name: str, size: int) -> None:
    with back.at(function):
        back.op(
            "llvm.mlir.global",
            regions=1,
            sym_name=back.string(name),
            global_type=f"!llvm.array<{size} x i8>",
            linkage="#llvm.linkage<internal>",
            addr_space="3 : i32",
            alignment=ALIGNMENT,
        )


def _address_of(name: str) -> Value:
    start = back.value("llvm.mlir.addressof", [], SHARED_POINTER, global_name=f"@{name}")
    return back.value("llvm.addrspacecast", [start], POINTER)


def _device(name: str, *arguments: Value) -> list[Value]:
    """Call one of the simulator's device functions."""
    return list(back.call(f"farm_sim_{name}", arguments, _DEVICE_FUNCTIONS[name][1]).results)


def _simulate(op: Op) -> list[Value]:
    """Return the values that replace a GPU op's results. Most ops have a device function of the same name."""
    if op.name == "gpu.shuffle":
        return _shuffle(op)
    # The attribute prints as `#gpu<dim x>`.
    axis = ["xyz".index(str(op.attributes["dimension"])[-2])] if "dimension" in op.attributes else []
    words = _device(op.name.removeprefix("gpu."), *(back.constant(each, "i32") for each in axis))
    return [back.resize(word, "index") for word in words]


def _shuffle(op: Op) -> list[Value]:
    """Offer this lane's word and wait for the rest of its segment, and then read the source lane's word."""
    word, operand, width = op.operands
    (lane,) = _device("lane_id")
    _device("exchange", word, segment_mask(lane, width))
    source = back.value("arith.xori", [lane, operand]) if mode_of(op) == "xor" else operand
    return [*_device("peek", source), back.constant(1, "i1")]
