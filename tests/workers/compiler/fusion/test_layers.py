"""Counts the launches of a transformer's layer on a GPU, and compares whole layers with XLA."""

import functools

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support.launches import launches_in
from tests.workers.compiler.fusion import transformers_in_jax as models
from tests.workers.compiler.xla import by_xla, jax, random

BF16 = ml_dtypes.bfloat16
# Each case has the model, its type, the batch and the length, the heads of its cache, and the launches of a layer.
CASES = {
    "gpt2": ("gpt2", np.float32, "2, 24", 0, 7),
    "gpt2 dynamic": ("gpt2", np.float16, "b, s", 0, 7),
    "gpt2 decoding": ("gpt2", BF16, "1, 1", models.HEADS, 8),
    "bert": ("bert", BF16, "2, 24", 0, 7),
    "bert dynamic": ("bert", np.float32, "b, s", 0, 7),
    "vit": ("vit", np.float16, "b, 17", 0, 7),
    "llama": ("llama", BF16, "2, 24", 0, 8),
    "llama dynamic": ("llama", np.float32, "b, s", 0, 8),
    "llama prefill": ("llama", np.float16, "2, 24", models.KV_HEADS, 8),
    "llama decoding": ("llama", np.float32, "1, 1", models.KV_HEADS, 8),
    "llama decoding a batch": ("llama", BF16, "b, 1", models.KV_HEADS, 8),
}
PARAMETERS = {"gpt2": models.GPT2, "bert": models.BERT, "vit": models.BERT, "llama": models.LLAMA}


def arguments(case, layers, make):
    """`make` takes a shape and a type. A dynamic batch is 3, and a dynamic length 11, unless it is symbolic."""
    model, dtype, shape, cache_heads, _ = CASES[case]
    batch, length = make(shape)
    array = (
        jax.ShapeDtypeStruct if make is jax.export.symbolic_shape else lambda shape, dtype: random(*shape, dtype=dtype)
    )
    given = [models.parameters(layers, dtype, **PARAMETERS[model]), array((batch, length, models.WIDTH), dtype)]
    if model == "bert":
        given.append(array((batch, length), np.bool_))
    if cache_heads:
        shape = (batch, 40, cache_heads, models.HEAD)
        given += [[[array(shape, dtype), array(shape, dtype)] for _ in range(layers)], np.int32(5)]
    return given


@functools.cache
def source(case, layers):
    function = jax.jit(getattr(models, CASES[case][0]), donate_argnums=(2,) if CASES[case][3] else ())
    exported = jax.export.export(function, platforms=["tpu"])(*arguments(case, layers, jax.export.symbolic_shape))
    return exported.mlir_module()


def by_default(*names):
    return [pytest.param(case, marks=() if case in names else pytest.mark.large) for case in CASES]


@pytest.mark.parametrize("case", by_default("gpt2 dynamic", "llama decoding"))
def test_a_layer_takes_at_most_8_launches(case):
    # RoPE's two tables are made once for the model.
    tables = 2 if case.startswith("llama") else 0
    assert launches_in(source(case, 2)) == 2 * CASES[case][-1] + tables


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_layers_agree_with_xla(case):
    def sizes(shape):
        return [int({"b": 3, "s": 11}.get(size, size)) for size in shape.split(", ")]

    given = arguments(case, 2, sizes)
    expected = by_xla(getattr(models, CASES[case][0]), *given)
    for target in ("sim", "host"):
        got = farm.compile(source(case, 2), target)(*(np.array(each) for each in jax.tree.leaves(given)))
        for have, want in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
            # A narrow type's roundings add up over the layers.
            tolerance = 5 * max(float(ml_dtypes.finfo(want.dtype).eps), 2e-6) * float(np.abs(want).max())
            np.testing.assert_allclose(have.astype(np.float32), want.astype(np.float32), atol=tolerance)
