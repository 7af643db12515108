"""Triton's code for sm_90a, which is known to be right on an H100, proves the model of wgmma, TMA and mbarriers.

Copies of that code with one thing broken show that the checks report it.
"""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import farm
from tests.workers.compiler.backends.emulation.launching import Emulated

# These are the types of an operand in PTX, in Triton and in NumPy.
TYPES = {
    "f16": ("fp16", np.float16),
    "bf16": ("bf16", ml_dtypes.bfloat16),
    "tf32": ("fp32", np.float32),
    "e4m3": ("fp8e4nv", ml_dtypes.float8_e4m3fn),
    "e5m2": ("fp8e5", ml_dtypes.float8_e5m2),
    "s8": ("i8", np.int8),
}
SUMS = {"f32": ("fp32", np.float32), "f16": ("fp16", np.float16), "s32": ("i32", np.int32)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Gives a function that compiles one of the kernels in `triton_hopper_kernels.py`."""
    command = [sys.executable, Path(__file__).with_name("triton_hopper_kernels.py")]
    environment = {"TRITON_HOME": str(tmp_path_factory.mktemp("triton"))} | dict(os.environ)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def compile_(name, types, constants, **options):
            print(json.dumps([name, types, constants, options]), file=child.stdin, flush=True)
            return {"name": name} | json.loads(child.stdout.readline())

        yield compile_


def aligned(array):
    """Return a copy that starts at a multiple of 128 bytes, as memory from a GPU's driver does."""
    room = np.zeros(array.nbytes + 128, np.uint8)
    placed = room[-room.ctypes.data % 128 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def launch(built, grid, inputs, out, *sizes):
    out, scratch = aligned(out), aligned(np.zeros(np.prod(grid) * built["scratch"] + 1, np.uint8))
    buffers = [aligned(each).view(np.uint8) for each in inputs]
    # Triton adds a pointer to the memory for its tensor maps, and one for profiling.
    arguments = [*buffers, out, *map(np.int32, sizes), scratch, np.int64(0)]
    emulated = Emulated(built["ptx"], repeats_stores=True)
    emulated.launch(built["name"], grid, built["threads"], *arguments, dynamic_shared=built["shared"])
    return out


def build_matmul(triton, kernel, type_="f16", flips=(False, False), tile=(64, 16, 32), sums="f32", **options):
    constants = dict(zip(("M", "N", "K", "FLIP_A", "FLIP_B"), (*tile, *flips), strict=True))
    types = [*[f"*{TYPES[type_][0]}"] * 2, f"*{SUMS[sums][0]}", *["i32"] * 3]
    return triton(kernel, types, constants, **options) | {"case": (type_, flips, tile, sums)}


def multiplies_exactly(built):
    """Multiply small integers, whose sums are exact in every type, with a partial tile along each dimension."""
    type_, flips, tile, sums = built["case"]
    m, n, k = tile[0] + 16, tile[1] + 16, 4 * tile[2] + 16
    a, b = (np.random.default_rng(shape).integers(-4, 5, shape) for shape in ((m, k), (k, n)))
    stored = [(each.T if flip else each).astype(TYPES[type_][1]) for each, flip in zip((a, b), flips, strict=True)]
    return np.array_equal(launch(built, (2, 2), stored, np.zeros((m, n), SUMS[sums][1]), m, n, k), a @ b)


KERNELS, FLIPS = ("matmul", "tma_matmul"), list(itertools.product((False, True), repeat=2))
SAMPLE = [("matmul", "bf16", (True, True))]


@pytest.mark.parametrize(
    ("kernel", "type_", "flips"),
    [each if each in SAMPLE else slow(*each) for each in itertools.product(KERNELS, TYPES, FLIPS)],
    ids=str,
)
def test_matmul_of_each_type_and_layout(triton, kernel, type_, flips):
    sums = "s32" if type_ == "s8" else "f32"
    built = build_matmul(triton, kernel, type_, flips, (64, 16, 64 if "8" in TYPES[type_][0] else 32), sums)
    assert re.search(rf"wgmma\.mma_async\S*\.{sums}\.{type_}\.{type_}", built["ptx"])
    assert ("cp.async.bulk.tensor" in built["ptx"]) == (kernel == "tma_matmul")
    assert multiplies_exactly(built)


# The width of a tile's rows picks the swizzle, and a tile wider than 128 bytes needs both of a descriptor's offsets.
@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("tile", "flips", "sums", "warps", "stages"),
    [
        ((64, 32, 16), (False, True), "f32", 4, 1),
        ((64, 64, 16), (True, False), "f16", 4, 2),
        ((128, 128, 64), (False, False), "f32", 8, 4),
        ((128, 32, 128), (True, True), "f32", 4, 2),
        ((64, 256, 32), (True, False), "f32", 4, 3),
    ],
    ids=str,
)
def test_matmul_of_each_tile_and_depth(triton, kernel, tile, flips, sums, warps, stages):
    built = build_matmul(triton, kernel, "f16", flips, tile, sums, num_warps=warps, num_stages=stages)
    assert f"wgmma.mma_async.sync.aligned.m64n{tile[1]}k16.{sums}" in built["ptx"]
    assert multiplies_exactly(built)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flips", FLIPS, ids=str)
def test_matmul_of_operands_with_no_swizzle(triton, flips):
    built = build_matmul(triton, "unswizzled_matmul", flips=flips)
    assert "wgmma.mma_async" in built["ptx"]
    assert multiplies_exactly(built)


@pytest.fixture(scope="module")
def specialized(triton):
    types = ["*fp16", "*fp16", "*fp32", *["i32"] * 3]
    built = triton("specialized_matmul", types, {"M": 64, "N": 16, "K": 16, "SWIZZLE": 32})
    return built | {"case": ("f16", (False, False), (64, 16, 16), "f32")}


def test_mbarriers_and_named_barriers_order_a_producer_and_its_consumers(specialized):
    assert re.search(r"bar(rier)?\.sync\s+\d+, 128", specialized["ptx"])
    assert multiplies_exactly(specialized)


@pytest.mark.exhaustive
def test_a_stage_that_is_handed_back_before_every_warp_has_finished_is_reported(specialized):
    with pytest.raises(farm.RunError, match="overwritten while a wgmma may still read it"):
        multiplies_exactly(mutated(specialized, r"(?s)(wgmma.wait_group.*?)bar(rier)?\.sync\s+\d+, 128;", r"\1"))


def build_attention(triton, uses_tma):
    return triton("attention", [*["*fp16"] * 3, "*fp32", "i32"], {"M": 64, "N": 32, "D": 32, "TMA": uses_tma})


def check_attention(built):
    q, k, v = np.random.default_rng(0).normal(size=(3, 112, 32)).astype(np.float16)
    scores = np.where(np.tri(112), q.astype(float) @ k.T, -np.inf)
    got = launch(built, 2, [q, k, v], np.zeros(q.shape, np.float32), 112)
    np.testing.assert_allclose(got, special.softmax(scores, 1) @ v, atol=2e-3)


# This matches a wgmma whose A is in registers, and captures the first of them.
FROM_REGISTERS = r"wgmma\.mma_async\S* \{[^}]*\}, \{(%r\d+)[^;]*;"


@pytest.mark.parametrize("uses_tma", [slow(False), True])
def test_attention(triton, uses_tma):
    built = build_attention(triton, uses_tma)
    assert re.search(FROM_REGISTERS, built["ptx"])
    check_attention(built)


@pytest.mark.exhaustive
def test_a_register_of_a_that_is_written_in_flight_is_reported(triton):
    with pytest.raises(farm.RunError, match="A register is used before"):
        check_attention(mutated(build_attention(triton, True), FROM_REGISTERS, r"\g<0> mov.b32 \1, 0;"))


def load_box(triton, shape, box, start):
    x = np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)
    constants = {"SHAPE": shape, "STRIDES": [each // 4 for each in x.strides], "BOX": box, "START": start[:-1]}
    built = triton("box", ["*i32", "*i32", "i32"], constants)
    assert f"cp.async.bulk.tensor.{len(shape)}d" in built["ptx"]
    padded = np.pad(x, [(side, side) for side in box])
    padded = padded[tuple(slice(side + at, 2 * side + at) for at, side in zip(start, box, strict=True))]
    return launch(built, 1, [x], np.zeros(box, np.int32), start[-1]), padded


@pytest.mark.parametrize(
    ("shape", "box", "start"),
    [
        slow((50,), (64,), (-4,)),
        slow((9, 12), (16, 4), (-2, 8)),
        slow((3, 9, 20), (2, 8, 16), (2, 3, 8)),
        slow((3, 2, 9, 8), (2, 2, 8, 8), (-1, 1, 0, 4)),
        ((3, 2, 3, 9, 36), (2, 2, 2, 8, 32), (2, 0, -1, 4, 8)),
    ],
    ids=str,
)
def test_a_box_of_each_rank_is_filled_with_zeros_outside_its_tensor(triton, shape, box, start):
    np.testing.assert_array_equal(*load_box(triton, shape, box, start))


@pytest.fixture(scope="module")
def pipelined(triton):
    built = build_matmul(triton, "tma_matmul", num_stages=3)
    assert multiplies_exactly(built)
    return built


def mutated(built, pattern, replacement):
    ptx, count = re.subn(pattern, replacement, built["ptx"])
    assert count
    return built | {"ptx": ptx}


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"mbarrier.try_wait[^;]*", "mov.pred complete, 1", "phase of a TMA load was not waited for"),
        (r"wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "overwritten while a wgmma may still read it"),
        slow(r"wgmma.wait_group.sync.aligned 0;", "", "accumulator or A register is used before"),
        slow(r"fence.proxy.async[^;]*;", "", "no fence.proxy.async"),
        (r"(expect_tx[^;]*), 5120", r"\1, 5136", "deadlock"),
        slow(r"(expect_tx[^;]*), 5120", r"\1, 4096", "phase of a TMA load was not waited for"),
        slow(r"wgmma.commit_group[^;]*;", "", "overwritten while a wgmma may still read it"),
        slow(r"wgmma.fence[^;]*;", "", "not ordered by a wgmma.fence"),
        slow(r"cp.async.bulk.wait_group\s+0;", "", "ends while a TMA store may still read"),
        slow(r"bulk_group [^;]*(\[%r\d+\]);", r"\g<0> st.shared.b32 \1, 0;", "while a TMA store may still read it"),
        slow(r"@%p\d+ fence.proxy.tensormap[^;]*;", "", "no fence.proxy.tensormap"),
        slow(r"@%p\d+ mbarrier.init[^;]*;", "", "not initialized"),
        slow(r"(bulk.tensor\S* \[%r\d+)\]", r"\1+64]", "shared memory is not a multiple of 128"),
        slow(r"(bulk.tensor[^;]*\{)%r\d+", r"\g<1>4", "innermost coordinate is not a multiple of 16 bytes"),
        slow(r"(global_stride[^;]*), %rd\d+", r"\1, 296", "stride is not a multiple of 16"),
        slow(r"(global_address[^;]*), %rd\d+", r"\1, 4104", "address is not a multiple of 16"),
        slow(r"(box_dim[^;]*0x1), %r\d+", r"\1, 257", "not between 1 and 256"),
        slow(r"(swizzle_mode[^;]*), 0x2", r"\1, 0x1", "longer than its swizzle"),
    ],
)
def test_a_broken_rule_is_reported(pipelined, pattern, replacement, message):
    with pytest.raises(farm.RunError, match=message):
        multiplies_exactly(mutated(pipelined, pattern, replacement))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"(swizzle_mode[^;]*), 0x2", r"\1, 0x0"), slow(r"(mma_async[^;]*), 1, 1,", r"\1, -1, 1,")],
)
def test_another_swizzle_or_sign_gives_other_values(pipelined, pattern, replacement):
    assert not multiplies_exactly(mutated(pipelined, pattern, replacement))
