import contextlib
import json
import os
import pty
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from api.cli.farm_choice import _will_parse
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import (
    ADD,
    CRASHES,
    FARM,
    ROOT,
    assert_same,
    build_counts,
    farm_command,
    files_under,
    numbered,
    scale_by,
    sha256,
    tf_op,
    wait_until,
    write_project,
)


def many(count):
    return {f"scale_{factor}": scale_by(factor) for factor in range(count)}


def test_a_build_writes_a_folder_for_each_kernel_and_a_second_one_is_all_hits(tmp_path, home):
    project = write_project(tmp_path / "project", {"add": ADD}, ["sm_80", "compute_90", "gfx942", "x86-64"])
    assert build_counts("build", "-o", tmp_path / "first", cwd=project) == (0, 4, 0)
    files = files_under(tmp_path / "first")
    names = ["sm_80.cubin", "compute_90.ptx", "gfx942.hsaco", "x86-64.so", "x86-64.o", "host.so", "metadata.json"]
    assert files.keys() == {f"add/{name}" for name in names}

    again = farm_command("build", project / "farm.toml", "-o", tmp_path / "second", PYTHONPROFILEIMPORTTIME="1")
    assert "4 shards in" in again.stdout
    assert "4 cached, 0 compiled, 0 failed" in again.stdout
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert "sqlalchemy" in imported
    assert not imported & {"alembic", "fastapi", "httpx", "jaxlib", "llvmlite", "mlir", "numpy", "ray"}
    assert files_under(tmp_path / "second") == files

    moved = project.rename(tmp_path / "else where")
    assert build_counts("build", moved, "--store", tmp_path / "empty", "-j", "1", "-o", tmp_path / "third") == (0, 4, 0)
    assert files_under(tmp_path / "third") == files


def test_the_compiler_is_started_early_only_for_a_source_that_the_cache_has_not_seen(tmp_path, home):
    locations, project = Locations(str(home), home / "index.sqlite"), write_project(tmp_path, {"add": ADD})
    assert _will_parse(locations, read_manifest(project))
    build_counts("build", project)
    assert not _will_parse(locations, read_manifest(project))
    assert _will_parse(locations, read_manifest(write_project(project, {"add": scale_by(2)})))


def test_failures_are_reported_at_their_place_while_the_rest_is_built(tmp_path):
    sources = {
        "good": ADD,
        "typo": tf_op("Sigmod", arity=1),
        "same_typo": "\n\n" + tf_op("Sigmod", arity=1),
        "deep": CRASHES,
        "bytes": tf_op("A\\FF", arity=1),
    }
    done = farm_command("build", "-t", "SM_80, gfx942", "-o", "out", cwd=write_project(tmp_path, sources))
    assert done.returncode == 1
    assert "typo.mlir:2:9: error [legalize]: the op 'tf.Sigmod' is not supported" in done.stderr
    assert "same_typo.mlir:4:9: error [legalize]" in done.stderr
    assert "deep.mlir: error [parse]: the compiler was killed by SIGSEGV" in done.stderr
    assert "(typo for sm_80, gfx942)" in done.stderr
    assert 'bytes.mlir:2:9: error [parse]: the name "tf.A\\FF" is not UTF-8 text' in done.stderr
    assert "8 failed" in done.stdout
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good"]


def test_a_kernel_that_stops_compiling_leaves_no_stale_binary(tmp_path):
    assert farm_command("build", "-o", "out", cwd=write_project(tmp_path, {"k": ADD})).returncode == 0
    # Without this list of them, the cache still tells the farm's files from the user's.
    (tmp_path / "out/k/metadata.json").unlink()
    (tmp_path / "out/k/sm_75.cubin").write_bytes(b"mine")
    assert farm_command("build", "-o", "out", cwd=write_project(tmp_path, {"k": "nonsense"})).returncode == 1
    assert files_under(tmp_path / "out") == {"k/sm_75.cubin": b"mine"}


