"""Weights on their way out of the cache: into folders, lock files, checks and archives, and down from a server."""

import contextlib
import json
import shutil
import sys
import zipfile

import numpy as np
import pytest

import farm
from cache.maintenance.garbage_collection import Policy, collect
from farm.archives.reader import Archive
from farm.spec.settings import MaintenanceSettings
from tests.support import assert_same, blob_path, build_counts, farm_command, files_under, rows, sha256, write_project
from tests.support.native import output_of
from tests.support.weighted import X, expected, model, weights_of

FIRST, BIAS, LAST = (sha256(each.tobytes()) for each in weights_of())
NEW_LAST = sha256(weights_of(1)[2].tobytes())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A `project` of two versions of one model for two targets, its files in `out`, and its cache in `home`."""
    folder = tmp_path_factory.mktemp("weights")
    write_project(folder / "project", {"one": model(0), "two": model(1)}, ["sim", "sm_80"])
    assert build_counts("build", "project", "-o", "out", "--write-lock", "--store", "home", cwd=folder)[2] == 0
    return folder


@pytest.fixture
def project(built, tmp_path, home):
    """A copy of the project, whose cache is the test's own."""
    shutil.copytree(built / "home", home)
    return shutil.copytree(built / "project", tmp_path / "project")


def test_kernels_share_a_weights_file_with_each_other_and_not_with_the_store(built):
    one, two = built / "out/one", built / "out/two"
    assert {path.name for path in (one / "weights").iterdir()} == {FIRST, BIAS, LAST}
    assert (one / "weights" / FIRST).samefile(two / "weights" / FIRST)
    assert blob_path(built / "home", FIRST).stat().st_nlink == 1
    document = json.loads((two / "metadata.json").read_text())
    assert (document["format"], document["targets"]["sm_80"]["files"]["weight:constant.2"]) == (
        2,
        f"weights/{NEW_LAST}",
    )


def test_farm_run_takes_a_folder_or_a_source(built, project, tmp_path):
    np.save(tmp_path / "x.npy", X)
    for file in (built / "out/two", project / "two.mlir"):
        farm_command("run", file, tmp_path / "x.npy", "-t", "sim", "-o", tmp_path / "results")
        assert_same(np.load(tmp_path / "results/result_0.npy"), expected(1))
        shutil.rmtree(tmp_path / "results")


def test_a_lock_file_names_the_weight_that_changed(project):
    (project / "one.mlir").write_text(model(2))
    done = farm_command("build", project, "--locked")
    assert (done.returncode, "but its weights are not: 'constant.2'" in done.stderr) == (1, True)


def test_a_damaged_weight_is_found_by_verify_and_repaired_by_a_build(built, project, home, tmp_path):
    blob_path(home, LAST).write_bytes(blob_path(home, NEW_LAST).read_bytes())
    verified = json.loads(farm_command("cache", "verify", "--json").stdout)
    assert (verified["bad_blobs"], verified["dropped_entries"]) == ([LAST], 2)
    blob_path(home, FIRST).write_bytes(bytes(4096))
    assert build_counts("build", project, "-o", tmp_path / "out") == (4, 0, 0)
    assert files_under(tmp_path / "out") == files_under(built / "out")


def test_a_weight_is_evicted_with_the_last_entry_that_has_it(built, project, home, open_at):
    cache = open_at(home, home / "index.sqlite")
    cache.clock.ahead = 10_000
    assert cache.find([farm.load(built / "out/two", "sim").key])
    collect(cache, Policy(max_size=1, grace=3600, keep_jobs=0), sweep=True)
    assert [blob_path(home, each).exists() for each in (FIRST, NEW_LAST, LAST)] == [True, True, False]


def test_a_check_and_a_build_from_the_cache_alone_deliver_weights(built, project, tmp_path):
    assert build_counts("build", project, "--cached-only", "-o", tmp_path / "out") == (4, 0, 0)
    assert files_under(tmp_path / "out") == files_under(built / "out")
    assert build_counts("build", project, "--check", "-t", "sim") == (2, 0, 0)


def test_a_packed_check_holds_the_weights(project, tmp_path):
    farm_command("pack-check", project, "-t", "sim", "-o", packed := tmp_path / "check.pyz")
    assert output_of(sys.executable, packed, cwd=tmp_path) == "sim: 2 passed, 0 failed\n"


def test_an_archive_has_each_weight_once_and_no_plan_and_lets_new_weights_compile_nothing(built, tmp_path, home):
    for name, chosen in {"all.zip": (), "some.zip": ("--manifest", "project")}.items():
        assert farm_command("cache", "export", tmp_path / name, *chosen, "--store", "home", cwd=built).returncode == 0
    assert rows(built / "home", "SELECT 1 FROM entries WHERE namespace = 'intermediate'")
    with zipfile.ZipFile(tmp_path / "all.zip") as archive, zipfile.ZipFile(tmp_path / "some.zip") as some:
        assert sorted(archive.namelist()) == sorted(some.namelist())
        assert (json.loads(archive.read("archive.json"))["format"], str(archive.namelist()).count(FIRST)) == (2, 1)
    assert farm_command("cache", "import", tmp_path / "some.zip").stdout.startswith("Added 6 entries.")
    project = write_project(tmp_path / "project", {"one": model(0), "three": model(2)}, ["sim"])
    assert build_counts("build", project, "-o", tmp_path / "out") == (2, 0, 0)
    assert_same(farm.load(tmp_path / "out/three")(X), expected(2))


def test_the_limit_on_an_archives_blobs_does_not_apply_to_weights(tmp_path, home):
    farm.compile(model(0, 2048), "sim")
    farm_command("cache", "export", tmp_path / "cache.zip")
    with contextlib.closing(Archive(tmp_path / "cache.zip", MaintenanceSettings(max_blob_size=100_000))) as archive:
        assert max(max(archive.entry(key).sizes.values()) for key in archive.contents.entries) == 2048 * 33 * 4


def test_a_servers_weights_are_downloaded_once_and_its_programs_are_kept(server, built, tmp_path, home):
    project, out = shutil.copytree(built / "project", tmp_path / "project"), tmp_path / "out"
    farm_command("build", project, "-o", out, "--server", server.url)
    assert files_under(out) == files_under(built / "out")
    stamp = blob_path(home, FIRST).stat().st_mtime_ns
    blob_path(home, LAST).write_bytes(blob_path(home, NEW_LAST).read_bytes())
    (project / "two.mlir").write_text(model(2))
    farm_command("build", project, "-o", tmp_path / "again", "--server", server.url)
    assert (blob_path(home, FIRST).stat().st_mtime_ns, sha256(blob_path(home, LAST).read_bytes())) == (stamp, LAST)
    assert_same(farm.load(tmp_path / "again/one", "sim")(X), expected())
    (project / "two.mlir").write_text(model(3))
    assert build_counts("build", project) == (4, 0, 0)


def test_weights_come_from_a_server_without_a_local_cache(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "file/home"))
    monkeypatch.setenv("FARM_SERVER", server.url)
    assert_same(farm.compile(model(0, 512), "sim")(X), expected(0, 512))
