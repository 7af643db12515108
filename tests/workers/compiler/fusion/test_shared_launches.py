"""Sibling kernels share a launch on a GPU. The simulator reports a race if two that must not have been joined."""

import numpy as np
import pytest

import farm
from tests.support.launches import launches_in
from tests.workers.compiler.xla import assert_agree, by_xla, check, jax, random, text_of

jnp, lax = jax.numpy, jax.lax
X, WIDE, NARROW = random(70, 32), random(32, 72), random(32, 24)


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def launches(function, *arrays, **settings):
    return len(check(function, *arrays, targets=["sim"], **settings).launches)


def projections(x, q, k, v):
    return x @ q, x @ k, x @ v


def gated(x, gate, up):
    return jax.nn.silu(x @ gate) * (x @ up)


def test_matmuls_of_one_operand_share_a_launch_at_any_size():
    others = [(rows, WIDE, NARROW, -NARROW) for rows in (X[:1], random(131, 32))]
    assert launches(projections, X, WIDE, NARROW, -NARROW, shapes=["m, _", None, None, None], others=others) == 1


def test_a_member_may_be_empty_and_k_may_be_0_or_1():
    source = """
    func.func @main(%x: tensor<?x?xf32>, %a: tensor<?x?xf32>, %b: tensor<?x?xf32>)
        -> (tensor<?x?xf32>, tensor<?x?xf32>) {
      %0 = stablehlo.dot %x, %a : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
      %1 = stablehlo.dot %x, %b : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
      return %0, %1 : tensor<?x?xf32>, tensor<?x?xf32>
    }"""
    program = farm.compile(source, "sim")
    for m, k, *columns in [(0, 8, 8, 8), (5, 8, 0, 9), (5, 8, 9, 0), (5, 0, 8, 9), (5, 1, 8, 9)]:
        x, weights = random(m, k), [random(k, n) for n in columns]
        assert_agree(program(x, *weights), [x @ each for each in weights])
    assert len(program.launches) == 1


@pytest.mark.parametrize(("blocks", "expected"), [(2, 3), large(4, 1)])
def test_a_device_with_few_blocks_still_computes_every_member(blocks, expected):
    arrays = [each.astype(np.float16) for each in (X, WIDE, NARROW, -NARROW)]
    assert launches(projections, *arrays, device={"max_blocks": blocks}) == expected


@pytest.mark.parametrize(("rows", "dtype"), [(1, "f4"), (70, "f2"), large(1, "f2"), large(70, "f4")])
def test_a_gate_and_its_product_are_a_chain(rows, dtype):
    assert launches(gated, *(each.astype(dtype) for each in (X[:rows], WIDE, WIDE[::-1]))) == 1


@pytest.mark.large
def test_a_chain_is_right_if_its_members_prefer_different_vectors():
    def mixed(x, gate, up):
        wide = jnp.dot(x, gate.T, preferred_element_type=np.float32)
        return (wide * (x @ up.T)).astype(x.dtype), wide

    weights = random(72, 128, dtype=np.float16)
    assert launches(mixed, random(1, 128, dtype=np.float16), weights, -weights) <= 2


@pytest.mark.parametrize(
    "moved",
    [large(lambda y: y[::-1]), lambda y: y + y[::-1], large(lambda y: y.T)],
    ids=["reversed", "both ways", "transposed"],
)
def test_a_matmul_that_reads_other_results_of_its_sibling_waits_for_it(moved):
    def function(x, first, second):
        return moved(y := x @ first) * (x @ second), y

    assert launches(function, X, random(32, 70), -random(32, 70)) > 1


def test_a_matmul_waits_for_the_sibling_that_makes_its_operand():
    assert launches(lambda x, w: x @ (x @ w), random(40, 40), -random(40, 40)) == 2


def test_a_kernel_between_two_siblings_runs_after_both():
    def function(x, q, k):
        first = x @ q
        return first.sum(0), first, x @ k

    assert launches(function, X, WIDE, NARROW) == 2


@pytest.mark.parametrize("in_place", [large(False), True])
def test_a_donated_cache_is_read_before_a_sibling_overwrites_it(in_place):
    def step(cache, x, w):
        new = x @ w
        old = (cache[:70] * new).reshape(35, 48)
        return lax.dynamic_update_slice(cache, new, (3, 0)), old

    arrays = random(80, 24), X, NARROW
    program = farm.compile(jax.jit(step, donate_argnums=0).lower(*arrays).as_text(), "sim")
    cache = arrays[0].copy()
    assert_agree(program(cache, *arrays[1:], **({"out": (cache, None)} if in_place else {})), by_xla(step, *arrays))


