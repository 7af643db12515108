"""Attention: which programs become one kernel, and that on a CPU it gives what the plain ops give."""

import functools

import ml_dtypes
import numpy as np
import pytest

import farm
from farm.frontends import stablehlo as hlo
from tests.workers.compiler.xla import assert_agree, by_xla, jax, random, text_of
from workers.compiler.chains import PARSE, front_chain
from workers.compiler.runner import Runner
from workers.spec.messages import CompileRequest
from workers.spec.options import Options

jnp, BF16 = jax.numpy, ml_dtypes.bfloat16


def loops_of(source, target="x86-64-v4"):
    runner = Runner(source.encode(), lambda *_: None)
    chain = front_chain(runner.run([[PARSE]])[0]["parse"].value, CompileRequest.of(target, Options()))
    return runner.run([chain])[0]["loops"].value


def kinds_of(source, target="x86-64-v4"):
    return [type(kernel).__name__ for kernel in loops_of(source, target).kernels]


def check(function, *argument_lists, shapes=None, target="host", **options):
    """Checks that the function is one attention kernel, and agrees with XLA for each list of arguments."""
    source = text_of(function, *argument_lists[0], shapes=shapes)
    assert kinds_of(source) == ["Attention"]
    program = farm.compile(source, target, **options)
    for arguments in argument_lists:
        assert_agree(program(*arguments), by_xla(function, *arguments))
    return program


def operands(rows, keys, features=16, columns=None, heads=2, groups=None, batch=1, dtype=np.float32):
    """Q, K and V, each as [batch, position, head, feature]."""
    shapes = [(rows, heads, features), (keys, groups or heads, features), (keys, groups or heads, columns or features)]
    chance = np.random.default_rng([rows, keys, features])
    return [chance.normal(size=(batch, *shape)).astype(dtype) for shape in shapes]


def attend(q, k, v, score=lambda scores: scores):
    scores = score(jnp.einsum("bqhd,bkhd->bhqk", q, k) * 0.25)
    result = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    return result.reshape(*result.shape[:2], -1)


def causal(q, k, v, fill=-1e9):
    return attend(q, k, v, lambda scores: jnp.where(jnp.tril(jnp.ones(scores.shape[2:], bool)), scores, fill))


def masked(q, k, v, mask):
    return attend(q, k, v, lambda scores: jnp.where(mask, scores, -jnp.inf))


def biased(q, k, v, bias):
    return attend(q, k, v, lambda scores: scores + bias)


def capped(q, k, v):
    return attend(q, k, v, lambda scores: jnp.tanh(scores / 3) * 3)


def repeated(q, k, v):
    return causal(q, *(jnp.repeat(each, q.shape[2] // k.shape[2], axis=2) for each in (k, v)))


def grouped(q, k, v, bias):
    """Merges the heads for the softmax, and joins those of the result in two steps."""
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]), k)
    probabilities = jax.nn.softmax(scores.reshape(bias.shape) + bias).reshape(scores.shape)
    result = jnp.einsum("bhgqk,bkhd->bhgqd", probabilities, v) + 1
    return result.reshape(len(q), q.shape[2], q.shape[1], -1).swapaxes(1, 2).reshape(*q.shape[:2], -1)


def split(q, k, v, bias):
    scores = q @ k.mT
    return jax.nn.softmax(scores.reshape(len(bias), -1, *scores.shape[1:]) + bias).reshape(scores.shape) @ v


def keys_last(q, k, v):
    """Takes all three as [head, feature, position], and has the keys on the left of the first matmul."""
    return jnp.einsum("hdk,hkq->hqd", v, jax.nn.softmax(jnp.einsum("hdk,hdq->hkq", k, q), axis=1))


