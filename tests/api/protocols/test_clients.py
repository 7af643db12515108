"""Real tools build cold, lose their own caches, and then hit on the farm."""

import contextlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farm.client.transport import CHECKSUM_HEADER
from farm.tool_caches.remote_store import RemoteStore
from tests.support import blob_path, need_program, rows, sha256
from tests.support.bazel import ACTIONS, BazelProject
from tests.support.fresh_machine import JAX_COLD, JAX_WARM, run_inductor, run_jax
from tests.support.server import Server
from tests.support.services import free_port

SOURCES = {f"unit{number}.c": f"int triple{number}(int x) {{ return 3 * x + {number}; }}\n" for number in range(3)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("clients"), "--max-blob-size", "32MiB")) as running:
        running.writer, running.reader = running.token("main", "cache-write"), running.token("pulls", "read")
        running.http.headers["Authorization"] = f"Bearer {running.reader}"
        yield running


def run(*command, cwd, **environment):
    """Without the developer's own settings or proxies."""
    variables = {"PATH": os.environ["PATH"], "HOME": str(cwd), **environment}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def compile_all(launcher, folder, sources, **environment):
    for name, text in sources.items():
        (folder / name).write_text(text)
        (folder / name).with_suffix(".o").unlink(missing_ok=True)
        run(launcher, need_program("cc"), "-O1", "-c", name, "-o", name[:-1] + "o", cwd=folder, **environment)
    return {name: (folder / name).with_suffix(".o").read_bytes() for name in sources}


def entries_in(server, namespace):
    return rows(server.home, f"SELECT artifacts FROM entries WHERE namespace = '{namespace}'")


@pytest.mark.parametrize("layout", ["subdirs", "flat", "bazel"])
def test_ccache_hits_and_repairs_a_damaged_entry(server, tmp_path, layout):
    ccache = need_program("ccache")

    def build(token):
        url = server.url.replace("//", f"//ci:{token}@")
        # ccache allows 100 ms to connect, which a machine that is busy with other tests may not keep.
        storage = f"{url}/ccache/{layout}|layout={layout}|connect-timeout=10000"
        settings = {"CCACHE_DIR": tempfile.mkdtemp(dir=tmp_path), "CCACHE_REMOTE_STORAGE": storage}
        objects = compile_all(ccache, tmp_path, SOURCES, **settings)
        counts = dict(map(str.split, run(ccache, "--print-stats", cwd=tmp_path, **settings).stdout.splitlines()))
        return int(counts["remote_storage_hit"]), objects

    assert build(server.reader)[0] == 0
    hits, cold = build(server.writer)
    assert (hits, build(server.reader)) == (0, (3, cold))
    for (artifacts,) in entries_in(server, "ccache"):
        if (path := blob_path(server.home, json.loads(artifacts)["body"])).exists():
            path.write_bytes(bytes(path.stat().st_size))
    assert (build(server.writer), build(server.reader)) == ((0, cold), (3, cold))


def test_sccache_hits_and_is_read_only_with_a_token_that_may_only_read(server, tmp_path):
    sccache = need_program("sccache")

    def build(token, sources=SOURCES):
        settings = {
            "SCCACHE_DIR": tempfile.mkdtemp(dir=tmp_path),
            "SCCACHE_SERVER_PORT": str(free_port()),
            "SCCACHE_WEBDAV_ENDPOINT": f"{server.url}/sccache",
            "SCCACHE_WEBDAV_TOKEN": token,
        }
        run(sccache, "--start-server", cwd=tmp_path, **settings)
        try:
            objects = compile_all(sccache, tmp_path, sources, **settings)
            stats = json.loads(run(sccache, "--show-stats", "--stats-format=json", cwd=tmp_path, **settings).stdout)
        finally:
            run(sccache, "--stop-server", cwd=tmp_path, **settings)
        assert "webdav" in stats["cache_location"]
        return sum(stats["stats"]["cache_hits"]["counts"].values()), objects

    hits, cold = build(server.writer)
    held = entries_in(server, "sccache")
    hits_again, warm = build(server.reader, {**SOURCES, "new.c": "int fresh;\n"})
    assert (hits, hits_again, cold.items() < warm.items()) == (0, 3, True)
    assert entries_in(server, "sccache") == held


