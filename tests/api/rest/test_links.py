"""Links on a server: through REST, the commands, the dashboard and archives."""

import json

import numpy as np
import pytest

from tests.support import ADD, farm_command, function, rows, scale_by, sha256, wait_until, write_project
from tests.support.native import tf_to_kernel


def test_a_link_builds_what_it_lacks_and_has_a_page(server, tmp_path):
    kernels = [{"name": "k 1", "source": scale_by(5)}]
    (result,) = server.client.wait(job := server.client.submit_links(kernels, "sm_80,gfx942")).results
    assert (result.kernel, result.target, result.state) == ("k 1", "link", "compiled")
    assert result.artifacts.keys() == {"object", "library", "header", "fatbin", "bundle"}
    assert (result.metadata["symbol"], result.metadata["targets"]) == ("farm_kernel_k_1", ["sm_80", "gfx942"])

    # From shards that are in the cache, the bytes are the same.
    project = write_project(tmp_path, {"k 1": scale_by(5)}, ["gfx942", "sm_80"])
    assert farm_command("build", project, "--link", tmp_path / "c").returncode == 0
    assert (tmp_path / "c/farm_k_1.o").read_bytes() == server.client.blob(result.artifacts["object"])

    for path in (f"/jobs/{job}/shards/0", f"/cache/{result.key}"):
        assert "libfarm_k_1.so" in server.http.get(path).text
    assert [server.http.get(path).status_code for path in (f"/jobs/{job}", f"/cache/{result.key}/stages/x")] == [
        200,
        404,
    ]


def test_a_link_of_a_kernel_that_does_not_compile_has_its_diagnostic(server):
    job = server.client.wait(server.client.submit_links([{"name": "k", "source": ADD.replace("AddV2", "Ad")}], "sm_80"))
    assert (job.state, job.results[0].failure.line) == ("failed", 2)
    assert "is not supported" in server.http.get(f"/jobs/{job.id}/shards/0").text
    twice = {"kernels": [{"name": "k", "source": ADD}, {"name": "k", "source": ADD + " "}], "targets": ["sm_80"]}
    assert server.http.post("/v1/links", json=twice).status_code == 422


@pytest.mark.parametrize("is_embedded", [True, False])
def test_a_servers_link_brings_its_weights_in_the_object_or_beside_it(server, tmp_path, is_embedded):
    values = np.arange(2048 if is_embedded else 2**21 + 1, dtype=np.float32)
    type_, name = f"tensor<{len(values)}xf32>", 'a "/../ %s é'
    lines = [
        f"%w = stablehlo.constant dense_resource<{json.dumps(name, ensure_ascii=False)}> : {type_}",
        f"%y0 = stablehlo.add %x0, %w : {type_}",
    ]
    project = write_project(tmp_path, {"k": function([type_], [type_], *lines)})
    np.savez(project / "k.npz", **{name: values})
    done = farm_command("build", project, "--link", tmp_path / "c", FARM_SERVER=server.url)
    assert done.returncode == 0, done.stderr
    holder = "farm_k.o" if is_embedded else f"weights/{sha256(values.tobytes())}"
    assert values.tobytes() in (tmp_path / "c" / holder).read_bytes()
    assert (tmp_path / "c/weights").exists() != is_embedded
    assert name.encode() + b"\0" in (tmp_path / "c/farm_k.o").read_bytes()


def test_a_link_waits_for_shards_that_are_on_their_way(server):
    kernels = [{"name": f"k{factor}", "source": scale_by(factor)} for factor in range(100, 112)]
    server.client.submit(kernels, "sm_80")
    links = server.client.submit_links(kernels[-1:], "sm_80", priority=100)
    wait_until(lambda: server.client.job(links).state == "succeeded")
    assert server.client.lookup(kernels[-1:], "sm_80").hits == 1


def test_commands_link_on_the_server_and_the_entries_travel_in_archives(server, tmp_path, home, monkeypatch):
    monkeypatch.setenv("FARM_SERVER", server.url)
    assert tf_to_kernel(tmp_path, "--arch=sm_86").returncode == 0
    assert [job.shards for job in server.client.jobs(limit=2)] == [1, 1]
    assert (tmp_path / "op.o").read_bytes() == server.client.blob(
        server.client.job(server.client.jobs(limit=1)[0].id).results[0].artifacts["object"]
    )
    project = write_project(tmp_path / "project", {"add": ADD})
    assert (
        json.loads(farm_command("build", project, "--link", tmp_path / "c", "--json").stdout)["links"]["compiled"] == 1
    )

    monkeypatch.delenv("FARM_SERVER")
    assert farm_command("cache", "export", tmp_path / "all.zip").returncode == 0
    assert farm_command("cache", "import", tmp_path / "all.zip", FARM_HOME=str(tmp_path / "other")).returncode == 0
    assert [
        json.loads(parts)["target"] for (parts,) in rows(tmp_path / "other", "SELECT parts FROM entry_details")
    ] == ["link"]
