"""Which matmuls get matrix instructions, and the cases of their schedule that small seeded shapes do not reach."""

import re

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.workers.compiler.schedules.shapes.seeded import small_integers
from tests.workers.compiler.xla import by_xla, jax, random, text_of

jnp, lax = jax.numpy, jax.lax


def ptx_of(function, *arrays, folder, shapes=None):
    farm.compile(text_of(function, *arrays, shapes=shapes), "compute_80").save(folder)
    return next(folder.rglob("*.ptx")).read_text()


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (np.float32, None, set()),
        (np.float32, "highest", set()),
        (np.float32, "high", {"tf32"}),
        (np.float32, lax.DotAlgorithmPreset.TF32_TF32_F32, {"tf32"}),
        (np.float32, lax.DotAlgorithmPreset.BF16_BF16_F32_X3, {"bf16"}),
        (np.float16, "highest", {"f16"}),
        (ml_dtypes.float8_e4m3fn, None, {"bf16"}),
    ],
    ids=str,
)
def test_operands_are_rounded_only_where_the_program_allows(dtype, precision, expected, tmp_path):
    x = random(32, 32, dtype=dtype)
    ptx = ptx_of(lambda x, y: jnp.dot(x, y, precision=precision), x, x, folder=tmp_path)
    assert set(re.findall(r"mma\.sync\.\S*\.(\w+)\.f32\s", ptx)) == expected


def test_both_layouts_are_copied_asynchronously_with_dynamic_rows(tmp_path):
    x = random(64, 256, dtype=np.float16)
    ptx = ptx_of(lambda x, w: x @ w, x, x.T, folder=tmp_path, shapes=["m, _", "_, _"])
    assert "cp.async.cg" in ptx and "ldmatrix.sync.aligned.m8n8.x4.trans" in ptx
    assert "ld.global" not in ptx


@pytest.mark.parametrize(("target", "options"), [("sim", {}), ("gfx942", {"emulate": True})])
def test_tf32_rounds_to_nearest_and_keeps_what_is_not_finite(target, options):
    x = np.full((32, 32), 1 + 2**-11 + 2**-12, np.float32)
    x[0, 0], x[1, 0] = np.uint32(0x7FFFFFFF).view(np.float32), np.inf
    ones = np.ones_like(x)
    program = farm.compile(text_of(lambda x, y: jnp.dot(x, y, precision="high"), x, ones), target, **options)
    expected = np.full_like(x, 32 * (1 + 2**-10))
    expected[0], expected[1] = np.nan, np.inf
    assert_same(program(x, ones), expected)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sim", {"device": {"max_blocks": 3}}),
        ("sim64", {}),
        *(
            pytest.param(gpu, {"emulate": True}, marks=pytest.mark.exhaustive)
            for gpu in ("sm_75", "sm_80", "sm_89", "gfx942", "gfx1100", "gfx1201")
        ),
    ],
    ids=str,
)
def test_the_largest_tiles(target, options):
    """Dynamic sizes are taken to be large, so a small call runs the tiles of a large matmul. K may even be 0."""
    chance, type_ = np.random.default_rng(0), "tensor<?x?x?x{}>".format
    source = f"""func.func @main(%x: {type_("f16")}, %y: {type_("f16")}) -> {type_("f32")} {{
      %z = stablehlo.dot_general %x, %y, batching_dims = [0] x [0], contracting_dims = [2] x [1]
        : ({type_("f16")}, {type_("f16")}) -> {type_("f32")}
      return %z : {type_("f32")}
    }}"""
    program = farm.compile(source, target, **options)
    for batches, m, n, k in ((2, 270, 264, 200), (1, 1200, 9, 7), (1, 5, 8, 0)):
        x, y = (small_integers(chance, shape, np.float16) for shape in ((batches, m, k), (batches, k, n)))
        assert_same(program(x, y), x.astype("f4") @ y.astype("f4"))


@pytest.mark.parametrize("target", ["sim", "sim64"])
def test_any_prologue_and_any_epilogue(target):
    """Branches, a gather, a slice that is not aligned, a broadcast, and an infinity beside the edge of K."""

    def work(x, w, rows):
        def dot(x, w):
            return jnp.dot(x, w, preferred_element_type="f4")

        padded = dot(jnp.pad(x[:, 1:-1], ((2, 3), (1, 1))), w)
        repeated = dot(jnp.broadcast_to(x[:, 1:2], x.shape), w)
        shifted = dot(x[:, 1:41], w[:40]) + jnp.pad(w[:, 3:].astype("f4"), ((0, 0), (3, 0)))
        return padded, dot(x[rows][:, 8:48], w[8:48]), repeated, shifted

    chance = np.random.default_rng(1)
    x, w = (small_integers(chance, (72, 72), np.float16) for _ in range(2))
    x[:, 0] = x[:, -1] = np.inf
    arrays = x, w, chance.integers(0, 72, 50)
    for got, want in zip(farm.compile(text_of(work, *arrays), target)(*arrays), by_xla(work, *arrays), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(("depth", "shape", "dtype"), [(1800, "_", np.float16), (9000, "k", np.float32)], ids=str)
def test_a_long_k_with_few_results_is_split(depth, shape, dtype):
    """The last part is short, and with a dynamic K most parts may be empty."""

    def work(x, y):
        return jnp.dot(x.T, y, preferred_element_type="f4") + 1

    chance = np.random.default_rng(2)
    x, y = (small_integers(chance, (depth, size), dtype) for size in (9, 24))
    program = farm.compile(text_of(work, x, y, shapes=[f"{shape}, _"] * 2), "sim")
    for k in (depth, 300) if shape == "k" else (depth,):
        assert_same(program(x[:k], y[:k]), x[:k].T.astype("f4") @ y[:k].astype("f4") + 1)
        assert program.launches[0].grid[0] >= 3 and len(program.launches) == 2


def test_a_dynamic_number_of_rows_gets_narrow_tiles_when_it_is_small():
    chance = np.random.default_rng(3)
    x, w = (small_integers(chance, shape, np.int8) for shape in ((33, 512), (512, 512)))
    source = text_of(lambda x, w: jnp.dot(x, w, preferred_element_type="i4"), x, w, shapes=["m, _", "_, _"])
    program, blocks = farm.compile(source, "sim"), []
    for rows in (2, 33):
        assert_same(program(x[:rows], w), x[:rows].astype("i4") @ w.astype("i4"))
        (launch,) = program.launches
        blocks.append(launch.grid[0])
    assert blocks[0] >= 16 > blocks[1]
