"""Defines the warpgroup schedules' primitives for sm_90a: `wgmma`, TMA, mbarriers and their fences.

LLVM has no intrinsic for `wgmma` or for building a tensor map, so these are inline PTX. Each sequence has the form that
Triton emits, because that form is known to be right on an H100, and is the one that proves emulation's model.
"""

from collections.abc import Sequence

from workers.compiler.backends.intrinsics import intrinsic, members_of
from workers.compiler.ir import vectors
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import POINTER, Value, integer_array, type_text
from workers.compiler.ir.integers import Unsigned
from workers.compiler.kernels.kernel import SHARED_POINTER
from workers.compiler.schedules.gpu.block import gpu_index
from workers.compiler.schedules.gpu.primitives import Primitive
from workers.compiler.schedules.gpu.tiles.shared import OUTER, Point, SharedTile, other_axis
from workers.compiler.schedules.gpu.warpgroups.primitives import (
    TENSOR_MAP_BYTES,
    BuildTensorMap,
    CreateMbarrier,
    DestroyMbarrier,
    ElectLane,
    ExpectBytes,
    FenceSharedWrites,
    GiveSums,
    LoadBox,
    MultiplyTiles,
    Product,
    TakeSums,
    WaitForMultiplies,
    WaitForPhase,
    WarpNumber,
)
from workers.compiler.schedules.vectorize.loops import when

_LANES = 32
_CONSTRAINTS = {"i1": "b", "i32": "r", "f32": "f", "i64": "l", POINTER: "l", "!llvm.ptr<1>": "l"}
# A `wgmma` descriptor and a tensor map number the swizzles differently. The key is the width of a panel in bytes.
_DESCRIPTOR_SWIZZLES, _MAP_SWIZZLES = {128: 1, 64: 2, 32: 3}, {32: 1, 64: 2, 128: 3}
# TMA only moves the bits, so it is told of unsigned integers: .u8 or .u16.
_MAP_ELEMENT_TYPES = {1: 0, 2: 1}
_WAIT_FOR_PHASE = """{
.reg .pred is_over;
wait_for_phase:
mbarrier.try_wait.parity.shared::cta.b64 is_over, [$0], $1;
@!is_over bra wait_for_phase;
}"""
_LOAD_BOX = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1, {$2, $3}], [$4];"
# NVIDIA's assembler may let a copy overtake the fence, unless the empty group behind it is waited for.
_PUBLISH_MAP = f"""\
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [$0], [$1], {TENSOR_MAP_BYTES};
fence.proxy.tensormap::generic.acquire.gpu [$2], {TENSOR_MAP_BYTES};
cp.async.bulk.commit_group;
cp.async.bulk.wait_group.read 0;"""


def define(primitive: Primitive, arguments: Sequence[Value]) -> list[Value]:
    match primitive:
        case GiveSums(product):
            sums = back.value("llvm.mlir.poison", [], product.in_flight)
            for at, each in enumerate(each for fragment in arguments for each in vectors.split(fragment)):
                sums = back.value("llvm.insertvalue", [sums, each], sums.type, position=integer_array([at]))
            return [sums]
        case MultiplyTiles():
            return _multiply(primitive, arguments)
        case WaitForMultiplies(pending):
            return _assembly(f"wgmma.wait_group.sync.aligned {pending};")
        case TakeSums(product):
            # The sums pass through the wait, so that LLVM cannot move a use of them above it.
            (sums,) = _assembly("wgmma.wait_group.sync.aligned 0;", (), product, arguments[0])
            registers, length = _registers(product, sums), product.instruction.sums.elements
            return [vectors.join(registers[at : at + length]) for at in range(0, len(registers), length)]
        case FenceSharedWrites():
            return _assembly("fence.proxy.async.shared::cta;")
        case WarpNumber():
            every_lane, first, last = (back.constant(each, "i32") for each in (-1, 0, _LANES - 1))
            warp = gpu_index("thread_id", "i32") // _LANES
            return intrinsic("nvvm.shfl.sync.idx.i32", [every_lane, warp.value, first, last], "i32")
        case ElectLane():
            (elected,) = intrinsic("nvvm.elect.sync", [back.constant(-1, "i32")], "!llvm.struct<(i32, i1)>")
            return [back.value("llvm.extractvalue", [elected], "i1", position=integer_array([1]))]
        case BuildTensorMap(tile):
            return _build_tensor_map(tile, *arguments)
        case LoadBox():
            return _assembly(_LOAD_BOX, [arguments[0], _generic(arguments[1]), *arguments[2:]])
        case CreateMbarrier():
            return _assembly("mbarrier.init.shared::cta.b64 [$0], 1;", arguments)
        case DestroyMbarrier():
            return _assembly("mbarrier.inval.shared::cta.b64 [$0];", arguments)
        case ExpectBytes():
            return _assembly("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", arguments)
        case WaitForPhase():
            return _assembly(_WAIT_FOR_PHASE, arguments)
    raise NotImplementedError(primitive)


