"""How many shards a server moves when compiling takes no time: on Ray and PostgreSQL, with a folder and with S3."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks import stand_in
from benchmarks.measuring import CORES, TARGETS, server, verdict
from tests.support import scalings
from tests.support.services import Minio, Postgres
from workers.sandbox.descendants import status_field


@dataclass
class Run:
    shards: int
    seconds: float
    peak_memory: int
    cpu_seconds: Counter[str]

    def __str__(self) -> str:
        costs = ", ".join(f"{part} {1000 * used / self.shards:.2f}" for part, used in self.cpu_seconds.items())
        rate = f"{self.shards / self.seconds:,.0f} shards/s"
        memory = f"{self.peak_memory / 1e6:.0f} MB"
        return f"{self.shards:,} shards in {self.seconds:.1f} s, {rate}, {memory}; CPU ms a shard: {costs}"


def cpu_seconds(farm: int, others: dict[str, int]) -> Counter[str]:
    def family(root: int) -> list[psutil.Process]:
        return [psutil.Process(root), *psutil.Process(root).children(recursive=True)]

    used: Counter[str] = Counter()
    for part, root in {"farm": farm, **others}.items():
        for process in family(root):
            with contextlib.suppress(psutil.NoSuchProcess):
                own = (
                    "server"
                    if process.pid == farm
                    else "driver"
                    if "pools.ray.driver" in "".join(process.cmdline())
                    else "the rest"
                )
                used[own if part == "farm" else part] += sum(process.cpu_times()[:4])
    return used


def run(shards: int, postgres: Postgres, minio: Minio | None = None) -> Run:
    """Time one job of distinct kernels, from submission to its end, on a new server, database and store."""
    body = {"kernels": scalings(range(shards // len(TARGETS))), "targets": TARGETS}
    others = {"PostgreSQL": postgres.process.pid, **({"MinIO": minio.process.pid} if minio else {})}
    settings = {
        "FARM_DB": postgres.new_database(),
        **({"FARM_STORE": minio.new_store(), **minio.environment} if minio else {}),
    }
    with (
        tempfile.TemporaryDirectory() as home,
        server(Path(home), stand_in.COMMAND, **settings) as (url, process),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        used, started = cpu_seconds(process, others), time.perf_counter()
        job = http.post("/v1/jobs", json=body).raise_for_status().headers["location"]
        while (status := http.get(job, params={"limit": 0}).json())["finished_at"] is None:
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        assert status["compiled"] == shards, status
        return Run(shards, seconds, status_field(process, "VmHWM") * 1024, cpu_seconds(process, others) - used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the small job in a folder")
    is_quick = parser.parse_args().quick
    with contextlib.closing(Postgres()) as postgres:
        print(f"On {CORES} cores, with PostgreSQL {postgres.execute('SHOW server_version')[0][0]}")
        print(f"folder: {(small := run(10_000, postgres))}", flush=True)
        if is_quick:
            return
        print(f"folder: {(large := run(100_000, postgres))}", flush=True)
        with contextlib.closing(Minio()) as minio:
            print(f"S3:     {run(10_000, postgres, minio)}", flush=True)
    rate = min(each.shards / each.seconds for each in (small, large))
    slowing, growth = large.seconds / 10 / small.seconds, large.peak_memory / small.peak_memory
    verdicts = [
        verdict("throughput", f"{rate:,.0f} shards/s", rate >= 1000),
        verdict("time a shard, large job to small", f"{slowing:.2f} times", slowing < 1.5),
        verdict("server's memory, large job to small", f"{growth:.2f} times", growth < 1.5),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
