"""Bazel's cache over gRPC: the server's CPU time for each kind of small call, and for a large blob up and down."""

import contextlib
import random
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from api.grpc_cache.compression import zstd
from api.protocols import reapi
from benchmarks.measuring import verdict
from tests.support.grpc_client import GrpcClient, digest, pieces, resource
from tests.support.server import Server
from workers.sandbox.descendants import status_field

CALLS, CALLERS, SMALL_BYTES, LARGE_BYTES = 2000, 16, 5000, 2**28
# Bazel uploads in pieces of this size.
PIECE_BYTES = 2**14


def measure(server: Server, client: GrpcClient) -> bool:
    def cpu_seconds(call: Callable[[Any], object], arguments: Iterable[Any]) -> float:
        before = sum(server.own.cpu_times()[:2])
        with ThreadPoolExecutor(CALLERS) as callers:
            list(callers.map(call, arguments))
        return sum(server.own.cpu_times()[:2]) - before

    def upload(name: str, data: bytes) -> None:
        client.write(pieces(f"uploads/id/{name}", data, size=PIECE_BYTES))

    noise = random.Random(0).randbytes
    files = [noise(SMALL_BYTES) for _ in range(CALLS)]
    for name, call in {
        "FindMissingBlobs": client.has,
        "Write": lambda data: upload(resource(data), data),
        "UpdateActionResult": lambda data: client.put_result(data, reapi.ActionResult(stdout_digest=digest(data))),
        "GetActionResult": client.get_result,
        "Read": lambda data: client.read(resource(data)),
    }.items():
        print(f"{name}: {cpu_seconds(call, files) / CALLS * 1000:.2f} ms")
    for is_compressed in (False, True):
        # Half of it is zeros.
        data = b"".join(noise(2048) + bytes(2048) for _ in range(LARGE_BYTES // 4096))
        name, wire = resource(data, zstd=is_compressed), zstd.compress(data) if is_compressed else data
        up = cpu_seconds(lambda each: upload(*each), [(name, wire)])
        down = cpu_seconds(client.read, [name])
        rates = f"{LARGE_BYTES / up / 1e6:.0f} MB up and {LARGE_BYTES / down / 1e6:.0f} MB down"
        print(f"A large blob, {'with zstd' if is_compressed else 'plain'}: {rates} for each second of CPU")
    peak = status_field(server.own.pid, "VmHWM") * 1024 / 1e6
    return verdict("The server's peak memory is under 200 MB", f"{peak:.0f} MB", peak < 200)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Server(Path(scratch))) as server,
        contextlib.closing(GrpcClient(server.url)) as client,
    ):
        client.ask("GetCapabilities")
        sys.exit(not measure(server, client))


if __name__ == "__main__":
    main()
