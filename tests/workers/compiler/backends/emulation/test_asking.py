"""How users ask for emulation, and that they get it only when they do."""

import numpy as np
import pytest

import farm
from tests.support import ADD, assert_same, farm_command, numbered, write_project
from tests.workers.compiler.xla import jax

X = numbered(3, 5)


@pytest.mark.parametrize("gpu", ["sm_90", "compute_80", "gfx1100"])
def test_emulation_adds_to_what_is_shipped_and_changes_none_of_it(gpu):
    plain, emulated = farm.compile(ADD, gpu), farm.compile(ADD, gpu, emulate=True)
    assert emulated.metadata["artifacts"].keys() - plain.metadata["artifacts"].keys() == {"emulation"}
    assert plain.metadata["artifacts"].items() < emulated.metadata["artifacts"].items()
    assert (plain.emulated, emulated.emulated, plain.key == emulated.key) == (False, True, False)
    assert_same(emulated(X, X[0]), X + X[0])
    assert emulated.launches[-1].block == (256, 1, 1)


def test_a_target_that_runs_here_anyway_ignores_it(target):
    assert farm.compile(ADD, target, emulate=True).key == farm.compile(ADD, target).key


def test_a_saved_folder_is_emulated_only_if_asked(tmp_path):
    farm.compile(ADD, "sm_90", emulate=True).save(tmp_path)
    farm.compile(ADD, "gfx942").save(tmp_path)
    assert_same(farm.load(tmp_path, emulate=True)(X, X), X + X)
    assert not farm.load(tmp_path, "sm_90").emulated
    with pytest.raises(farm.ArtifactError, match="gfx942 was built without `emulate`"):
        farm.load(tmp_path, "gfx942", emulate=True)
    # The target that would be preferred has no emulation, so the other is taken.
    farm.compile(ADD, "sm_90").save(tmp_path)
    farm.compile(ADD, "gfx942", emulate=True).save(tmp_path)
    assert farm.load(tmp_path, emulate=True).target == "gfx942"


def test_code_that_is_compiled_at_the_call_is_emulated_too():
    program = farm.compile(ADD, "gfx942", emulate=True, specialize="shapes")
    assert_same(program(X, X), X + X)
    assert [(each.target, each.emulated) for each in program.variants] == [("gfx942", True)]


def test_so_is_a_jax_function():
    lowered = jax.jit(lambda pair: {"sum": pair[0] + pair[1]}).lower((X, X))
    assert_same(farm.compile(lowered, "sm_80", emulate=True)((X, X))["sum"], X + X)


def test_the_commands_take_the_flag(tmp_path):
    write_project(tmp_path, {"add": ADD}, ["gfx942"])
    np.save(tmp_path / "x.npy", X)
    assert farm_command("build", "--emulate", "-o", "out", cwd=tmp_path).returncode == 0
    for number, what in enumerate((["add.mlir", "-t", "sm_90"], ["out/add"])):
        done = farm_command("run", *what, "x.npy", "x.npy", "--emulate", "-o", number, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert_same(np.load(tmp_path / f"{number}/result_0.npy"), X + X)
