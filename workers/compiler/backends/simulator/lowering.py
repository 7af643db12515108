"""The simulator's lowlevel stage. It takes the gpu stage's kernels as they are, and replaces only the GPU's own ops.

Thread positions, barriers and shuffles become calls of the functions in `simulator/runtime/device.ll`, and each array
of workgroup memory becomes a global in address space 3, as it does for a real GPU.
"""

import math
from dataclasses import dataclass

from workers.compiler.ir.buffers import as_buffer
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Op, Value, body_of, definitions_in, ops_in, replace, symbol_of, walk
from workers.compiler.ir.cpu_lowering import TO_LLVM, lower_math
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.kernels.kernel import ALIGNMENT, SHARED_POINTER
from workers.compiler.schedules.gpu.shuffles import mode_of, segment_mask
from workers.compiler.schedules.gpu.stage import DeviceModule
from workers.compiler.schedules.gpu.user_kernel import USER_KERNEL, is_user_kernel

# The parameters and the results of each function, without the `farm_sim_` that starts its name.
_DEVICE_FUNCTIONS = {
    **{name: (["i32"], ["i32"]) for name in ("grid_dim", "block_dim", "block_id", "thread_id", "peek")},
    **{name: ([], ["i32"]) for name in ("lane_id", "subgroup_size")},
    "barrier": ([], []),
    "exchange": (["i32", "i64"], ["i64"]),
}


@dataclass(frozen=True)
class SimulatedModule(DeviceModule):
    """Each kernel is a plain function."""

    @property
    def inner(self) -> Op:
        return self.module

    def copy(self) -> "SimulatedModule":
        return SimulatedModule(back.copy_of(self.module), self.functions)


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
    return SimulatedModule(module, gpu.functions)


def _as_function(kernel: Op) -> None:
    inputs = kernel.attributes["function_type"].value.inputs
    with back.at(kernel):
        function = back.function(symbol_of(kernel), inputs, public=True)
    if is_user_kernel(kernel):
        function.attributes[USER_KERNEL] = kernel.attributes[USER_KERNEL]
    parameters, arguments = list(body_of(function).arguments), list(body_of(kernel).arguments)
    for number, attribution in enumerate(arguments[len(inputs) :]):
        parameters.append(_shared_buffer(function, f"{symbol_of(function)}_shared_{number}", attribution.type))
    back.finish(function)

    for argument, parameter in zip(arguments, parameters, strict=True):
        argument.replace_all_uses_with(parameter)
    end = ops_in(body_of(function))[-1]
    for op in ops_in(body_of(kernel))[:-1]:
        op.move_before(end)
    kernel.erase()


def _shared_buffer(function: Op, name: str, type_: Op) -> Value:
    size = math.prod(type_.shape) * ELEMENTS[str(type_.element_type)].bytes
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
    with back.at(body_of(function)):
        start = back.value("llvm.mlir.addressof", [], SHARED_POINTER, global_name=f"@{name}")
        plain = back.type(f"memref<{''.join(f'{size}x' for size in type_.shape)}{type_.element_type}>")
        return as_buffer(back.value("llvm.addrspacecast", [start], POINTER), plain, [])


def _device(name: str, *arguments: Value) -> list[Value]:
    return list(back.call(f"farm_sim_{name}", arguments, _DEVICE_FUNCTIONS[name][1]).results)


def _simulate(op: Op) -> list[Value]:
    if op.name == "gpu.shuffle":
        return _shuffle(op)
    axis = ["xyz".index(str(op.attributes["dimension"])[-2])] if "dimension" in op.attributes else []
    words = _device(op.name.removeprefix("gpu."), *(back.constant(each, "i32") for each in axis))
    return [back.resize(word, "index") for word in words]


def _shuffle(op: Op) -> list[Value]:
    word, operand, width = op.operands
    (lane,) = _device("lane_id")
    _device("exchange", word, segment_mask(lane, width))
    source = back.value("arith.xori", [lane, operand]) if mode_of(op) == "xor" else operand
    return [*_device("peek", source), back.constant(1, "i1")]
