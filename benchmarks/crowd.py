"""A server beside a crowd of event streams, stalled downloads and silent connections, and without it."""

import contextlib
import hashlib
import multiprocessing
import random
import selectors
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import httpx

from api.rest.connection_limits import raise_descriptor_limit
from benchmarks.measuring import CORES, TARGETS, server, verdict
from tests.support import scalings
from workers.sandbox.descendants import status_field

STREAMS, DOWNLOADS, SILENT = 500, 200, 2000
SHARDS, LOOKUP_KEYS = 20_000, 100
# One is small enough to be checked in memory, and the other is read from the store twice.
BLOB_BYTES = (4 * 2**20, 32 * 2**20)
# A window is longer than the server keeps a silent connection, so each includes the cost of replacing them all.
ROUNDS, SECONDS, PROBE_PAUSE = 4, 11, 0.05


class Window(NamedTuple):
    health_ms: list[float]
    lookup_ms: list[float]
    shards_a_second: float


def be_crowd(port: int, job: str, digests: Sequence[str], parent: Connection) -> None:
    """Open the crowd's connections and tell the parent. When told to stop, report how many are still open."""

    def connect(path: str | None = None) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", port))
        if path:
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return connection

    streams = [connect(f"/v1/jobs/{job}/events") for _ in range(STREAMS)]
    downloads = [connect(f"/v1/blobs/{digests[number % len(digests)]}") for number in range(DOWNLOADS)]
    assert {each.recv(12, socket.MSG_WAITALL) for each in streams + downloads} == {b"HTTP/1.1 200"}
    selector, open_streams = selectors.DefaultSelector(), set(streams)
    for each in (*streams, *(connect() for _ in range(SILENT))):
        selector.register(each, selectors.EVENT_READ, each)
    parent.send(None)
    while not parent.poll(0.05):
        for key, _ in selector.select(0):
            with contextlib.suppress(ConnectionError):
                if key.data.recv(2**16):
                    continue
            selector.unregister(key.data)
            key.data.close()
            if key.data in open_streams:
                open_streams.remove(key.data)
            else:
                selector.register(again := connect(), selectors.EVENT_READ, again)
    is_established = [each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\1" for each in downloads]
    parent.send((len(open_streams), sum(is_established)))


@contextlib.contextmanager
def crowd(port: int, job: str, digests: Sequence[str]) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=be_crowd, args=(port, job, digests, theirs), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    yield
    ours.send(None)
    assert ours.recv() == (STREAMS, DOWNLOADS), "the server dropped some of the crowd"
    process.join()


def measure(http: httpx.Client, job: str, keys: Sequence[str]) -> Window:
    """Measure one window of time. Each probe opens a connection of its own, as a load balancer's does."""

    def compiled() -> int:
        status = http.get(f"/v1/jobs/{job}", params={"limit": 0}).json()
        assert not status["finished_at"] and not status["failed"], status
        return int(status["compiled"])

    def milliseconds(method: str, path: str, body: object = None) -> float:
        time.sleep(PROBE_PAUSE)
        asked = time.perf_counter()
        http.request(method, path, json=body, headers={"Connection": "close"}).raise_for_status()
        return (time.perf_counter() - asked) * 1000

    health, lookups, before, started = [], [], compiled(), time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        health.append(milliseconds("GET", "/healthz"))
        lookups.append(milliseconds("POST", "/v1/cache/lookup", {"keys": keys}))
    return Window(health, lookups, (compiled() - before) / (time.perf_counter() - started))


def compare(label: str, alone: Sequence[float], crowded: Sequence[float]) -> bool:
    def described(times: Sequence[float]) -> str:
        return f"median {statistics.median(times):.1f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.0f} ms"

    slowing = statistics.median(crowded) / statistics.median(alone)
    return verdict(label, f"{slowing:.2f} times: alone {described(alone)}; crowded {described(crowded)}", slowing <= 3)


def main() -> None:
    raise_descriptor_limit()
    print(f"On {CORES} cores: {STREAMS} event streams, {DOWNLOADS} stalled downloads, {SILENT:,} silent connections")
    with (
        tempfile.TemporaryDirectory() as home,
        server(Path(home), FARM_WORKERS="2") as (url, process),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        digests = []
        for size in BLOB_BYTES:
            digests.append(hashlib.sha256(blob := random.randbytes(size)).hexdigest())
            http.put(f"/v1/blobs/{digests[-1]}", content=blob).raise_for_status()
        body = {"kernels": scalings(range(SHARDS // len(TARGETS))), "targets": TARGETS}
        job = http.post("/v1/jobs", json=body).raise_for_status().json()["id"]
        # Keying the sources competes with compiling, so the windows start once the last has its key.
        while not http.get(f"/v1/jobs/{job}", params={"offset": SHARDS - 1}).json()["results"][0]["key"]:
            time.sleep(0.5)
        keys = [each["key"] for each in http.get(f"/v1/jobs/{job}", params={"limit": LOOKUP_KEYS}).json()["results"]]
        alone: list[Window] = []
        crowded: list[Window] = []
        for number in range(2 * ROUNDS):
            # The order is alone, crowded, crowded, alone, so that a drift of the machine's speed cancels out.
            is_crowded = number % 4 in (1, 2)
            with crowd(httpx.URL(url).port or 80, job, digests) if is_crowded else contextlib.nullcontext():
                (crowded if is_crowded else alone).append(measure(http, job, keys))
        memory = status_field(process, "VmHWM") * 1024
    rates = [statistics.mean(each.shards_a_second for each in windows) for windows in (alone, crowded)]
    health = [[time for each in windows for time in each.health_ms] for windows in (alone, crowded)]
    lookups = [[time for each in windows for time in each.lookup_ms] for windows in (alone, crowded)]
    kept = rates[1] / rates[0]
    verdicts = [
        compare("/healthz", *health),
        compare(f"a lookup of {LOOKUP_KEYS} keys", *lookups),
        verdict("build rate", f"{kept:.0%}: {rates[0]:.1f} shards/s alone, {rates[1]:.1f} crowded", kept >= 0.8),
        verdict("server's peak memory", f"{memory / 1e6:.0f} MB", memory < 500e6),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
