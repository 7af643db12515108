"""The cases of a GPU's attention that seeded shapes do not reach: what is not finite, odd masks and small devices."""

import numpy as np
import pytest

import farm
from farm.frontends import stablehlo as hlo
from tests.workers.compiler.frontend.ops.test_attention import BF16, STATIC, kinds_of, with_huge_values
from tests.workers.compiler.xla import assert_agree, by_xla, check, jax, random, text_of

jnp, exhaustive = jax.numpy, pytest.mark.exhaustive
TARGETS = ["sim", pytest.param("sim64", marks=exhaustive)]


def attend(q, k, v, score):
    scores = score(jnp.einsum("qd,kd->qk", q, k, preferred_element_type="f4") * np.float32(0.25))
    return jnp.dot(jax.nn.softmax(scores).astype(v.dtype), v)


def operands(rows, keys, dtype=np.float16):
    return [random(rows, 16, dtype=dtype), random(keys, 16, dtype=dtype), random(keys, 24, dtype=dtype)]


def spoiled(arrays, operand, key, number):
    arrays = [each.copy() for each in arrays]
    arrays[operand][key, 3] = number
    return arrays


def in_window(scores, start):
    row, key = (jax.lax.broadcasted_iota("i4", scores.shape, axis) for axis in (0, 1))
    return (key - start <= row) & (key >= 128)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fill", [np.float32(-1e9), pytest.param(-np.inf, marks=exhaustive)])
def test_blocks_that_positions_hide_keep_their_infinities_and_nans(fill, target):
    def work(q, k, v, start):
        return attend(q, k, v, lambda scores: jnp.where(in_window(scores, start), scores, fill))

    arrays = [*operands(20, 400), np.int32(150)]
    cases = [spoiled(arrays, *each) for each in [(1, 5, np.nan), (2, 5, np.inf), (2, 399, np.nan), (1, 130, np.inf)]]
    # These hide all keys from some rows, then from all rows, and then make the program's integers wrap.
    cases += [[*arrays[:3], np.int32(start)] for start in (120, 0, -(2**31) + 200)]
    check(work, *arrays, targets=[target], others=cases)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_added", [True, pytest.param(False, marks=exhaustive)])
def test_blocks_that_a_tensor_hides_keep_their_infinities_and_nans(is_added, target):
    def work(q, k, v, bias):
        return attend(q, k, v, lambda scores: scores + bias if is_added else jnp.where(bias == 0, scores, -1e4))

    bias = np.full((40, 400), -1e4, np.float32)
    bias[:, 128:200] = 0
    arrays = [*operands(40, 400), bias]
    cases = [spoiled(arrays, *each) for each in [(1, 5, np.nan), (1, 390, np.inf), (2, 5, np.inf), (2, 390, np.nan)]]
    # A product may outweigh the mask, a score may count although its block's corners do not, and a row may see nothing.
    cases += [spoiled(spoiled(arrays, 0, 7, 256), 1, 300, 256), spoiled(arrays, 3, 9, 0), spoiled(arrays, 3, 9, np.nan)]
    cases.append([*arrays[:3], np.where(np.arange(40)[:, None] == 3, np.float32(-1e30), bias)])
    check(work, *arrays, targets=[target], shapes=["q, _", "_, _", "_, _", "q, _"], others=cases)


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_cache_is_split_among_blocks(target):
    def work(q, k, v, length):
        return attend(q, k, v, lambda scores: jnp.where(jnp.arange(len(k)) < length, scores, -3e38))

    arrays = [*operands(3, 1700), np.int32(1600)]
    assert kinds_of(text_of(work, *arrays), target) == ["Attention", "Map"]
    cases = [[*arrays[:3], np.int32(length)] for length in (0, 1, 512)]
    check(work, *arrays, targets=[target], others=[*cases, spoiled(arrays, 2, 1699, np.inf)])


