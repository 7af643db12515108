"""Exports for several platforms, of which each target takes its own branch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import farm
from tests.farm.frontends.jax_objects.functions import X, by_platform, exported, lowered, serialized
from tests.support import assert_same, numbered


@pytest.mark.parametrize("staged", [exported, serialized])
def test_each_target_runs_the_branch_of_its_platform(staged):
    source = staged(by_platform, X, platforms=("cuda", "rocm", "cpu"))
    for target, want in (("host", X + 1), ("sim", X + 2), ("sim64", X * 3)):
        assert_same(farm.compile(source, target)(X), want)


def test_an_export_called_by_another_keeps_its_own_order_of_platforms():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("b"), np.float32)
    inner = exported(by_platform, shape, platforms=("cuda", "cpu"))
    outer = serialized(lambda x: inner.call(x) * by_platform(x), shape, platforms=("cpu", "cuda"))
    assert_same(farm.compile(outer, "host")(X), (X + 1) ** 2)
    assert_same(farm.compile(outer, "sim")(X), (X + 2) ** 2)


def test_the_order_of_platforms_in_text_is_part_of_the_key():
    text = lowered(by_platform, X, platforms=("cpu", "cuda")).as_text()
    for order, want in (('"cpu", "cuda"', X + 1), ('"cuda", "cpu"', X + 2)):
        ordered = text.replace("attributes {", f"attributes {{farm.platforms = [{order}], ", 1)
        assert_same(farm.compile(ordered)(X), want)


def test_a_missing_platform_is_refused_only_if_the_program_depends_on_it():
    with pytest.raises(farm.CompileError, match="exported for cuda, tpu, not cpu"):
        farm.compile(serialized(by_platform, X, platforms=("cuda", "tpu")))
    assert_same(farm.compile(serialized(jax.jit(jnp.negative), X, platforms=("cuda", "tpu")))(X), -X)


def test_the_branch_of_another_platform_may_hold_what_would_be_refused():
    def factor(x):
        return lax.platform_dependent(x, cuda=lambda x: lax.linalg.tridiagonal(x)[0], default=jnp.negative)

    source = serialized(factor, x := numbered(2, 2), platforms=("cpu", "cuda"))
    assert_same(farm.compile(source)(x), -x)
    with pytest.raises(farm.CompileError, match="cusolver_sytrd_ffi"):
        farm.compile(source, "sm_80")
