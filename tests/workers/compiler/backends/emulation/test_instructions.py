"""Instructions that the other tests' compilers seldom emit, against the values that the vendors' manuals give."""

import numpy as np
import pytest

import farm
from tests.workers.compiler.backends.emulation.launching import Emulated
from workers.compiler.ir.diagnostics import Diagnostic


def bits(*numbers, dtype="f4"):
    return int.from_bytes(np.array(numbers, dtype).tobytes(), "little")


ONE, TWO, NAN = "0f3F800000", "0f40000000", "0f7FC00001"
# Each leaves its result in %r, or in %d if that has 64 bits.
PTX = {
    "min.relu.s32 %r, -4, 9": 0,
    "max.relu.s32 %r, -4, 9": 9,
    "add.s16x2 %r, 0x0001ffff, 0x00020001": 0x00030000,
    "min.s16x2 %r, 0x0001ffff, 0x00020001": 0x0001FFFF,
    f"mul.rn.f32x2 %d, {bits(2, 3)}, {bits(5, 7)}": bits(10, 21),
    f"max.f32 %r, {ONE}, {NAN}, {TWO}": bits(2),
    f"min.f32 %r, {TWO}, {NAN}, {ONE}": bits(1),
    f"min.NaN.f32 %r, {ONE}, {TWO}, {NAN}": 0x7FFFFFFF,
    "min.f32 %r, 0f00000000, 0f80000000": bits(-0.0),
    "add.ftz.f32 %r, 0f80000001, 0f80000001": bits(-0.0),
    "szext.clamp.s32 %r, 0xf5, 3": 0xFFFFFFFD,
    "szext.wrap.u32 %r, 0xf5, 36": 5,
    "shl.b32 %r, 1, 33": 0,
    "shr.s32 %r, -9, 99": 0xFFFFFFFF,
    "bfe.s32 %r, 0x80000000, 28, 9": 0xFFFFFFF8,
    "bfi.b32 %r, 0xabc, 0x11111111, 24, 12": 0xBC111111,
    "bfind.s32 %r, -2": 0,
    "prmt.b32 %r, 0x80017f02, 0, 0xb930": 0xFF008002,
    "div.s32 %r, 7, 0": 0xFFFFFFFF,
    "div.s32 %r, 0x80000000, -1": 0x80000000,
    f"cvt.rna.tf32.f32 %r, {bits(-1 - 2**-11)}": bits(-1 - 2**-10),
    f"cvt.rna.tf32.f32 %r, {bits(1 + 2**-12)}": bits(1),
    "cvt.rna.tf32.f32 %r, 0f7F800001": 0x7FFFE000,
    "cvt.sat.s8.s32 %r, -300": 0xFFFFFF80,
    "cvt.sat.u16.s32 %r, -300": 0,
    "cvt.rzi.s64.f32 %d, 0f7FC00000": 2**63,
    "cvt.rn.relu.f16.f32 %r, 0fBF800000": 0,
    f"cvt.rn.bf16.s64 %r, {2**60 + 2**52 + 1}": 0x5D81,
    f"set.lt.u32.f32 %r, {ONE}, {TWO}": 0xFFFFFFFF,
    f"set.gtu.f32.f32 %r, {ONE}, {NAN}": bits(1),
    "setp.eq.s32 %q, 1, 1; setp.lt.xor.s32 %p|%q, 1, 2, !%q; selp.b32 %r, 2, 0, %p; @%q add.s32 %r, %r, 1": 2,
    "testp.subnormal.f32 %p, 0f00000001; selp.b32 %r, 1, 0, %p": 1,
    "st.global.u32 [%a], 4; red.global.max.s32 [%a], -1; fence.sc.gpu; ld.global.u32 %r, [%a]": 4,
    "mov.b32 %r, 1; bra skip; mov.b32 %r, 2; skip: { .reg .b32 %r; mov.b32 %r, 3; }; add.s32 %r, %r, 4": 5,
}


def kernel(name, body):
    return f""".entry {name}(.param .u64 out) {{
      .reg .pred %p, %q; .reg .b32 %r, %t, %v<4>; .reg .b64 %a, %d; .shared .align 16 .b8 tiles[512];
      ld.param.u64 %a, [out]; mov.u32 %t, %tid.x; {body} }}"""


def test_ptx_instructions():
    stores = [f"st.global.{'u64 [%a], %d' if '%d' in each else 'u32 [%a], %r'}" for each in PTX]
    bodies = [f"{each}; {store}; exit; trap;" for each, store in zip(PTX, stores, strict=True)]
    emulated, got = Emulated("".join(kernel(f"k{at}", body) for at, body in enumerate(bodies))), {}
    for at, instruction in enumerate(PTX):
        emulated.launch(f"k{at}", 1, 1, out := np.zeros(2, "u8"))
        got[instruction] = int(out[0])
    assert got == PTX


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_a_lane_gets_two_neighbours_of_each_matrix_that_is_loaded(transposed):
    body = f"""mad.wide.u32 %a, %t, 16, %a; ld.global.v4.b32 {{%v0, %v1, %v2, %v3}}, [%a];
      mad.lo.u32 %r, %t, 16, tiles; st.shared.v4.b32 [%r], {{%v0, %v1, %v2, %v3}}; bar.sync 0;
      ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {{%v0, %v1, %v2, %v3}}, [%r];
      st.global.v4.b32 [%a], {{%v0, %v1, %v2, %v3}};"""
    matrices = np.arange(256, dtype="u2").reshape(4, 8, 8)
    Emulated(kernel("k", body)).launch("k", 1, 32, out := matrices.copy())
    by_lane = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(4, 32, 2).swapaxes(0, 1)
    assert out.reshape(32, 4, 2).tolist() == by_lane.tolist()


