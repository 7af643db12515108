"""Runs a real `farm serve` for a test."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import farm
import farm.client.remote_farm
from farm.cache_access.connections import open_database
from farm.project.manifest import read_manifest
from farm.serving.tokens import FRESH_SECONDS, create_token
from farm.spec.kernels import split_list
from farm.spec.locations import Locations
from tests.support import FARM

# This is a whole request for a path, to send through `Server.connect`.
GET = "GET {} HTTP/1.1\r\nHost: localhost\r\n\r\n"


def named(processes, part):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * (part in " ".join(process.cmdline()))
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def build_impatiently(url, project):
    """Builds as `--fallback local` does, but gives up after three seconds."""
    deadline = time.monotonic() + 150

    def check_deadline(status):
        assert time.monotonic() < deadline, "it never gave up"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(farm.client.remote_farm, "FAIL_FAST_SECONDS", 3)
        with farm.client.remote_farm.RemoteFarm(
            url, None, Locations(str(project), project / "unused"), fail_fast=True
        ) as remote:
            remote.build(read_manifest(project), check_deadline)


class Server:
    """A server process. Its working folder holds decoy modules named like the product's, which it must not import."""

    def __init__(self, folder, *arguments, under=(), command=FARM, **environment):
        self.home = folder / "server"
        for name in ("api", "cache", "workers"):
            (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
        self._log = tempfile.NamedTemporaryFile("a+", dir=folder, suffix=".log", delete=False)  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, under), command, "serve", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "FARM_HOME": str(self.home), "FARM_PORT": "0", "FARM_WORKERS": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        announcement = self.process.stdout.readline()
        assert announcement, self.log()
        self.url = announcement.split()[2]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=False)
        self.client = farm.Client(self.url)
        started = psutil.Process(self.process.pid)
        self.own = next(each for each in [started, *started.children()] if each.cmdline()[1] == str(command))

    def token(self, name, scopes):
        """Create a token as `farm token create` does, without the cost of starting a command."""
        with contextlib.closing(open_database(Locations(str(self.home), self.home / "index.sqlite"))) as database:
            secret = create_token(database, name, split_list([scopes]))
        time.sleep(FRESH_SECONDS)
        return secret

    def connect(self, request=""):
        """Open a socket that has sent `request`. Its small buffer stalls the server until the test reads."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.settimeout(100)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(request.encode())
        return connection

    def family(self):
        return self.own.children(recursive=True)

    def named(self, part):
        return named(self.family(), part)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def events(self):
        return [json.loads(line) for line in self.log().splitlines()]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.own.terminate()
        self.process.communicate(timeout=60)
        self.http.close()
        self.client.close()
        # pytest shows this only if the test fails.
        print(self.log())
