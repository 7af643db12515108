"""Hopper's matmul, under emulation. A dynamic size is taken to be large, so a small call runs a large matmul's code."""

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same, one_op
from tests.support.native import nvidia_images
from tests.workers.compiler.schedules.shapes.seeded import small_integers
from tests.workers.compiler.schedules.warpgroups.checking import check, saved, slow
from tests.workers.compiler.xla import jax, text_of
from workers.compiler.backends.nvidia.joining import joined_ptx
from workers.linking.containers import fatbin

jnp, lax = jax.numpy, jax.lax
F16, BF16, E4M3, E5M2 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def drawn(*shapes, dtype=F16):
    chance = np.random.default_rng(0)
    return [small_integers(chance, shape, dtype) for shape in shapes]


def einsum(formula):
    return lambda x, y: jnp.einsum(formula, x, y, preferred_element_type="i4" if x.dtype == np.int8 else "f4")


@pytest.mark.parametrize(
    ("dtype", "lhs", "rhs", "maps"),
    [
        (F16, "mk", "kn", 2),
        slow(F16, "km", "nk", 2),
        slow(BF16, "km", "kn", 2),
        slow(BF16, "mk", "nk", 2),
        slow(np.int8, "mk", "nk", 2),
        slow(np.int8, "km", "kn", 0),
        slow(E4M3, "mk", "kn", 1),
        slow(E5M2, "km", "nk", 1),
    ],
    ids=str,
)
def test_every_type_and_layout_whatever_the_alignment(dtype, lhs, rhs, maps, tmp_path):
    """Both operands are aligned, and then one or neither. Two blocks take all the tiles in turn."""
    sizes = [dict(zip("mnk", each, strict=True)) for each in ((144, 272, 656), (70, 64, 333), (48, 33, 64))]
    runs = [drawn(*([2, *map(each.get, axes)] for axes in (lhs, rhs)), dtype=dtype) for each in sizes]
    shapes = [", ".join(f"b{axes}") for axes in (lhs, rhs)]
    check(einsum(f"b{lhs},b{rhs}->bmn"), runs, shapes, tmp_path, maps=maps, device={"max_blocks": 2})


@pytest.mark.parametrize(("m", "n"), [slow(120, 248), slow(250, 256), slow(380, 384), slow(64, 1600), slow(900, 64)])
def test_smaller_tiles_with_heads_between_the_rows_and_an_epilogue(m, n, tmp_path):
    def work(x, w, bias):
        return jnp.maximum(einsum("mbk,bkn->bmn")(x[:, :, 8:], w) + bias, 0).astype(F16)

    check(work, [drawn((m, 2, 208), (2, 200, n), (n,))], ["_, b, _", "b, _, _", "_"], tmp_path, maps=2)


PROLOGUES = {
    "dequantized": (1, lambda x, w, q: (x, q.astype(F16) * w[0])),
    "repeated rows": (1, lambda x, w, q: (jnp.broadcast_to(x[:1], x.shape), w)),
    "a start that is loaded": (2, lambda x, w, q: (x[:, :200], lax.dynamic_slice_in_dim(w, q[0, 0] + 9, 200))),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PROLOGUES)
def test_the_threads_copy_what_tma_cannot(name, tmp_path):
    maps, prologue = PROLOGUES[name]
    arrays = [*drawn((140, 328), (328, 208)), *drawn((328, 208), dtype=np.int8)]
    shapes = ["m, _", "_, _", "_, _"]
    check(lambda *given: einsum("mk,kn->mn")(*prologue(*given)), [arrays], shapes, tmp_path, maps=maps)


@pytest.mark.exhaustive
def test_no_tensor_map_is_built_of_an_empty_operand():
    operand, result = "tensor<?x?xf16>", "tensor<?x?xf32>"
    program = farm.compile(one_op("stablehlo.dot", [operand] * 2, result), "sm_90", emulate=True)
    assert_same(program(*drawn((72, 0), (0, 72))), np.zeros((72, 72), "f4"))


@pytest.mark.exhaustive
def test_a_padded_convolution(tmp_path):
    def work(image, filter_):
        layouts = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            image, filter_, (1, 1), "SAME", dimension_numbers=layouts, preferred_element_type="f4"
        )

    check(work, [drawn((2, 9, 10, 32), (3, 3, 32, 256))], ["b, _, _, _", "_, _, _, _"], tmp_path, maps=1)


@pytest.mark.exhaustive
def test_a_model_whose_matmuls_share_launches(tmp_path):
    """Its kernels are assembled one by one, and linked. The division calls a subroutine, which must not serialize."""

    def layer(x, q, k, gate, up):
        def dot(x, w):
            return einsum("mk,kn->mn")(x, w)

        y = jnp.clip(dot(x, q) - dot(x, k), -2, 2).astype(F16)
        z = jnp.clip(dot(y, gate), -2, 2) * dot(y, up) / jnp.where(gate[0] > 0, 2, 4).astype("f4")
        return z, z.sum(0), dot(x[:, :128], up[:128, :192])

    runs = [drawn((150, 256), *[(256, 256)] * 4)]
    check(layer, runs, ["m, _", *["_, _"] * 4], tmp_path, maps=None)


@pytest.mark.exhaustive
def test_a_static_matmul_keeps_its_tensor_maps_in_the_workspace(tmp_path):
    x, w = drawn((640, 128), (128, 640))
    program = check(einsum("mk,kn->mn"), [[x, w]], None, tmp_path, maps=2)
    (launch,) = program.launches
    size, out = program.metadata["workspace_bytes"], np.zeros((640, 640), "f4")
    assert 256 * launch.grid[0] < size <= 256 * (launch.grid[0] + 1)
    program(x, w, out=out, workspace=np.zeros(size, np.uint8))
    assert_same(out, x.astype("f4") @ w.astype("f4"))


@pytest.mark.parametrize(
    ("target", "rows", "depth", "dtype", "version"),
    [
        ("compute_90a", 640, 128, F16, "8.6"),
        ("compute_90", 640, 128, F16, "7.8"),
        ("compute_90a", 16, 128, F16, "8.0"),
        slow("compute_90a", 640, 64, F16, "8.0"),
        slow("compute_90a", 640, 128, np.float32, "8.0"),
    ],
)
def test_only_a_large_matmul_on_hopper_needs_the_later_ptx(target, rows, depth, dtype, version, tmp_path):
    source = text_of(lambda x, w: jnp.dot(x, w, precision="high"), *drawn((rows, depth), (depth, 640), dtype=dtype))
    ptx = saved(farm.compile(source, target), tmp_path, "ptx").read_text()
    assert f".version {version}" in ptx
    assert ("wgmma" in ptx, "mma.sync" in ptx) == (version == "8.6", version != "8.6")


def test_joined_ptx_has_the_latest_version():
    modules = [f".version {each}\n.target sm_90a\n.address_size 64\n// {each}\n" for each in ("8.0", "8.6", "8.0")]
    assert joined_ptx(modules) == ".version 8.6\n.target sm_90a\n.address_size 64\n// 8.0\n// 8.6\n// 8.0\n"


def test_a_fatbin_says_that_the_cubin_of_sm_90_is_for_sm_90a(tmp_path):
    program = farm.compile(text_of(lambda x: -x, np.zeros(4, "f4")), "sm_90")
    cubin = saved(program, tmp_path, "cubin").read_bytes()
    for targets in (["sm_90"], ["sm_90a", "sm_90"]):
        (tmp_path / "images").write_bytes(fatbin(dict.fromkeys(targets, cubin)).data)
        assert nvidia_images(tmp_path / "images") == ["sm_90a.cubin"] * len(targets)
