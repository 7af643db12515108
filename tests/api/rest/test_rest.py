"""The REST routes, and the client and commands that use them, on a real server."""

import codecs
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import farm
from cache.maintenance.garbage_collection import Policy, collect
from farm.build.delivery import build_and_deliver
from farm.build.embedded_farm import EmbeddedFarm
from farm.cache_access.connections import open_cache
from farm.client.remote_farm import RemoteFarm
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations
from tests.support import (
    ADD,
    CRASHES,
    ROOT,
    artifacts_of,
    blob_path,
    build_counts,
    farm_command,
    files_under,
    scale_by,
    scalings,
    sha256,
    tf_op,
    wait_until,
    write_project,
)
from tests.support.graphs import VECTOR, Graph, assert_ranks, ranking
from tests.support.server import GET, Server
from workers.pools.local import LocalPool
from workers.spec.messages import Limits

KERNEL = {"name": "k", "source": ADD}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("served"), "--workers", "2")) as running:
        yield running


def finished(server, body):
    accepted = server.http.post("/v1/jobs", json=body)
    assert accepted.status_code == 202, accepted.text
    path = accepted.headers["location"]
    assert path == f"/v1/jobs/{accepted.json()['id']}"
    wait_until(lambda: server.http.get(path).json()["state"] not in ("queued", "running"))
    return server.http.get(path).json()


def test_a_job_gives_artifacts_that_can_be_fetched(server):
    body = {"kernels": [{**KERNEL, "options": {"tile_sizes": [64]}}], "targets": ["SM_80", "gfx942"]}
    job = finished(server, body)
    assert [job[name] for name in ("state", "shards", "hits", "compiled", "failed")] == ["succeeded", 2, 0, 2, 0]
    result, local = job["results"][0], farm.compile(ADD, "sm_80", tile_sizes=[64])
    assert [result[name] for name in ("kernel", "target", "state", "key", "error")] == [
        "k",
        "sm_80",
        "compiled",
        local.key,
        None,
    ]
    path = f"/v1/blobs/{result['artifacts']['cubin']}"
    blob = server.http.get(path)
    assert (blob.content, "immutable" in blob.headers["cache-control"]) == (local.device_binary, True)
    assert server.http.head(path).headers["content-length"] == str(len(blob.content))
    assert server.http.get(path, headers={"If-None-Match": blob.headers["etag"]}).status_code == 304
    assert finished(server, body)["hits"] == 2


def test_a_source_may_be_sent_once_and_named_by_digest(server):
    source = scale_by(77).encode()
    body = {"kernels": [{"name": "k", "source_digest": sha256(source)}], "targets": ["sim"]}
    assert "send it to PUT" in server.http.post("/v1/jobs", json=body).json()["detail"]
    assert server.http.put(f"/v1/blobs/{sha256(source)}", content=source + b" ").status_code == 400
    assert server.http.head(f"/v1/blobs/{sha256(source)}").status_code == 404
    assert server.http.put(f"/v1/blobs/{sha256(source)}", content=source).status_code == 201
    assert finished(server, body)["state"] == "succeeded"


def test_bad_kernels_fail_alone(server):
    sources = {"good": scale_by(5), "unsupported": tf_op("Unique"), "deep": CRASHES}
    job = finished(
        server, {"kernels": [{"name": name, "source": text} for name, text in sources.items()], "targets": ["sm_80"]}
    )
    good, unsupported, deep = job["results"]
    assert (job["state"], job["failed"], good["state"]) == ("failed", 2, "compiled")
    assert unsupported["error"].startswith("unsupported:2:9: error [legalize]")
    assert (deep["failure"]["kind"], "SIGSEGV" in deep["error"]) == ("crash", True)


def test_results_are_paged_past_a_thousand(server):
    kernels = [{"name": f"k{number}", "source": ADD} for number in range(1001)]
    first = finished(server, {"kernels": kernels, "targets": ["sm_75"]})
    assert (len(first["results"]), first["next_offset"], first["shards"]) == (1000, 1000, 1001)
    with farm.Client(server.url) as client:
        assert [result.kernel for result in client.job(first["id"]).results] == [kernel["name"] for kernel in kernels]


