"""Kills that are sure to fall in the middle of a model, which the campaign's do only by chance."""

import contextlib
import json

import psutil
import pytest

from tests.support import artifacts_of, farm_command, rows, wait_until, write_project
from tests.support.server import Server, is_alive
from tests.support.weighted_model import layered_model

TARGETS = ["sm_80", "gfx942"]


@pytest.mark.large
def test_a_model_gets_the_same_bytes_though_a_worker_and_then_the_server_are_killed_among_its_kernels(tmp_path, home):
    source = layered_model(24)

    def stop_among_kernels(fewer_than):
        """Freeze the compiler once more kernels are done, so that the model cannot end before the kill."""
        wait_until(lambda: 0 < server.client.job(job).kernels_left < fewer_than)
        (actor,) = server.named("ray::CompileActor")
        for process in actor.children(recursive=True):
            process.suspend()
        left = server.client.job(job).kernels_left
        assert left
        return actor, left

    with contextlib.closing(server := Server(tmp_path)):
        job = server.client.submit([{"name": "mlp", "source": source}], TARGETS)
        actor, left = stop_among_kernels(fewer_than=48)
        kill([actor, *actor.children(recursive=True)])
        wait_until(lambda: server.metric("farm_setbacks_total", kind="loss"))
        stop_among_kernels(fewer_than=server.client.job(job).kernels_left)
        assert "running" in server.http.get(f"/jobs/{job}/shards/0").text
        kill([server.own, *server.family()])
    with contextlib.closing(server := Server(tmp_path)):
        assert 0 < server.client.job(job).kernels_left < left
        done = server.client.wait(job)

    clean = json.loads(
        farm_command("build", write_project(tmp_path / "clean", {"mlp": source}, TARGETS), "--json").stdout
    )
    assert artifacts_of(done) == {(each["kernel"], each["target"]): each["artifacts"] for each in clean["results"]}
    assert [kernel.state for result in done.results for kernel in result.kernels] == ["compiled"] * 48
    assert rows(server.home, "SELECT count(*) FROM tasks") == [(0,)]
    assert farm_command("cache", "verify", "--store", server.home).returncode == 0


def kill(processes):
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
