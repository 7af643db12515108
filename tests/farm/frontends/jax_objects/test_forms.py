"""The forms in which a JAX function can be given, their keys, and what is refused."""

import dataclasses
import io
import random
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import farm
from tests.farm.frontends.jax_objects.functions import X, by_platform, exported, lowered, serialized, skips_one
from tests.support import ROOT, assert_same, build_counts, farm_command, function, numbered


def test_what_cannot_be_a_kernel_is_refused_with_what_to_give():
    with pytest.raises(farm.UsageError, match=r"\.lower\("):
        farm.compile(jax.jit(skips_one))
    with pytest.raises(farm.UsageError, match=r"jax\.export\.export"):
        farm.compile(lowered(jnp.negative, jax.ShapeDtypeStruct(export.symbolic_shape("b"), np.float32)))
    with pytest.raises(farm.UsageError, match="which platforms"):
        farm.compile(lowered(by_platform, X, platforms=("cuda", "cpu")))
    with pytest.raises(farm.UsageError, match="return the new value"):
        farm.compile(jax.jit(lambda ref: ref.set(ref[...] + 1)).lower(jax.new_ref(jnp.ones(4))))


def test_every_form_of_one_export_has_one_key():
    function = exported(lambda x: x * x, X)
    forms = [function, function.serialize(), function.mlir_module_serialized, function.mlir_module()]
    programs = [farm.compile(form) for form in forms]
    assert len({program.key for program in programs}) == 1
    assert_same(programs[2](X), X * X)


def test_a_file_takes_its_unused_arguments_and_its_key_says_which(tmp_path):
    middle = farm.compile(serialized(skips_one, X, X, X))
    first = farm.compile(serialized(lambda unused, a, b: a - b, X, X, X))
    assert middle.key != first.key
    assert_same(first(X * 9, X * 5, X), X * 4)
    middle.save(tmp_path)
    loaded = farm.load(tmp_path)
    assert_same(loaded(X * 9, "anything", X), X * 8)
    assert_same(loaded(X * 9, X), X * 8)
    with pytest.raises(farm.ArgumentError, match="takes 2 arguments, or 3 with its unused ones, and was given 1"):
        loaded(X)


def test_a_build_of_files_needs_no_jax_and_binds_each_target(tmp_path, home):
    same = exported(skips_one, X, X, X, platforms=("cuda", "rocm"))
    (tmp_path / "same.jaxexport").write_bytes(same.serialize())
    (tmp_path / "differs.jaxexport").write_bytes(serialized(by_platform, X, platforms=("cuda", "rocm")))
    (tmp_path / "portable.mlirbc").write_bytes(same.mlir_module_serialized)
    manifest = 'targets = ["sim", "sim64", "sm_80", "gfx942"]\n[[kernel]]\nsource = "[sdp]*"\n'
    (tmp_path / "farm.toml").write_text(manifest)
    (tmp_path / "jax.py").write_text("raise ImportError")
    without_jax = {"cwd": tmp_path, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert build_counts("build", "-j", 1, "-o", "out", **without_jax) == (0, 12, 0)
    assert_same(farm.load(tmp_path / "out/differs", "sim")(X), X + 2)
    assert_same(farm.load(tmp_path / "out/differs", "sim64")(X), X * 3)
    assert_same(farm.load(tmp_path / "out/portable", "sim")(1, X * 3, X), X * 2)
    assert [path.name for path in (tmp_path / "out/same").glob("host*")] == ["host.so"]
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", X * 3)
    done = farm_command("run", "out/same", "-t", "sim", "y.npy", "y.npy", "x.npy", **without_jax)
    assert "[2. 4. 6. 8.]" in done.stdout


def test_damaged_files_get_a_diagnostic():
    function = exported(skips_one, X, X, X)
    whole, portable = bytes(function.serialize()), function.mlir_module_serialized
    lowered(skips_one, X, X, X).compiler_ir().operation.write_bytecode(bytecode := io.BytesIO())
    cuts = [1, 100, *random.Random(0).sample(range(4, len(whole) - 200), 8)]
    cases = [
        *((whole[: max(cut, 4)], r"jax\.export file it is damaged") for cut in cuts),
        (b"junk" + whole, r"jax\.export file it is damaged"),
        (whole.replace(b"ML\xefR", b"ZZZZ"), "holds no module"),
        (whole.replace(struct.pack("<IHH", 2, 0, 2), struct.pack("<IHH", 2, 0, 7)), "keeps arguments"),
        (whole.replace(struct.pack("<IHH", 2, 0, 2), struct.pack("<IHH", 1, 0, 2)), "kept arguments has 1"),
        (dataclasses.replace(function, calling_convention_version=99).serialize(), "calling convention 99"),
        (portable[:-20], r"(?s)portable artifact .* cannot be read.*damaged"),
        (portable.replace(b"StableHLO_v1", b"StableHLO_v9").replace(b"subtract_v1", b"subtract_v9"), "or earlier"),
        (bytecode.getvalue()[:-20], "MLIR bytecode cannot be read"),
    ]
    for source, says in cases:
        with pytest.raises(farm.CompileError, match=says):
            farm.compile(source)


def test_the_values_of_a_resource_are_part_of_the_key():
    kernel = function([], ["tensor<1xf32>"], "%y0 = stablehlo.constant dense_resource<w> : tensor<1xf32>")
    for number in (1, 2):
        blob = struct.pack("<If", 4, number).hex()
        source = f'{kernel}{{-# dialect_resources: {{ builtin: {{ w: "0x{blob}" }} }} #-}}'
        assert_same(farm.compile(source)(), np.float32([number]))


def test_names_and_places_in_python_change_no_key():
    def renamed(a, _, b):
        return a - b

    both = [lowered(each, X, X, X) for each in (skips_one, renamed)]
    texts = [each.as_text(debug_info=debug) for each in both for debug in (False, True)]
    assert len(set(texts)) == 4 and len({farm.compile(text).key for text in texts}) == 1


@pytest.mark.parametrize("form", [lambda f: f, lambda f: f.serialize(), lambda f: f.mlir_module()])
def test_a_refusal_cites_the_line_of_python_that_called_the_library(form):
    def factor(x):
        return jnp.linalg.eigvals(x)

    line = factor.__code__.co_firstlineno + 1
    with pytest.raises(
        farm.CompileError, match=rf"lapack_sgeev_ffi.*from \S*test_forms\.py:{line}:.*\n(.*\n)*.*LAPACK"
    ):
        farm.compile(form(exported(factor, numbered(2, 2))))
