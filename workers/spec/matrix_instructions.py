"""The table of matrix instructions: one row of data for each, with which lane holds which element.

A warp runs an instruction together. It computes `sums[m, n] += lhs[m, k] * rhs[k, n]`, and each lane holds a few
elements of each matrix: its *fragment*. A fragment's layout says which bit of which coordinate each bit of an element's
number, and of the lane's number, stands for. So in

    "k0 m3 k3 | k1 k2 m0 m1 m2"

element 5 (binary 101) of lane 6 (binary 00110) is at k = 1 + 8 + 2 and m = 1. A `-` is a bit that changes nothing, so
two lanes hold the same elements.

A target's row in `targets.py` names its instructions. Each row here is checked against emulation's own model of the
instruction, which in turn must run Triton's matmul right: see docs/hardware.md.
"""

from dataclasses import dataclass, replace

_OPERAND_BYTES = {"f64": 8, "f32": 4, "tf32": 4, "f16": 2, "bf16": 2}


@dataclass(frozen=True)
class CoordinateBit:
    """A bit that, when it is set, moves by `step` along the axis "m", "n" or "k". A `-` has no axis and a step of 0."""

    axis: str
    step: int


@dataclass(frozen=True)
class Layout:
    # Both list the least significant bit first.
    element_bits: tuple[CoordinateBit, ...]
    lane_bits: tuple[CoordinateBit, ...]

    @staticmethod
    def parse(text: str) -> "Layout":
        def bit(word: str) -> CoordinateBit:
            return CoordinateBit("", 0) if word == "-" else CoordinateBit(word[0], 2 ** int(word[1:]))

        elements, lanes = (tuple(map(bit, side.split())) for side in text.split("|"))
        return Layout(elements, lanes)

    @property
    def elements(self) -> int:
        """The number of elements in one lane's fragment."""
        return 1 << len(self.element_bits)

    def extent(self, axis: str) -> int:
        return 1 + sum(bit.step for bit in (*self.element_bits, *self.lane_bits) if bit.axis == axis)

    def coordinate(self, axis: str, element: int, lane: int = 0) -> int:
        """Return where along an axis one element of one lane's fragment lies."""
        bits, number = (*self.element_bits, *self.lane_bits), element + lane * self.elements
        return sum(bit.step for at, bit in enumerate(bits) if bit.axis == axis and number >> at & 1)


@dataclass(frozen=True)
class MatrixInstruction:
    # This is LLVM's intrinsic, without its `llvm.nvvm.` or `llvm.amdgcn.`. A `#` starts a remark that tells apart the
    # rows of GPUs that give one intrinsic different meanings.
    name: str
    # The element type of both operands, which may be "tf32", and that of the sums.
    operand: str
    accumulator: str
    lhs: Layout
    rhs: Layout
    sums: Layout

    def __repr__(self) -> str:
        return self.name

    @property
    def intrinsic(self) -> str:
        return self.name.partition("#")[0]

    @property
    def m(self) -> int:
        return self.sums.extent("m")

    @property
    def n(self) -> int:
        return self.sums.extent("n")

    @property
    def k(self) -> int:
        return self.lhs.extent("k")

    @property
    def lanes(self) -> int:
        return 1 << len(self.sums.lane_bits)

    @property
    def operand_bytes(self) -> int:
        return _OPERAND_BYTES.get(self.operand, 1)

    @property
    def has_short_sums(self) -> bool:
        """Whether it keeps only about 14 bits of a sum, as NVIDIA's do for 8-bit floats on Ada and Hopper.

        A long sum would lose its later terms. So a schedule starts each slab of K from zero, and adds up the slabs.
        """
        return self.name.startswith(("mma.", "wgmma.")) and self.operand.startswith("f8")

    def words(self, layout: Layout) -> int:
        """Return the number of 32-bit registers in a lane's fragment of an operand."""
        return layout.elements * self.operand_bytes // 4


def _row(name: str, operand: str, *layouts: str) -> MatrixInstruction:
    accumulator = {"i8": "i32", "f64": "f64"}.get(operand, "f32")
    return MatrixInstruction(name, operand, accumulator, *map(Layout.parse, layouts))


def _mma(
    shape: str, suffix: str, operand: str, lhs_elements: str, rhs_elements: str, k_lanes: str
) -> MatrixInstruction:
    """Make a row of NVIDIA's `mma.sync`. Four adjacent lanes share a row of `lhs` and `sums`, or a column of `rhs`."""
    lhs, rhs = f"{lhs_elements} | {k_lanes} m0 m1 m2", f"{rhs_elements} | {k_lanes} n0 n1 n2"
    sums = f"n0 {'m3' if shape.startswith('m16') else ''} | n1 n2 m0 m1 m2"
    return _row(f"mma.{shape}.row.col.{suffix}", operand, lhs, rhs, sums)


def _amd(name: str, operand: str, elements: str, high_lanes: str, sums: str) -> MatrixInstruction:
    """Make a row of AMD's, all of which are 16 by 16.

    The hardware gives a lane a part of a column of sums. The backend swaps the operands, and so computes the transpose,
    because a part of a row can be stored as one vector, and can be the left operand of the next matmul.
    """
    lhs = f"{elements} | m0 m1 m2 m3 {high_lanes}"
    return _row(name, operand, lhs, lhs.replace("m", "n"), sums)


