"""What a GPU's convolutions launch and how they load, and the cases that small seeded shapes do not reach."""

import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.support.launches import launches_in
from tests.workers.compiler.schedules.shapes.seeded import small_integers
from tests.workers.compiler.xla import by_xla, jax, text_of

jnp, lax = jax.numpy, jax.lax
NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def conv(x, w, strides=(1, 1), padding=((1, 1), (1, 1)), layouts=NHWC, **settings):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layouts, **settings)


def halves(*shapes):
    chance = np.random.default_rng(0)
    return [small_integers(chance, shape, np.float16) for shape in shapes]


def filter_gradient(x, y):
    return conv(x, y, layouts=("CHWN", "IHWO", "HWNC"))


@pytest.mark.parametrize(
    ("function", "second", "shapes"),
    [
        pytest.param(conv, (3, 3, 32, 16), None, marks=pytest.mark.exhaustive),
        (conv, (3, 3, 32, 16), ["n, h, w, _", None]),
        (filter_gradient, (2, 9, 9, 16), None),
        pytest.param(filter_gradient, (2, 9, 9, 16), ["n, h, w, _", "n, h, w, _"], marks=pytest.mark.exhaustive),
    ],
    ids=["static", "dynamic", "gradient", "split gradient"],
)
def test_the_padding_is_read_in_place_by_asynchronous_copies(function, second, shapes, tmp_path):
    source = text_of(function, *halves((2, 9, 9, 32), second), shapes=shapes)
    farm.compile(source, "compute_80").save(tmp_path)
    kernels = next(tmp_path.rglob("*.ptx")).read_text().split(".entry")
    (matmul,) = [each for each in kernels if "mma.sync" in each]
    assert "cp.async.cg" in matmul and "ld.global" not in matmul
    assert launches_in(source) == (2 if function is filter_gradient and shapes else 1)


@pytest.mark.parametrize(("layouts", "launches"), [(NHWC, 4), (NCHW, 4 + 2 + 1)], ids=["NHWC", "NCHW"])
def test_a_residual_network_takes_a_launch_for_each_convolution(layouts, launches):
    """NCHW adds a transpose at each end, and one for each filter."""

    def network(x, w, scale):
        def layer(x):
            return conv(x, w, layouts=layouts) * (scale if layouts == NHWC else scale[:, None, None]) + 1

        for _ in range(2):
            x = jax.nn.relu(x + layer(jax.nn.relu(layer(x))))
        return x

    arrays = halves((16, 16, 16, 16), (3, 3, 16, 16) if layouts == NHWC else (16, 16, 3, 3), (16,))
    assert launches_in(text_of(network, *arrays)) == launches


@pytest.mark.parametrize(
    ("window", "steps", "padding", "groups"),
    [
        ((3, 3), (2, 2), ((2, 1), (-1, 3)), 1),
        ((4, 6), (2, 3), ((-3, 2), (4, 0)), 2),
        ((1, 3), (2, 1), ((0, 1), (1, 1)), 1),
        ((1, 1), (2, 2), ((0, 1), (0, 1)), 1),
    ],
    ids=["unequal phases", "equal phases", "an empty phase", "mostly holes"],
)
def test_an_infinite_pixel_of_a_transposed_convolution_spoils_only_what_it_reaches(window, steps, padding, groups):
    def work(x, w):
        settings = {"lhs_dilation": steps, "feature_group_count": groups, "preferred_element_type": "f4"}
        return conv(x, w, padding=padding, **settings)

    x, w = halves((2, 7, 8, 12), (*window, 12 // groups, 20))
    x[0, 3, 3, 0] = np.inf
    assert_same(farm.compile(text_of(work, x, w), "sim")(x, w), by_xla(work, x, w)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "padding"),
    [*((gpu, "SAME") for gpu in ("sm_75", "sm_80", "sm_90", "gfx942", "gfx1100")), ("sm_90", "VALID")],
)
def test_the_largest_tiles(target, padding):
    """Dynamic sizes are taken to be large, so a small call runs the tiles of a large convolution."""

    def work(x, w):
        return jnp.maximum(conv(x, w, padding=padding, preferred_element_type="f4"), 0)

    x, w = halves((2, 9, 11, 72), (3, 3, 72, 256))
    program = farm.compile(text_of(work, x, w, shapes=["n, h + 2, w + 2, _", None]), target, emulate=True)
    assert_same(program(x, w), by_xla(work, x, w)[0])


@pytest.mark.parametrize("options", [{}, {"index_64bit": True}], ids=str)
@pytest.mark.parametrize("step", [1, 2])
def test_an_empty_image_is_all_padding(step, options):
    image, filter_, result = "tensor<?x?x?x8xf16>", "tensor<3x3x8x8xf16>", "tensor<?x?x?x8xf32>"
    source = f"""func.func @main(%x: {image}, %w: {filter_}) -> {result} {{
      %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
        window = {{pad = [[2, 2], [1, 1]], lhs_dilate = [{step}, 1]}} {{batch_group_count = 1, feature_group_count = 1}}
        : ({image}, {filter_}) -> {result}
      return %y : {result}
    }}"""
    program = farm.compile(source, "sim", **options)
    x, w = halves((2, 5, 7, 8), (3, 3, 8, 8))
    assert_same(program(x[:, :0], w), np.zeros((2, 2, 7, 8), np.float32))
    assert_same(program(x[:, :, :0], w), np.zeros((2, 3 + 4 * step, 0, 8), np.float32))
    expected = conv(x.astype("f4"), w.astype("f4"), padding=((2, 2), (1, 1)), lhs_dilation=(step, 1))
    assert_same(program(x, w), np.asarray(expected))


def test_padding_past_32_bit_indices_is_refused_and_does_not_wrap():
    image, filter_, padding, result = (
        "tensor<8x8x8x8xf16>",
        "tensor<3x3x8x8xf16>",
        "tensor<2x2xi64>",
        "tensor<8x6x8x8xf16>",
    )
    source = f"""func.func @main(%x: {image}, %w: {filter_}, %padding: {padding}) -> {result} {{
      %y = "stablehlo.dynamic_conv"(%x, %w, %padding) {{batch_group_count = 1, feature_group_count = 1,
        dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>}}
        : ({image}, {filter_}, {padding}) -> {result}
      return %y : {result}
    }}"""
    (x, w), far = halves((8, 8, 8, 8), (3, 3, 8, 8)), np.array([[2**32, -(2**32)], [1, 1]])
    program = farm.compile(source, "sim")
    assert_same(program(x, w, np.array([[2, -2], [1, 1]])), np.asarray(conv(x, w, padding=((2, -2), (1, 1)))))
    with pytest.raises(ValueError, match="too large for 32-bit indices"):
        program(x, w, far)
    with pytest.raises(ValueError, match="the result's type has 6"):
        program(x, w, np.ones((2, 2), np.int64))
    assert_same(farm.compile(source, "sim", index_64bit=True)(x, w, far), np.zeros((8, 6, 8, 8), np.float16))
