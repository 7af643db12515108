"""Everything that can die does, in mid-build, on two Ray nodes with PostgreSQL and MinIO."""

import itertools
import json
import re

import pytest

import farm
from tests.server import build_impatiently, named
from tests.services import free_port
from tests.support import ADD, artifacts_of, build_counts, farm_command, scalings, wait_until, write_project

TARGETS = ("sm_80", "gfx942")
KERNELS_A_JOB = 20


class Builds:
    """Keeps the farm busy, so that each blow falls on work in flight."""

    def __init__(self, server):
        self.client = server.client
        self.jobs = []
        self.kernels = []
        self._factors = itertools.count()

    def get_under_way(self):
        """Returns once a new job has some results, and at least half of them to come."""
        for count in itertools.count(KERNELS_A_JOB, KERNELS_A_JOB):
            self.finish()
            self.kernels += (kernels := scalings(itertools.islice(self._factors, count)))
            self.jobs.append(self.client.submit(kernels, TARGETS))
            if wait_until(lambda: self.client.job(self.jobs[-1]).compiled) <= count * len(TARGETS) / 2:
                return

    def finish(self):
        if self.jobs:
            job = self.jobs[-1]
            wait_until(lambda: self.client.job(job).is_finished)
            assert self.client.job(job).state == "succeeded", [each.error for each in self.client.job(job).results]


def failing_parts(server):
    return {part for part, state in server.http.get("/healthz").json()["parts"].items() if state != "ok"}


def test_every_accepted_job_finishes_with_the_bytes_of_an_undisturbed_build(
    cluster, postgres, minio, start_server, tmp_path, home
):
    nodes, database = cluster.add_nodes(2), postgres.new_database()
    cache = ("--db", database, "--store", minio.new_store())
    arguments = ("--ray", cluster.address, "--workers", "2", "--port", free_port(), *cache)
    first_server = server = start_server(*arguments, **cluster.environment)
    builds = Builds(server)

    builds.get_under_way()
    (actor,) = named(nodes[0].family(), "ray::CompileActor")
    (compile_process,) = actor.children()[0].children()
    compile_process.kill()

    builds.get_under_way()
    actor.kill()
    wait_until(lambda: server.metric("farm_setbacks_total", kind="loss"))

    builds.get_under_way()
    nodes[1].kill()

    builds.get_under_way()
    cluster.head.kill()
    wait_until(lambda: failing_parts(server) == {"workers"})
    built = builds.client.job(builds.jobs[0]).results[0]
    assert builds.client.lookup(builds.kernels[:1], TARGETS).hits == 2
    assert builds.client.blob(built.artifacts["cubin"]).startswith(b"\x7fELF")
    assert builds.client.wait(builds.client.submit(builds.kernels[:1], TARGETS)).hits == 2
    with pytest.raises(farm.FarmUnavailable, match="held up"):
        build_impatiently(server.url, write_project(tmp_path / "impatient", {"k": ADD}))
    assert builds.client.jobs(limit=1)[0].state == "cancelled"
    # A new head is a new cluster, so the nodes are restarted, as KubeRay or Compose would.
    nodes[0].kill()
    cluster.start_head()
    cluster.add_nodes(2)

    builds.get_under_way()
    server.own.kill()
    server = start_server(*arguments, **cluster.environment)

    builds.get_under_way()
    with minio.stopped():
        wait_until(lambda: "store" in (builds.client.job(builds.jobs[-1]).delay or ""))
        assert failing_parts(server) == {"store"}

    builds.get_under_way()
    with postgres.stopped():
        wait_until(lambda: failing_parts(server) == {"index"})
        assert server.http.get(f"/v1/jobs/{builds.jobs[-1]}").status_code == 503

    builds.finish()
    earlier = {name: digests for job in builds.jobs for name, digests in artifacts_of(builds.client.job(job)).items()}
    assert farm_command("cache", "verify", *cache).returncode == 0
    assert not re.search("secret[0-9a-f]{16}", first_server.log() + server.log())

    # With nothing spared for its age, all that protects the job is that it is running.
    builds.jobs.append(builds.client.submit(last := scalings(range(10_000, 10_050)), TARGETS))
    wait_until(lambda: builds.client.job(builds.jobs[-1]).compiled)
    collected = server.http.post("/v1/admin/gc", json={"max_size": 0, "grace": 0}).json()
    assert collected["entries"] >= len(earlier)
    builds.finish()
    latest = artifacts_of(builds.client.job(builds.jobs[-1]))

    project = write_project(tmp_path / "all", {each["name"]: each["source"] for each in builds.kernels + last}, TARGETS)
    undisturbed = json.loads(farm_command("build", project, "--json").stdout)["results"]
    assert earlier | latest == {(each["kernel"], each["target"]): each["artifacts"] for each in undisturbed}

    server.close()
    name = database.rpartition("/")[2]
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")
    postgres.execute(f"CREATE DATABASE {name}")
    assert farm_command("cache", "reindex", *cache).returncode == 0
    project = write_project(tmp_path / "last", {each["name"]: each["source"] for each in last}, TARGETS)
    assert build_counts("build", project, "-o", tmp_path / "out", *cache) == (100, 0, 0)