_MFMA_SUMS, _MFMA_F64_SUMS = "n0 n1 | m0 m1 m2 m3 n2 n3", "n2 n3 | m0 m1 m2 m3 n0 n1"
_GFX11_SUMS, _GFX12_SUMS = "n1 n2 n3 | m0 m1 m2 m3 n0", "n0 n1 n2 | m0 m1 m2 m3 n3"

_ROWS = (
    _mma("m16n8k8", "f32.f32", "f16", "k0 m3", "k0", "k1 k2"),
    _mma("m8n8k16", "s8", "i8", "k0 k1", "k0 k1", "k2 k3"),
    _mma("m16n8k16", "f32.f32", "f16", "k0 m3 k3", "k0 k3", "k1 k2"),
    _mma("m16n8k16", "bf16", "bf16", "k0 m3 k3", "k0 k3", "k1 k2"),
    _mma("m16n8k8", "tf32", "tf32", "m3 k2", "k2", "k0 k1"),
    _mma("m16n8k32", "s8", "i8", "k0 k1 m3 k4", "k0 k1 k4", "k2 k3"),
    _mma("m16n8k32", "f32.e4m3.e4m3.f32", "f8E4M3FN", "k0 k1 m3 k4", "k0 k1 k4", "k2 k3"),
    _mma("m16n8k32", "f32.e5m2.e5m2.f32", "f8E5M2", "k0 k1 m3 k4", "k0 k1 k4", "k2 k3"),
    _mma("m8n8k4", "f64", "f64", "", "", "k0 k1"),
    _amd("mfma.f32.16x16x16f16", "f16", "k0 k1", "k2 k3", _MFMA_SUMS),
    _amd("mfma.f32.16x16x8bf16", "bf16", "k0", "k1 k2", _MFMA_SUMS),
    _amd("mfma.f32.16x16x16bf16.1k", "bf16", "k0 k1", "k2 k3", _MFMA_SUMS),
    _amd("mfma.f32.16x16x4f32", "f32", "", "k0 k1", _MFMA_SUMS),
    _amd("mfma.f64.16x16x4f64", "f64", "", "k0 k1", _MFMA_F64_SUMS),
    _amd("mfma.i32.16x16x16i8", "i8", "k0 k1", "k2 k3", _MFMA_SUMS),
    _amd("mfma.i32.16x16x32.i8", "i8", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x8.xf32", "tf32", "k0", "k1 k2", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.fp8.fp8#fnuz", "f8E4M3FNUZ", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.bf8.bf8#fnuz", "f8E5M2FNUZ", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.fp8.fp8", "f8E4M3FN", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.bf8.bf8", "f8E5M2", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.f16", "f16", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.f32.16x16x32.bf16", "bf16", "k0 k1 k2", "k3 k4", _MFMA_SUMS),
    _amd("mfma.i32.16x16x64.i8", "i8", "k0 k1 k2 k3", "k4 k5", _MFMA_SUMS),
    _amd("wmma.f32.16x16x16.f16#gfx11", "f16", "k0 k1 k2 k3", "-", _GFX11_SUMS),
    _amd("wmma.f32.16x16x16.bf16#gfx11", "bf16", "k0 k1 k2 k3", "-", _GFX11_SUMS),
    _amd("wmma.i32.16x16x16.iu8#gfx11", "i8", "k0 k1 k2 k3", "-", _GFX11_SUMS),
    # Any order of K gives the same sums if both operands have it, so these list the simplest.
    _amd("wmma.f32.16x16x16.f16", "f16", "k0 k1 k2", "k3", _GFX12_SUMS),
    _amd("wmma.f32.16x16x16.bf16", "bf16", "k0 k1 k2", "k3", _GFX12_SUMS),
    _amd("wmma.i32.16x16x16.iu8", "i8", "k0 k1 k2", "k3", _GFX12_SUMS),
    _amd("wmma.f32.16x16x16.fp8.fp8", "f8E4M3FN", "k0 k1 k2", "k3", _GFX12_SUMS),
    _amd("wmma.f32.16x16x16.bf8.bf8", "f8E5M2", "k0 k1 k2", "k3", _GFX12_SUMS),
)
MATRIX_INSTRUCTIONS = {row.name: row for row in _ROWS}


def _wgmma(suffix: str, like: str) -> MatrixInstruction:
    return replace(MATRIX_INSTRUCTIONS[f"mma.{like}"], name=f"wgmma.m64{suffix}")


# A target with the feature "wgmma" has all of these. Four warps run one together, on 64 rows and up to 256 columns, so
# a name lacks N. The layouts are those of one warp's 16 rows and of 8 columns. `rhs` is never in registers.
# There is no row for tf32, because the instruction would truncate its operands.
_WARPGROUP_ROWS = (
    _wgmma("k16.f32.f16.f16", like="m16n8k16.row.col.f32.f32"),
    _wgmma("k16.f32.bf16.bf16", like="m16n8k16.row.col.bf16"),
    _wgmma("k32.f32.e4m3.e4m3", like="m16n8k32.row.col.f32.e4m3.e4m3.f32"),
    _wgmma("k32.f32.e5m2.e5m2", like="m16n8k32.row.col.f32.e5m2.e5m2.f32"),
    _wgmma("k32.s32.s8.s8", like="m16n8k32.row.col.s8"),
)
WARPGROUP_INSTRUCTIONS = {row.name: row for row in _WARPGROUP_ROWS}