@pytest.mark.large
def test_bazel_hits_and_builds_again_what_has_lost_a_file(server, tmp_path):
    build = BazelProject(tmp_path, f"{server.url}/bazel").build
    hits, cold = build(server.writer)
    assert (hits, build(server.reader, "--noremote_upload_local_results")) == (0, (ACTIONS, cold))
    blob_path(server.home, sha256(b"100\n")).unlink()
    hits, again = build(server.writer)
    assert (hits, again["small"] != cold["small"], again["large"]) == (ACTIONS - 1, True, cold["large"])


TRITON_SCRIPT = """
import hashlib
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + offsets, 2 * tl.load(values + offsets))

triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
source = triton.compiler.ASTSource(double, {"values": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 128})
print(hashlib.sha256(triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]).hexdigest())
"""


@pytest.mark.large
def test_triton_hits_and_takes_an_outage_or_a_lost_file_for_a_miss(server, tmp_path):
    Path(tmp_path, "kernel.py").write_text(TRITON_SCRIPT)

    def build(token, url=server.url):
        settings = {
            "TRITON_CACHE_DIR": tempfile.mkdtemp(dir=tmp_path),
            "TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager",
            "TRITON_REMOTE_CACHE_BACKEND": "farm.triton_cache:Backend",
        }
        done = run(sys.executable, "kernel.py", cwd=tmp_path, FARM_SERVER=url, FARM_TOKEN=token, **settings)
        return *done.stdout.split(), done.stderr.count("kernel-farm's cache")

    was_hit, cubin, warnings = build(server.reader)
    assert (was_hit, warnings, entries_in(server, "triton")) == ("False", 0, [])
    assert (build(server.writer), build(server.reader)) == (("False", cubin, 0), ("True", cubin, 0))
    assert build(server.writer, f"http://127.0.0.1:{free_port()}") == build("farm_wrong") == ("False", cubin, 1)
    blob_path(server.home, cubin).unlink()
    assert (build(server.writer), build(server.reader)) == (("False", cubin, 0), ("True", cubin, 0))


def test_jax_compiles_nothing_on_a_second_machine(server, tmp_path):
    assert run_jax(server, tmp_path, "2") == JAX_COLD
    before = server.metric("farm_lookups_total", namespace="jax", result="hit")
    assert run_jax(server, tmp_path, "2", FARM_TOKEN=server.reader) == JAX_WARM
    assert server.metric("farm_lookups_total", namespace="jax", result="hit") == before + 2


# This is cheap because it is one process, its graph has no C++, and its C++ has no headers.
INDUCTOR_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from torch._inductor.utils import fresh_cache

class Choice(str):
    hash_key = str.upper

def work(seconds):
    config.cpp.vec_isa_ok = False
    torch._dynamo.reset()
    with fresh_cache():
        assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]
        assert codecache.CppCodeCache.load('extern "C" int answer() { return 42; }').answer() == 42
        timings = codecache.PersistentCache().lookup([Choice("a")], "mm", "2x2", lambda _: {Choice("a"): seconds})
        remote_cache.RemoteFxGraphCache("narrow").put("key", {"width": 1})
    return take_counts() | {"timings": timings}

cold = work(1.0)
# Inductor's settings are per thread, and the one call must hold for them all.
warm = ThreadPoolExecutor().submit(work, 2.0).result()

