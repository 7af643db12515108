"""Emulation of PTX that NVIDIA's own compiler made. It cannot share a mistake with the emulator, as ours could."""

import ctypes
import importlib.metadata
import math
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import farm
from tests.support import assert_same
from tests.workers.compiler.backends.emulation.launching import Emulated
from workers.compiler.ir.diagnostics import Diagnostic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COUNT = 128
LANES = np.arange(COUNT) % 32
STARTS = np.arange(COUNT) - LANES


def by_nvrtc(source, architecture):
    def path(package, inside):
        return str(importlib.metadata.distribution(f"nvidia-cuda-{package}-cu12").locate_file(f"nvidia/{inside}"))

    nvrtc, program = ctypes.CDLL(path("nvrtc", "cuda_nvrtc/lib/libnvrtc.so.12")), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    includes = [f"-I{path(package, f'cuda_{package}/include')}" for package in ("runtime", "cccl", "nvcc")]
    options = [each.encode() for each in (f"-arch={architecture}", "-device-int128", "-no-cache", *includes)]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert status == 0, fetch("ProgramLog")
    return fetch("PTX")


@pytest.fixture(scope="module", params=["compute_80", pytest.param("compute_90", marks=pytest.mark.exhaustive)])
def gpu(request):
    return Emulated(by_nvrtc(Path(__file__).with_name("kernels.cu").read_text(), request.param))


def integers(low, high, dtype=np.int32, shape=COUNT, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype=dtype)