def test_an_op_that_refuses_its_type_points_into_the_manifest(tmp_path):
    (tmp_path / "farm.toml").write_text('targets = ["sim"]\n\n[[kernel]]\nop = "Sqrt"\ntypes = ["i32"]\n')
    assert "farm.toml:4:1: error [legalize]: 'tf.Sqrt' does not take i32" in farm_command("build", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ("compile k.mlir -t sm80", 2, "Did you mean 'sm_80'?"),
        ("compile missing.mlir", 2, "cannot read missing.mlir"),
        ("compile k.mlir --tile_sizes=0", 2, "option `tile_sizes`"),
        ("compile k.mlir --device cores", 2, "NAME=NUMBER"),
        ("compile k.mlir other/k.mlir", 2, "two kernels are named 'k'"),
        ("compile k.mlir -o k.mlir/out", 2, "Not a directory"),
        ("build other", 2, "cannot read other/farm.toml"),
        ("build --db mysql://me:secret@db/farm", 2, "mysql:// URL is not supported"),
        ("build --db postgresql://me:secret@127.0.0.1:1/farm", 3, "index postgresql://127.0.0.1:1/farm"),
        ("build --db postgresql://me:a@secret@127.0.0.1:1/farm", 3, "%40 for an @"),
        ("build --db password=secret", 2, "this form is not supported"),
        ("build --store s3://me:secret@bucket", 2, "Credentials and the endpoint go in AWS_ variables"),
        ("serve --ray ray://secret@head:10001", 2, "--ray: give the HOST:PORT"),
        ("serve --grace soon", 2, "--grace: give a time such as"),
        ("cache gc --max-size lots", 2, "--max-size"),
        ("cache purge", 2, "name what to purge"),
        ("cache purge --key 12", 2, "64 hexadecimal digits"),
        ("token create ci --scope reed", 2, "Did you mean 'read'?"),
        ("token revoke secret", 2, "no token in use has that name"),
        ("jobs", 2, "give --server URL"),
        ("build --store k.mlir", 3, "cannot open the index"),
        ("build --server http://me:secret@127.0.0.1:1", 3, "cannot reach the farm at http://127.0.0.1:1"),
        ("run k.mlir k.mlir k.mlir", 2, "not a .npy file"),
        ("serve --host 0.0.0.0", 2, "not a loopback address"),
    ],
)
def test_an_error_has_its_exit_code_and_a_message(tmp_path, arguments, code, says):
    write_project(tmp_path, {"k": ADD})
    (tmp_path / "other").mkdir()
    (tmp_path / "other/k.mlir").write_text(ADD)
    done = farm_command(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, says in done.stderr, "secret" in done.stderr) == (code, True, False), done.stderr


def test_stages_are_dumped_even_on_a_hit(tmp_path):
    write_project(tmp_path, {"k": ADD})
    build_counts("compile", "k.mlir", "-t", "sm_80,x86-64", cwd=tmp_path)
    assert build_counts("compile", "k.mlir", "-t", "sm_80,x86-64", "--dump-stages", "ir", cwd=tmp_path) == (2, 0, 0)
    dumps = files_under(tmp_path / "ir/k")
    for name, holds in {
        "sm_80/00-parse.mlir": b'"tf.AddV2"',
        "sm_80/01-legalize.mlir": b"stablehlo.add",
        "sm_80/03-linalg.mlir": b"linalg.generic",
        "sm_80/05-schedule.txt": b"VectorMap(block_size=",
        "sm_80/06-gpu.mlir": b"gpu.func",
        "sm_80/07-lowlevel.mlir": b"nvvm.",
        "sm_80/08-amend.mlir": b"llvm.noalias",
        "sm_80/10-ptx.ptx": b".entry",
        "x86-64/06-host.ll": b"@farm_main_run",
    }.items():
        assert holds in dumps[name]


