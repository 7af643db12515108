"""GPT-2 in f16: a prefill, and a decoding step that updates its KV cache in place. Both give the next token's logits.

The weights are arguments, so that the check can make them from a few stored values. `peers.py` has the same order.
"""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.gpu_check.formulas import attend, causal, layer_norm, up_to
from benchmarks.gpu_check.projects import Argument, Program
from tests.workers.compiler.xla import jax

jnp = jax.numpy
SMALL = {"layers": 12, "heads": 12, "vocabulary": 50257, "positions": 1024}
_HEAD_SIZE, _LAYER_WEIGHTS, _DTYPE = 64, 12, "float16"
# Every layer rounds to f16 several times.
_TOLERANCE = 3e-2


def _weights(layers: int, heads: int, vocabulary: int, positions: int) -> list[Argument]:
    width = heads * _HEAD_SIZE

    def weight(*shape: int) -> Argument:
        return Argument(shape, _DTYPE, (-0.04, 0.04))

    def dense(inputs: int, outputs: int) -> list[Argument]:
        return [weight(outputs * width, inputs * width), weight(outputs * width)]

    norm = [Argument((width,), _DTYPE, (0.5, 1.5)), weight(width)]
    layer = [*norm, *dense(1, 3), *dense(1, 1), *norm, *dense(1, 4), *dense(4, 1)]
    return [weight(vocabulary, width), weight(positions, width), *norm, *layer * layers]


def _logits(tokens: Any, positions: Any, weights: Sequence[Any], attention: Callable[..., Any]) -> Any:
    """`attention` takes a layer's number, and its queries, keys and values."""
    embeddings, position_embeddings, last_scale, last_shift, *rest = weights
    x = embeddings[tokens] + position_embeddings[positions]
    for layer in range(len(rest) // _LAYER_WEIGHTS):
        pairs = zip(*[iter(rest[layer * _LAYER_WEIGHTS :][:_LAYER_WEIGHTS])] * 2, strict=True)
        first_norm, into_heads, out_of_heads, second_norm, up, down = pairs
        heads = _dense(layer_norm(x, *first_norm), *into_heads).reshape(*tokens.shape, 3, -1, _HEAD_SIZE)
        attended = attention(layer, *(each.swapaxes(1, 2) for each in jnp.unstack(heads, axis=2)))
        x += _dense(attended.swapaxes(1, 2).reshape(x.shape), *out_of_heads)
        x += _dense(jax.nn.gelu(_dense(layer_norm(x, *second_norm), *up)), *down)
    return layer_norm(x[:, -1], last_scale, last_shift) @ embeddings.T


def _dense(x: Any, weights: Any, bias: Any) -> Any:
    return x @ weights.T + bias


def prefill(**sizes: int) -> Program:
    def function(tokens: Any, *weights: Any) -> Any:
        return _logits(tokens, slice(tokens.shape[1]), weights, lambda _, *operands: attend(*operands, causal))

    def arguments(batch: int, **model: int) -> list[Argument]:
        return [Argument((batch, model["positions"]), "int32", (0, model["vocabulary"] - 1)), *_weights(**model)]

    return Program(function, arguments, sizes, _TOLERANCE)


def decoding(**sizes: int) -> Program:
    def function(tokens: Any, position: Any, *rest: Any) -> Any:
        # Each layer has its keys and its values, which are the only arguments with four dimensions.
        caches = [each for each in rest if each.ndim == 4]

        def attention(layer: int, query: Any, *new: Any) -> Any:
            for at, each in enumerate(new, 2 * layer):
                caches[at] = jax.lax.dynamic_update_slice_in_dim(caches[at], each, position[0], 2)
            return attend(query, *caches[2 * layer : 2 * layer + 2], lambda scores: up_to(scores, position))

        return _logits(tokens, position, rest[len(caches) :], attention), *caches

    def arguments(batch: int, **model: int) -> list[Argument]:
        tokens, last = Argument((batch, 1), "int32", (0, model["vocabulary"] - 1)), model["positions"] - 1
        cache = Argument((batch, model["heads"], model["positions"], _HEAD_SIZE), _DTYPE, is_donated=True)
        return [tokens, Argument((1,), "int32", (last, last)), *[cache] * (2 * model["layers"]), *_weights(**model)]

    return Program(function, arguments, sizes, _TOLERANCE)
