"""A local cache that cannot be written still serves its hits, and the misses are compiled."""

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import subprocess

import pytest

import farm
from cache.records import Entry
from tests.support import (
    FARM,
    assert_same,
    blob_path,
    build_counts,
    farm_command,
    files_under,
    need_program,
    rows,
    scale_by,
    sha256,
    write_project,
)
from tests.support.weighted import X, expected, model

# Root ignores file modes unless it gives that right up.
PLAIN_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] if os.geteuid() == 0 else []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A project of one kernel, built by a user who shares files with a group."""
    folder = write_project(tmp_path_factory.mktemp("built"), {"old": scale_by(1)})
    (folder / "farm.toml").write_text('project = "copied"\n' + (folder / "farm.toml").read_text())
    sharing = ["sh", "-c", 'umask 002 && exec "$@"', "sh"]
    build_counts("build", "-o", "out", cwd=folder, under=sharing, FARM_HOME=str(folder / "home"))
    return folder


@pytest.fixture
def project(built, tmp_path, home):
    """A copy of it, with its cache in `home`."""
    return shutil.copytree(built, tmp_path, dirs_exist_ok=True)


def test_every_file_of_a_cache_follows_the_umask(built):
    assert {oct(path.stat().st_mode & 0o666) for path in (built / "home").rglob("*")} == {"0o664"}


@pytest.mark.parametrize("protected", [".", "blobs"])
def test_a_read_only_cache_serves_its_hits_and_is_left_as_it_is(project, home, protected):
    cubin = (project / "out/old/sm_80.cubin").read_bytes()
    for path in (home / protected, *(home / protected).rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    before, scratch = files_under(home / "blobs"), project / "scratch"
    scratch.mkdir()
    plainly = {"cwd": write_project(project, {"new": scale_by(2)}), "under": PLAIN_USER, "TMPDIR": str(scratch)}
    done = farm_command("build", "-o", "again", **plainly)
    assert ("1 cached, 1 compiled" in done.stdout, "are not kept" in done.stderr) == (True, True), done.stderr
    assert (project / "again/old/sm_80.cubin").read_bytes() == cubin
    assert (files_under(home / "blobs"), list(scratch.iterdir())) == (before, [])


def test_a_read_only_index_of_a_bucket_serves_the_hits_in_its_packs(project, minio):
    index = project / "index/index.sqlite"
    building = ["build", "--store", minio.new_store(), "--db", f"sqlite:///{index}", "-o", "again"]
    assert build_counts(*building, cwd=project) == (0, 1, 0)
    shutil.rmtree(project / "again")
    index.chmod(0o444)
    assert build_counts(*building, cwd=write_project(project, {"new": scale_by(2)}), under=PLAIN_USER) == (1, 1, 0)
    assert files_under(project / "again/old") == files_under(project / "out/old")


def test_a_read_only_cache_gives_its_weights_and_programs_to_new_weights(project, home):
    farm.compile(model(0), "sim")
    for path in (home, *home.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    write_project(project / "models", {"same": model(0), "other": model(1)}, ["sim"])
    assert build_counts("build", "models", "-o", "again", cwd=project, under=PLAIN_USER) == (2, 0, 0)
    for seed, name in enumerate(["same", "other"]):
        assert_same(farm.load(project / "again" / name)(X), expected(seed))


def test_a_read_only_cache_explains_and_its_damage_is_compiled_again(project, home):
    cubin = (project / "out/old/sm_80.cubin").read_bytes()
    blob_path(home, sha256(cubin)).write_bytes(bytes(len(cubin)))
    (home / "index.sqlite").chmod(0o444)
    plainly = {"cwd": project, "under": PLAIN_USER}
    assert "but not for sim" in farm_command("explain", "-t", "sim", **plainly).stdout
    assert farm_command("cache", "stats", **plainly).stdout.startswith("1 entry")
    assert build_counts("build", "-o", "again", **plainly) == (0, 1, 0)
    assert files_under(project / "again") == files_under(project / "out")
    # SQLite's own files would belong to this user, and shut the index's owner out.
    assert not list(home.glob("index.sqlite-*"))


def on_a_full_disk(project, commands):
    """Run shell commands, in which `$0` is `farm`, with the project's cache on a disk that has no room left."""
    if subprocess.run([need_program("unshare"), "-rm", "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    script = """
        mkdir disk && mount -t tmpfs -o size=2m none disk && cp -r home disk/ || exit
        cat /dev/zero > disk/filler
        export FARM_HOME=disk/home TMPDIR="$PWD/disk"
    """
    command = ["unshare", "-rm", "sh", "-c", script + commands, FARM]
    return subprocess.run(command, cwd=project, capture_output=True, text=True)


def test_a_full_disk_serves_hits_and_gc_makes_room(project):
    write_project(project, {"new": scale_by(2)})
    done = on_a_full_disk(
        project, '"$0" build --json && "$0" cache gc --json --max-size 0 --grace 0 && find disk/home/blobs -type f'
    )
    assert done.returncode == 0, done.stderr
    build, collected = map(json.loads, done.stdout.split("\n", 1))
    assert (build["hits"], build["compiled"], collected["entries"], collected["size"]) == (1, 1, 1, 0)


def test_what_is_purged_on_a_full_disk_stays_a_miss(project):
    done = on_a_full_disk(project, '"$0" cache purge --json --namespace farm && rm disk/filler && "$0" lookup --json')
    assert done.stdout, done.stderr
    purged, lookup = map(json.loads, done.stdout.split("\n", 1))
    assert (purged["entries"], lookup["hits"]) == (1, 0)


def test_a_purge_on_a_full_disk_fails_if_an_entry_would_still_hit(project, home, open_at):
    """An entry whose blobs all belong to another entry too can only be removed by writing to the index."""
    cache = open_at(home, home / "index.sqlite")
    (key,) = rows(home, "SELECT key FROM entries")[0]
    entry = cache.entry(key)
    contents = {digest: cache.read(digest) for digest in entry.sizes}
    twin = Entry.of({"ir": "another"}, {name: contents[digest] for name, digest in entry.artifacts.items()}, {})
    cache.add_entries([twin], contents)
    cache.database.close()
    done = on_a_full_disk(project, f'"$0" cache purge --key {twin.key}')
    assert (done.returncode != 0, "would still hit" in done.stderr) == (True, True), done.stderr


def test_a_suspended_writer_stops_no_build(project, home):
    with (
        contextlib.closing(sqlite3.connect(home / "index.sqlite", isolation_level=None)) as writer,
        (home / "index.sqlite.lock").open() as opening,
    ):
        writer.execute("BEGIN IMMEDIATE")
        fcntl.flock(opening, fcntl.LOCK_EX)
        done = farm_command("build", cwd=project)
    assert ("1 cached" in done.stdout, done.stderr) == (True, "")


def test_a_relative_home_stays_where_the_program_first_found_it(project, monkeypatch):
    monkeypatch.setenv("FARM_HOME", f"../{project.name}/home")
    for folder in (project, project / "out"):
        monkeypatch.chdir(folder)
        assert farm.compile(scale_by(1), "sm_80").cached


def test_a_store_that_fills_up_during_the_build_fails_nothing(project):
    """The source still fits, and the index is on another disk, so only the worker finds that there is no room."""
    write_project(project, {"new": scale_by(2)})
    done = on_a_full_disk(project, 'truncate -s -8192 disk/filler && "$0" build --json --db home/index.sqlite')
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["compiled"] == 1
