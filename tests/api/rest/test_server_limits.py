"""A server's limits on bodies, connections and memory. It runs under `ulimit -n 1024`."""

import contextlib
import resource
import selectors

import pytest

import farm
from api.rest.connection_limits import raise_descriptor_limit
from tests.support import (
    ADD,
    scale_by,
    scalings,
    sha256,
    wait_until,
)
from tests.support.server import GET, Server
from workers.sandbox.descendants import status_field


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    with contextlib.closing(Server(tmp_path_factory.mktemp("served"), under=limited)) as running:
        yield running


def test_whatever_is_too_long_is_refused_before_its_items_are_checked(server):
    def job(**kernel):
        return {"kernels": [{"name": "k", "source": ADD, **kernel}], "targets": ["sim"]}

    bad = [0.5] * 70_000
    for path, body, says in [
        (
            "cache/lookup",
            {"kernels": job()["kernels"], "targets": bad},
            "targets: it has 70,000 items, and the limit is 1,024",
        ),
        ("cache/lookup", {"keys": bad * 2}, "the limit is 100,000"),
        ("cache/explain", job(targets=["sim," * 5000]), "limit of 16,384 characters"),
        ("jobs", job(options={"reduction_2d_tile_sizes": bad}), "the limit is 1,024"),
        ("jobs", job(options={"tile_sizes": "1," * 1000}), "2,000 characters"),
        ("jobs", job(options={"argument_shapes": bad}), "the limit is 65,536"),
        ("jobs", job(options={"argument_values": [bad]}), "an item of the option 'argument_values'"),
        ("jobs", job(options={"device": dict.fromkeys(map(str, range(2000)))}), "the limit is 1,024"),
        ("links", job(options=dict.fromkeys(map(str, range(2000)))), "the limit is 64"),
        ("admin/gc", {"grace": "1" * 2000}, "the limit is 100"),
        ("admin/purge", {"keys": ["\\", '"', *[0] * 3_000_000]}, "3,000,000 JSON values"),
        # What lies within a string is no value.
        ("jobs", job(source='\\",[{,' * 800_000, targets=["none"]), "unknown target 'none'"),
    ]:
        refusal = server.http.post(f"/v1/{path}", json=body)
        assert (refusal.status_code, says in refusal.json()["detail"]) == (422, True), refusal.text
    with server.connect("GET /healthz?" + "part=index&" * 7000) as endless:
        assert b"at most 64 KiB" in endless.recv(4096)


def test_a_job_waits_while_the_server_has_no_file_descriptors(server):
    source = scale_by(7000).encode()
    body = {"kernels": [{"name": "k", "source_digest": sha256(source)}], "targets": ["sm_80"]}
    server.http.put(f"/v1/blobs/{sha256(source)}", content=source)
    resource.prlimit(server.own.pid, resource.RLIMIT_NOFILE, (4, 1024))
    try:
        # A request that needs a new connection to the index gets a 503.
        job = wait_until(lambda: server.http.post("/v1/jobs", json=body).json().get("id"))
        wait_until(lambda: any(map(server.http.get(f"/v1/jobs/{job}").json().get, ("delay", "finished_at"))))
    finally:
        resource.prlimit(server.own.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    assert server.client.wait(job).state == "succeeded"


def test_silent_connections_neither_keep_others_out_nor_stay(server):
    raise_descriptor_limit()
    with contextlib.ExitStack() as opened:
        silent = [opened.enter_context(server.connect("GET /" * (number % 2))) for number in range(1050)]
        with farm.Client(server.url, retry_seconds=0) as newcomer:
            assert newcomer.wait(newcomer.submit(scalings(range(7100, 7105)), "sm_80")).compiled == 5
        for connection in silent:
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_stalled_downloads_hold_little_memory_and_go_on_when_they_are_read(server):
    blobs = [bytes([size]) * size * 2**20 for size in (4, 8)]
    for blob in blobs:
        server.http.put(f"/v1/blobs/{sha256(blob)}", content=blob)
    before, requests = status_field(server.own.pid, "VmRSS"), [GET.format(f"/v1/blobs/{sha256(b)}") for b in blobs]
    with contextlib.ExitStack() as opened:
        stalled = [opened.enter_context(server.connect(request)).makefile("rb") for request in requests * 50]
        assert {opened.enter_context(each).readline() for each in stalled} == {b"HTTP/1.1 200 OK\r\n"}
        assert (status_field(server.own.pid, "VmRSS") - before) * 1024 < 120 * 2**20
        for download, blob in zip(stalled[-2:], blobs, strict=True):
            assert b"\r\n" in download
            assert download.read(len(blob)) == blob


def test_an_upload_counts_twice_since_it_may_hold_a_file(server):
    """The count hooks into a private method of uvicorn's. Without that, these 400 connections would all fit."""
    request = "PUT /ccache/name HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n."
    with contextlib.ExitStack() as opened:
        uploads = opened.enter_context(selectors.DefaultSelector())
        for _ in range(400):
            uploads.register(opened.enter_context(server.connect(request)), selectors.EVENT_READ)
        (first, _), *_ = uploads.select(30)
        # Either a new upload is refused, or a stalled one is dropped to make room for it.
        with contextlib.suppress(ConnectionResetError):
            assert first.fileobj.recv(12) in (b"HTTP/1.1 503", b"")
