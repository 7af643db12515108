"""Attention of seeded shapes, layouts, masks and types agrees with XLA, with no race reported."""

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.workers.compiler.schedules.shapes.seeded import seeds, size
from tests.workers.compiler.xla import by_xla, jax, text_of

jnp = jax.numpy
# The operands' type, the precision, and the error that rounding the weights may cause in a result of about 1. Their
# number has no factor in common with that of the GPUs.
HALF, BRAIN, SINGLE = (np.float16, None, 2e-3), (ml_dtypes.bfloat16, None, 1.6e-2), (np.float32, None, 1e-5)
TYPES = [HALF, BRAIN, SINGLE, HALF, (np.float32, "high", 2e-3), BRAIN, SINGLE]
HEADS = [32, 40, 64, 64, 80, 96, 128, 128, 192, 256, 20, 33]
# Q, K and V, with the batch, the query, the key, the head, its member of a group, the feature and the column.
LAYOUTS = ["bqhgd bkhd bkhe", "bqhgd bkhd bkhe", "bhgqd bhkd bhke", "bhgqd bhkd bhke", "bhgdq bhdk bhek"]
MASKS = ["none", "causal", "causal", "window", "length", "boolean", "additive", "bias", "cap"]


def scores_of(products, mask, fill, bias, lengths):
    queries, keys = products.shape[-2:]
    key = jax.lax.broadcasted_iota("i4", products.shape, 4)
    position = jax.lax.broadcasted_iota("i4", products.shape, 3) + jnp.int32(keys - queries)
    scores, bias = products * np.float32(0.125), bias[:, None, None]
    match mask:
        case "causal":
            return jnp.where(key <= position, scores, fill)
        case "window":
            return jnp.where((key > position) | (position - key >= 70), fill, scores)
        case "length":
            return jnp.where(key < lengths[:, None, None, None, None], scores, fill)
        case "boolean":
            return jnp.where(bias > -100, scores, fill)
        case "additive" | "bias":
            return scores + bias
        case "cap":
            return jnp.where(key <= position, jnp.tanh(scores / 2) * 2, fill)
    return scores


@pytest.mark.parametrize(("seed", "targets"), seeds(["gpu"]))
def test_attention_agrees_with_xla(seed, targets):
    chance = np.random.default_rng(seed)
    dtype, precision, tolerance = TYPES[seed % len(TYPES)]
    dynamic = [letter for letter in "bqkde" if chance.random() < (0.08 if letter in "de" else 0.4)]
    labels, mask = [*str(chance.choice(LAYOUTS)).split(), "bqk", "b"], str(chance.choice(MASKS))
    fill, is_decoding = np.float32(chance.choice([-np.inf, -1e9, -3e38])), chance.random() < 0.25

    def work(q, k, v, bias, lengths):
        settings = {"precision": precision, "preferred_element_type": "f4"}
        products = jnp.einsum(f"{labels[0]},{labels[1]}->bhgqk", q, k, **settings)
        weights = jax.nn.softmax(scores_of(products, mask, fill, bias, lengths)).astype(v.dtype)
        return jnp.einsum(f"bhgqk,{labels[2]}->bqhge", weights, v, **settings).astype(dtype)

    def drawn():
        queries, keys = (int(chance.integers(1, 4)), size(chance, 1500)) if is_decoding else (size(chance, 200),) * 2
        features = int(chance.choice(HEADS))
        return {
            **{letter: int(chance.integers(1, most + 1)) for letter, most in zip("bhg", (2, 2, 3), strict=True)},
            "q": queries,
            "k": max(keys + int(chance.choice([0, 0, 64, 37, -5])), 4),
            "d": features,
            "e": features if chance.random() < 0.7 else int(chance.choice(HEADS)),
        }

    def arrays(sizes):
        # Every type holds these eighths, so only the weights are rounded.
        q, k, v, bias = (chance.integers(-12, 13, [sizes[each] for each in axes]) / 8 for axes in labels[:4])
        if mask != "bias":
            is_seen = np.arange(sizes["k"]) <= np.arange(sizes["q"])[:, None] + chance.integers(sizes["k"])
            bias = np.where(is_seen, bias, fill)
        lengths = chance.integers(0, sizes["k"] + 1, sizes["b"], np.int32)
        return [*(each.astype(dtype) for each in (q, k, v)), bias.astype("f4"), lengths]

    first = drawn()
    runs = [arrays(first)]
    if dynamic:
        runs.append(arrays(first | {letter: each for letter, each in drawn().items() if letter in dynamic}))
    shapes = [", ".join(each if each in dynamic else "_" for each in axes) for axes in labels]
    source = text_of(work, *runs[0], shapes=shapes)
    # XLA's CPU backend lacks some layouts of a bf16 matmul, so it gets the same numbers as f32.
    expected = [by_xla(work, *(each.astype("f4") for each in run[:3]), *run[3:])[0] for run in runs]
    for target in targets:
        program = farm.compile(source, target, emulate=True)
        for given, want in zip(runs, expected, strict=True):
            np.testing.assert_allclose(program(*given).astype("f4"), want.astype("f4"), tolerance, tolerance)
