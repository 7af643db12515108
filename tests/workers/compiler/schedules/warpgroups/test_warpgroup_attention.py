"""Hopper's attention, under emulation. A dynamic size is taken to be large, so a small call runs the largest tiles."""

import ml_dtypes
import numpy as np
import pytest

from tests.workers.compiler.schedules.shapes.test_attention import scores_of
from tests.workers.compiler.schedules.warpgroups.checking import check, slow
from tests.workers.compiler.xla import jax

jnp = jax.numpy
F16, BF16 = np.float16, ml_dtypes.bfloat16
# Q, K and V, with the batch, the query, the key, the head, its member of a group, the feature and the column.
BY_TOKEN, BY_HEAD, TRANSPOSED = "bqhgd bkhd bkhe", "bhgqd bhkd bhke", "bhgdq bhdk bhek"


def attention(layout, mask, fill=-np.inf):
    labels = layout.split()

    def work(q, k, v, bias, lengths):
        products = jnp.einsum(f"{labels[0]},{labels[1]}->bhgqk", q, k, preferred_element_type="f4")
        weights = jax.nn.softmax(scores_of(products, mask, np.float32(fill), bias, lengths)).astype(q.dtype)
        return jnp.einsum(f"bhgqk,{labels[2]}->bqhge", weights, v, preferred_element_type="f4").astype(q.dtype)

    return work


def drawn(layout, dtype, **sizes):
    chance, sizes = np.random.default_rng(0), {"b": 1, "h": 2, "g": 1} | sizes
    q, k, v, bias = (chance.integers(-12, 13, list(map(sizes.get, axes))) / 8 for axes in (*layout.split(), "bqk"))
    lengths = chance.integers(1, sizes["k"], sizes["b"], np.int32)
    return [*(each.astype(dtype) for each in (q, k, v)), bias.astype("f4"), lengths]


def shapes_of(layout, dynamic):
    return [", ".join(each if each in dynamic else "_" for each in axes) for axes in (*layout.split(), "bqk", "b")]


@pytest.mark.parametrize(
    ("dtype", "layout", "mask", "dynamic", "sizes"),
    [
        (F16, BY_TOKEN, "none", "b", {"d": 64, "e": 64, "g": 2, "q": 140, "k": 400, "h": 1}),
        slow(F16, BY_TOKEN, "causal", "bqk", {"d": 128, "e": 128, "g": 2, "q": 200, "k": 520}),
        slow(BF16, BY_HEAD, "bias", "b", {"d": 128, "e": 128, "q": 384, "k": 512}),
        slow(BF16, BY_HEAD, "window", "bqk", {"d": 256, "e": 256, "q": 140, "k": 400}),
        slow(F16, BY_HEAD, "length", "b", {"d": 80, "e": 192, "q": 130, "k": 300}),
        slow(F16, TRANSPOSED, "none", "bqk", {"d": 96, "e": 40, "q": 136, "k": 520}),
    ],
    ids=str,
)
def test_heads_layouts_and_masks(dtype, layout, mask, dynamic, sizes, tmp_path):
    """One block takes all the tiles in turn. Where the keys are dynamic, a second call has an odd number of them."""
    runs = [drawn(layout, dtype, **sizes)]
    if "k" in dynamic:
        runs.append(drawn(layout, dtype, **sizes | {"q": 33, "k": 395}))
    tolerance = 2e-3 if dtype == F16 else 1.6e-2
    shapes = shapes_of(layout, dynamic)
    check(attention(layout, mask), runs, shapes, tmp_path, maps=2, tolerance=tolerance, device={"max_blocks": 1})


@pytest.mark.exhaustive
def test_a_second_attempt_takes_the_keys_that_the_first_skipped(tmp_path):
    """A masked key has the weight 0, and 0 times an infinity is NaN."""
    arrays = drawn(BY_HEAD, F16, d=64, e=64, q=400, k=400)
    arrays[2][0, 0, -1, 3] = np.inf
    check(attention(BY_HEAD, "causal"), [arrays], shapes_of(BY_HEAD, "b"), tmp_path, maps=2, tolerance=2e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("head", [128, 256])
def test_the_threads_copy_a_quantized_cache(head, tmp_path):
    def work(q, k, v, *others):
        return attention(BY_HEAD, "none")(q, k, v.astype(F16) * F16(0.125), *others)

    arrays = drawn(BY_HEAD, F16, d=head, e=head, q=260, k=400, h=2)
    arrays[2] = (arrays[2] * 8).astype(np.int8)
    check(work, [arrays], shapes_of(BY_HEAD, "b"), tmp_path, maps=1, tolerance=2e-3)
