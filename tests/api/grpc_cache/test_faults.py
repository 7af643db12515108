"""What gRPC and HTTP answer while the disk is full, or while the bucket or PostgreSQL is away."""

import contextlib
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from api.protocols import reapi
from farm.serving.tokens import FRESH_SECONDS
from tests.support import need_program, sha256, wait_until
from tests.support.grpc_client import GrpcClient, digest, pieces, resource, status_of
from tests.support.server import GET, Server
from tests.support.services import Minio, Postgres

pytestmark = pytest.mark.large
noise = random.Random(0).randbytes
# A blob of each of these sizes takes another path, both up and down.
SIZES = (5000, 500_000, 5 * 2**20)


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """Yield a server with a bucket and a database of its own, which a test may stop."""
    need_program("minio")
    need_program("initdb")
    with contextlib.closing(Minio()) as minio, contextlib.closing(Postgres(fsync="off")) as postgres:
        places = ["--store", minio.new_store(), "--db", postgres.new_database()]
        with contextlib.closing(Server(tmp_path_factory.mktemp("remote"), *places, **minio.environment)) as server:
            server.minio, server.postgres = minio, postgres
            yield server
            assert "has failed" not in server.log()


def write(client, data):
    return client.write(pieces(f"uploads/id/{resource(data)}", data))


def test_a_full_disk_exhausts_each_kind_of_upload_and_stores_nothing(start_server, tmp_path):
    if subprocess.run([need_program("unshare"), "-rm", "true"]).returncode:
        pytest.skip("a small disk takes a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', disk]
    server = start_server("--store", disk, "--db", tmp_path / "index", under=on_small_disk)
    blobs, ballast = list(map(noise, SIZES)), Path(f"/proc/{server.own.pid}/root{disk}/ballast")
    with contextlib.closing(GrpcClient(server.url)) as client:
        client.put(b"earlier")
        with pytest.raises(OSError, match="No space left"):
            ballast.write_bytes(bytes(2**24))
        assert {status_of(write, client, data) for data in blobs} == {"RESOURCE_EXHAUSTED"}
        assert {server.http.put("/ccache/name", content=data).status_code for data in blobs} == {507}
        assert status_of(client.put_result, b"action", reapi.ActionResult(exit_code=1)) == "RESOURCE_EXHAUSTED"
        batch = [{"digest": digest(blobs[0]), "data": data} for data in (blobs[0], b"other")]
        # These are RESOURCE_EXHAUSTED and INVALID_ARGUMENT.
        assert [each.status.code for each in client.ask("BatchUpdateBlobs", requests=batch).responses] == [8, 3]
        assert (any(map(client.has, blobs)), client.read(resource(b"earlier"))) == (False, b"earlier")
        ballast.unlink()
        assert [write(client, data) for data in blobs] == list(SIZES)


@pytest.mark.parametrize("away", ["minio", "postgres"])
def test_an_outage_is_neither_a_miss_nor_a_success_and_loses_nothing(remote, away):
    old, new = list(map(noise, SIZES)), list(map(noise, SIZES))
    result = reapi.ActionResult(stdout_digest=digest(old[0])).SerializeToString()
    with contextlib.closing(GrpcClient(remote.url)) as client, ThreadPoolExecutor(16) as threads:
        assert [write(client, data) for data in old] == list(SIZES)
        client.put_result(away.encode(), result)
        calls = [
            *(lambda data=data: client.read(resource(data)) for data in old),
            *(lambda data=data: write(client, data) for data in new),
            lambda: client.put(new[0]),
            lambda: client.ask("BatchReadBlobs", digests=[digest(old[0])]),
            lambda: client.get_result(away.encode()),
            lambda: client.put_result(b"action", result),
        ]
        with getattr(remote, away).stopped():
            answers = threads.map(lambda data: remote.http.get(f"/bazel/cas/{sha256(data)}").status_code, old)
            assert (set(threads.map(status_of, calls)), set(answers)) == ({"UNAVAILABLE"}, {503})
        wait_until(lambda: status_of(client.get_result, away.encode()) == "OK")
        assert ([client.read(resource(data)) for data in old] == old, any(map(client.has, new))) == (True, False)


def test_downloads_from_a_frozen_bucket_hold_up_no_request_that_needs_only_the_index(remote):
    remote.http.put(path := f"/bazel/cas/{sha256(data := noise(300_000))}", content=data)
    with contextlib.closing(GrpcClient(remote.url)) as client, contextlib.ExitStack() as frozen:
        remote.minio.process.send_signal(signal.SIGSTOP)
        frozen.callback(remote.minio.process.send_signal, signal.SIGCONT)
        for _ in range(40):
            frozen.enter_context(remote.connect(GET.format(path)))
        # Each request now has to wait for the tokens to be read again.
        time.sleep(2 * FRESH_SECONDS)
        assert remote.http.head(path, timeout=10).status_code == 200
        time.sleep(FRESH_SECONDS)
        assert client.has(data)