@pytest.mark.large
def test_siblings_share_a_launch_in_a_loop_of_dynamic_size():
    def scanned(x, gates, ups):
        return lax.scan(lambda x, pair: (jnp.tanh(gated(x, *pair)), None), x, (gates, ups))[0]

    weights = random(3, 32, 32) / 4
    assert launches(scanned, X, weights, -weights[::-1], shapes=["m, _", None, None]) <= 2 * 3


@pytest.mark.large
def test_splitting_a_projection_into_heads_takes_no_launch():
    def function(x, w, bias):
        q, k = (part.reshape(70, 3, 12) for part in jnp.split(x @ w + bias, 2, -1))
        return (q * k).sum(-1)

    assert launches(function, X, WIDE, random(72)) == 2


@pytest.mark.parametrize("rows", [1, large(5)])
def test_the_parts_of_a_split_sum_are_added_by_the_norm_which_stores_the_residual(rows):
    def function(x, first, second):
        x += (jnp.tile(x, (1, 12)) @ first).reshape(rows, 2, 64).reshape(x.shape)
        return (x + jnp.tanh(x - x.mean(-1, keepdims=True)) @ second).max(0)

    assert launches(function, random(rows, 128), random(1536, 128) / 40, random(128, 128)) <= 5


@pytest.mark.large
def test_one_row_times_a_wide_matrix_is_not_split():
    source = jax.jit(gated).lower(*(jax.ShapeDtypeStruct(each, "f2") for each in [(1, 2048), *[(2048, 8192)] * 2]))
    assert launches_in(source.as_text()) == 1


@pytest.mark.large
def test_the_merge_of_split_keys_takes_the_ops_behind_it():
    def function(q, k, v):
        return jnp.tanh(jax.nn.dot_product_attention(q, k, v)).reshape(1, 32)

    assert launches(function, random(1, 1, 2, 16), random(1, 1100, 2, 16), -random(1, 1100, 2, 16)) == 2


@pytest.mark.large
def test_each_member_prints_its_outputs(capfd):
    source = text_of(projections, X, WIDE, NARROW, NARROW)
    farm.compile(source, "sim", embed_memref_prints=True)(X, WIDE, NARROW, NARROW)
    printed = "".join(capfd.readouterr())
    assert all(f"kernel_0 output {number}" in printed for number in range(3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("function", [gated, lambda x, w, v: projections(x, w[:, :24], w, v)], ids=["chain", "apart"])
def test_a_shared_launch_is_right_under_emulation(function, target):
    arrays = [each.astype(np.float16) for each in (X, WIDE, WIDE[::-1])]
    check(function, *arrays, targets=[target], shapes=["m, _", None, None], emulate=True)


STEPS = (
    *[lambda x, y, z: x @ y / 6] * 3,
    lambda x, y, z: jnp.tanh(x @ y) * (x @ z) / 6,
    lambda x, y, z: (x @ y + (x @ z)[::-1]) / 8,
    lambda x, y, z: x + y @ z / 6,
    lambda x, y, z: x.T * jnp.cos(y[0]),
    lambda x, y, z: x - x.mean(-1, keepdims=True),
    lambda x, y, z: jnp.tanh(x[0] @ y) * (x[0] @ z) / 6 + y,
    *[lambda x, y, z: lax.dynamic_update_slice(y, x[2:20] * z[:18], (5, 0))] * 3,
)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(24))
def test_random_siblings_with_updates_and_donation_agree_with_xla(seed):
    def steps(*values):
        chance, values = np.random.default_rng(seed), list(values)
        for _ in range(7):
            # The first operand is often one of the latest values, so that kernels have sources in common.
            operands = values[-1 - chance.integers(2)], *(values[at] for at in chance.integers(len(values), size=2))
            values.append(STEPS[chance.integers(len(STEPS))](*operands))
        return tuple(values[at] for at in chance.permutation(range(-5, 0))[:3])

    def looped(*values):
        return lax.fori_loop(0, 2, lambda _, carried: steps(*map(jnp.tanh, carried[:1]), *carried[1:]), values)

    function, arrays = looped if seed % 3 == 0 else steps, list(random(3, 34, 34))
    program = farm.compile(
        jax.jit(function, donate_argnums=(0, 1, 2), keep_unused=True).lower(*arrays).as_text(), "sim"
    )
    expected, given = by_xla(function, *arrays), [each.copy() for each in arrays]
    for out in ({}, {"out": tuple(given)}):
        for have, want in zip(program(*given, **out), expected, strict=True):
            # A chain of matmuls amplifies rounding errors.
            np.testing.assert_allclose(have, want, atol=2e-3 * np.abs(want).max())
