"""Models of the warp-wide matrix instructions. An instruction's name goes in, and which lane holds what comes out.

The formulas follow the vendors' manuals, and on purpose share nothing with `workers/spec/matrix_instructions.py`, so
that a mistake in that table gives wrong values under emulation. They are proved in turn by running Triton's matmul for
each instruction. The arithmetic is in `simulator/runtime/matrices.ll`.
"""

import re

from workers.compiler.backends.simulator.fragments import Fragments, WarpMultiply

_PTX_TYPES = {"s8": "i8", "e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "s32": "i32"}
_MMA = re.compile(
    r"mma\.sync\.aligned\.m(?P<m>8|16)n8k(?P<k>\d+)\.row\.col(?P<saturates>\.satfinite)?"
    r"\.(?P<sums>f32|f64|s32)\.(?P<lhs>\w+)\.(?P<rhs>\w+)\.(?P=sums)"
)
# For each type of operand, this is how many share a register, and the sizes M and K that are modelled.
_MMA_FORMS = {
    **dict.fromkeys(("f16", "bf16"), (2, {(16, 8), (16, 16)})),
    **dict.fromkeys(("s8", "u8"), (4, {(8, 16), (16, 32)})),
    **dict.fromkeys(("e4m3", "e5m2"), (4, {(16, 32)})),
    "tf32": (1, {(16, 8)}),
    "f64": (1, {(8, 4)}),
}
_AMD = re.compile(
    r"(?P<family>mfma|wmma)\.(?P<sums>f32|f64|i32)\.(?P<side>16|32)x(?P=side)x(?P<k>\d+)\.?"
    r"(?P<operand>f16|bf16|f32|xf32|f64|i8|iu8|fp8\.fp8|bf8\.bf8)(\.1k)?"
)
_AMD_TYPES = {"xf32": "tf32", "iu8": "i8", "fp8.fp8": "f8E4M3FN", "bf8.bf8": "f8E5M2"}
# These MFMAs compute several independent products at once, which is not modelled.
_IN_BLOCKS = {("f32", 1), ("f16", 4), ("bf16", 2), ("bf16", 4), ("i8", 4)}


def nvidia_model(opcode: str) -> WarpMultiply | None:
    """Return the model of an `mma.sync` opcode, or None if there is none.

    The PTX manual calls four adjacent lanes a group. A group holds a row of the left operand and of the sums, and a
    column of the right operand.
    """
    match = _MMA.fullmatch(opcode)
    if not match or match["lhs"] not in _MMA_FORMS:
        return None
    m, k, (packed, sizes) = int(match["m"]), int(match["k"]), _MMA_FORMS[match["lhs"]]
    if (m, k) not in sizes or _MMA_FORMS.get(match["rhs"]) != (packed, sizes):
        return None

    def left(lane: int, element: int) -> tuple[int, int]:
        # Odd registers hold the lower eight rows, and the third and the fourth hold the second half of K.
        (group, member), (register, part) = divmod(lane, 4), divmod(element, packed)
        return group + 8 * (register % 2), (4 * (register // 2) + member) * packed + part

    def right(lane: int, element: int) -> tuple[int, int]:
        (group, member), (register, part) = divmod(lane, 4), divmod(element, packed)
        return (4 * register + member) * packed + part, group

    def total(lane: int, element: int) -> tuple[int, int]:
        return lane // 4 + 8 * (element // 2), 2 * (lane % 4) + element % 2

    lhs, rhs, sums = (_PTX_TYPES.get(match[each], match[each]) for each in ("lhs", "rhs", "sums"))
    return WarpMultiply(
        Fragments.of(lhs, 32, m * k // 32, left),
        Fragments.of(rhs, 32, k * 8 // 32, right),
        Fragments.of("saturating i32" if match["saturates"] else sums, 32, m * 8 // 32, total),
    )


def amd_model(intrinsic: str, processor: str) -> WarpMultiply | None:
    """Return the model of a square MFMA or WMMA on a processor, or None if there is none.

    `intrinsic` lacks `llvm.amdgcn.` and the types that end it. A lane's number modulo the side is its row of the
    left operand, and its column of the right operand and of the sums. What differs is the part of those that it holds.
    """
    match = _AMD.fullmatch(intrinsic)
    if not match or not processor.startswith("gfx9" if match["family"] == "mfma" else ("gfx11", "gfx120")):
        return None
    side, k, operand = int(match["side"]), int(match["k"]), _AMD_TYPES.get(match["operand"], match["operand"])
    if (operand, k) in _IN_BLOCKS:
        return None
    if operand.startswith("f8") and processor == "gfx942":
        operand += "FNUZ" if operand == "f8E5M2" else "UZ"
    lanes, is_gfx11 = 64 if match["family"] == "mfma" else 32, processor.startswith("gfx11")
    # On gfx11 each half of the wavefront must hold all of both operands. Elsewhere the lanes split K. Both operands
    # split it in the same way, so no result depends on the order that is given here.
    depth, height = k if is_gfx11 else k * side // lanes, side * side // lanes

    def along_k(lane: int, element: int) -> int:
        return element if is_gfx11 else depth * (lane // side) + element

    def total(lane: int, element: int) -> tuple[int, int]:
        # On gfx11, and for f64, consecutive rows go to different lanes. Otherwise they go to one lane's registers.
        if is_gfx11 or operand == "f64":
            return element * (lanes // 16) + lane // 16, lane % 16
        # With a side of 32, the two halves of the wavefront take turns to hold four rows.
        if side == 32:
            return 8 * (element // 4) + 4 * (lane // 32) + element % 4, lane % 32
        return height * (lane // 16) + element, lane % 16

    return WarpMultiply(
        Fragments.of(operand, lanes, depth, lambda lane, element: (lane % side, along_k(lane, element))),
        Fragments.of(operand, lanes, depth, lambda lane, element: (along_k(lane, element), lane % side)),
        Fragments.of(match["sums"], lanes, height, total),
    )