cache = remote_cache.RemoteFxGraphCache("narrow")
before = cache.get("key")
cpu_vec_isa.valid_vec_isa_list().append(cpu_vec_isa.VecAVX2())
print(json.dumps({"cold": cold, "warm": warm, "with other vectors": [before, cache.get("key")]}))
"""


def test_inductors_graphs_binaries_and_timings_come_from_the_farm(server, tmp_path):
    assert run_inductor(server, tmp_path, INDUCTOR_SCRIPT, TORCHINDUCTOR_COMPILE_THREADS="1") == {
        "cold": {"graphs": [0, 1], "autograd": [0, 1], "compiles": 1, "timings": {"a": 1.0}},
        "warm": {"graphs": [1, 0], "autograd": [1, 0], "compiles": 0, "timings": {"a": 1.0}},
        "with other vectors": [{"width": 1}, None],
        "warnings": 0,
    }


@pytest.mark.parametrize("size", [0, 1, 20 * 2**20])
def test_what_a_writer_puts_a_reader_gets(server, size, caplog):
    name, data = f"jax/größe {size}?", random.Random(size).randbytes(size)
    reader = RemoteStore(server.url, server.reader)
    reader.put(name, data)
    assert reader.get(name) is None
    RemoteStore(server.url, server.writer).put(name, data)
    assert (reader.get(name) == data, caplog.messages) == (True, [])


def test_a_refused_write_stops_no_other(server, caplog):
    store = RemoteStore(server.url, server.token("narrow", "cache-write:jax,cache-write:inductor"))
    entries = {"triton/a": b"1", "jax/huge": bytes(33 * 2**20), "jax/huge too": bytes(33 * 2**20), "inductor/a": b"2"}
    for name, data in entries.items():
        store.put(name, data)
    assert [store.get(name) for name in entries] == [None, None, None, b"2"]
    assert ["refused an entry" in text for text in caplog.messages] == [True]


def test_a_blob_that_is_damaged_in_the_store_misses_and_is_repaired(server):
    store = RemoteStore(server.url, server.writer)
    store.put("jax/damaged", b"machine code")
    blob_path(server.home, sha256(b"machine code")).write_bytes(b"machine c0de")
    assert store.get("jax/damaged") is None
    store.put("jax/damaged", b"machine code")
    assert store.get("jax/damaged") == b"machine code"


def test_the_server_refuses_an_upload_that_was_damaged_on_its_way(server):
    headers = {"Authorization": f"Bearer {server.writer}", CHECKSUM_HEADER: sha256(b"sent")}
    assert server.http.put("/jax/garbled", content=b"came", headers=headers).status_code == 400
    assert server.http.get("/jax/garbled").status_code == 404


def test_threads_and_forks_each_get_their_own_answers(server):
    store = RemoteStore(server.url, server.writer)

    def round_trips(who):
        for name in (f"jax/{who}/{number}" for number in range(5)):
            store.put(name, name.encode())
            assert store.get(name) == name.encode()

    round_trips("parent")
    with ThreadPoolExecutor(3) as threads:
        running = threads.map(round_trips, "abc")
        children = [multiprocessing.get_context("fork").Process(target=round_trips, args=who) for who in "de"]
        for child in children:
            child.start()
        list(running)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.parametrize("token", [None, "farm_wrong"])
def test_a_refused_token_is_a_miss_with_one_warning(server, token, caplog):
    store = RemoteStore(server.url, token)
    for _ in range(3):
        assert store.get("jax/a") is None
        store.put("jax/a", b"1")
    assert len(caplog.messages) == 1


def test_the_frameworks_entries_are_listed_and_evicted_like_any_other(server):
    store, names = RemoteStore(server.url, server.writer), ("jax/listed", "inductor/listed")
    for name in names:
        store.put(name, name.encode())
        assert server.http.get("/cache", params={"namespace": name.partition("/")[0]}).status_code == 200
    assert {"jax", "inductor"} <= server.http.get("/v1/admin/stats").json()["namespaces"].keys()
    admin = {"Authorization": f"Bearer {server.token('admin', 'admin')}"}
    server.http.post("/v1/admin/gc", json={"max_size": 1, "grace": 0}, headers=admin).raise_for_status()
    assert [store.get(name) for name in names] == [None, None]
