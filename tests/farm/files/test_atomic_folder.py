"""An output folder changes whole or not at all, and keeps the files that are not ours."""

import itertools
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import farm
from farm.files import atomic_folder
from farm.files.artifact_folder import write_folder
from farm.project.partition_folder import PartitionFiles
from tests.support import files_under, sha256

OWN = {"notes.txt": b"mine", "sm_75.cubin": b"mine too", "data/x.npy": b"an array"}


def write_kernel(folder, version, *targets):
    blobs = {sha256(data): data for data in (f"{each} of {version}".encode() for each in ("host", "weight", *targets))}
    host, weight, *images = blobs
    built = {
        target: {"ir": version, "artifacts": {"host": host, "hsaco": image, "weight:w": weight}}
        for target, image in zip(targets, images, strict=True)
    }
    write_folder(folder, built, blobs.__getitem__)


def write_graph(folder, version, *names):
    files = {f"{name}.mlir": version.encode() for name in names}
    record = {"format": 1, "clusters": [], "files": {name: sha256(data) for name, data in files.items()}}
    PartitionFiles("partition.json", record, files).write(folder, ())


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture(scope="module")
def is_killed_at():
    """Runs `fork_and_kill` in a fresh interpreter, since this one may have threads, such as JAX's, when it forks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *arguments: process.submit(fork_and_kill, *arguments).result()


def write_kernel_in_place(*arguments):
    """Write as on a file system that cannot exchange folders. Only a forked writer calls this."""
    atomic_folder._MAX_CLONED = 0
    write_kernel(*arguments)


def fork_and_kill(step, write, *arguments):
    """Fork a writer, and end it just before its `step`th change to the file system. Return whether it got that far."""
    assert "jax" not in sys.modules
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 9)
        return code == 9
    steps = itertools.count()
    changes = ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")
    try:
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and os._exit(9))
        write(*arguments)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(("write", "is_new"), [(write_kernel, True), (write_kernel, False), (write_graph, False)])
def test_a_writer_that_is_killed_at_any_step_leaves_the_old_folder_or_the_new(tmp_path, is_killed_at, write, is_new):
    write(tmp_path / "second", "2", "gfx90a", "gfx942")
    write(tmp_path / "third", "3", "gfx90a")
    own, out = {} if is_new else OWN, tmp_path / "out"
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if not is_new:
            write(out / "k", "1", "gfx90a", "gfx1100")
            put(out / "k", own)
        before = files_under(out / "k")
        was_killed = is_killed_at(step, write, out / "k", "2", "gfx90a", "gfx942")
        assert files_under(out / "k") in (before, files_under(tmp_path / "second") | own)
        write(out / "k", "3", "gfx90a")
        assert (files_under(out / "k"), list(out.iterdir())) == (files_under(tmp_path / "third") | own, [out / "k"])
        if not was_killed:
            break
    assert step > 2


def test_a_folder_that_cannot_be_exchanged_is_completed_by_the_next_writer(tmp_path, is_killed_at, monkeypatch):
    monkeypatch.setattr(atomic_folder, "_MAX_CLONED", 0)
    write_kernel(tmp_path / "third", "3", "gfx90a")
    put(folder := tmp_path / "out/k", OWN)
    for step in itertools.count():
        was_killed = is_killed_at(step, write_kernel_in_place, folder, "2", "gfx90a", "gfx942")
        write_kernel(folder, "3", "gfx90a")
        assert files_under(folder) == files_under(tmp_path / "third") | OWN
        if not was_killed:
            break


def test_a_folder_stays_the_one_that_a_link_or_a_shell_is_in(tmp_path, monkeypatch):
    write_kernel(folder := tmp_path / "k", "1", "gfx90a")
    (tmp_path / "link").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    folder.chmod(0o2750)
    monkeypatch.chdir(folder)
    write_kernel(tmp_path / "link", "2", "gfx942")
    names = {each.name for each in Path().iterdir()}
    assert names == {"dangling", "gfx942.hsaco", "host.so", "metadata.json", "weights"}
    assert ((tmp_path / "link").is_symlink(), folder.stat().st_mode & 0o7777) == (True, 0o2750)


def test_writers_of_one_folder_take_turns(tmp_path):
    targets = [f"gfx{number}" for number in range(900, 908)]
    with ThreadPoolExecutor(len(targets)) as threads:
        list(threads.map(lambda target: write_kernel(tmp_path / "k", "1", target), targets))
    write_kernel(tmp_path / "all", "1", *targets)
    assert files_under(tmp_path / "k") == files_under(tmp_path / "all")


@pytest.mark.parametrize("damage", ["[" * 100_000, '{"format": ' + "1" * 5000 + "}"], ids=["deep", "long"])
def test_damaged_metadata_is_named_and_then_replaced(tmp_path, damage):
    (tmp_path / "metadata.json").write_text(damage)
    with pytest.raises(farm.ArtifactError, match="is damaged"):
        farm.load(tmp_path)
    write_kernel(tmp_path, "1", "gfx90a")
    assert {name.partition("/")[0] for name in files_under(tmp_path)} == {
        "gfx90a.hsaco",
        "host.so",
        "metadata.json",
        "weights",
    }