def floats(dtype, seed=0, shape=COUNT):
    return (3 * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def results(gpu, name, want, *inputs, threads=COUNT):
    """Runs a kernel that writes a row for each of `want`."""
    out = np.zeros_like(want)
    gpu.launch(name, 2, threads // 2, *inputs, out)
    return out


def check(gpu, name, inputs, rows, dtype, ulps=0, **launch):
    want = np.stack([np.asarray(row).astype(dtype) for row in rows])
    got = results(gpu, name, want, *inputs, **launch)
    if ulps:
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=ulps * float(np.finfo(dtype).eps))
    else:
        assert_same(got, want)


def test_a_grid_stride_loop(gpu):
    x, y = floats("f4", 0, 1001), floats("f4", 1, 1001)
    fused = (np.float64(np.float32(0.1)) * x + y).astype("f4")
    gpu.launch("saxpy", 3, 96, np.float32(0.1), x, y, np.int32(1001))
    assert_same(y, fused)


def test_vector_loads_and_stores(gpu):
    x, steps = integers(-99, 99, shape=(COUNT, 2, 2)).astype("f4"), integers(-128, 128, np.int8, (COUNT, 2, 2))
    check(gpu, "wide_accesses", [x, steps], (x * steps).sum(2), "f8")


def test_calls_structs_constant_memory_and_local_arrays(gpu):
    line, picks = np.array((-3, 0.5), np.dtype("i2,f8", align=True))[()], integers(0, 99)
    want = 0.5 - 3 * np.array([2, 3, 5, 7, 11, 13, 17, 19])[picks & 7] + (picks & 15) ** 2 + np.arange(COUNT)
    check(gpu, "calls_and_tables", [line, picks], want, "f8")


def test_divergent_loops_and_a_switch(gpu):
    def want(x):
        n, steps = x, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return [steps + 1000, steps * x, 0, -steps, steps << 3, steps // (x % 5 + 1), steps][x % 7]

    x = integers(1, 9999)
    check(gpu, "branches", [x], map(want, x.tolist()), "i4")


def test_shuffles_of_each_mode_and_width(gpu):
    x, own = integers(0, 2**31), np.arange(COUNT)
    up, down = np.where(own % 16 < 3, own, own - 3), np.where(own % 8 > 4, own, own + 3)
    check(gpu, "shuffles", [x], x[np.stack([STARTS + 5, own - own % 8 + 3, up, down, own ^ 21])], "i4")


def test_a_scan_of_doubles(gpu):
    x = integers(-99, 99).astype("f8")
    want = x.reshape(-1, 32).cumsum(1).ravel()
    gpu.launch("warp_scan", 2, 64, x)
    assert_same(x, want)


def test_votes_matches_and_warp_reductions(gpu):
    x = integers(0, 60)
    warps, bits = x.reshape(-1, 32)[np.arange(COUNT) // 32], 1 << np.arange(32)
    rows = [warps % 2 @ bits, (warps > 0).all(1), (warps == 7).any(1), (warps % 3 == x[:, None] % 3) @ bits]
    check(gpu, "votes", [x], [*rows, warps.sum(1), warps.max(1)], "u4")


def test_shuffles_in_both_arms_of_a_branch(gpu):
    x = integers(0, 999)
    want = np.where(LANES % 2, x[np.arange(COUNT) ^ 2], -x[STARTS + 4])
    gpu.launch("divergent_shuffles", 2, 64, x)
    assert_same(x, want)


def test_a_block_reduction(gpu):
    x, total = integers(-99, 99, shape=3 * 160).astype("f4"), np.zeros(1, "f4")
    gpu.launch("block_sum", 3, 160, x, total)
    assert total == x.sum()


def test_a_warp_barrier_orders_its_own_warp_and_no_other(gpu):
    x = np.arange(COUNT, dtype="i4")
    gpu.launch("warp_reverse", 2, 64, x)
    assert_same(x, np.arange(COUNT, dtype="i4") ^ 31)
    with pytest.raises(farm.RunError, match=r"data race: .* of shared memory conflicts with one by thread 0"):
        gpu.launch("missing_barrier", 2, 64, x)


def test_a_tiled_transpose(gpu):
    x, out = integers(-999, 999, np.int16, (37, 21)), np.zeros((21, 37), "i2")
    gpu.launch("transpose", (2, 3), (16, 16), x, out, *np.int32(x.shape))
    assert_same(out, x.T)


def test_a_tiled_matmul(gpu):
    a, b, out = (integers(-9, 9, shape=(24, 24), seed=seed).astype("f4") for seed in range(3))
    gpu.launch("matmul", (3, 3), (8, 8), a, b, out, np.int32(24))
    assert_same(out, a @ b)


def test_a_sort_in_dynamic_shared_memory(gpu):
    x = integers(-999, 999, shape=(2, COUNT))
    want = np.sort(x)
    gpu.launch("bitonic_sort", 2, COUNT, x, dynamic_shared=4 * COUNT)
    assert_same(x, want)
    with pytest.raises(farm.RunError, match=r"offset 508 of shared memory is out of bounds \(thread 127 "):
        gpu.launch("bitonic_sort", 2, COUNT, x, dynamic_shared=4 * COUNT - 4)


def test_atomics_in_shared_memory(gpu):
    x = integers(0, 256, np.uint8)
    check(gpu, "histogram", [x], np.bincount(x // 16), "u4")


def test_integer_atomics(gpu):
    x, out = integers(-(2**20), 2**20), np.array([0, 0, 0, 0, 0, -1, 0, 0, 0, 0], "i4")
    gpu.launch("integer_atomics", 2, 64, x, out)
    bitwise = [np.bitwise_xor.reduce(x), np.bitwise_or.reduce(x), np.bitwise_and.reduce(x | 0x70)]
    assert out[:8].tolist() == [x.min(), x.max(), -x.sum(), *bitwise, COUNT % 10, -COUNT % 10]
    assert out[8] + out[9] == x.sum()


def test_a_compare_and_swap_loop(gpu):
    x, out = 2.0 ** integers(-3, 4), np.array([3.0])
    gpu.launch("atomic_product", 2, 64, x, out)
    assert out == 3 * x.prod()


def test_atomics_on_f16_and_bf16(gpu):
    one, pair, brain = np.zeros(3, "f2"), np.zeros(2, "f2"), np.zeros(3, ml_dtypes.bfloat16)
    gpu.launch("narrow_atomics", 2, 48, one, pair, brain)
    assert (one.tolist(), pair.tolist(), brain.tolist()) == ([16] * 3, [96, -192], [32] * 3)


def test_f16_arithmetic(gpu):
    x, y = floats("f2"), floats("f2", 1)
    a, b = x.astype(float), y.astype(float)
    rows = [a + b, a - b, a * b, a * b + a, np.maximum(a, b), abs(a), np.clip(a + b, 0, 1), np.minimum(a, b)]
    check(gpu, "half_arithmetic", [x, y], [*rows, np.trunc(a) * 999, np.rint(a)], "f2")


def test_pairs_of_f16(gpu):
    x, y = floats("f2", 0, (COUNT, 2)), floats("f2", 1, (COUNT, 2))
    a, b, thirds = x.astype(float), y.astype(float), np.stack([y[:, 1], x[:, 0]], 1).astype("f4") / 3
    rows = [a + b, a * b + a, np.minimum(a, b), a < b, a[:, ::-1], np.maximum(a * b + a, 0), thirds]
    check(gpu, "half_pairs", [x, y], rows, "f2")


def test_f16_functions(gpu):
    x = np.linspace(0.1, 9, COUNT).astype("f2")
    a = x.astype(float)
    check(gpu, "half_functions", [x], [np.exp(a), np.log(a), np.sqrt(a), 1 / a, np.sin(a), a / 3], "f2", ulps=1)


def test_bf16_arithmetic(gpu):
    x, y = floats(ml_dtypes.bfloat16), floats(ml_dtypes.bfloat16, 1)
    a, b = x.astype(float), y.astype(float)
    rows = [a + b, a * b, a * b + a, np.minimum(a, b), -a, a * a, b * b, a / 3]
    check(gpu, "bfloat_arithmetic", [x, y], rows, ml_dtypes.bfloat16)


@pytest.mark.parametrize(("name", "dtype"), [("float_functions", "f4"), ("double_functions", "f8")])
def test_math_functions_are_as_accurate_as_cuda_documents(gpu, name, dtype):
    x = np.linspace(0.05, 24, COUNT).astype(dtype)
    a, huge, hundredfold, next_up = (each.astype(float) for each in (x, math.prod([x] * 8), x * 100, x + 1))
    rows = [np.exp(a), np.log(a), np.sin(huge), np.cos(a), np.tan(a), np.tanh(a), special.erf(a), np.arctan(a), a**a]
    rows += [np.cbrt(a), a**-0.5, np.log1p(a), np.expm1(a), special.gamma(a), hundredfold % 0.75, np.hypot(a, next_up)]
    check(gpu, name, [x], rows, dtype, ulps=5)


def test_fast_approximations(gpu):
    x = np.linspace(0.3, 3, COUNT).astype("f4")
    rows = [np.exp(x), np.log(x), np.sin(x), np.cos(x), 3 / x, x**1.5, np.clip(x - 1, 0, 1)]
    check(gpu, "fast_functions", [x], rows, "f4", ulps=4)


def test_directed_rounding(gpu):
    def rounded(exact, direction):
        nearest = np.float32(float(exact))
        direction = direction or -math.copysign(1, exact)
        is_on_wrong_side = (Fraction(float(nearest)) - exact) * direction < 0
        return np.nextafter(nearest, np.float32(direction * np.inf)) if is_on_wrong_side else nearest

    def want(a, b, bits):
        exact = [a + b, a + b, a * b, a / b, a * b + a, Fraction(math.sqrt(abs(a))), a / 3, Fraction(bits)]
        return list(map(rounded, exact, [-1, 1, 0, 1, -1, 0, 1, -1]))

    x, y = floats("f4"), floats("f4", 1)
    columns = map(want, map(Fraction, x.tolist()), map(Fraction, y.tolist()), x.view("u4").tolist())
    check(gpu, "directed_rounding", [x, y], np.transpose(list(columns)), "f4")


def test_conversions_to_integers_round_and_saturate(gpu):
    x = np.resize([0.5, 1.5, -2.5, -0.3, 7.9, 3e9, -3e9, 5e9, np.inf, -np.inf, np.nan], COUNT).astype("f4")
    a = np.nan_to_num(x.astype(float))
    rows = [np.clip(each(a), -(2**31), 2**31 - 1) for each in (np.rint, np.trunc, np.floor, np.ceil)]
    check(gpu, "conversions", [x], [*rows, np.clip(a, 0, 2**32 - 1), np.isnan(x), np.isinf(x), np.signbit(x)], "i8")


def signed(number, bits):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def test_bit_operations(gpu):
    def want(a, b):
        both, data = b << 32 | a, (b << 32 | a).to_bytes(8, "little")
        counts = [a.bit_count(), 32 - (a >> b % 32).bit_length(), (a & -a).bit_length(), int(f"{a:032b}"[::-1], 2)]
        moves = [int.from_bytes([data[7], data[2], data[5], data[0]]), both << b % 32 >> 32, both >> min(b % 64, 32)]
        products = [a * b >> 32, signed(a, 32) * signed(b, 32) >> 32, abs(a - b) + 1]
        fields = [a >> 7 & 0x1FF, signed(a >> 11, 12), a % 2**24 * (b % 2**24)]
        return [each % 2**32 for each in (*counts, *moves, *products, *fields)]

    x, y = integers(0, 2**32, np.uint32), integers(0, 2**32, np.uint32, seed=1)
    x[:2] = 0, 2**32 - 1
    check(gpu, "bit_operations", [x, y], np.transpose(list(map(want, x.tolist(), y.tolist()))), "u4")


def test_arithmetic_in_64_and_128_bits(gpu):
    def want(a, y):
        b = y >> (y & 63) | 1
        quotient, wide = math.trunc(Fraction(a, b)), a * y + (y << 40) - a
        return [quotient, a - quotient * b, a * b >> 64, signed(wide, 64), wide >> 64, abs(a), signed(a, 8), a % 2**16]

    x, y = (integers(-(2**62), 2**62, np.int64, seed=seed) for seed in range(2))
    check(gpu, "long_arithmetic", [x, y], np.transpose(list(map(want, x.tolist(), y.tolist()))), "i8")


def test_a_cached_read_of_what_the_kernel_wrote_and_a_trap_are_reported(gpu):
    x = np.arange(64, dtype="i4")
    with pytest.raises(farm.RunError, match=r"trapped \(thread 8 of block \(1, 0, 0\)\)"):
        gpu.launch("traps", 2, 32, x)
    with pytest.raises(farm.RunError, match="read-only cache"):
        gpu.launch("stale_read", 1, 64, x, x.copy())


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("*x = __dp4a(x[1], x[2], 0);", "instruction `dp4a.s32.s32`"),
        ("*x = clock();", "operand `%clock(64)?`"),
        ('printf("%d", *x);', "`vprintf`"),
        ("*x = __syncthreads_count(*x);", "instruction `bar.red.popc.u32`"),
        ("*x = depth(*x);", "recursion in `depth`"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(statement, named):
    depth = 'extern "C" __device__ int depth(int n) { return n < 2 ? n : depth(n - 1) + depth(n - 2); }'
    ptx = by_nvrtc(f'{depth} extern "C" __global__ void k(int *x) {{ {statement} }}', "compute_80")
    with pytest.raises(Diagnostic, match=f"emulation does not model .*{named}"):
        Emulated(ptx)