@pytest.mark.parametrize(
    ("kernels", "targets", "says"),
    [
        ([KERNEL], ["host"], "name a concrete target"),
        ([KERNEL], ["sm80"], "Did you mean 'sm_80'?"),
        ([KERNEL], [], "has no targets"),
        ([], ["sim"], "at least 1 item"),
        ([KERNEL, KERNEL], ["sim"], "two kernels are named 'k'"),
        ([{"name": "k"}], ["sim"], "either `source` or `source_digest`"),
        ([{**KERNEL, "option": {}}], ["sim"], "Did you mean 'options'?"),
        ([{**KERNEL, "options": {"tile_size": 4}}], ["sim"], "Did you mean 'tile_sizes'?"),
        ([{**KERNEL, "name": "../up"}], ["sim"], "cannot name a kernel"),
        ([{**KERNEL, "name": ".."}], ["sim"], "cannot name a kernel"),
        (
            [{"name": f"k{n}", "source": ""} for n in range(25_001)],
            ["sm_80", "sm_86", "sm_89", "sm_90"],
            "limit is 100,000",
        ),
    ],
    ids=range(11),
)
def test_a_bad_job_is_a_problem_that_names_the_cause(server, kernels, targets, says):
    response = server.http.post("/v1/jobs", json={"kernels": kernels, "targets": targets})
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert says in response.json()["detail"]


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("POST", "/v1/jobs", {"content": b"{", "headers": {"Content-Type": "application/json"}}, 400),
        ("POST", "/v1/jobs", {"content": b"{}", "headers": {"Content-Type": "text/plain"}}, 415),
        ("GET", "/v1/jobs/nothing", {}, 404),
        ("POST", "/v1/jobs", {"content": b"[" * 100_000, "headers": {"Content-Type": "application/json"}}, 400),
        ("POST", "/v1/jobs", {"content": (b" " * 2**20 for _ in range(257))}, 413),
        ("GET", "/v1/jobs/%00", {}, 404),
        ("GET", f"/v1/jobs/{'0' * 32}/events", {}, 404),
        ("DELETE", f"/v1/jobs/{'0' * 32}", {}, 404),
        ("POST", "/v1/cache/lookup", {"json": {"keys": ["abc"]}}, 422),
        ("GET", f"/v1/cache/{'0' * 64}", {}, 404),
        ("GET", "/v1/blobs/not-a-digest", {}, 422),
        ("GET", f"/v1/blobs/{'0' * 64}", {}, 404),
        ("GET", "/healthz", {"headers": {"Host": "rebound.example"}}, 403),
        ("GET", "/healthz", {"headers": {"Origin": "http://other.example"}}, 403),
    ],
)
def test_a_bad_request_is_a_problem_too(server, method, path, options, status):
    response = server.http.request(method, path, **options)
    assert (response.status_code, response.json()["status"]) == (status, status)


def test_the_interface_describes_itself(server):
    assert {"/v1/jobs", "/v1/jobs/{id}", "/v1/blobs/{sha256}"} <= server.http.get("/openapi.json").json()[
        "paths"
    ].keys()


def test_a_build_on_the_server_writes_what_a_local_one_does_and_mends_damage(server, tmp_path):
    write_project(tmp_path, {"a": scale_by(11)}, ["sm_90", "gfx90a", "host"])
    (tmp_path / "b.mlir").write_bytes(codecs.BOM_UTF8 + scale_by(12).replace("\n", "\r\n").encode())
    with (tmp_path / "farm.toml").open("a") as manifest:
        manifest.write("when.gfx90a.tile_sizes = [128]")
    assert build_counts("build", "--server", server.url, "-o", "served", cwd=tmp_path) == (0, 6, 0)
    # Each has a cache of its own, or it would find what the first one downloaded.
    assert build_counts("build", "-o", "local", cwd=tmp_path, FARM_HOME=str(tmp_path / "second")) == (0, 6, 0)
    assert files_under(tmp_path / "served") == files_under(tmp_path / "local")

    cubin = (tmp_path / "served/a/sm_90.cubin").read_bytes()
    next(server.home.glob(f"blobs/*/{sha256(cubin)}")).write_bytes(cubin[::-1])
    third = {"FARM_SERVER": server.url, "FARM_HOME": str(tmp_path / "third")}
    assert build_counts("build", "-o", "again", cwd=tmp_path, **third) == (5, 1, 0)
    assert files_under(tmp_path / "again") == files_under(tmp_path / "local")


def test_twenty_clients_submit_one_job_at_once_and_each_shard_compiles_once(server):
    kernels, before = scalings(range(1000, 1010)), server.metric("farm_compile_seconds_count")
    together = threading.Barrier(20)

    def build(_):
        with farm.Client(server.url) as client:
            together.wait()
            return client.wait(client.submit(kernels, "sm_80, gfx942"))

    with ThreadPoolExecutor(20) as threads:
        jobs = list(threads.map(build, range(20)))
    assert (len({job.id for job in jobs}), {job.state for job in jobs}) == (20, {"succeeded"})
    assert sum(job.compiled for job in jobs) == server.metric("farm_compile_seconds_count") - before == 20
    assert all(artifacts_of(job) == artifacts_of(jobs[0]) for job in jobs)