STATIC = {
    "one block": (causal, operands(70, 70, 40, 24, batch=2)),
    "many blocks": (causal, operands(300, 300, 64)),
    "one row": (attend, operands(1, 333, 80)),
    "large heads": (attend, operands(9, 20, 600, 530, heads=1)),
    "soft cap": (capped, operands(3, 37, 5, 7)),
    "repeated heads": (repeated, operands(33, 33, heads=6, groups=2)),
    "grouped heads": (
        functools.partial(jax.nn.dot_product_attention, is_causal=True),
        operands(9, 9, heads=4, groups=2),
    ),
    "joined groups": (grouped, [*operands(5, 9, heads=6, groups=2), random(1, 6, 5, 9)]),
    "split batch": (split, [random(6, 5, 8), random(6, 9, 8), random(6, 9, 4), random(2, 1, 5, 9)]),
    "bf16": (jax.nn.dot_product_attention, operands(21, 301, 33, dtype=BF16)),
    "f16": (causal, operands(21, 30, dtype=np.float16)),
    "keys last": (keys_last, [random(2, 24, 19), random(2, 24, 270), random(2, 20, 270)]),
}


@pytest.mark.parametrize("name", STATIC)
def test_attention_is_one_kernel_that_agrees_with_xla(name):
    function, arguments = STATIC[name]
    check(functools.partial(function, fill=-1e4) if name == "f16" else function, arguments)


def test_every_size_may_be_dynamic():
    sizes = [(1, 1, 1, 1), (1, 131, 64, 64), (5, 129, 17, 70), (270, 260, 8, 3), (3, 9, 300, 270), (7, 9, 259, 5)]
    arguments = [operands(*each) for each in sizes]
    check(causal, *arguments, shapes=["b, q, h, d", "b, k, h, d", "b, k, h, e"], target="x86-64")


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize(
    ("function", "as_mask"),
    [(masked, lambda seen: seen), (biased, lambda seen: np.where(seen, 0, -np.inf).astype("f"))],
)
def test_hidden_blocks_keep_their_infinities_and_nans(function, as_mask, rows):
    seen = np.ones((rows, 400), bool)
    seen[:, :128] = seen[:, 256:] = False
    without_a_row = seen & (np.arange(rows) > 0)[:, None]
    cases = [[*operands(rows, 400), as_mask(each)] for each in (seen, without_a_row)]
    for operand, key, number in [(1, 5, np.nan), (1, 390, np.inf), (2, 5, np.inf), (2, 390, np.nan), (1, 130, np.inf)]:
        cases.append([*operands(rows, 400), as_mask(seen)])
        cases[-1][operand][0, key, 0, 3] = number
    check(function, *cases)


def test_a_finite_mask_hides_only_what_it_outweighs():
    q, k, v = operands(8, 400)
    bias = np.where(np.arange(400) < 128, 0, -10000).astype(np.float32)
    outweighing = k.copy()
    outweighing[0, 300] = q[0, 0] * 10000
    check(biased, [q, k, v, bias], [q, outweighing, v, bias], [q, k, v, np.full_like(bias, -1e30)])


def with_huge_values(q, k, v):
    """Q, K, V and a bias, with values near the largest: hidden at the end, hidden at the start, and not hidden."""
    keys = np.arange(len(k))
    hidden = [keys >= 300, keys < len(k) - 100]
    cases = [(np.where(each[:, None], v.dtype.type(3e38), v), np.where(each, -1e9, 0)) for each in hidden]
    cases.append((np.full_like(v, -3e38), np.zeros(len(k))))
    return [[q, k, values, bias.astype(np.float32)] for values, bias in cases]


def test_huge_values_overflow_no_total_whether_or_not_a_mask_hides_them():
    cases = with_huge_values(random(6, 8), random(400, 8), random(400, 9))
    check(lambda q, k, v, bias: jax.nn.softmax(q @ k.T + bias) @ v, *cases, shapes=["_, _", "k, _", "k, _", "k"])


