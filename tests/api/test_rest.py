import codecs
import hashlib

import pytest

import farm
from tests.support import (
    ADD,
    CRASHES,
    ROOT,
    build_counts,
    farm_command,
    files_under,
    scale_by,
    tf_op,
    wait_until,
    write_project,
)

KERNEL = {"name": "k", "source": ADD}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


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
    sources = {"good": scale_by(5), "unsupported": tf_op("MatMul"), "deep": CRASHES}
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
        ("GET", "/v1/blobs/not-a-digest", {}, 422),
        ("GET", f"/v1/blobs/{'0' * 64}", {}, 404),
        ("PUT", f"/v1/blobs/{'0' * 64}", {"content": (b" " * 2**20 for _ in range(65))}, 413),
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
    farm_command("build", "-o", "local", cwd=tmp_path)
    assert files_under(tmp_path / "served") == files_under(tmp_path / "local")

    cubin = (tmp_path / "served/a/sm_90.cubin").read_bytes()
    next(server.home.glob(f"blobs/*/{sha256(cubin)}")).write_bytes(cubin[::-1])
    assert build_counts("build", "-o", "again", cwd=tmp_path, FARM_SERVER=server.url) == (5, 1, 0)
    assert files_under(tmp_path / "again") == files_under(tmp_path / "local")


def test_tensorflows_whole_library_builds_for_four_gpus(server):
    library = ("build", ROOT / "examples/tensorflow", "--server", server.url)
    assert build_counts(*library) == (0, 2408, 0)
    assert build_counts(*library) == (2408, 0, 0)


def test_the_client_and_farm_compile_use_the_server(server, monkeypatch, home):
    with farm.Client(server.url) as client:
        (result,) = client.wait(client.submit([{"name": "k", "source": scale_by(13)}], "host")).results
        assert client.blob(result.artifacts["library"]).startswith(b"\x7fELF")
    monkeypatch.setenv("FARM_SERVER", server.url)
    program = farm.compile(scale_by(13))
    assert (program.cached, program.key, home.exists()) == (True, result.key, False)
