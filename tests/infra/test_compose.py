"""infra/compose.yaml, brought up with the manual's commands."""

import dataclasses
import json
import shutil

import httpx
import psutil
import pytest

import farm
from tests.infra.stand_ins.compose import Compose
from tests.infra.stand_ins.containers import Container
from tests.infra.stand_ins.images import development_image
from tests.infra.stand_ins.manual import command_with
from tests.support import ROOT, scalings, wait_until


def create_token(compose):
    service, *command = command_with("docker compose run").partition("--rm")[2].split()
    return compose.run(service, *command).output().strip()


def failing_parts(url):
    parts = httpx.get(f"{url}/healthz", timeout=30, trust_env=False, verify=False).json()["parts"]
    return {part for part, state in parts.items() if state != "ok"}


def test_two_servers_build_through_the_death_of_one_and_an_outage_of_the_bucket_and_all_stop_in_time(host):
    # Each server takes one of the node's two CPUs.
    override = {"server": {"environment": {"FARM_WORKERS": "1"}}, "worker": {"deploy": {"replicas": 1}}}
    compose = Compose(host, development_image(), override)
    token = create_token(compose)
    doomed = compose.run("server")
    compose.up()
    compose.wait_until_healthy("server", doomed)
    url = compose.url(*compose.containers["server"])
    with farm.Client(compose.url(doomed), token) as first, farm.Client(url, token) as second:
        job = first.submit(scalings(range(60)), "sm_80, gfx942")
        wait_until(lambda: len({worker.server for worker in first.workers() if worker.state != "starting"}) == 2)
        doomed.kill()
        compose.stop("s3")
        wait_until(lambda: failing_parts(url) == {"store"})
        compose.up("s3")
        status = second.wait(job)
        assert (status.state, status.compiled) == ("succeeded", 120)
        assert second.blob(status.results[0].artifacts["cubin"]).startswith(b"\x7fELF")

    # The node goes first, as when it is scaled away, since a worker that is in use is what could hold it up.
    compose.stop("worker")
    assert compose.stop("server") == [0]
    for name in ("head", "s3", "postgres"):
        compose.stop(name)


@pytest.mark.large
def test_the_image_builds_every_language_and_the_farm_outlasts_its_containers(built_image, host):
    compose = Compose(host, built_image)
    token = create_token(compose)
    compose.up()
    shutil.copytree(ROOT / "examples", examples := host.folder / "examples")
    for folder in examples.iterdir():
        folder.chmod(0o777)

    def in_new_client(example, *command):
        image = dataclasses.replace(built_image, folder=f"/examples/{example}")
        settings = {"FARM_SERVER": compose.url(*compose.containers["server"]), "FARM_TOKEN": token}
        client = Container(host, "client", image, settings, ["outside"], volumes={"/examples": examples})
        return client.start(command).output()

    def build(example, *flags):
        outcome = json.loads(in_new_client(example, "farm", "build", "--json", *flags))
        assert outcome["shards"] and not outcome["failed"]
        return outcome["compiled"] / outcome["shards"]

    assert [
        build("first", "-o", "out", "--link", "c"),
        *(build(each, "-t", "sm_80") for each in ("cuda", "triton")),
    ] == [1] * 3
    # Running a kernel takes the C runtime.
    assert "[-3. -1.  1.  3.  5.]" in in_new_client("first", "python", "use.py", "out")

    # A head that starts again is a new cluster. The nodes must exit, so that the engine restarts them too.
    compose.containers["head"][0].kill()
    compose.up("head")
    for node in compose.containers["worker"]:
        assert node.process.wait(180) != 0
    compose.up()
    assert build("first", "-t", "sm_90") == 1
    processes = [process for each in compose.containers.values() for process in each[0].processes()]
    wait_until(lambda: not any(each.is_running() and each.status() == psutil.STATUS_ZOMBIE for each in processes))

    # Only the volumes outlive `docker compose down`.
    for name in ("server", "worker", "head", "s3", "postgres"):
        compose.stop(name)
    compose.down()
    compose.up("server")
    assert build("first", "-o", "again") == 0
