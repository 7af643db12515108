"""Ops whose results depend on an order: of a reduction's inputs, a scatter's windows or a sort's comparisons."""

import numpy as np
import pytest

import farm
from tests.support import assert_same, function
from tests.workers.compiler.xla import check, jax, random, text_of

jnp, lax = jax.numpy, jax.lax


def compose(f, g):
    """Composes the maps x -> a * x + b, which is associative, and tells any two orders apart."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def first_nonzero(a, b):
    return jnp.where(a != 0, a, b)


@pytest.mark.parametrize(
    ("shape", "shapes", "targets"), [((3, 70_001), None, ("host", "sim")), ((3, 17_000), ["a, b"], ("sim64",))]
)
def test_a_reducer_that_does_not_commute_takes_its_inputs_in_order(shape, shapes, targets):
    def composed(x):
        pairs, start = (2 * x + 1, x), (np.uint32(3), np.uint32(5))
        down = lax.reduce((pairs[0].T + 2, x.T), start, compose, (0,))
        return lax.reduce(pairs, start, compose, (1,))[1], down[1], lax.reduce(pairs, start, compose, (1, 0))[1]

    others = [(random(2, length, dtype=np.uint32),) for length in (9, 300)] if shapes else []
    check(composed, random(*shape, dtype=np.uint32), shapes=shapes, targets=targets, others=others)


def test_a_window_keeps_its_order_and_counts_its_initial_value_once():
    def windows(x, short):
        length = x.shape[1]
        return (
            lax.reduce_window(x, np.int32(0), first_nonzero, (1, 290), (1, 5), [(0, 0), (7, 7)]),
            lax.reduce_window(x, np.int32(0), first_nonzero, (1, length), (1, 1), [(0, 0), (0, length - 1)]),
            lax.reduce_window(x, np.int32(100), lambda a, b: a + b, (2, 16), (1, 9), [(1, 0), (20, 2)]),
            lax.reduce_window(short, np.int32(7), lambda a, b: a * 10 + b, (3,), (1,), [(2, 2)], (2,)),
            lax.reduce(short, np.int32(1), lambda a, b: a - b, (0,)),
        )

    x = random(2, 300, dtype=np.int32, below=1000)
    check(windows, np.where(x % 7 == 0, x, 0), random(20, dtype=np.int32))


def with_nans():
    x = random(70, 1000).round()
    x[np.random.default_rng(0).random(x.shape) < 0.03] = np.nan
    x[0], x[:, 0] = -np.inf, np.inf
    return x


def test_argmax_gives_the_first_nan_and_is_still_shared_among_lanes():
    check(lambda x: (x.argmax(1), x.argmin(0), x.argmax()), with_nans())
    program = check(lambda x: x.argmin(1), with_nans(), targets=["sim"])
    assert len(program.launches) == 1


def test_the_reducer_of_argmax_keeps_its_order_with_other_indices_or_a_value_that_is_used():
    def best(a, b):
        wins = (a[0] > b[0]) | (a[0] != a[0])
        return lax.select(wins, a[0], b[0]), lax.select(wins | ((a[0] == b[0]) & (a[1] < b[1])), a[1], b[1])

    def extremes(x, zeros):
        start, places = (np.float32(-np.inf), np.int32(0)), lax.broadcasted_iota(np.int32, x.shape, 1)
        largest = lax.reduce((zeros, places), start, best, (1,))[0]
        return lax.reduce((x, 1000 - places), start, best, (1,))[1], jnp.signbit(largest)

    check(extremes, with_nans(), np.copysign(np.float32(0), random(70, 1000)))


@pytest.mark.parametrize(("count", "dtype", "shapes"), [(9, np.int8, None), (60, np.uint64, ["a, _, _", "a, n, _"])])
def test_a_scatter_skips_whole_windows_and_applies_the_rest_in_order(count, dtype, shapes):
    def scatters(x, starts):
        updates = lax.broadcasted_iota(np.int32, (x.shape[0], 1, 1, starts.shape[1]), 3) + 1
        updates = jnp.tile(updates, (1, 2, 3, 1))
        numbers = lax.ScatterDimensionNumbers((1, 2), (), (1, 2), (0,), (0,))
        return lax.scatter_add(x, starts, updates, numbers), lax.scatter(x, starts, updates, numbers)

    starts = (random(2, count, 2, dtype=np.int64, below=6) - 1).astype(dtype)
    check(scatters, random(2, 4, 6, dtype=np.int32), starts, shapes=shapes)


def sort_by(number, *lines):
    f, i, pair = "tensor<f32>", "tensor<i32>", "(tensor<?x?xf32>, tensor<?x?xi32>)"
    return (
        f'%y{2 * number}, %y{2 * number + 1} = "stablehlo.sort"(%x0, %x1) ({{',
        f"^bb0(%a: {f}, %b: {f}, %i: {i}, %j: {i}):",
        *lines,
        f"stablehlo.return %is : tensor<i1> }}) {{dimension = 1 : i64}} : {pair} -> {pair}",
    )


def test_a_sort_gives_a_permutation_whatever_its_comparison(target):
    def compared(direction):
        return [f"%is = stablehlo.compare {direction}, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>"]

    erratic = [
        "%mixed = stablehlo.xor %i, %j : tensor<i32>",
        "%bits = stablehlo.popcnt %mixed : tensor<i32>",
        "%low = stablehlo.and %bits, %i : tensor<i32>",
        "%is = stablehlo.convert %low : (tensor<i32>) -> tensor<i1>",
    ]
    comparisons = [compared("LT"), compared("GE"), erratic]
    types = ["tensor<?x?xf32>", "tensor<?x?xi32>"]
    lines = [line for number, each in enumerate(comparisons) for line in sort_by(number, *each)]
    program = farm.compile(function(types, types * len(comparisons), *lines), target)
    for length in (0, 1, 2, 15, 17, 33, 100, 1000):
        x, places = with_nans()[1:4, :length].copy(), np.tile(np.arange(length, dtype=np.int32), (3, 1))
        x[0] = np.nan_to_num(x[0])
        results = program(x, places)
        for values, sources in zip(results[::2], results[1::2], strict=True):
            assert_same(np.sort(sources), places)
            assert_same(values, np.take_along_axis(x, sources, 1))
        assert results[1][0].tolist() == np.argsort(x[0], kind="stable").tolist()
        assert results[2][0].tolist() == np.sort(x[0])[::-1].tolist()


def test_a_scatters_indices_may_be_too_narrow_for_its_dimension(target):
    """XLA drops these updates, since the bound overflows the indices' type. StableHLO says that they are made."""
    numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
    arrays = np.zeros(140, "f4"), np.array([[0], [127], [-1]], "i1"), np.ones(3, "f4")
    source = text_of(lambda *operands: jax.lax.scatter_add(*operands, numbers, mode="drop"), *arrays)
    assert np.flatnonzero(farm.compile(source, target)(*arrays)).tolist() == [0, 127]
