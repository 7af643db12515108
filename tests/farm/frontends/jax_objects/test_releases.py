"""What differs between releases of JAX and jaxlib. `make test-jax` runs this folder with several."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh

import farm
from farm.frontends.jax_objects import portable, read_jax_object
from tests.farm.frontends.jax_objects.functions import (
    VECTOR,
    X,
    by_platform,
    exported,
    lowered,
    serialized,
    sharded,
)
from tests.support import FARM, assert_same, function, numbered
from tests.support.server import Server
from workers.compiler.frontend.parse.stage import parse, parse_program


def closes_over_arrays():
    """Return a function whose arrays newer releases of JAX hoist out of the module, and arguments for it."""
    table, keys = numbered(2**18 + 1), jax.random.split(jax.random.key(0), 256)
    narrow, wide = jnp.asarray(table[:4096] % 7, jnp.bfloat16), np.arange(300.0)
    inner = jax.jit(lambda index: jnp.asarray(wide)[index])

    def look_up(unused, index):
        return jnp.asarray(table)[index], narrow[index], jax.random.key_data(keys[index]), inner(index)

    return look_up, (np.int32(0), np.int32(5))


def test_the_arrays_that_a_function_closes_over_are_saved_with_it(tmp_path):
    function, arguments = closes_over_arrays()
    farm.compile(lowered(function, *arguments)).save(tmp_path)
    jax.tree.map(assert_same, farm.load(tmp_path)(*arguments), jax.tree.map(np.asarray, function(*arguments)))


def written_differently_by_each_release(x):
    fma = getattr(lax, "fma", lambda a, b, c: a * b + c)
    functions = (jnp.exp2, jnp.log2, lax.lgamma, lax.digamma, lax.erf, jnp.sinh, jnp.arcsinh, lambda x: fma(x, x, x))
    on_others = jnp.exp2(x * 1j), jnp.log2(x * 1j)
    return *(each(x) for each in functions), *on_others, *lax.top_k(x, 2), jax.random.normal(jax.random.key(0), (4,))


def assert_agrees_with_xla(program, function, *arguments):
    for got, want in zip(program(*arguments), jax.jit(function)(*arguments), strict=True):
        np.testing.assert_allclose(np.complex64(got), np.complex64(want), rtol=2e-5, atol=2e-6)


def test_the_ops_that_each_release_writes_differently_agree_with_xla(target):
    function = written_differently_by_each_release
    assert_agrees_with_xla(farm.compile(lowered(function, X), target), function, X)


def test_an_op_that_this_jaxlib_may_lack_is_taken_as_a_custom_call():
    def calling(name, operands):
        types = ", ".join([VECTOR] * operands.count("%"))
        return function(
            [VECTOR] * 2, [VECTOR], f"%y0 = stablehlo.custom_call @{name}({operands}) : ({types}) -> {VECTOR}"
        )

    # Rounding the product first would give zero.
    near_one = np.full(4, 1 + 2**-12, np.float32)
    fused = farm.compile(calling("stablehlo.fma", "%x0, %x0, %x1"))(near_one, -(near_one * near_one))
    assert_same(fused, np.full(4, 2**-24, np.float32))
    assert_same(farm.compile(calling("stablehlo.exp2", "%x0"))(X * 10, X), 2 ** (X * 10))
    assert_same(farm.compile(calling("stablehlo.log2", "%x0"))(2 ** (X * 10), X), X * 10)
    np.testing.assert_allclose(farm.compile(calling("cpu_lgamma_ffi", "%x0"))(X, X), np.log([1, 1, 2, 6]), atol=1e-5)
    with pytest.raises(farm.CompileError, match=r"'stablehlo\.fma' is not supported"):
        farm.compile(calling("stablehlo.fma", "%x0"))


def test_an_export_gets_the_compilers_own_code_for_what_it_holds_as_a_composite():
    def largest(x):
        return lax.top_k(lax.erf(x), 2)

    program = farm.compile(serialized(largest, X))
    assert_agrees_with_xla(program, largest, X)
    module = str(parse(bytes(serialized(largest, X))))
    assert "chlo.top_k(" in module and "chlo.erf %" in module and "stablehlo.composite" not in module


def test_a_server_is_sent_a_portable_artifact_of_the_oldest_version(monkeypatch):
    function, arguments = closes_over_arrays()
    with monkeypatch.context() as patch:
        # Nothing is sent: the setting only decides the form.
        patch.setenv("FARM_SERVER", "http://127.0.0.1:1")
        source, _ = read_jax_object(lowered(function, *arguments), None)
        # No release has an op that is too new in all of them, so the oldest version is set back to before this one's
        # attribute.
        patch.setattr(portable, "OLDEST_STABLEHLO", "1.5.0")
        too_new = lowered(lambda x: lax.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32), X)
        with pytest.raises(farm.CompileError, match=r"StableHLO 1\.5\.0: its op 'dot_general' is newer"):
            read_jax_object(too_new, None)
    assert b"StableHLO_v1.17.0" in source.code[:30] and len(source.code) < 20_000
    assert len(parse_program(source.contents).weights.listed) == 3


@pytest.mark.large
def test_a_client_works_against_a_server_with_another_jaxlib(tmp_path, monkeypatch):
    """`make test-jax` names the `farm` command of another environment in OTHER_FARM."""
    closure, arguments = closes_over_arrays()
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("b"), np.float32)
    split = sharded(Mesh(jax.devices()[:1], ("d",)))
    with contextlib.closing(Server(tmp_path, command=os.environ.get("OTHER_FARM", FARM))) as server:
        monkeypatch.setenv("FARM_SERVER", server.url)
        for staged in (lowered, exported):
            assert_agrees_with_xla(farm.compile(staged(closure, *arguments)), closure, *arguments)
            function = written_differently_by_each_release
            assert_agrees_with_xla(farm.compile(staged(function, X)), function, X)
            assert_same(farm.compile(staged(split, X))(X), X * 2)
        symbolic = exported(
            lambda p, x: {"y": by_platform(x) * p["w"].sum()}, {"w": X}, rows, platforms=("cuda", "cpu")
        )
        assert_same(farm.compile(symbolic, weights={"w": X})(X[:3])["y"], (X[:3] + 1) * 10)
