"""`farm tune`, and what the other commands and `farm.compile` do with its file."""

import contextlib
import json

import numpy as np
import pytest

import farm
from farm.project.tuning_file import TuningFile, Winner
from farm.spec.kernels import resolve_targets
from tests.support import ADD, build_counts, farm_command, scale_by, write_project
from tests.support.layers import arrays_for, layers, reference
from tests.support.native import stand_in_drivers
from tests.support.server import Server

(HOST,) = resolve_targets("host")
WIDTHS, ACTIVATIONS = (40, 72, 56, 24), ("tanh", "abs", "sine")
MODEL = layers(WIDTHS, ACTIVATIONS).replace("<4x", "<32x")
ARRAYS = [np.resize(arrays_for(WIDTHS)[0], (32, 40)), *arrays_for(WIDTHS)[1:]]
CONFIG = {"schedule": "BlockedMatmul", "k_block": 32}


def built(project, *arguments):
    done = farm_command("build", project, "--json", *arguments)
    return {each["kernel"]: each for each in json.loads(done.stdout)["results"]}, done.stderr


def tune(project, *arguments, **environment):
    done = farm_command("tune", project, "--json", *arguments, **environment)
    return done.returncode, json.loads(done.stdout)["results"]


def test_an_entry_recompiles_its_kernel_alone_and_is_explained_and_a_stale_one_is_named(tmp_path, home):
    project = write_project(tmp_path / "project", {"model": MODEL, "other": scale_by(2)}, ["host"])
    before, _ = built(project)
    name, file = before["model"]["kernels"][1]["name"], TuningFile(project / "farm.tuning.toml")
    file.replace("model", HOST, {name: Winner(CONFIG), "farm_map_0": Winner({"grain": 1})})
    file.replace("other", "sm_80", {name: Winner(CONFIG)})
    assert f"the option tuning.{name}.k_block was unset, and is 32" in farm_command("explain", project).stdout

    after, warnings = built(project, "--check")
    assert [each["state"] for each in after["model"]["kernels"]] == ["hit", "compiled", "hit"]
    assert (after["other"]["state"], after["model"]["state"]) == ("hit", "compiled")
    assert after["model"]["artifacts"] != before["model"]["artifacts"]
    assert f"model for {HOST}: the tuning of farm_map_0 is stale" in warnings
    assert f"has 1 tuned kernel\n  {name}  k_block=32" in farm_command("explain", project).stdout

    for source, given in ((project / "model.mlir", file.path), (MODEL, (str(file.path), "model"))):
        program = farm.compile(source, tuning=given)
        assert (program.key, program.cached) == (after["model"]["key"], True)
    np.testing.assert_allclose(program(*ARRAYS), reference(ACTIVATIONS, *ARRAYS), rtol=1e-4, atol=1e-4)
    assert build_counts("compile", project / "model.mlir", "--tuning", file.path, "--cached-only") == (1, 0, 0)
    with pytest.raises(farm.UsageError, match="several kernels"):
        farm.compile(MODEL, tuning=file.path)


@pytest.mark.large
def test_tuning_on_the_host_tries_candidates_and_says_what_it_cannot_tune(tmp_path, home):
    project = write_project(tmp_path / "project", {"a_dynamic": ADD, "b_scale": scale_by(2)}, ["host", "sim"])
    TuningFile(project / "farm.tuning.toml").replace("gone", HOST, {"farm_map_0": Winner({"grain": 1})})
    code, (dynamic, simulated, scale, _) = tune(project, "-j", 1)
    assert (code, dynamic["state"], simulated["state"]) == (1, "failed", "skipped")
    assert "give --size, --shapes or --input" in dynamic["reason"]
    assert scale["tried"] >= 8 and scale["is_complete"] and not scale["dropped"]
    assert "gone" not in (project / "farm.tuning.toml").read_text()


@pytest.mark.large
@pytest.mark.parametrize("flags", [("--only", "typo"), ("--shapes", "4x4"), ("--input", "absent.npy")])
def test_a_wrong_flag_is_refused_before_anything_is_built(tmp_path, home, flags):
    assert farm_command("tune", write_project(tmp_path / "project", {"add": ADD}), *flags).returncode == 2
    assert not home.exists()


@pytest.mark.large
def test_a_server_compiles_the_candidates_and_a_second_machine_nothing(tmp_path, home, monkeypatch):
    project = write_project(tmp_path / "project", {"model": MODEL.replace("<32x", "<?x")}, ["host"])
    np.savez(inputs := tmp_path / "inputs.npz", *ARRAYS)
    with contextlib.closing(Server(tmp_path)) as server:
        monkeypatch.setenv("FARM_SERVER", server.url)
        code, (report,) = tune(project, "--input", inputs, "--budget", 3)
        assert (code, report["dropped"]) == (0, []) and report["tried"]
        # Whether anything wins depends on the machine, so one entry is set here.
        name = built(project)[0]["model"]["kernels"][0]["name"]
        TuningFile(project / "farm.tuning.toml").replace("model", HOST, {name: Winner(CONFIG)})
        assert build_counts("build", project, "--write-lock")[2] == 0
        second = {"FARM_HOME": str(tmp_path / "second")}
        assert build_counts("build", project, "--locked", "--cached-only", "-o", tmp_path / "out", **second) == (
            1,
            0,
            0,
        )
    assert farm.load(tmp_path / "out").metadata["tuning"] == {"applied": [name], "stale": []}


@pytest.mark.large
def test_a_gpu_s_candidates_are_timed_in_graphs_and_a_gpu_that_is_not_here_is_skipped(tmp_path, home):
    """The stand-in driver runs no device code, so this shows the calls to the driver, and neither values nor times."""
    project = write_project(
        tmp_path / "project", {"layer": layers((64, 80), ["abs"]).replace("<4x", "<128x")}, ["sm_80", "gfx942"]
    )
    stand_in_drivers(tmp_path)
    # The results are whatever their memory held. With these inputs and this variable of glibc's, that is always zeros.
    np.savez(zeros := tmp_path / "zeros.npz", np.zeros((128, 64), np.float32), np.zeros((64, 80), np.float32))
    driver = {"LD_LIBRARY_PATH": str(tmp_path / "cuda"), "DEVICE": "sm_80", "MALLOC_PERTURB_": "255"}
    code, (nvidia, amd) = tune(project, "--input", zeros, **driver)
    assert (code, amd["state"], amd["is_complete"]) == (0, "skipped", True), (nvidia, amd)
    assert nvidia["tried"] and nvidia["seconds"] and not nvidia["dropped"]
