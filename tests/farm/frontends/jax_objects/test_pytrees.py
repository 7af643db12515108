"""A program takes and gives what its JAX function does: pytrees, keys, symbolic sizes and unused arguments."""

import dataclasses
from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import farm
from tests.farm.frontends.jax_objects.functions import X, exported, lowered, serialized, skips_one
from tests.support import assert_same, numbered


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    name: str = dataclasses.field(default="layer", metadata={"static": True})


State = export.register_namedtuple_serialization(namedtuple("State", "value table"), serialized_name="tests.State")


@pytest.mark.parametrize("staged", [lowered, exported])
def test_a_program_takes_and_gives_the_pytrees_of_its_function(staged, target):
    def model(layer, unused, x, *, scale):
        return {"y": (x * layer.weight + layer.bias) * scale, "rest": [None, Layer(x, -x)]}

    arguments = (Layer(X + 1, jnp.asarray(X)), {"a": X}, X)
    program = farm.compile(staged(model, *arguments, scale=2.0), target)
    got, want = program(*arguments, scale=3.0), model(*arguments, scale=3.0)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    jax.tree.map(lambda got, want: assert_same(got, np.asarray(want)), got, want)
    with pytest.raises(farm.ArgumentError, match=r"model takes .*'scale'"):
        program(*arguments, 3.0)


@pytest.mark.parametrize("staged", [lowered, exported])
def test_keys_and_wide_arrays_are_taken_as_jax_takes_them(staged):
    key, wide = jax.random.key(7), X.astype(np.float64)
    same_key, doubled = farm.compile(staged(lambda key, x: (key, x * 2), key, wide))(key, wide)
    assert same_key.dtype == key.dtype and same_key == key
    assert_same(doubled, X * 2)


def test_an_export_with_symbolic_sizes_takes_any_that_fit():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("2*b"), np.float32)
    program = farm.compile(exported(lambda x: x * x, shape))
    assert_same(program(numbered(6)), numbered(6) ** 2)
    with pytest.raises(farm.ArgumentError, match="polymorphic"):
        program(numbered(5))


@pytest.mark.parametrize("staged", [lowered, exported, serialized])
def test_a_saved_program_keeps_its_pytrees(staged, tmp_path):
    def step(state, unused, x, *, scale):
        return {"y": x * scale, "rest": [None, (x,), State(state.value + x, OrderedDict(b=x, a=state.table["a"]))]}

    state = State(X + 1, OrderedDict(b=X, a=-X))
    farm.compile(staged(step, state, [X], X, scale=2.0)).save(tmp_path)
    loaded = farm.load(tmp_path)
    got = loaded(state, [X], X, scale=3.0)
    assert list(got) == ["rest", "y"] and got["rest"][0] is None and list(got["rest"][2].table) == ["b", "a"]
    assert_same(got["y"], X * 3)
    assert_same(got["rest"][1][0], X)
    assert_same(got["rest"][2].value, X * 2 + 1)
    assert_same(got["rest"][2].table["a"], -X)
    assert_same(loaded(*jax.tree.leaves(((state, [X], X), {"scale": 3.0})))[-1], X * 3)
    with pytest.raises(farm.ArgumentError, match=r"^args\[0\]\.table\['a'\] has shape"):
        loaded(State(X, {"a": X[:1], "b": X}), [X], X, scale=3.0)


def test_a_saved_program_takes_the_users_classes_and_gives_records(tmp_path):
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, held):
            self.held = held

        def tree_flatten(self):
            return [self.held], None

        tree_unflatten = classmethod(lambda cls, _, children: cls(*children))

    arguments = Layer(X, X + 1), Box({1: X * 2})
    program = farm.compile(lowered(lambda layer, box: Layer(layer.bias, box.held[1], "out"), *arguments))
    program.save(tmp_path)
    got = (loaded := farm.load(tmp_path))(*arguments)
    assert got.name == "out"
    assert_same(got.weight, X + 1)
    assert_same(got["bias"], X * 2)
    for each in (program, loaded):
        with pytest.raises(farm.ArgumentError, match=r"^args\[0\]\.name is 'other', but .* compiled for 'layer'"):
            each(Layer(X, X, "other"), arguments[1])
    assert program.using(out=Layer(None, out := np.empty_like(X), "out"))(*arguments).bias is out


def test_the_unused_arguments_of_a_lowered_are_found_or_it_is_refused():
    assert_same(farm.compile(lowered(skips_one, X, X, X))(X * 9, X * 5, X), X * 8)
    assert_same(farm.compile(lowered(lambda *a, k: a[1] - k, X, X, X, k=X))(X, X * 5, X * 9, k=X), X * 4)
    # XLA cannot compile these here, and their names and types must do.
    for unused in ({"a": X}, np.int32(1)):
        assert_same(farm.compile(lowered(skips_one, X, unused, X, platforms=("tpu",)))(X * 9, unused, X), X * 8)
    unknown = jax.ffi.ffi_call("unknown_to_xla", jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(farm.UsageError, match="keep_unused=True"):
        farm.compile(lowered(lambda unused, x: unknown(x), X, X))
