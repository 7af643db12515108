"""Each op that is not elementwise, against XLA. Several share a program, since compiling is what takes the time."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.workers.compiler.xla import check, jax, random, text_of

jnp, lax = jax.numpy, jax.lax
SIMULATORS = ("sim", "sim64")


def moves(x, at):
    return (
        x[1:, ::2],
        x[::-1, 1:-1][:, ::-1].T,
        lax.pad(x, np.float32(7), [(2, -1, 1), (-1, 3, 0)]),
        jnp.concatenate([x, -x, x[:1] * 2]),
        lax.dynamic_slice(x, (at[0], at[1]), (2, 2), allow_negative_indices=False),
        lax.dynamic_update_slice(x, x[:2, :2] * 9, (at[1], at[0]), allow_negative_indices=False),
        jnp.take(x, at, axis=1, mode="clip"),
        jnp.take_along_axis(x, jnp.broadcast_to(at, (x.shape[0], 2)), 1, mode="fill"),
        x.reshape(-1)[1:],
    )


@pytest.mark.parametrize("shapes", [None, ["a + 2, b + 2", "_"]])
def test_slices_pads_joins_and_gathers_with_any_index(shapes):
    starts = [np.int32(pair) for pair in ([-5, 1], [2**31 - 1, -(2**31)], [4, 100])]
    others = [(random(5, 6) if not shapes else random(3, 9), at) for at in starts]
    check(moves, random(5, 6), np.int32([1, 2]), shapes=shapes, others=others)


def test_an_unsigned_index_is_large_and_not_negative():
    def pick(x, small, large):
        return [lax.dynamic_slice(x, (each,), (2,)) for each in (small, large)]

    x = random(300)
    found = farm.compile(text_of(pick, x, np.uint8(0), np.uint64(0)), "sim")(x, np.uint8(200), np.uint64(2**63 + 5))
    assert [each.tolist() for each in found] == [x[200:202].tolist(), x[-2:].tolist()]


def test_hundreds_of_parts_are_joined():
    def parts(x):
        return [x[at : at + 2] * np.float32(at) for at in range(150)]

    x = random(160, 2)
    assert_same(farm.compile(text_of(lambda x: lax.concatenate(parts(x), 0), x), "sim")(x), np.concatenate(parts(x)))


def test_bits_are_cast_between_widths():
    def cast(x):
        return lax.bitcast_convert_type(x, np.uint8), lax.bitcast_convert_type(x, np.int64)

    check(cast, random(5, 2))


def reductions(x, n):
    return (
        x.sum(),
        x.max(0),
        (x * 2).min((0, 2), keepdims=True),
        x.argmax(2),
        n.argmin(1),
        (n > 7).any(1),
        n.prod(2),
        lax.reduce(n, np.int16(5), lambda a, b: a ^ b, (1, 2)) * 0 + n.sum((1, 2), dtype=np.int16),
    )


@pytest.mark.parametrize(
    ("shapes", "targets"),
    [
        (None, ["host", "sim64"]),
        (["a, b, c"] * 2, ["host", "sim"]),
        pytest.param(None, ["sim"], marks=pytest.mark.exhaustive),
        pytest.param(["a, b, c"] * 2, ["sim64"], marks=pytest.mark.exhaustive),
    ],
)
def test_reductions(shapes, targets):
    def arrays(*shape):
        return random(*shape), random(*shape, dtype=np.int16)

    others = [arrays(1, 1, 1), arrays(2, 300, 3), arrays(1, 2, 40_000)] if shapes else []
    check(reductions, *arrays(3, 37, 1100), shapes=shapes, others=others, targets=targets)


@pytest.mark.parametrize(
    "options",
    [
        {"tile_sizes": 96},
        {"device": {"shared_memory_per_block": 0}},
        {"device": {"max_threads_per_block": 8, "max_blocks": 3}},
    ],
)
def test_a_thread_group_works_in_any_block(options):
    def sums(x, z):
        return x.sum(1), z.sum(1)

    check(sums, random(5, 3000, dtype=np.float64), random(9, 70, dtype=np.complex64), targets=SIMULATORS, **options)


def test_an_initial_value_counts_once_and_is_all_that_an_empty_reduction_has():
    def totals(x, none):
        return [lax.reduce(each, np.int32(100), lambda a, b: b + a + 0, (1,)) for each in (x, none)]

    x, none = random(2, 70_000, dtype=np.int32), random(3, 0, dtype=np.int32)
    for target in ("host", "sim"):
        found = farm.compile(text_of(totals, x, none), target)(x, none)
        assert [each.tolist() for each in found] == [(x.sum(1) + 100).tolist(), [100] * 3]


def test_a_long_sum_keeps_its_digits():
    x = np.full(3_000_000, 0.1, np.float32)
    assert farm.compile(text_of(jnp.sum, x))(x) == pytest.approx(300_000, rel=1e-5)


def windows(x):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2, 3), (1, 2), [(1, 0), (1, 1)])

    dilated = lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), [(0, 2), (-1, 1)], (2, 1), (1, 3))
    return (
        pooled(x),
        dilated,
        jax.grad(lambda x: (pooled(x) ** 2).sum())(x),
        x.cumsum(1),
        lax.cummax(x, 1, reverse=True),
    )


def test_windows_and_running_totals():
    check(windows, random(5, 9))
    check(lambda x: windows(x)[3:], random(2, 700))
    check(lambda x: windows(x)[3:], random(2, 700), shapes=["a, b + 4"], others=[(random(3, 5),)])


def contractions(a, b):
    return (
        jnp.einsum("bik,bkj->jbi", a, b),
        jnp.einsum("bik,bki", abs(a), abs(b[:, :, :3])),
        lax.dot_general(
            a[0].astype(ml_dtypes.bfloat16),
            b[0].astype(ml_dtypes.bfloat16),
            (((1,), (0,)), ((), ())),
            preferred_element_type=np.float32,
        ),
        lax.complex(a[0], a[0] + 1) @ lax.complex(b[0], -b[0]),
        (a[0] > 0) @ (b[0] > 2),
    )


@pytest.mark.parametrize("shapes", [None, ["b, _, k", "b, k, _"]])
def test_dots(shapes):
    check(
        contractions,
        random(2, 3, 1500),
        random(2, 1500, 5),
        shapes=shapes,
        others=[(random(1, 3, 1), random(1, 1, 5))] * bool(shapes),
    )


def convolutions(x, w):
    def strided(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), [(1, 2), (0, -1)], (1, 2), (2, 1), ("NHWC", "HWIO", "NCHW"), 2)

    return strided(x, w), jax.grad(lambda x, w: (strided(x, w) ** 2).sum(), (0, 1))(x, w)


def test_convolutions_and_their_gradients():
    check(convolutions, random(2, 7, 6, 4), random(3, 2, 2, 6))
    check(
        lambda x, w: lax.conv(x, w, (2,), "SAME"),
        random(2, 3, 9),
        random(4, 3, 3),
        shapes=["b, _, n", None],
        others=[(random(1, 3, 2), random(4, 3, 3))],
    )


def scatters(x, at, values):
    rows = x.at[at]
    windowed = lax.ScatterDimensionNumbers((1, 2), (), (1,))
    return (
        rows.add(values),
        rows.min(values, mode="clip"),
        x.astype(np.int8).at[at, at % 3].mul(at.astype(np.int8)),
        lax.scatter_add(x, (at % 2)[:, None], jnp.broadcast_to(values[:, None, :2], (at.shape[0], 3, 2)), windowed),
        jax.vmap(lambda row: row.at[at].max(values[:, 0]))(x.T),
    )


@pytest.mark.parametrize(("count", "shapes"), [(5, None), (300, None), (300, ["r + 3, _", "n", "n, _"])])
def test_scatters_with_repeated_and_stray_indices(count, shapes):
    check(scatters, random(7, 3) * 5, random(count, dtype=np.int32, below=20) - 9, random(count, 3), shapes=shapes)


def test_the_last_of_repeated_updates_stays_on_every_target():
    at = random(500, dtype=np.int32, below=4)
    check(lambda x, at: x.at[at].set(jnp.arange(500.0, dtype=np.float32)), random(4), at, targets=("host", *SIMULATORS))


@pytest.mark.parametrize("shapes", [None, ["a, b + 3"] * 2])
def test_sorts_are_stable_and_put_nan_last(shapes):
    def sorts(x, n):
        return (
            jnp.sort(x, 1),
            jnp.argsort(n, 0),
            lax.sort((n, x), 1, num_keys=2),
            lax.top_k(n, 3),
            lax.top_k(abs(x), 2)[1],
        )

    x = random(5, 77)
    x[1, ::9], x[2, :3] = np.nan, [np.inf, -np.inf, 0]
    check(
        sorts,
        x,
        random(5, 77, dtype=np.uint8),
        shapes=shapes,
        others=[(random(1, 4), random(1, 4, dtype=np.uint8))] * bool(shapes),
    )


def test_fourier_transforms():
    def transforms(x, z):
        return (
            jnp.fft.fft(z),
            jnp.fft.ifftn(z, axes=(1, 2)),
            jnp.fft.rfft2(x),
            jnp.fft.irfft(z, 67),
            jnp.fft.irfft2(z, (3, 66)),
        )

    check(
        transforms,
        random(2, 5, 64, dtype=np.float64),
        random(2, 3, 34, dtype=np.complex64),
        shapes=["b, ...", "b, ..."],
    )


def test_triangular_solves_in_every_form():
    def solves(a, b):
        forms = itertools.product(
            (False, True),
            (False, True),
            ({}, {"transpose_a": True}, {"transpose_a": True, "conjugate_a": True, "unit_diagonal": True}),
        )
        return [lax.linalg.triangular_solve(a, b, left_side=left, lower=lower, **how) for left, lower, how in forms]

    a = random(2, 4, 4, dtype=np.complex64) + np.eye(4, dtype=np.float32) * 4
    check(solves, a, random(2, 4, 4, dtype=np.complex64)[::-1].copy(), targets=["host"])
    check(lambda a, b: solves(a, b)[9], a.real.copy(), random(2, 4, 4), shapes=["b, n, n"] * 2, targets=["sim"])


def test_cholesky():
    a = random(2, 5, 5, dtype=np.complex64)
    check(jnp.linalg.cholesky, a @ a.conj().mT + np.eye(5, dtype=np.float32))


@pytest.mark.parametrize(
    "algorithm", ["RNG_DEFAULT", "RNG_THREE_FRY", pytest.param("RNG_PHILOX", marks=pytest.mark.large)]
)
def test_random_bits_are_xlas(algorithm):
    """The default is Philox."""

    def bits(key):
        forms = [((), np.uint32), ((3, 5), np.uint32), ((3, 4, 2), np.uint16), ((7,), np.uint64), ((5,), np.uint8)]
        return [lax.rng_bit_generator(key, *form, algorithm=getattr(lax.RandomAlgorithm, algorithm)) for form in forms]

    def as_many(key, like):
        return lax.rng_bit_generator(key, like.shape, algorithm=getattr(lax.RandomAlgorithm, algorithm))

    check(bits, key := np.uint32([1, 2, 2**32 - 2, 2**32 - 1]))
    check(as_many, key, random(3, 5), shapes=[None, "a, b"], others=[(key, random(3, 2))], targets=["sim"])


def flows(x, n):
    def step(carry, row):
        total, count = carry
        total = lax.cond(row.sum() > 0, lambda: total + row, lambda: total)
        return (
            lax.fori_loop(0, count % 3, lambda at, so_far: so_far * 0.5 + at.astype(np.float32), total),
            count + 1,
        ), total.max()

    halved = lax.while_loop(lambda both: abs(both[0]).max() > 0.1, lambda both: (both[1] / 2, both[0] / 2), (x, x + 1))
    return lax.scan(step, (x[0], n), x), halved, lax.switch(n, [lambda: x, lambda: x * 2, lambda: x - x.mean()])


@pytest.mark.parametrize("shapes", [None, ["a, b", ""]])
def test_control_flow(shapes):
    others = [(random(4, 3) / 100 - 0.5, np.int32(n)) for n in (-1, 0, 2, 9)]
    check(flows, random(4, 3), np.int32(1), shapes=shapes, others=others)


def test_a_transformer_block_builds_for_both_vendors_without_spills():
    def block(x, w):
        normal = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        weights = jax.nn.softmax((normal @ w) @ normal.T)
        return jnp.sort(x + jax.nn.gelu(weights @ normal)).at[x.argmax(1)].add(x)

    arrays = random(40, 600) / 9, random(600, 600) / 99
    check(block, *arrays, targets=["host"])
    for target in ("sm_80", "gfx942"):
        functions = farm.compile(text_of(block, *arrays), target).metadata["device_functions"]
        assert {each["spill_bytes"] for each in functions} == {0}
        assert any(each["shared_memory"] for each in functions)