def test_run_takes_a_source_or_a_built_folder(tmp_path):
    write_project(tmp_path, {"k": tf_op("Mul", "bf16")}, ["sim"])
    x = numbered(2, 2, dtype=ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "wrong.npy", numbered(2))
    assert "result 0: bfloat16[2, 2]" in farm_command("run", "k.mlir", "x.npy", "x.npy", cwd=tmp_path).stdout
    farm_command("build", "-o", "out", cwd=tmp_path)
    farm_command("run", "out/k", "x.npy", "x.npy", "-o", "results", cwd=tmp_path)
    assert_same(np.load(tmp_path / "results/result_0.npy").view(x.dtype), x * x)
    wrong = farm_command("run", "k.mlir", "-t", "sim", "x.npy", "wrong.npy", cwd=tmp_path)
    assert (wrong.returncode, wrong.stderr) == (
        2,
        "error: argument 1 has dtype float32, but the kernel takes bfloat16\n",
    )


def test_targets_are_listed():
    assert {"sm_121f", "compute_50", "gfx1201", "x86-64-v4", "sim64"} <= set(farm_command("targets").stdout.split())


def test_the_users_own_modules_are_not_imported(tmp_path, home):
    write_project(tmp_path, {"k": ADD})
    for name in ("api", "cache", "workers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    assert build_counts("build", cwd=tmp_path, PYTHONPATH=".") == (0, 1, 0)


def test_two_builds_at_once_share_one_cache(tmp_path, home):
    write_project(tmp_path, many(8), ["sm_80", "gfx942"])
    commands = [[FARM, "build", "--json", "-j", "1", "-o", name] for name in ("first", "second")]
    builds = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for command in commands]
    assert [json.loads(build.communicate()[0])["state"] for build in builds] == ["succeeded"] * 2
    assert files_under(tmp_path / "first") == files_under(tmp_path / "second")
    assert build_counts("build", cwd=tmp_path) == (16, 0, 0)


def test_a_team_shares_a_bucket_and_a_database_with_no_server(tmp_path, postgres, minio):
    write_project(tmp_path, many(10), ["sm_80", "gfx942"])
    shared = ["--store", minio.new_store(), "--db", postgres.new_database()]
    commands = [[FARM, "build", "--json", "-j", "1", "-o", name, *shared] for name in ("first", "second")]
    builds = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for command in commands]
    assert sum(json.loads(build.communicate()[0])["compiled"] for build in builds) == 20
    assert files_under(tmp_path / "first") == files_under(tmp_path / "second")


def test_the_cache_commands_report_and_repair(tmp_path, home):
    def cache(*arguments):
        done = farm_command("cache", *arguments)
        return done.returncode, done.stdout

    build_counts("build", "-o", "out", cwd=write_project(tmp_path, many(3)))
    assert cache("stats")[1].startswith("3 entries, 7 blobs and 0 jobs in ")
    damaged = sha256((tmp_path / "out/scale_1/sm_80.cubin").read_bytes())
    next(home.glob(f"blobs/*/{damaged}")).write_bytes(b"")
    code, said = cache("verify")
    assert (code, damaged in said, "Dropped 1 entry" in said, cache("verify")[0]) == (1, True, True, 0)
    (home / "index.sqlite").unlink()
    assert "Indexed 2 entries" in cache("reindex")[1]
    assert build_counts("build", cwd=tmp_path) == (2, 1, 0)
    assert "Removed 1 entry" in cache("purge", "--worker", socket.gethostname())[1]
    assert "over the budget" in cache("gc", "--max-size", "1 KB")[1]
    assert "The cache holds 0 B" in cache("gc", "--max-size", "0", "--grace", "0")[1]


