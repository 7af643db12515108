"""The CPU pipeline: what each option does to the code, and that none changes the values."""

import re

import numpy as np
import pytest

import farm
from benchmarks.kernel_set import KERNELS
from farm.runtime import machine
from tests.support import assert_same, farm_command
from tests.support.native import llvm_tool
from tests.workers.compiler.xla import assert_agree, by_xla, check, every_form, jax, random, text_of

jnp = jax.numpy
ANY_SIZE = "rows, columns"


@pytest.fixture
def assembly(tmp_path):
    def of(name, target="x86-64-v3", shape=(256, 256), **options):
        (tmp_path / "k.so").write_bytes(farm.compile(KERNELS[name].source(*shape), target, **options).device_binary)
        return llvm_tool("objdump", "--disassemble", "--no-show-raw-insn", tmp_path / "k.so")

    return of


def loops(capsys, name, shape=(256, 256), **options):
    farm.compile(KERNELS[name].source(*shape), "x86-64-v3", print_llvmir=True, **options)
    return capsys.readouterr().err


def widths(code, instruction):
    return {int(lanes or 1) for lanes in re.findall(rf"= {instruction} (?:<(\d+) x )?float", code)}


@pytest.mark.parametrize(
    ("target", "add", "multiply_add"),
    [
        ("x86-64", r"addps.*%xmm", r"mulps.*%xmm"),
        ("x86-64-v3", r"vaddps.*%ymm", r"vfmadd\d+ps.*%ymm"),
        ("x86-64-v4", r"vaddps.*%zmm", r"vfmadd\d+ps.*%zmm"),
        ("aarch64", r"fadd\s+v\d+\.4s", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_processor_gets_its_widest_vectors(assembly, target, add, multiply_add):
    assert re.search(add, assembly("row_sum", target))
    assert re.search(multiply_add, code := assembly("tanh", target))
    assert "tanhf" not in code
    sums = re.findall(rf"{multiply_add}.*", assembly("matmul", target))
    assert len(sums) >= 8


def test_vectorize_and_vector_size(capsys):
    assert widths(loops(capsys, "add"), "fadd") == {8}
    assert widths(loops(capsys, "add", vector_size=32), "fadd") == {32}
    assert widths(loops(capsys, "add", vectorize=False), "fadd") == {1}
    assert widths(loops(capsys, "row_sum", vectorize=False), "fadd") == {1}


def test_peel_frees_the_main_loop_of_masks(capsys):
    peeled, masked = (loops(capsys, "gelu", (3, 1001), peel=peel) for peel in (True, False))
    assert ("store <8 x float>" in peeled, "store <8 x float>" in masked) == (True, False)
    assert "llvm.masked.store" in masked


def test_the_tiles_of_reductions(capsys):
    assert max(widths(loops(capsys, "row_sum"), "fadd")) == 32
    assert max(widths(loops(capsys, "row_sum", reduction_1d_tile_size=4), "fadd")) == 4
    assert widths(loops(capsys, "column_sum"), "fadd") == {64}
    tiled = loops(capsys, "column_sum", reduction_2d_tile_sizes=[16, 4])
    assert widths(tiled, "fadd") == {4}
    # Sixteen rows of partial sums.
    source = KERNELS["column_sum"].source(256, 256)
    assert farm.compile(source, "x86-64-v3", reduction_2d_tile_sizes="16,4").metadata["workspace_bytes"] == 16 * 256 * 4


def test_without_fuse_fill_a_reduction_starts_from_a_buffer():
    source = KERNELS["row_sum"].source(256, 256)
    kept = [farm.compile(source, "x86-64-v3", fuse_fill=each).metadata["workspace_bytes"] for each in (True, False)]
    assert kept == [0, 256 * 4]


def test_codegen_transpose_turns_blocks_by_shuffles(capsys):
    blocked, plain = (loops(capsys, "transpose", codegen_transpose=each) for each in (True, False))
    assert blocked.count("shufflevector <8 x float>") >= 24
    assert ("masked.gather" in blocked, "masked.gather" in plain) == (False, True)


def test_approximate_math_replaces_calls_of_libm(capsys):
    assert ["tanh" in loops(capsys, "tanh", approximate_math=each) for each in (True, False)] == [False, True]


def test_multithread_hands_only_large_tensors_to_the_pool(capsys):
    cases = [((2048, 2048), True), ((2048, 2048), False), ((32, 32), True)]
    calls = ["call void @farm_pool_run" in loops(capsys, "add", shape, multithread=each) for shape, each in cases]
    assert calls == [True, False, False]


def test_a_temporary_is_forwarded_to_its_last_reader():
    def twice(x, w):
        return jnp.tanh(x @ w) @ w

    assert check(twice, random(64, 64), random(64, 64) / 8, targets=["host"]).metadata["workspace_bytes"] == 64 * 64 * 4


def operands(rows, columns):
    return [random(rows, columns), random(columns, 37)]


@pytest.mark.parametrize(
    "options",
    [
        {"vectorize": False, "multithread": False},
        {"vector_size": 2, "peel": True, "fuse_fill": False, "reduction_2d_tile_sizes": [3, 2]},
        {"vector_size": 32, "peel": False, "reduction_1d_tile_size": 1, "codegen_transpose": False},
        {"approximate_math": False, "enable_ftz": True, "reduction_1d_tile_size": 128},
    ],
    ids=str,
)
def test_no_option_changes_the_values(options):
    others = [operands(*shape) for shape in ((1, 1), (5, 64), (130, 3))]
    arrays, shapes = operands(301, 517), [ANY_SIZE, "columns, _"]
    check(every_form, *arrays, targets=["host"], shapes=shapes, others=others, **options)


@pytest.mark.parametrize("target", machine.cpu_targets())
def test_every_level_that_runs_here_is_right(target):
    others = [operands(*shape) for shape in ((1, 1), (17, 64), (700, 1031))]
    check(every_form, *operands(67, 131), targets=[target], shapes=[ANY_SIZE, "columns, _"], others=others)


@pytest.mark.parametrize("name", KERNELS)
def test_the_benchmarks_kernels_are_right_with_threads_and_ragged_edges(name):
    kernel, (rows, columns) = KERNELS[name], (523, 523) if name == "matmul" else (1031, 773)
    arrays = kernel.arrays(rows, columns)
    assert_agree(farm.compile(kernel.source(rows, columns))(*arrays), by_xla(kernel.jitted(), *arrays))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, jnp.bfloat16, np.int32, np.float64])
def test_each_width_of_element_is_transposed_summed_and_multiplied(dtype):
    def work(x, y):
        return jnp.swapaxes(x, 1, 2), x.max(2), x.min(1), jnp.einsum("bij,bkj->bki", x, y)

    check(work, random(2, 70, 45, dtype=dtype), random(2, 19, 45, dtype=dtype), targets=["host"])


def on_bfloat16(x, y, whole):
    picked = jnp.where(x < y, -x, abs(y))
    return x + y, x / y, picked, jnp.sign(x), x.astype(np.float32), whole.astype(x.dtype), x.max(0), x.T


def test_bfloat16_stays_in_vectors_and_every_value_is_right(capsys):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(128, 512)
    y = np.random.default_rng(1).permutation(x.ravel()).reshape(x.shape)
    whole = np.arange(-(2**15), 2**15, dtype=np.int32).reshape(x.shape) * 65_521
    got = farm.compile(text_of(on_bfloat16, x, y, whole), print_llvmir=True)(x, y, whole)
    assert "x bfloat>" not in capsys.readouterr().err
    with np.errstate(all="ignore"):
        wide_x, wide_y = x.astype(np.float32), y.astype(np.float32)
        picked = np.where(wide_x < wide_y, -wide_x, abs(wide_y))
        exact = wide_x + wide_y, wide_x / wide_y, picked, np.sign(wide_x), wide_x, whole, wide_x.max(0), wide_x.T
        for result, want in zip(got, exact, strict=True):
            assert_same(result.astype(np.float32), want.astype(np.float32).astype(result.dtype).astype(np.float32))
    # A NaN that is only moved keeps its payload.
    assert_same(got[-1].view(np.uint16), x.T.view(np.uint16))


def test_a_long_sum_keeps_its_digits():
    x = np.full(2**24 + 5, 0.1, np.float32)
    assert farm.compile(text_of(jnp.sum, x))(x) == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def test_the_options_are_flags(tmp_path):
    (tmp_path / "k.mlir").write_text(source := KERNELS["add"].source(4, 4))
    flags = ["--no-vectorize", "--peel", "--no_fuse_fill", "--reduction-2d-tile-sizes=4,8", "--vector_size=2"]
    assert farm_command("compile", tmp_path / "k.mlir", *flags).returncode == 0
    options = {"vectorize": False, "peel": True, "fuse_fill": False, "reduction_2d_tile_sizes": [4, 8]}
    program = farm.compile(source, vector_size=2, **options)
    assert program.cached
    assert_same(program(x := random(4, 4), x), x + x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vector_size": 12}, "not a power of two"),
        ({"reduction_1d_tile_size": 512}, "from 1 to 256"),
        ({"reduction_2d_tile_sizes": [4]}, "give two sizes"),
    ],
)
def test_a_bad_tile_is_refused(options, message):
    with pytest.raises(farm.UsageError, match=message):
        farm.compile(KERNELS["add"].source(4, 4), **options)
