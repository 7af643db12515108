"""Faults that other compile caches have shipped. Those that are tested elsewhere:

An incomplete key           test_toolchain.py, test_the_program_the_target_and_each_option_change_the_key
`native` hashed as a word   test_host_is_resolved_before_it_is_hashed
Half an output              test_half_an_output_is_not_taken_for_a_whole_one
Eviction of what is in use  test_eviction_spares_what_was_just_hit_or_written
A killed lock holder        test_a_killed_holders_lease_expires_and_its_late_word_does_no_harm
Merged requests             test_cancelling_one_waiter_leaves_the_other_its_task_even_across_a_restart,
                            test_the_highest_priority_among_a_tasks_waiters_applies
"""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import farm
from cache.stores.store import blob_name
from farm.build.delivery import build_and_deliver
from farm.build.embedded_farm import EmbeddedFarm
from farm.cache_access.connections import open_cache
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import (
    ADD,
    build_counts,
    chain,
    farm_command,
    files_under,
    rows,
    scale_by,
    scalings,
    sha256,
    write_project,
)
from tests.support.caches import harm
from tests.support.server import Server
from workers.pools.local import LocalPool
from workers.spec.messages import Limits


@pytest.fixture(scope="module")
def on_s3(tmp_path_factory, minio):
    store = minio.new_store()
    with contextlib.closing(Server(tmp_path_factory.mktemp("s3"), "--store", store, "--workers", "1")) as server:
        server.cache = open_cache(Locations(store, next(server.home.glob("index-*.sqlite"))))
        with contextlib.closing(server.cache.database):
            yield server


def build_one(server, factor):
    return server.client.wait(server.client.submit(scalings([factor]), "sm_80")).results[0]


def test_two_checkouts_in_two_processes_compile_once_and_get_equal_bytes(tmp_path, home):
    for name in ("alice", "bob"):
        located = ADD.replace("\n  return", f' loc("{tmp_path}/{name}/model.py":3:4)\n  return')
        write_project(tmp_path / name, {"k": located}, ["sm_80", "gfx942", "host"])
    assert [build_counts("build", "-o", "out", cwd=tmp_path / name) for name in ("alice", "bob")] == [
        (0, 3, 0),
        (3, 0, 0),
    ]
    # Under `env`, the command starts a compiler that has no address in common with the first.
    assert build_counts("build", "-o", "alone", "--store", "own", cwd=tmp_path / "bob", under=["env"]) == (0, 3, 0)
    built = files_under(tmp_path / "alice/out")
    assert built == files_under(tmp_path / "bob/alone")
    assert not any(tmp_path.name.encode() in data for data in built.values())


def test_the_bytes_that_were_hashed_are_the_bytes_compiled(tmp_path):
    write_project(tmp_path, {"k": scale_by(2)})
    kernels, store = read_manifest(tmp_path, ()), tmp_path / "store"
    edits = [tmp_path / "k.mlir", store / blob_name(sha256(scale_by(2).encode()))]

    def edit_once_keyed(_):
        while edits:
            edits.pop().write_text(scale_by(3))

    with contextlib.closing(LocalPool(1, Limits())) as pool:
        embedded = EmbeddedFarm(Locations(str(store), tmp_path / "index"), pool)
        status, _ = build_and_deliver(embedded, lambda: embedded.build(kernels, edit_once_keyed), lambda status: None)
    expected = farm.compile(scale_by(2), "sm_80")
    assert (edits, status.results[0].key, status.results[0].artifacts) == (
        [],
        expected.key,
        expected.metadata["artifacts"],
    )


@pytest.mark.parametrize("left", [None, b"\x7fELF"], ids=["evicted", "truncated"])
def test_a_hit_whose_blob_is_not_whole_on_s3_is_never_served_and_the_same_build_repairs_it(on_s3, tmp_path, left):
    factor = 10 + bool(left)
    digest = build_one(on_s3, factor).artifacts["cubin"]
    harm(on_s3.cache, blob_name(digest), left)
    project = write_project(tmp_path, {"k": scale_by(factor)})
    assert build_counts("build", "--server", on_s3.url, "-o", "out", cwd=project) == (0, 1, 0)
    assert sha256((tmp_path / "out/k/sm_80.cubin").read_bytes()) == sha256(on_s3.client.blob(digest)) == digest


@pytest.mark.parametrize("left", [None, b"\x7fELF"], ids=["evicted", "truncated"])
def test_a_job_that_reads_nothing_does_not_count_a_lost_blob_on_s3_as_a_hit(on_s3, left):
    digest = build_one(on_s3, factor := 12 + bool(left)).artifacts["cubin"]
    harm(on_s3.cache, blob_name(digest), left)
    assert [build_one(on_s3, factor).state for _ in range(2)] == ["compiled", "hit"]
    assert sha256(on_s3.client.blob(digest)) == digest


@pytest.mark.parametrize(("factor", "command"), [(14, ["build", "--cached-only"]), (15, ["lookup"])])
def test_a_command_that_only_looks_up_does_not_count_a_lost_blob_on_s3_as_a_hit(on_s3, tmp_path, factor, command):
    built = build_one(on_s3, factor)
    harm(on_s3.cache, blob_name(built.artifacts["cubin"]), None)
    done = farm_command(*command, write_project(tmp_path, {"k": scale_by(factor)}), "--json", "--server", on_s3.url)
    assert (done.returncode, json.loads(done.stdout)["hits"]) == (1, 0)
    assert on_s3.client.lookup_keys([built.key]).hits == 0


def test_a_lookup_that_must_check_its_blobs_fails_while_the_bucket_does_not_answer(on_s3, minio):
    body = {"keys": [build_one(on_s3, 16).key]}
    with minio.stopped():
        answers = [on_s3.http.post(f"/v1/cache/lookup?check_blobs={check}", json=body) for check in ("always", "try")]
    assert (answers[0].status_code, answers[1].json()["hits"]) == (503, 1)


def test_fifty_cold_readers_at_once_all_succeed(on_s3):
    digest, together = build_one(on_s3, 20).artifacts["cubin"], threading.Barrier(50)

    def read(_):
        with httpx.Client(trust_env=False, verify=False, timeout=60) as http:
            together.wait()
            return sha256(http.get(f"{on_s3.url}/v1/blobs/{digest}").content)

    with ThreadPoolExecutor(50) as threads:
        assert set(threads.map(read, range(50))) == {digest}


def test_lookups_make_no_s3_call(on_s3, minio):
    built = build_one(on_s3, 30)
    with minio.stopped(), farm.Client(on_s3.url, retry_seconds=0) as client:
        assert client.lookup_keys([built.key, "0" * 64]).hits == 1
        assert client.lookup(scalings([30, 31]), "sm_80").hits == 1
        assert client.entry(built.key).artifacts == built.artifacts
        assert on_s3.http.head(f"/v1/blobs/{built.artifacts['cubin']}").status_code == 200
        assert client.wait(client.submit(scalings([30]), "sm_80")).hits == 1


def test_a_time_out_or_a_store_that_refuses_is_not_cached(tmp_path, home):
    write_project(tmp_path, {"k": chain(60)})
    assert build_counts("build", cwd=tmp_path, FARM_COMPILE_SECONDS="0.001") == (0, 0, 1)
    (home / "entries").write_text("in the way")
    refused = farm_command("build", cwd=tmp_path)
    assert (refused.returncode, "not kept: cannot write to the store" in refused.stderr) == (0, True)
    (home / "entries").unlink()
    assert (rows(home, "SELECT * FROM diagnostics"), build_counts("build", cwd=tmp_path)) == ([], (0, 1, 0))