def test_nan_probabilities_may_be_replaced_by_zeros():
    def safe(q, k, v, bias):
        probabilities = jax.nn.softmax(q @ k.T + bias)
        return jnp.where(jnp.isnan(probabilities), 0, probabilities) @ v

    bias = np.zeros((6, 300), np.float32)
    bias[0], bias[1, 7], bias[2, 200] = -np.inf, np.nan, np.inf
    check(safe, [random(6, 8), random(300, 8), random(300, 9), bias])


def test_no_keys_give_zeros():
    with hlo.Module() as module:
        keys = hlo.symbol("keys")
        arguments = [
            hlo.Argument(name, "float32", [size, 8]) for name, size in zip("qkv", (5, keys, keys), strict=True)
        ]
        q, k, v = module.arguments(arguments, {keys: hlo.Range(0, 64)})
        source = module.text([hlo.attention(q, k, v, 0.5)])
    assert kinds_of(source) == ["Attention"]
    assert not farm.compile(source)(random(5, 8), random(0, 8), random(0, 8)).any()


@pytest.mark.large
@pytest.mark.parametrize("layout", ["bqhd,bkhd,bkhe", "bhqd,bhdk,bhek", "hbdq,kbd,kbe"])
@pytest.mark.parametrize(
    ("dtype", "target", "options"),
    [("f4", "host", {}), (BF16, "host", {}), ("f2", "x86-64-v3", {}), ("f4", "x86-64", {"approximate_math": False})],
)
def test_seeded_shapes(layout, dtype, target, options):
    labels, chance = [*layout.split(","), "bqk"], np.random.default_rng(0)

    def function(q, k, v, bias):
        scores = jnp.einsum(f"{labels[0]},{labels[1]}->bhqk", q, k, preferred_element_type="f4") / 8 + bias[:, None]
        return jnp.einsum(f"bhqk,{labels[2]}->bqhe", jax.nn.softmax(scores).astype(v.dtype), v)

    def arguments():
        sizes = dict(zip("bhqkde", (int(most ** chance.random()) for most in (4, 5, 300, 600, 300, 300)), strict=True))
        *arrays, bias = (chance.normal(size=[sizes[label] for label in each]).astype(dtype) for each in labels)
        is_seen = np.arange(sizes["k"]) <= np.arange(sizes["q"])[:, None] + chance.integers(sizes["k"])
        return [*arrays, np.where(is_seen, bias.astype("f4"), np.float32(-1e9))]

    shapes = [", ".join(each) for each in labels]
    check(function, *(arguments() for _ in range(17)), shapes=shapes, target=target, **options)


def test_the_heads_of_a_group_are_rows():
    loops = loops_of(text_of(repeated, *operands(1, 40, heads=6, groups=2)))
    (kernel,) = loops.kernels
    assert [kernel.extents[loop] for loop in kernel.parts.form.row_loops] == [3]


@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda q, k, v: (jax.nn.softmax(q @ k.T) @ v).sum()),
        lambda q, k, v: ((probabilities := jax.nn.softmax(q @ k.T)) @ v, probabilities),
        lambda q, k, v: jax.nn.softmax(q @ k.T, axis=0) @ v,
        lambda q, k, v: (powers := jnp.exp((scores := q @ k.T) - scores.max(1, keepdims=True))) / powers.sum(1) @ v,
        lambda q, k, v: (powers := jnp.exp((s := q @ k.T) * 2 - s.max(1, keepdims=True))) / powers.sum(1)[:, None] @ v,
    ],
)
def test_what_only_resembles_attention_is_left_alone(function):
    assert "Attention" not in kinds_of(text_of(function, *[random(16, 16)] * 3))


def test_a_gpu_keeps_separate_kernels_only_for_large_heads():
    assert kinds_of(text_of(attend, *operands(16, 16, 256)), "sm_80") == ["Attention"]
    assert "Attention" not in kinds_of(text_of(attend, *operands(16, 16, 264)), "sm_80")