def test_one_kernel_overtakes_a_large_job_which_is_then_cancelled(server):
    client = server.client
    large = client.submit(scalings(range(10_000, 12_500)), "sm_80, sm_90, gfx90a, gfx942")
    wait_until(lambda: server.http.get(f"/v1/jobs/{large}?limit=0").json()["compiled"])
    assert client.wait(client.submit(scalings([2000]), "sm_80")).state == "succeeded"
    assert [each.id for each in client.jobs(state="running")] == [large]

    with contextlib.ExitStack() as opened:
        watchers = [opened.enter_context(server.connect(GET.format(f"/v1/jobs/{large}/events"))) for _ in range(150)]
        streams = [opened.enter_context(each.makefile("rb")) for each in watchers]
        events = [(line for line in stream if line.startswith(b"data:")) for stream in streams]
        assert all(b'"running"' in next(each) for each in events)
        assert f"{large} is cancelled" in farm_command("cancel", large, "--server", server.url).stdout
        assert all(any(b'"state":"cancelled"' in line for line in each) for each in events)
    job = client.job(large)
    assert (job.state, job.compiled + job.cancelled, job.compiled < 2000) == ("cancelled", 10_000, True)
    assert {result.state for result in job.results} == {"compiled", "cancelled"}
    listed = farm_command("jobs", "--state", "cancelled", FARM_SERVER=server.url).stdout.splitlines()
    assert listed[1].split()[:3] == [large, "cancelled", "10,000"]


def test_events_follow_a_job_to_its_end(server):
    job = server.client.submit(scalings(range(3000, 3030)), "sm_80, gfx942")
    *earlier, last = server.client.events(job)
    counts = [each.compiled for each in earlier]
    assert (last.state, last.compiled, counts == sorted(counts), counts[0] < 60) == ("succeeded", 60, True, True)
    assert server.http.get(f"/v1/jobs/{job}/events").headers["content-type"].startswith("text/event-stream")
    assert server.client.cancel(job).state == "succeeded"


def test_a_submission_is_repeated_under_its_idempotency_key(server):
    def submit(factor):
        return server.client.submit(scalings([factor]), "sim", idempotency_key="nightly 42")

    assert submit(1) == submit(1)
    with pytest.raises(farm.UsageError, match="already started another job"):
        submit(2)


def test_a_lookup_agrees_with_a_build_and_compiles_nothing(server):
    client, source = server.client, scale_by(4000)
    kernels = [{"name": "k", "source": source}, {"name": "bad", "source": tf_op("Unique", "f64")}]
    before = client.lookup(kernels, "sm_80")
    assert (before.hits, [each.state for each in before.results]) == (0, ["miss", "miss"])
    assert server.http.head(f"/v1/cache/{before.results[0].key}").status_code == 404
    built, failed = client.wait(client.submit(kernels, "sm_80")).results
    assert built.state == "compiled"

    kernels[0]["source"] = codecs.BOM_UTF8 + f"// é\n{source}".encode()
    hit, known = client.lookup(kernels, "sm_80").results
    assert (hit.state, hit.key, hit.artifacts) == ("hit", built.key, built.artifacts)
    assert (known.state, known.error) == ("failed", failed.error)
    by_key = client.lookup_keys([built.key, "0" * 64])
    assert (by_key.shards, by_key.hits, [each.artifacts for each in by_key.results]) == (2, 1, [built.artifacts, {}])
    assert (client.entry(built.key).metadata, client.entry("0" * 64)) == (built.metadata, None)


def test_the_server_shows_its_workers_health_metrics_and_log(server):
    job = server.client.wait(server.client.submit(scalings([5000]), "sm_80"))
    shown = server.http.get("/v1/workers").json()
    assert [each["toolchain"] for each in shown["workers"]] == [shown["toolchain"]] * 2
    assert server.http.get("/healthz").json()["parts"] == {"index": "ok", "store": "ok", "workers": "ok"}
    assert server.metric("farm_workers") == 2
    assert server.metric("farm_stage_seconds_total", stage="device") > 0
    assert server.metric("farm_http_requests_total", route="/v1/jobs/{id}", status="200") > 0
    events = [each["event"] for each in server.events() if each.get("job") == job.id]
    assert events == ["a job was accepted", "a job finished"]


def test_the_servers_ray_runs_without_its_helpers(server):
    """They are left out by patching Ray's private functions, which would do nothing if Ray renamed them."""
    assert server.named("monitor.py") + server.named("dashboard/dashboard.py") == []
    assert {process.name() for process in server.named("agent.py")} - {"sh"} == {"raylet"}