@pytest.mark.parametrize(
    ("target", "dtype", "rows", "shapes"),
    [
        ("sim", BF16, 3, None),
        *(
            pytest.param(*each, marks=exhaustive)
            for each in [
                ("sim", np.float32, 3, ["_, _", "k, _", "k, _", "k"]),
                ("sim64", BF16, 40, ["_, _", "k, _", "k, _", "k"]),
                ("sm_80", BF16, 3, ["_, _", "k, _", "k, _", "k"]),
            ]
        ),
    ],
)
def test_huge_values_overflow_no_total_whether_or_not_a_mask_hides_them(target, dtype, rows, shapes):
    def work(q, k, v, bias):
        return attend(q, k, v, lambda scores: scores + bias)

    first, *others = with_huge_values(*operands(rows, 1100, dtype))
    check(work, *first, targets=[target], shapes=shapes, others=others, emulate=target == "sm_80")


@exhaustive
@pytest.mark.parametrize(("rows", "keys"), [(6, 300), (6, 1300), (70, 300)])
def test_nan_probabilities_may_be_replaced_by_zeros(rows, keys):
    def safe(q, k, v, bias):
        probabilities = jax.nn.softmax(q @ k.T + bias)
        return jnp.where(jnp.isnan(probabilities), 0, probabilities) @ v

    bias = np.zeros((rows, keys), np.float32)
    bias[0], bias[1, 7], bias[2, 200] = -np.inf, np.nan, np.inf
    check(safe, *operands(rows, keys, np.float32), bias, targets=["sim", "sim64"])


@exhaustive
@pytest.mark.parametrize("rows", [5, 70])
def test_no_keys_give_zeros(rows):
    with hlo.Module() as module:
        keys = hlo.symbol("keys")
        sizes = zip("qkv", (rows, keys, keys), strict=True)
        q, k, v = module.arguments([hlo.Argument(n, "float32", [s, 8]) for n, s in sizes], {keys: hlo.Range(0, 64)})
        source = module.text([hlo.attention(q, k, v, 0.5)])
    assert not farm.compile(source, "sim")(random(rows, 8), random(0, 8), random(0, 8)).any()


@exhaustive
@pytest.mark.parametrize("name", [name for name in STATIC if name != "f16"])
def test_what_a_cpu_fuses(name):
    function, arguments = STATIC[name]
    check(function, *arguments, targets=["sim", "sim64"])


@exhaustive
def test_prologues_with_branches_and_a_window_from_jax():
    def work(q, k, v):
        k, v = (jnp.pad(each, ((0, 0), (3, 5), (0, 0), (0, 0))) for each in (k, v))
        rotated = jnp.concatenate([-q[..., 16:], q[..., :16]], -1)
        return jax.nn.dot_product_attention(q + rotated, k, v, local_window_size=(30, 0))

    check(work, random(1, 264, 2, 32), random(1, 256, 1, 32), random(1, 256, 1, 32), targets=["sim", "sim64"])


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=exhaustive)])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sim", {"device": {"shared_memory_per_block": 16384, "max_threads_per_block": 64, "max_blocks": 2}}),
        *(
            pytest.param(*each, marks=exhaustive)
            for each in [
                ("sim64", {"device": {"shared_memory_per_block": 16384, "max_threads_per_block": 64}}),
                ("sim", {"device": {"warp_size": 64}, "index_64bit": True}),
                ("sim64", {"device": {"warp_size": 32}, "enable_ftz": True}),
                ("sim", {"device": {"shared_memory_per_block": 0}}),
                ("sim", {"device": {"max_threads_per_block": 7}}),
                ("sm_50", {"emulate": True}),
                ("gfx906", {"emulate": True}),
                ("gfx1030", {"emulate": True}),
            ]
        ),
    ],
    ids=str,
)
def test_any_device(target, options, dtype):
    def work(q, k, v):
        return attend(q, k, v, lambda scores: jnp.where(jnp.tri(*scores.shape, 100, bool), scores, -np.inf))

    arrays = random(40, 256, dtype=dtype) / 4, random(200, 256, dtype=dtype), random(200, 192, dtype=dtype)
    assert_agree(farm.compile(text_of(work, *arrays), target, **options)(*arrays), by_xla(work, *arrays))
