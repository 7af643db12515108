"""Real Bazel uses the gRPC cache, directly and through the manual's TLS proxy."""

import contextlib
import math
import random
import re
import select
import signal
import socket
import socketserver
import ssl
import subprocess
import threading

import httpx
import pytest

from tests.support import ROOT, blob_path, need_program, sha256
from tests.support.bazel import ACTIONS, BazelProject
from tests.support.grpc_client import GrpcClient
from tests.support.server import Server
from tests.support.services import Service

pytestmark = pytest.mark.large
READ_ONLY, COMPRESSED = "--noremote_upload_local_results", "--remote_cache_compression"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Server(tmp_path_factory.mktemp("bazel"))) as running:
        running.writer, running.reader = running.token("main", "cache-write:bazel"), running.token("pulls", "read")
        running.http.headers["Authorization"] = f"Bearer {running.token('admin', 'admin')}"
        yield running


def evict(server, size):
    """Evict at least this many bytes, the least recently used first."""
    held = server.http.post("/v1/admin/gc", json={}).json()["size"]
    outcome = server.http.post("/v1/admin/gc", json={"max_size": held - size, "grace": 0}).json()
    assert outcome["bytes"] >= size


def test_a_clean_folder_gets_every_action_from_the_cache_and_after_eviction_too(server, tmp_path):
    project = BazelProject(tmp_path, server.url.replace("http", "grpc"))

    def build(token, *flags, **options):
        return project.build(token, "--remote_instance_name=a/team", *flags, **options)

    with contextlib.closing(GrpcClient(server.url, server.writer)) as client:
        client.put(older := random.Random(0).randbytes(2**20))
        hits, cold = build(server.writer)
        assert (hits, cold["small.d/inner/size"], len(cold)) == (0, sha256(b"100\n"), 3 * ACTIONS)
        assert build(server.reader, COMPRESSED, warning="not authorized") == (ACTIONS, cold)

        # Eviction takes what is older, and leaves the project's entries.
        evict(server, len(older))
        assert not client.has(older)
    assert build(server.reader, READ_ONLY, "--remote_download_minimal") == (ACTIONS, {})
    assert build(server.reader, READ_ONLY, f"--remote_cache={server.url}/bazel/a/team") == (ACTIONS, cold)

    # Now it takes some of those. Bazel is given no result whose files are gone, and builds those actions again.
    evict(server, 9_000_000)
    hits, rebuilt = build(server.writer, COMPRESSED)
    assert (hits < ACTIONS, rebuilt != cold) == (True, True)
    assert build(server.reader, READ_ONLY) == (ACTIONS, rebuilt)

    # A file inside a tree counts too.
    blob_path(server.home, sha256(b"100\n")).unlink()
    assert build(server.reader, READ_ONLY)[0] == ACTIONS - 1
    assert [event for event in server.events() if event["level"] != "info"] == []


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Passes connections on to the server, and cuts one, once, when `cut_at` bytes have gone up."""

    daemon_threads = True

    def __init__(self, server, cut_at):
        super().__init__(("127.0.0.1", 0), None)
        self._server, self._cut_at, self.uploaded = server, cut_at, 0
        threading.Thread(target=self.serve_forever).start()

    def finish_request(self, client, _):
        with self._server.connect() as upstream, contextlib.suppress(OSError):
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(2**16):
                (upstream if source is client else client).sendall(data)
                self.uploaded += len(data) if source is client else 0
                if self.uploaded > self._cut_at:
                    self._cut_at = math.inf
                    return

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.mark.parametrize("flags", [[], [COMPRESSED]])
def test_bazel_resumes_an_upload_whose_connection_was_cut(server, tmp_path, flags):
    with contextlib.closing(CuttingProxy(server, cut_at=7_000_000)) as proxy:
        project = BazelProject(tmp_path, f"grpc://127.0.0.1:{proxy.server_address[1]}")
        _, files = project.build(server.writer, f"--remote_instance_name={tmp_path.name}", *flags)
    # The two large files have 18 MB. Starting again would have sent 7 more.
    assert 18_000_000 < proxy.uploaded < 21_000_000
    assert {server.http.head(f"/bazel/cas/{digest}").status_code for digest in files.values()} == {200}


class TlsProxy(Service):
    """nginx, with the configuration in the manual."""

    stop_signal = signal.SIGTERM

    def __init__(self, upstream):
        super().__init__()
        subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
        making = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "farm.key", "-out", "farm.crt", *subject]
        subprocess.run([need_program("openssl"), *making], cwd=self.folder, check=True, capture_output=True)
        (shown,) = re.findall(r"(?s)```nginx\n(.*?)```", (ROOT / "docs/serving/deployment.md").read_text())
        shown = shown.replace("listen 443", f"listen 127.0.0.1:{self.port}").replace("/etc/ssl", str(self.folder))
        kinds = ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
        scratch = "".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        http = f"access_log off; {scratch} {shown.replace('127.0.0.1:8080', upstream)}"
        main = (
            f"user nobody nogroup; daemon off; master_process off; pid {self.folder}/pid; events {{}} http {{ {http} }}"
        )
        (self.folder / "nginx.conf").write_text(main)
        self.start()

    def launch(self, **options):
        return subprocess.Popen([need_program("nginx"), "-e", "stderr", "-c", self.folder / "nginx.conf"], **options)

    def is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


def test_the_manuals_tls_proxy_passes_grpc_and_http(server, tmp_path):
    with contextlib.closing(TlsProxy(server.url.removeprefix("http://"))) as proxy:
        address, certificate = f"127.0.0.1:{proxy.port}", proxy.folder / "farm.crt"
        build = BazelProject(tmp_path, f"grpcs://{address}").build
        hits, cold = build(server.writer, f"--tls_certificate={certificate}")
        assert (hits, build(server.writer, f"--tls_certificate={certificate}", COMPRESSED)) == (0, (ACTIONS, cold))
        options = {"verify": ssl.create_default_context(cafile=certificate), "trust_env": False}
        answer = httpx.get(f"https://{address}/bazel/cas/{cold['large']}", auth=("", server.reader), **options)
        assert sha256(answer.content) == cold["large"]
        assert "[error]" not in (proxy.folder / "log").read_text()
