"""The stages that take GPU kernels to PTX: lowlevel, which makes NVVM, then llvm and ptx."""

import dataclasses
import re
from dataclasses import dataclass

from workers.compiler.backends.gpu import lower, resident_blocks
from workers.compiler.backends.image import Image, Usage, describe
from workers.compiler.backends.nvidia import primitives
from workers.compiler.backends.optimizer import Optimized, OptimizerSettings, link_and_optimize
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import Op, replace
from workers.compiler.schedules.gpu.shuffles import indexed_shuffles, segment_mask
from workers.compiler.schedules.gpu.stage import DeviceFunction, DeviceModule
from workers.compiler.tools import llvm
from workers.spec.targets import Target

_TRIPLE = "nvptx64-nvidia-cuda"
# libdevice reads this flag to choose between its two versions of each f32 function.
_FLUSH_TO_ZERO = '!llvm.module.flags = !{!0}\n!0 = !{i32 4, !"nvvm-reflect-ftz", i32 1}'
# LLVM cannot tell what inline assembly needs. TMA's copies have their present form from this version on, and some older
# assemblers take a tensor map's strides in other units.
_VERSION, _TENSOR_MAP_VERSION = re.compile(r"^\.version \S+", re.MULTILINE), "8.6"
# Each matches a logical shift of 64 bits by a count that is not a constant.
_WIDE_SHIFT_IN_PTX = re.compile(r"\bsh[lr]\.[bu]64\s[^;]*%r\d+;")
_WIDE_SHIFT = re.compile(
    r"^(?P<start>  \S+ = (?:shl|lshr)(?: \w+)*? (?P<type>i64|<\d+ x i64>) .*, )(?P<count>%[\w.]+)", re.MULTILINE
)


@dataclass(frozen=True)
class Ptx:
    text: str
    functions: tuple[DeviceFunction, ...]

    def __str__(self) -> str:
        return self.text


def machine_for(target: Target) -> llvm.Machine:
    return llvm.Machine(_TRIPLE, target.processor, target.llvm_features)


def to_nvvm(gpu: DeviceModule) -> DeviceModule:
    lowered = lower(gpu, primitives.define, _lower_indexed_shuffles, "convert-gpu-to-nvvm")
    for kernel, blocks in resident_blocks(lowered):
        kernel.attributes["nvvm.minctasm"] = back.attribute(f"{blocks} : i32")
    return lowered


def _lower_indexed_shuffles(kernel: Op) -> None:
    """Name the segment's lanes in each member mask. MLIR would name the warp's first lanes, whichever ran it."""
    for op in indexed_shuffles(kernel):
        word, source, width = op.operands
        with back.at(op):
            lane = back.resize(back.value("gpu.lane_id", [], "index"), "i32")
            # The last operand is the highest lane that may be read. It is 31 because `source` is a lane of the warp.
            operands = [back.resize(segment_mask(lane, width), "i32"), word, source, back.constant(31, "i32")]
            received = back.value("nvvm.shfl.sync", operands, "i32", kind="#nvvm<shfl_kind idx>")
            replace(op, [received, back.constant(1, "i1")])


def optimize(amended: DeviceModule, settings: OptimizerSettings) -> Optimized:
    machine = llvm.Machine(_TRIPLE, settings.processor)
    configuration = [_FLUSH_TO_ZERO] if settings.enable_ftz else []
    return link_and_optimize(amended, machine, "libdevice", *configuration)


def to_ptx(optimized: Optimized, machine: llvm.Machine) -> Ptx:
    """Generate PTX. If it has a shift that LLVM may have miscompiled, generate it again with the shift masked."""
    text = llvm.emit_assembly(optimized.module, machine)
    if _WIDE_SHIFT_IN_PTX.search(text):
        code = str(optimized.module)
        if (masked := _mask_wide_shifts(code)) != code:
            text = llvm.emit_assembly(llvm.parse(masked, machine), machine)
    if "tensormap.replace" in text:
        text = _VERSION.sub(f".version {_TENSOR_MAP_VERSION}", text, count=1)
    return Ptx(text, optimized.functions)


def _mask_wide_shifts(code: str) -> str:
    """Mask each 64-bit shift's count that is also compared, which hides it from a faulty combine and changes no value.

    LLVM 22 turns `count < 64 ? x << count : 0` into PTX's clamping shift, which reads only 32 bits of the count. So a
    count of 2^32 + 1 would shift by 1. This must follow the optimizer, which would take the mask out again.
    """

    compared = set(re.findall(r"= icmp [^%\n]*(%[\w.]+)", code))

    def masked(shift: re.Match[str]) -> str:
        if shift["count"] not in compared:
            return shift[0]
        name, mask = f"%masked.{shift.start()}", "63" if shift["type"] == "i64" else "splat (i64 63)"
        return f"  {name} = and {shift['type']} {shift['count']}, {mask}\n{shift['start']}{name}"

    return _WIDE_SHIFT.sub(masked, code)


def ptx_image(ptx: Ptx) -> Image:
    """Make the image of a `compute_NN` target. Of a function's resources, PTX shows only its shared arrays."""
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)^}", ptx.text, re.DOTALL | re.MULTILINE))
    arrays = re.findall(r"\.shared \.align (\d+) \.[a-z](\d+) ([\w$]+)(?:\[(\d+)\])?;", ptx.text)

    def usage(function: str) -> Usage:
        # The arrays that the function names are laid end to end, each at its own alignment.
        names = set(re.findall(r"[\w$]+", bodies[function])) if arrays else ()
        end = 0
        for alignment, bits, name, count in arrays:
            if name in names:
                padding = -end % int(alignment)
                end += padding + int(bits) // 8 * int(count or 1)
        return Usage(shared_memory=end)

    return Image({"ptx": ptx.text.encode()}, describe(ptx.functions, usage), lambda: ptx.text)


def ptx_object(ptx: Ptx) -> Image:
    return dataclasses.replace(ptx_image(ptx), artifacts={"object": ptx.text.encode()})
