"""Shardings, which are dropped if they span one device and refused if they span more."""

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh

import farm
from tests.farm.frontends.jax_objects.functions import VECTOR, X, lowered, serialized, sharded
from tests.support import assert_same, function


@pytest.fixture(params=[True, False], ids=["shardy", "gspmd"])
def partitioner(request):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param)
    yield
    jax.config.update("jax_use_shardy_partitioner", before)


@pytest.mark.parametrize("staged", [lowered, serialized])
def test_shardings_over_one_device_are_dropped_and_more_are_refused(staged, partitioner):
    assert_same(farm.compile(staged(sharded(Mesh(jax.devices()[:1], ("d",))), X))(X), X * 2)
    with pytest.raises(farm.CompileError, match=r"(?s)2 devices|between devices.*one device"):
        farm.compile(staged(sharded(AbstractMesh((2,), ("d",), (AxisType.Auto,))), X, platforms=("cpu",)))


def test_a_committed_array_changes_no_key():
    committed = jax.device_put(X, jax.devices()[0])
    assert "sdy.sharding" in (text := jax.jit(lambda x: x + x).lower(committed).as_text())
    assert farm.compile(text).key == farm.compile(lowered(lambda x: x + x, X)).key


def manual(size):
    sharding, part = f'<mesh<["d"={size}]>, [{{"d"}}]>', f"tensor<{4 // size}xf32>"
    return function(
        [VECTOR],
        [VECTOR],
        f'%y0 = sdy.manual_computation(%x0) in_shardings=[{sharding}] out_shardings=[{sharding}] manual_axes={{"d"}}',
        f"(%part: {part}) {{ %sum = stablehlo.add %part, %part : {part} sdy.return %sum : {part} }}",
        f": ({VECTOR}) -> {VECTOR}",
    )


def test_a_manual_computation_is_unwrapped_on_one_device():
    assert_same(farm.compile(manual(1))(X), X * 2)


IDENTITY = function([VECTOR], [VECTOR], f"%y0 = stablehlo.abs %x0 : {VECTOR}")


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (manual(2), "2:9: error .parse.: this mesh spans 2 devices"),
        (IDENTITY.replace(">)", '> {mhlo.sharding = "{devices=[2,2]<=[4]}"})', 1), "this sharding spans 4 devices"),
        (f"module attributes {{mhlo.num_replicas = 8 : i32}} {{ {IDENTITY} }}", "spans 8 devices"),
        (f"module attributes {{farm.platforms = 3}} {{ {IDENTITY} }}", "`farm.platforms` is malformed"),
        (f'module attributes {{farm.platforms = ["cpu", "cuda"]}} {{ {IDENTITY} }}', "takes no platform index"),
        (f"module attributes {{farm.kept_arguments = [true, true]}} {{ {IDENTITY} }}", "kept arguments has 2"),
    ],
)
def test_a_module_that_does_not_fit_one_device_or_its_record_is_refused(source, says):
    with pytest.raises(farm.CompileError, match=says):
        farm.compile(source)
