"""Blobs over HTTP: small hot ones beside nginx, idle and during a build, and the memory that a large one takes."""

import contextlib
import hashlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.library import EXAMPLE
from benchmarks.measuring import BIN, CORES, environment, server, verdict
from tests.support.services import Minio, find_program, free_port
from workers.sandbox.descendants import status_field

BLOBS, BLOB_BYTES = 100, 5000
CONNECTIONS, SECONDS, ROUNDS = 32, 5, 3
NGINX = """
daemon off; master_process off; user root root; pid {scratch}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000; open_file_cache max=1000;
    client_body_temp_path {scratch}; proxy_temp_path {scratch}; fastcgi_temp_path {scratch};
    uwsgi_temp_path {scratch}; scgi_temp_path {scratch};
    server {{ listen 127.0.0.1:{port}; root {root}; }}
}}
"""
WRK = """
local requests, last = {}, 0
function init() for _, path in ipairs({PATHS}) do table.insert(requests, wrk.format("GET", path)) end end
function request() last = last % #requests + 1; return requests[last] end
function done(total, latency)
    local errors = total.errors.status + total.errors.read + total.errors.connect + total.errors.timeout
    print(total.requests / total.duration * 1e6, latency:percentile(99) / 1e3, errors)
end
"""


class Load(NamedTuple):
    rate: float
    p99_ms: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}/s, p99 {self.p99_ms:.2f} ms"


class Site(NamedTuple):
    url: str
    paths: list[str]
    token: str

    def load(self, connections: int) -> Load:
        """Measure under this many connections, after a second of warm-up that makes the blobs hot."""
        self._run_wrk(CONNECTIONS, 1)
        return self._run_wrk(connections, SECONDS)

    def _run_wrk(self, connections: int, seconds: int) -> Load:
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            print(WRK.replace("PATHS", ", ".join(map(repr, self.paths))), file=script, flush=True)
            options = ["-t1", f"-c{connections}", f"-d{seconds}", "-H", f"Authorization: Bearer {self.token}"]
            said = subprocess.check_output([find_program("wrk"), *options, "-s", script.name, self.url], text=True)
        rate, p99, errors = map(float, said.splitlines()[-1].split())
        assert not errors, said
        return Load(rate, p99)


def in_turns(sites: dict[str, Site], connections: int, rounds: int = ROUNDS) -> dict[str, Load]:
    """Load the sites alternately, so that all see the same machine, and return the medians over the rounds."""
    loads = [{name: site.load(connections) for name, site in sites.items()} for _ in range(rounds)]
    return {name: Load(*map(statistics.median, zip(*(each[name] for each in loads), strict=True))) for name in sites}


@contextlib.contextmanager
def nginx(scratch: Path, root: Path) -> Iterator[str]:
    (settings := scratch / "nginx.conf").write_text(
        NGINX.format(scratch=scratch, root=root, port=(port := free_port()))
    )
    with subprocess.Popen([find_program("nginx"), "-e", "stderr", "-c", settings]) as process:
        try:
            time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextlib.contextmanager
def building(home: Path, url: str, token: str) -> Iterator[None]:
    """Keep the server busy with a build for the length of the block."""
    command = [BIN / "farm", "build", EXAMPLE, "-t", "sm_75,sm_80,sm_90,gfx900,gfx90a,gfx1030,gfx1100", "--server", url]
    with subprocess.Popen(command, env={**environment(home), "FARM_TOKEN": token}, stdout=subprocess.DEVNULL) as build:
        try:
            time.sleep(5)
            yield
            assert build.poll() is None, "the build ended first"
        finally:
            build.terminate()


def hot_blobs(scratch: Path) -> list[bool]:
    home = scratch / "hot"
    creating = [BIN / "farm", "token", "create", "bench", "--scope", "admin"]
    token = subprocess.check_output(creating, env=environment(home), text=True, stderr=subprocess.DEVNULL).strip()
    blobs = [random.Random(seed).randbytes(BLOB_BYTES) for seed in range(BLOBS)]
    digests = [hashlib.sha256(blob).hexdigest() for blob in blobs]
    with server(home, FARM_WORKERS="1") as (url, _), nginx(scratch, home) as peer:
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http:
            for digest, blob in zip(digests, blobs, strict=True):
                http.put(f"/bazel/cas/{digest}", content=blob).raise_for_status()
        sites = {
            "nginx": Site(peer, [f"/blobs/{digest[:2]}/{digest}" for digest in digests], token),
            "farm": Site(url, [f"/v1/blobs/{digest}" for digest in digests], token),
        }
        bazel = Site(url, [f"/bazel/cas/{digest}" for digest in digests], token)
        idle, idle_alone = in_turns({**sites, "farm, /bazel": bazel}, CONNECTIONS), in_turns(sites, 1, rounds=1)
        with building(scratch / "client", url, token):
            busy, busy_alone = in_turns(sites, CONNECTIONS), in_turns(sites, 1, rounds=1)
    for label, loads in {
        f"idle, {CONNECTIONS} connections": idle,
        f"building, {CONNECTIONS} connections": busy,
        "idle, 1 connection": idle_alone,
        "building, 1 connection": busy_alone,
    }.items():
        print(f"{label}: {'; '.join(f'{name} {load}' for name, load in loads.items())}")
    share = min(load.rate for load in idle.values() if load != idle["nginx"]) / idle["nginx"].rate
    slowing = busy["farm"].p99_ms / idle["farm"].p99_ms
    return [
        verdict("hot GETs", f"{share:.0%} of nginx's rate", share >= 0.5),
        verdict("p99 during a build", f"{slowing:.1f} times its idle value", slowing < 10),
    ]


def large_blob(home: Path, label: str, **settings: str) -> bool:
    piece, hasher = os.urandom(2**20), hashlib.sha256()
    for _ in range(1024):
        hasher.update(piece)
    path, received = f"/bazel/cas/{hasher.hexdigest()}", hashlib.sha256()
    with (
        server(home, FARM_WORKERS="1", **settings) as (url, process),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        before, started = status_field(process, "VmRSS"), time.perf_counter()
        http.put(path, content=(piece for _ in range(1024))).raise_for_status()
        uploaded = time.perf_counter()
        with http.stream("GET", path) as response:
            for part in response.iter_raw():
                received.update(part)
        times = f"up in {uploaded - started:.1f} s, down in {time.perf_counter() - uploaded:.1f} s"
        added = (status_field(process, "VmHWM") - before) * 1024
    assert received.digest() == hasher.digest()
    return verdict(f"1 GiB with {label}", f"{added / 1e6:.0f} MB more memory; {times}", added < 100e6)


def main() -> None:
    print(f"On {CORES} cores, with {subprocess.getoutput(find_program('nginx') + ' -v')}")
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Minio()) as minio:
        scratch = Path(name)
        verdicts = [
            *hot_blobs(scratch),
            large_blob(scratch / "folder", "a folder"),
            large_blob(scratch / "s3", "S3", FARM_STORE=minio.new_store(), **minio.environment),
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