def count_entries(home):
    with (
        contextlib.suppress(sqlite3.OperationalError),
        contextlib.closing(sqlite3.connect(f"file:{home}/index.sqlite?mode=ro", uri=True)) as index,
    ):
        return index.execute("SELECT count(*) FROM entries").fetchone()[0]
    return 0


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_build_keeps_what_had_finished(tmp_path, home, how, code):
    write_project(tmp_path, many(40))
    build = subprocess.Popen(
        [FARM, "build", "-j", "1"], cwd=tmp_path, stderr=subprocess.PIPE, text=True, process_group=0
    )
    finished = wait_until(lambda: count_entries(home))
    os.killpg(build.pid, how)
    assert "Traceback" not in build.communicate()[1]
    assert build.returncode == code
    hits, compiled, failed = build_counts("build", cwd=tmp_path)
    assert (hits >= finished, compiled > 0, failed) == (True, True, 0)


@pytest.mark.parametrize("module", ["platformdirs", "typer"])
def test_ctrl_c_during_start_up_gets_a_message(tmp_path, module):
    """The interrupt lands in one of these imports: in the first plainly, and in the second in a finalizer."""
    interrupt = "signal.raise_signal(signal.SIGINT)"
    in_finalizer = f"weakref.finalize(set(), lambda: {interrupt})"
    (tmp_path / f"{module}.py").write_text(
        f"import signal, weakref; {in_finalizer if module == 'typer' else interrupt}"
    )
    done = farm_command("targets", PYTHONPATH=os.pathsep.join(map(str, (tmp_path, ROOT))))
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_a_terminal_gets_a_progress_bar(tmp_path, home):
    ours, theirs = pty.openpty()
    build = subprocess.Popen(
        [FARM, "build"],
        cwd=write_project(tmp_path, many(3)),
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert (build.wait(), "━" in shown.decode(), b"0/3" in shown, b"3 shards in" in shown) == (0, True, True, True)


def test_a_packed_check_runs_without_the_compiler_and_notices_a_wrong_value(tmp_path):
    archive, tampered = tmp_path / "check.pyz", tmp_path / "tampered.pyz"
    assert (
        "Packed 4 kernels"
        in farm_command("pack-check", ROOT / "examples/first", "-t", "sim,gfx900", "-o", archive).stdout
    )
    (tmp_path / "only").mkdir()
    for module in (np, ml_dtypes):
        for folder in Path(module.__file__).parent.parent.glob(f"{module.__name__}*"):
            (tmp_path / "only" / folder.name).symlink_to(folder)

    def check(path):
        command = [sys.executable, "-S", path, "--target", "sim"]
        return subprocess.run(
            command, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "only"}, capture_output=True, text=True
        )

    assert check(archive).stdout == "sim: 4 passed, 0 failed\n"
    with zipfile.ZipFile(archive) as good, zipfile.ZipFile(tampered, "w") as bad:
        for name in good.namelist():
            data = good.read(name)
            bad.writestr(name, data[:-4] + np.float32(1234).tobytes() if name.endswith("swish/values.bin") else data)
    done = check(tampered)
    assert (done.returncode, done.stdout.endswith("not 1234.0\nsim: 3 passed, 1 failed\n")) == (1, True)


def test_a_packed_check_times_static_kernels_beside_a_copy_and_says_why_a_peer_is_missing(tmp_path):
    checked = write_project(tmp_path / "checked", {"add": ADD}, ["sim"])
    timed = write_project(tmp_path / "timed", {"twice": scale_by(2).replace("64x", "20000x")}, ["sim"])
    (timed / "peers.py").write_text("import no_such_framework")
    refused = farm_command("pack-check", timed, "--timed", checked, "-o", archive := tmp_path / "check.pyz")
    assert (refused.returncode, "add cannot be timed" in refused.stderr, archive.exists()) == (2, True, False)
    assert "Packed 2 kernels" in farm_command("pack-check", checked, "--timed", timed, "-o", archive).stdout
    _, kernel, copy, note, counts = subprocess.check_output([sys.executable, archive], text=True).splitlines()
    assert re.fullmatch(r"twice +[\d.]+ +[\d.]+ +\d+% +- +-", kernel)
    assert copy.startswith("a copy of 80,000 bytes")
    assert ("No module named 'no_such_framework'" in note, counts) == (True, "sim: 2 passed, 0 failed")