def test_the_cache_commands_work_on_the_server(server):
    (result,) = server.client.wait(server.client.submit(scalings([6000]), "sm_80")).results

    def cache(*arguments):
        return json.loads(farm_command("cache", *arguments, "--json", FARM_SERVER=server.url).stdout)

    assert server.client.entry(result.key).parts["toolchain"] in cache("stats")["toolchains"]
    assert (cache("gc", "--max-size", "0")["entries"], cache("purge", "--key", result.key)["entries"]) == (0, 1)
    assert server.client.entry(result.key) is None


@pytest.mark.large
@pytest.mark.parametrize("targets", ["sm_80,gfx942", "sm_90,gfx90a"])
def test_tensorflows_whole_library_builds_for_both_vendors(server, targets):
    library = ("build", ROOT / "examples/tensorflow", "-t", targets, "--server", server.url)
    assert build_counts(*library) == (0, 1204, 0)
    assert build_counts(*library) == (1204, 0, 0)


@pytest.mark.parametrize("is_served", [True, False])
def test_eviction_without_grace_spares_what_a_build_is_reading_and_no_longer(server, tmp_path, is_served):
    kernels = read_manifest(write_project(tmp_path / "project", {"k": scale_by(6100)}, ["sm_80"]))
    local = Locations(str(tmp_path), tmp_path / "index.sqlite")

    def evict():
        return collect(cache, Policy(max_size=0, grace=0, keep_jobs=3600), sweep=False).entries

    def deliver(status):
        evict()
        return [builder.blob(digest) for digest in status.results[0].artifacts.values()]

    with contextlib.ExitStack() as opened:
        pool = opened.enter_context(contextlib.closing(LocalPool(1, Limits())))
        builder = RemoteFarm(server.url, None, local) if is_served else EmbeddedFarm(local, pool)
        cache = open_cache(Locations(str(server.home), server.home / "index.sqlite") if is_served else local)
        opened.callback(builder.close)
        opened.callback(cache.database.close)
        status, blobs = build_and_deliver(builder, lambda: builder.build(kernels, lambda status: None), deliver)
        assert set(map(sha256, blobs)) == set(status.results[0].artifacts.values())
        wait_until(evict, seconds=50)


def test_the_client_and_farm_compile_use_the_server(server, monkeypatch, home):
    with farm.Client(server.url) as client:
        (result,) = client.wait(client.submit([{"name": "k", "source": scale_by(13)}], "host")).results
        assert client.blob(result.artifacts["library"]).startswith(b"\x7fELF")
    monkeypatch.setenv("FARM_SERVER", server.url)
    program = farm.compile(scale_by(13))
    assert (program.cached, program.key) == (True, result.key)
    assert blob_path(home, result.artifacts["library"]).exists()


def test_a_jax_export_is_a_source_like_any_other(server):
    import jax

    jax.config.update("jax_platforms", "cpu")
    shape = jax.ShapeDtypeStruct((4,), "float32")
    source = jax.export.export(jax.jit(lambda unused, x: -x), platforms=["cuda", "rocm"])(shape, shape).serialize()
    kernels = [{"name": "whole", "source": source}, {"name": "cut", "source": source[:200]}]
    job = server.client.wait(server.client.submit(kernels, ["sm_80"]))
    results = {result.kernel: result for result in job.results}
    assert results["whole"].metadata["signature"]["kept_arguments"] == [False, True]
    assert "as a jax.export file it is damaged" in results["cut"].failure.message


def test_a_tier_builds_on_a_server_and_failures_name_the_users_files(server, tmp_path):
    (tmp_path / "model.mlir").write_text(ranking())
    graph = Graph(VECTOR, "tensor<4294967296xf32>")
    (tmp_path / "huge.mlir").write_text(graph.returning(graph.op("Unknown", "%x0"), graph.op("Exp", "%x1")))
    (tmp_path / "typo.mlir").write_text(ADD.replace("%x1)", "%z)"))
    (tmp_path / "farm.toml").write_text('[[kernel]]\nsource = "*.mlir"\ntier = "all"\n')
    done = farm_command("build", "-t", "sim", "--server", server.url, "-o", "out", cwd=tmp_path)
    assert done.returncode == 1
    assert "2 compiled, 2 failed" in done.stdout
    assert "typo.mlir:2:" in done.stderr
    assert "huge.mlir: error" in done.stderr
    assert_ranks(tmp_path / "out" / "model.remaining.mlir", tmp_path / "out")
