"""`farm serve --ray`, on a real cluster."""

import shutil

import pytest

import farm
from tests.support import ADD, ROOT, scalings, wait_until, write_project
from tests.support.server import build_impatiently


def states(server):
    return {worker.node: worker.state for worker in server.client.workers()}


def failing_parts(server):
    return {part for part, state in server.http.get("/healthz").json()["parts"].items() if state != "ok"}


def test_the_pool_follows_nodes_refuses_another_toolchain_and_shows_its_backlog(cluster, start_server, tmp_path):
    server = start_server("--ray", cluster.address, "--workers", "8", FARM_WORKER_IDLE="3s", **cluster.environment)
    client = server.client
    with pytest.raises(farm.FarmUnavailable, match=r"no workers|timed out"):
        build_impatiently(server.url, write_project(tmp_path / "impatient", {"k": ADD}))
    for abandoned in client.jobs():
        client.cancel(abandoned.id)
    job = client.submit(scalings(range(6)), "sm_80, gfx942")
    assert (states(server), server.http.get("/healthz").status_code) == ({}, 200)
    wait_until(lambda: cluster.requested_cpus() == 3)

    for layer in ("cache", "workers"):
        shutil.copytree(ROOT / layer, tmp_path / "edited" / layer)
    with (tmp_path / "edited/workers/compiler/pipeline.py").open("a") as edited:
        edited.write("EDITED = True\n")
    (foreign,) = cluster.add_nodes(PYTHONPATH=str(tmp_path / "edited"))
    wait_until(lambda: states(server) == {foreign.id: "refused"})
    assert "its toolchain is not the server's: kernel-farm" in client.workers()[0].problem
    assert "workers: no worker can be used" in server.http.get("/healthz").json()["detail"]
    assert (client.job(job).compiled, "toolchain" in client.job(job).delay) == (0, True)

    (good,) = cluster.add_nodes()
    assert client.wait(job).compiled == 12
    wait_until(lambda: states(server) == {foreign.id: "refused", good.id: "resting"})
    assert ({each.node: each.compiled for each in client.workers()}[good.id], cluster.requested_cpus()) == (12, 0)
    foreign.kill()
    assert client.wait(client.submit(scalings([6]), "sm_80")).compiled == 1
    wait_until(lambda: states(server).keys() == {good.id})

    # Without Ray, all that needs no compiler still works.
    cluster.head.kill()
    wait_until(lambda: failing_parts(server) == {"workers"})
    assert client.lookup(scalings([0]), "sm_80").hits == 1
    (hit,) = client.wait(client.submit(scalings([0]), "sm_80")).results
    assert client.blob(hit.artifacts["cubin"]).startswith(b"\x7fELF")
    with pytest.raises(farm.FarmUnavailable, match=r"held up|timed out") as gave_up:
        build_impatiently(server.url, write_project(tmp_path / "impatient", {"k": ADD}))
    # On a busy machine, a request may run out of patience before the job does.
    assert "timed out" in str(gave_up.value) or client.jobs(limit=1)[0].state == "cancelled"


@pytest.mark.large
def test_two_servers_share_one_database_and_one_bucket(start_server, postgres, minio):
    """Each has a Ray of its own. In tests/infra/test_compose.py, which `make test` runs, two servers share one."""
    shared = ("--db", postgres.new_database(), "--store", minio.new_store(), "--workers", "1")
    first, second = start_server(*shared), start_server(*shared)
    job = first.client.submit(scalings(range(60)), "sm_80, gfx942")
    wait_until(lambda: all(server.metric("farm_compile_seconds_count") for server in (first, second)))
    assert len({worker.server for worker in first.client.workers()}) == 2
    first.own.kill()
    with minio.stopped():
        wait_until(lambda: (status := second.client.job(job)).is_finished or "store" in (status.delay or ""))
        wait_until(lambda: failing_parts(second) == {"store"})
    status = second.client.wait(job)
    assert (status.state, status.compiled) == ("succeeded", 120)
    assert second.client.blob(status.results[0].artifacts["cubin"]).startswith(b"\x7fELF")