@pytest.mark.parametrize(
    ("cache", "sizes", "kept"),
    [("cg", "16", 16), ("ca", "16, 5", 5), ("cg", "16, 0", 0), ("cg.L2::128B", "16, %p", 0), ("ca", "16, !%p", 16)],
)
def test_a_copy_reads_what_it_is_told_to_and_fills_the_rest_with_zeros(cache, sizes, kept):
    body = f"""setp.eq.u32 %p, 1, 1; cp.async.{cache}.shared.global [tiles], [%a], {sizes}; cp.async.wait_all;
      ld.shared.v4.b32 {{%v0, %v1, %v2, %v3}}, [tiles]; st.global.v4.b32 [%a], {{%v0, %v1, %v2, %v3}};"""
    Emulated(kernel("k", body)).launch("k", 1, 1, out := np.full(16, 7, "u1"))
    assert out.tolist() == [7] * kept + [0] * (16 - kept)


def test_integer_sums_saturate_only_if_the_instruction_says_so():
    for suffix, want in ((".satfinite", 2**31 - 1), ("", -(2**31) + 15)):
        body = f"""mad.wide.u32 %a, %t, 8, %a; mov.b32 %r, 0x01010101; mov.b32 %v0, 0x7fffffff;
          mma.sync.aligned.m8n8k16.row.col{suffix}.s32.s8.s8.s32 {{%v0, %v1}}, {{%r}}, {{%r}}, {{%v0, %v0}};
          st.global.v2.b32 [%a], {{%v0, %v1}};"""
        Emulated(kernel("k", body)).launch("k", 1, 32, out := np.zeros(64, "i4"))
        assert (out == want).all()


def amd_kernel(body):
    return f"""@words = addrspace(3) global [64 x i32] poison, align 16
    define amdgpu_kernel void @k(ptr addrspace(1) %out) {{
      %t = call i32 @llvm.amdgcn.workitem.id.x()
      {body}
      %own = getelementptr i32, ptr addrspace(1) %out, i32 %t
      store i32 %r, ptr addrspace(1) %own
      ret void
    }}"""


def dpp(control, rows=15, banks=15, zeroes="false"):
    arguments = f"i32 -1, i32 %t, i32 {control}, i32 {rows}, i32 {banks}, i1 {zeroes}"
    return f"%r = call i32 @llvm.amdgcn.update.dpp.i32({arguments})"


LANE = np.arange(64)
AMD = {
    dpp(0x103): np.where(LANE % 16 < 13, LANE + 3, -1),
    dpp(0x112, zeroes="true"): np.where(LANE % 16 >= 2, LANE - 2, 0),
    dpp(0x125, rows=5, banks=3): np.where((LANE % 32 < 8), LANE - LANE % 16 + (LANE - 5) % 16, -1),
    dpp(0x138): LANE - 1,
    dpp(0x134): (LANE + 1) % 64,
    dpp(0x140): LANE ^ 15,
    dpp(0x153): LANE - LANE % 16 + 3,
    **{
        f"%r = call i32 @llvm.amdgcn.ds.swizzle(i32 %t, i32 {pattern})": lanes
        for pattern, lanes in {
            0x0C5C: (LANE & ~3 | 2) ^ 3,
            0x801B: LANE ^ 3,
            0xC420: LANE & 32 | (LANE - 1) % 32,
        }.items()
    },
    """%x = uitofp i32 %t to float
    %same = call float @llvm.canonicalize.f32(float %x)
    %middle = call float @llvm.amdgcn.fmed3.f32(float 40.0, float %same, float 8.0)
    %r = fptoui float %middle to i32""": LANE.clip(8, 40),
    """%mine = getelementptr i32, ptr addrspace(3) @words, i32 %t
    %byte = trunc i32 %t to i8
    call void @llvm.memset.p3.i32(ptr addrspace(3) %mine, i8 %byte, i32 4, i1 false)
    call void @llvm.amdgcn.wave.barrier()
    %other = xor i32 %t, 33
    %theirs = getelementptr i32, ptr addrspace(3) @words, i32 %other
    %copy = alloca i32, addrspace(5)
    call void @llvm.memcpy.p5.p3.i32(ptr addrspace(5) %copy, ptr addrspace(3) %theirs, i32 4, i1 false)
    %r = load i32, ptr addrspace(5) %copy""": (LANE ^ 33) * 0x01010101,
}


@pytest.mark.parametrize("body", AMD, ids=range(len(AMD)))
def test_amd_intrinsics(body):
    Emulated(amd_kernel(body), "gfx942").launch("k", 1, 64, out := np.zeros(64, "i4"))
    assert out.tolist() == AMD[body].tolist()


@pytest.mark.parametrize(
    ("shape", "flag", "message"), [("16x16x4", 1, "the flags of"), ("4x4x1", 0, "`llvm.amdgcn.mfma.f32.4x4x1f32`")]
)
def test_an_mfma_that_is_not_modelled_is_refused(shape, flag, message):
    operands = f"float 1.0, float 1.0, <4 x float> zeroinitializer, i32 0, i32 0, i32 {flag}"
    body = f"""%sums = call <4 x float> @llvm.amdgcn.mfma.f32.{shape}f32({operands})
      %first = extractelement <4 x float> %sums, i32 0
      %r = fptosi float %first to i32"""
    with pytest.raises(Diagnostic, match=f"emulation does not model {message}"):
        Emulated(amd_kernel(body), "gfx942")


def test_an_amd_trap_is_reported():
    with pytest.raises(farm.RunError, match="trapped"):
        Emulated(amd_kernel("call void @llvm.trap()\n%r = add i32 %t, 1"), "gfx942").launch(
            "k", 1, 1, np.zeros(1, "i4")
        )
