"""Which addresses the product reaches for."""

import contextlib
import re

import pytest

from tests.support import ADD, farm_command, need_program, scalings, write_project
from tests.support.grpc_client import GrpcClient, resource
from tests.support.services import free_port

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def strace(log):
    calls = "trace=connect,sendto,sendmsg,sendmmsg,bind"
    return [need_program("strace"), "-f", "-qq", "--seccomp-bpf", "-e", calls, "-o", log]


def addresses_in(log):
    return set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', log.read_text()))


@pytest.mark.parametrize("setup", ["alone", "with a cluster, PostgreSQL and S3"])
def test_the_server_talks_only_to_loopback(start_server, tmp_path, request, setup):
    arguments, environment = [], {}
    if setup != "alone":
        cluster, postgres, minio = map(request.getfixturevalue, ("cluster", "postgres", "minio"))
        cluster.add_nodes()
        arguments = ["--ray", cluster.address, "--db", postgres.new_database(), "--store", minio.new_store()]
        environment = cluster.environment
    server = start_server(*arguments, under=strace(tmp_path / "calls"), **environment)
    assert server.client.wait(server.client.submit(scalings([1]), "sm_80, gfx942")).state == "succeeded"
    with contextlib.closing(GrpcClient(server.url)) as bazel:
        bazel.put(b"a file")
        assert bazel.read(resource(b"a file")) == b"a file"
    server.close()
    assert {"127.0.0.1"} <= addresses_in(tmp_path / "calls") <= LOOPBACK


@pytest.mark.parametrize(("setting", "is_asked"), [("", False), ("false", True)])
def test_a_metadata_service_is_asked_for_credentials_only_on_request(tmp_path, setting, is_asked):
    """The service's address is a closed port on loopback here."""
    log, port = tmp_path / "calls", free_port()
    done = farm_command(
        *("build", "--store", "s3://bucket"),
        cwd=write_project(tmp_path, {"k": ADD}),
        under=strace(log),
        AWS_ACCESS_KEY_ID="",
        AWS_SECRET_ACCESS_KEY="",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://127.0.0.1:{port}",
        AWS_EC2_METADATA_DISABLED=setting,
    )
    assert (done.returncode, "there are no credentials" in done.stderr) == (3, True)
    assert (f"htons({port})" in log.read_text()) == is_asked
