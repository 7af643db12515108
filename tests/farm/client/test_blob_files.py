"""A large download meets a server that breaks off."""

import contextlib
import http.server
import threading

import pytest

from farm.client.blob_files import download_file
from farm.client.transport import Transport
from farm.errors import ArtifactError, FarmUnavailable
from tests.support import sha256

BLOB = bytes(range(256)) * 4096


def download(*bodies):
    """Download with no time for retries, from a server that sends these in turn, each with the whole blob's length."""
    answers = iter(bodies)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(BLOB)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(next(answers))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as running:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        running.callback(server.shutdown)
        transport = running.enter_context(contextlib.closing(Transport(f"127.0.0.1:{server.server_port}", None, 0)))
        return running.enter_context(download_file(transport, sha256(BLOB), None)).read()


def test_a_download_goes_on_for_as_long_as_it_gets_further():
    assert download(BLOB[:1000], BLOB[:500_000], BLOB) == BLOB
    with pytest.raises(FarmUnavailable):
        download(BLOB[:1000], BLOB[:1000])


def test_other_bytes_are_refused():
    with pytest.raises(ArtifactError, match="missing or damaged"):
        download(BLOB[::-1])
