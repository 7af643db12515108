"""Transformer layers as JAX programs write them. Each function takes a list of layers' parameters first."""

import numpy as np

from tests.workers.compiler.xla import jax

jnp, lax = jax.numpy, jax.lax
WIDTH, HEADS, KV_HEADS, HIDDEN = 64, 4, 2, 96
HEAD = WIDTH // HEADS


def parameters(layers, dtype, **shapes):
    chance = np.random.default_rng(0)
    return [
        {name: (chance.normal(size=shape) / np.sqrt(shape[0])).astype(dtype) for name, shape in shapes.items()}
        for _ in range(layers)
    ]


def _with_biases(**matrices):
    norms = {f"norm{number}{part}": (WIDTH,) for number in (1, 2) for part in ("", "_bias")}
    return matrices | {f"{name}_bias": shape[-1:] for name, shape in matrices.items()} | norms


_MLP = {"out": (WIDTH, WIDTH), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
GPT2 = _with_biases(qkv=(WIDTH, 3 * WIDTH), **_MLP)
BERT = _with_biases(**dict.fromkeys("qkv", (WIDTH, WIDTH)), **_MLP)
LLAMA = _MLP | {"q": (WIDTH, WIDTH), "gate": (WIDTH, HIDDEN), "norm1": (WIDTH,), "norm2": (WIDTH,)}
LLAMA |= dict.fromkeys("kv", (WIDTH, KV_HEADS * HEAD))


def dense(layer, name, x):
    return x @ layer[name] + layer[f"{name}_bias"]


def layer_norm(layer, name, x):
    wide = x.astype(np.float32)
    normal = (wide - wide.mean(-1, keepdims=True)) * lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * layer[name] + layer[f"{name}_bias"]


def rms_norm(scale, x):
    wide = x.astype(np.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def heads(x):
    return x.reshape(*x.shape[:2], x.shape[2] // HEAD, HEAD)


def plain_attention(q, k, v, mask):
    q, k, v = (each.transpose(0, 2, 1, 3) for each in (q, k, v))
    scores = jnp.where(mask, q @ k.swapaxes(-1, -2) * HEAD**-0.5, jnp.finfo(q.dtype).min)
    return (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3)


def appended(cache, new, start):
    return [lax.dynamic_update_slice_in_dim(old, each, start, 1) for old, each in zip(cache, new, strict=True)]


def gpt2(layers, x, caches=None, start=0):
    updated = []
    for number, layer in enumerate(layers):
        q, k, v = map(heads, jnp.split(dense(layer, "qkv", layer_norm(layer, "norm1", x)), 3, -1))
        if caches:
            k, v = appended(caches[number], (k, v), start)
            updated.append([k, v])
        mask = jnp.arange(k.shape[1]) <= start + jnp.arange(q.shape[1])[:, None]
        x += dense(layer, "out", plain_attention(q, k, v, mask).reshape(x.shape))
        x += dense(layer, "down", jax.nn.gelu(dense(layer, "up", layer_norm(layer, "norm2", x))))
    return x, updated


def bert(layers, x, mask):
    for layer in layers:
        q, k, v = (heads(dense(layer, name, x)) for name in "qkv")
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None])
        x = layer_norm(layer, "norm1", x + dense(layer, "out", attended.reshape(x.shape)))
        hidden = jax.nn.gelu(dense(layer, "up", x), approximate=False)
        x = layer_norm(layer, "norm2", x + dense(layer, "down", hidden))
    return x


def vit(layers, x):
    for layer in layers:
        normal = layer_norm(layer, "norm1", x)
        q, k, v = (heads(dense(layer, name, normal)) for name in "qkv")
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q * HEAD**-0.5, k))
        x += dense(layer, "out", jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        x += dense(layer, "down", jax.nn.gelu(dense(layer, "up", layer_norm(layer, "norm2", x))))
    return x


def rotated(x, positions):
    angles = positions[:, None, None].astype(np.float32) * 1e4 ** -(jnp.arange(0, HEAD, 2, np.float32) / HEAD)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def llama(layers, x, caches=None, start=0):
    positions, updated = start + jnp.arange(x.shape[1]), []
    for number, layer in enumerate(layers):
        normal = rms_norm(layer["norm1"], x)
        q, k, v = (heads(normal @ layer[name]) for name in "qkv")
        q, k = rotated(q, positions), rotated(k, positions)
        if caches:
            k, v = appended(caches[number], (k, v), start)
            updated.append([k, v])
        mask = jnp.arange(k.shape[1]) <= positions[:, None]
        k, v = (jnp.repeat(each, HEADS // KV_HEADS, 2) for each in (k, v))
        x += plain_attention(q, k, v, mask).reshape(x.shape) @ layer["out"]
        normal = rms_norm(layer["norm2"], x)
        x += (jax.nn.silu(normal @ layer["gate"]) * (normal @ layer["up"])) @ layer["down"]
    return x, updated
