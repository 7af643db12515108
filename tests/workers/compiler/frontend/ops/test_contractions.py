"""Matmuls and convolutions that are large enough to be tiled, and what fuses around them."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.workers.compiler.xla import assert_agree, by_xla, check, jax, random, text_of

jnp, lax = jax.numpy, jax.lax
CPUS = ("host", "x86-64-v3", "x86-64")


def test_operands_of_every_layout():
    def products(x, w, few):
        return x @ w, x.T @ x, x @ x.T, few @ w, x[3:, 1:] @ w[1:, ::-1], (x * 2) @ (w + 1)[:, :20], w.T[:9] @ x.T

    check(products, random(203, 300), random(300, 130), random(5, 300), targets=CPUS)
    thin = (random(300, 200), random(200, 3), random(200, 5))
    check(lambda x, w, t: (x @ w, x.T @ x[:, :2], w.T @ x.T, x[:, :5] @ t.T), *thin, targets=["host"])


def test_dynamic_sizes_down_to_nothing():
    sizes = [(1, 1, 1), (13, 64, 64), (400, 257, 33)]
    others = [(random(2, m, k), random(2, k, n), random(n, k)) for m, k, n in sizes]
    check(
        lambda x, w, t: (jnp.tanh(x @ w + t[:, 0]), x @ t.T),
        *others.pop(),
        shapes=["_, m, k", "_, k, n", "n, k"],
        others=others,
        targets=["host"],
    )


@pytest.mark.parametrize(
    ("dtype", "total"), [(ml_dtypes.bfloat16, np.float32), (np.int8, np.int32), (np.float64, np.float64)]
)
def test_narrow_and_wide_elements(dtype, total):
    def products(x, w, unsigned):
        dot = jax.tree_util.Partial(jnp.matmul, preferred_element_type=total)
        return dot(x, w), dot(x, x.T), dot(x.T, x), dot(x[:, 1:], w[1:]), dot(unsigned, unsigned.T)

    x, w = ((random(*shape) * 50).clip(-128, 127).astype(dtype) for shape in ((38, 520), (520, 70)))
    check(products, x, w, (random(33, 64, dtype=np.uint8, below=256)), targets=CPUS[:2])


def test_a_bias_an_activation_and_a_residual_take_no_kernel_of_their_own():
    def layer(x, w, bias):
        return x + jax.nn.relu(x @ w + bias)

    arrays = random(2, 24, 40), random(40, 40), random(40)
    assert len(check(layer, *arrays).launches) == 1
    assert len(check(layer, *arrays, shapes=["b, s, _", None, None]).launches) == 1
    # A second reader needs the sums in memory, and a transposed one cannot follow the matmul's loops.
    check(lambda x, w: ((y := x @ w) + 1, y.sum(0), (w @ w).T * 2), random(48, 40), random(40, 40))


def conv(x, w, strides=(1, 1), padding="SAME", layouts=("NHWC", "HWIO", "NHWC"), **settings):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layouts, **settings)


CONVOLUTIONS = {
    "strided": ((2, 13, 11, 3), (5, 3, 3, 20), {"strides": (2, 1)}),
    "dilated and cropped": ((1, 12, 12, 8), (3, 3, 8, 9), {"rhs_dilation": (2, 1), "padding": [(-1, 3), (2, 0)]}),
    "features first": ((2, 6, 9, 9), (18, 6, 3, 3), {"layouts": ("NCHW", "OIHW", "NCHW")}),
    "grouped": ((1, 10, 10, 12), (3, 3, 4, 15), {"feature_group_count": 3}),
    "depthwise": ((2, 24, 13, 13), (24, 1, 3, 3), {"feature_group_count": 24, "strides": (1, 2), "layouts": None}),
    "transposed": ((1, 5, 6, 8), (3, 4, 8, 8), {"lhs_dilation": (2, 3), "padding": [(2, 1), (-1, 3)]}),
}


# The gradients of a strided convolution are a dilated one and a transposed one.
ON_SIMULATOR = ("strided", "grouped", "depthwise")


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        *((kind, ["host", "sim"] if kind in ON_SIMULATOR else ["host"]) for kind in CONVOLUTIONS),
        *(
            pytest.param(kind, ["sim"], marks=pytest.mark.exhaustive)
            for kind in CONVOLUTIONS
            if kind not in ON_SIMULATOR
        ),
    ],
    ids=str,
)
def test_a_convolution_and_its_gradients(kind, targets):
    image, filter_, settings = CONVOLUTIONS[kind]

    def with_gradients(x, w):
        y, pull_back = jax.vjp(lambda x, w: conv(x, w, **settings), x, w)
        return jnp.maximum(y, 0), *pull_back(jnp.cos(y))

    check(with_gradients, random(*image), random(*filter_), targets=targets)


def test_a_convolution_of_dynamic_sizes():
    def both(x, w):
        return conv(x, w, (2, 2)), conv(x, w, padding=[(1, 1)] * 2, lhs_dilation=(2, 2))

    w = random(3, 3, 6, 10)
    check(both, random(2, 9, 8, 6), w, shapes=["b, h, w, _", None], others=[(random(1, 1, 2, 6), w)])


def test_an_infinite_pixel_spoils_only_the_results_that_it_reaches():
    x = random(1, 8, 8, 8)
    x[0, 3, 3, 0] = np.inf
    check(lambda x, w: conv(x, w, padding=[(1, 1)] * 2, lhs_dilation=(2, 2)), x, random(3, 3, 8, 8), targets=["host"])


def test_a_network_with_its_features_first_is_transposed_only_at_its_ends():
    def net(x, w):
        y = jax.nn.relu(conv(x, w, layouts=None, padding="VALID"))
        return y + conv(jax.nn.relu(conv(y, w, layouts=None, padding="VALID")), w, layouts=None, padding="VALID")

    assert len(check(net, random(2, 16, 9, 9), random(16, 16, 1, 1)).launches) == 2 + 3


def test_a_loop_packs_its_weights_once_and_updates_its_outputs_in_place():
    def recurrence(w, inputs):
        return lax.scan(lambda state, x: (jnp.tanh(state @ w.T + x),) * 2, inputs[0], inputs)

    for batch in (1, 7):
        check(recurrence, random(200, 200) / 20, random(5, batch, 200))

    def narrow(w, inputs):
        return lax.map(lambda x: jnp.matmul(x, w[:, 2:].T, preferred_element_type=np.int32), inputs)

    check(narrow, random(200, 202, dtype=np.int8), random(3, 4, 200, dtype=np.int8), targets=["host"])


def test_weights_are_packed_by_the_first_call_that_succeeds():
    w, filter_ = random(100, 72), random(24, 8, 3, 3)

    def model(x, image):
        return jnp.tanh(x @ w.T) @ w, x[:1] @ w.T, conv(image, filter_, layouts=None)

    arrays = random(9, 72), random(1, 8, 9, 9)
    for packs in (True, False):
        program = farm.compile(text_of(model, *arrays, shapes=["b, _", None]), pack_weights=packs)
        with pytest.raises(farm.ArgumentError):
            program(random(9, 71), arrays[1])
        with ThreadPoolExecutor(3) as threads:
            for got in threads.map(lambda _, program=program: program(*arrays), range(6)):
                assert_agree(got, by_xla(model, *arrays))


def test_one_filter_is_packed_anew_for_another_number_of_groups():
    w = random(3, 3, 8, 32)
    images = random(1, 8, 8, 8), random(1, 8, 8, 16)
    check(lambda x, y: (conv(x, w), conv(y, w, feature_group_count=2)), *images, targets=["host"])