def _assembly(
    text: str, operands: Sequence[Value] = (), product: Product | None = None, before: Value | None = None
) -> list[Value]:
    """Emit inline PTX. The registers of `product` are its result and its first operands, and start out as `before`."""
    inputs = [_shared_address(each).value if type_text(each.type) == SHARED_POINTER else each for each in operands]
    outputs = [f"={_CONSTRAINTS[product.instruction.accumulator]}"] * product.registers if product else []
    tied = _registers(product, before) if product and before else []
    constraints = [*outputs, *(_CONSTRAINTS[type_text(each.type)] for each in inputs), *map(str, range(len(tied)))]
    op = back.op(
        "llvm.inline_asm",
        [*inputs, *tied],
        [product.in_flight] if product else [],
        asm_string=back.string(text),
        constraints=back.string(",".join([*constraints, "~{memory}"])),
        has_side_effects="unit",
    )
    return list(op.results)


def _registers(product: Product, sums: Value) -> list[Value]:
    return members_of(sums, product.instruction.accumulator, product.registers)


def _shared_address(pointer: Value) -> Unsigned:
    return Unsigned(back.value("llvm.ptrtoint", [pointer], "i32"))


def _generic(pointer: Value) -> Value:
    return back.value("llvm.addrspacecast", [pointer], POINTER)


def _multiply(primitive: MultiplyTiles, arguments: Sequence[Value]) -> list[Value]:
    """Emit one group of instructions. They are one piece of assembly, so that nothing can come between them."""
    product, lhs, rhs, row = primitive.product, primitive.lhs, primitive.rhs, primitive.product.instruction
    *rows, right = arguments[: -1 if primitive.adds else None]
    operands: list[Value] = []

    def named(*values: Value) -> str:
        operands.extend(values)
        return ", ".join(f"${product.registers + at}" for at in range(len(operands) - len(values), len(operands)))

    # Floats take a sign for each operand, and 16-bit ones then say which of those in shared memory are transposed.
    options = [] if row.accumulator == "i32" else [1, 1]
    options += [int(tile.line_axis == OUTER) for tile in (lhs, rhs) if tile and row.operand_bytes == 2]
    opcode = row.intrinsic.replace("wgmma.m64", f"wgmma.mma_async.sync.aligned.m64n{product.columns}")
    sums, lines = ", ".join(f"${at}" for at in range(product.registers)), ["wgmma.fence.sync.aligned;"]
    for step, k in enumerate(range(0, rhs.k, row.k)):
        a = named(_descriptor(lhs, rows[0], k)) if lhs else f"{{{named(*vectors.split(rows[step]))}}}"
        b, adds = named(_descriptor(rhs, right, k)), named(back.constant(int(primitive.adds or step > 0), "i1"))
        lines.append(f"{opcode} {{{sums}}}, {', '.join([a, b, adds, *map(str, options)])};")
    results = _assembly("\n".join(lines), operands, product, arguments[-1] if primitive.adds else None)
    intrinsic("nvvm.wgmma.commit_group.sync.aligned", [])
    return results


def _descriptor(tile: SharedTile, start: Value, k: int) -> Value:
    """Describe one instruction's part of a tile. The fields count in units of 16 bytes.

    The *stride* leads to the next eight lines. The *leading* offset leads to the next panel, which an instruction
    reaches only if the lines run along the outer axis.
    """
    stride = 8 * tile.panel_bytes
    leading = tile.k * tile.panel_bytes if tile.line_axis == OUTER else 0
    distance = tile.offset(Point.of(k=k)).known
    assert distance is not None
    low = (_shared_address(start) // 16 & 2**14 - 1) + (distance // 16 + (leading // 16 << 16))
    high = stride // 16 | _DESCRIPTOR_SWIZZLES[tile.panel_bytes] << 30
    return back.value("arith.ori", [low.typed("i64"), back.constant(high << 32)])


def _build_tensor_map(
    tile: SharedTile, tensor_map: Value, draft: Value, first: Value, length: Value, lines: Value, stride: Value
) -> list[Value]:
    """Zero a draft in shared memory, have one lane set its fields, and copy it out with the fences that TMA needs."""
    lane, address = gpu_index("thread_id", "i32") % _LANES, _shared_address(draft).typed("i64")
    box = tile.panel_bytes // tile.element_bytes, tile.size(other_axis(tile.line_axis))
    fields = [
        ("global_address", "$1"),
        ("rank", "1"),
        *(("box_dim", f"{axis}, {size}") for axis, size in enumerate(box)),
        *(("global_dim", f"{axis}, ${2 + axis}") for axis in (0, 1)),
        ("global_stride", "0, $4"),
        *(("element_stride", f"{axis}, 1") for axis in (0, 1)),
        ("elemtype", _MAP_ELEMENT_TYPES[tile.element_bytes]),
        ("interleave_layout", 0),
        ("swizzle_mode", _MAP_SWIZZLES[tile.panel_bytes]),
        ("fill_mode", 0),
    ]
    text = "\n".join(
        f"tensormap.replace.tile.{name}.shared::cta.b1024.b{64 if name in ('global_address', 'global_stride') else 32}"
        f" [$0], {value};"
        for name, value in fields
    )
    back.op("llvm.store", [back.constant(0, "i32"), back.offset(draft, lane.value, "i32")])
    intrinsic("nvvm.bar.warp.sync", [back.constant(-1, "i32")])
    when(lane.equals(0), lambda: _assembly(text, [address, _generic(first), length, lines, stride]))
    intrinsic("nvvm.bar.warp.sync", [back.constant(-1, "i32")])
    return _assembly(_PUBLISH_MAP, [tensor_map, address, _generic(tensor_map)])
