"""How many tasks a server moves when compiling takes no time, and what each costs in CPU time and requests to S3."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import stand_in
from benchmarks.measuring import CORES, TARGETS, server, verdict
from tests.support import scalings
from tests.support.services import Minio, Postgres
from workers.sandbox.descendants import status_field

SMALL_JOB, LARGE_JOB, ROUNDS = 20_000, 100_000, 3
# With a compiler that waits as long as a small kernel takes, assignments have the size that they have in real builds.
PACED_WORKERS, PACED_SECONDS, PACED_JOB = 16, 0.03, 10_000


@dataclass
class Run:
    tasks: int
    seconds: float
    peak_memory: int
    cpu_seconds: Counter[str]
    s3_requests: Counter[str]

    @property
    def rate(self) -> float:
        return self.tasks / self.seconds

    @property
    def requests_per_task(self) -> float:
        return self.s3_requests.total() / self.tasks

    def __str__(self) -> str:
        costs = ", ".join(f"{part} {1000 * used / self.tasks:.3f}" for part, used in self.cpu_seconds.items())
        requests = "".join(f"; {name} {count / self.tasks:.4f}" for name, count in self.s3_requests.items())
        size = f"{self.tasks:,} tasks, {self.rate:,.0f}/s, {self.peak_memory / 1e6:.0f} MB"
        return f"{size}; for each, CPU ms: {costs}{requests}"


def cpu_seconds(farm: int, others: dict[str, int]) -> Counter[str]:
    def part_of_farm(process: psutil.Process) -> str:
        is_driver = "pools.ray.driver" in "".join(process.cmdline())
        return "server" if process.pid == farm else "driver" if is_driver else "the rest"

    used: Counter[str] = Counter()
    for part, root in {"farm": farm, **others}.items():
        for process in (psutil.Process(root), *psutil.Process(root).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                used[part_of_farm(process) if part == "farm" else part] += sum(process.cpu_times()[:4])
    return used


def s3_requests(minio: Minio | None) -> Counter[str]:
    """Return MinIO's own count of each kind of request that it has answered."""
    if not minio:
        return Counter()
    text = httpx.get(f"{minio.endpoint}/minio/metrics/v3/api/requests", trust_env=False).raise_for_status().text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return Counter(
        {each.labels["name"]: int(each.value) for each in samples if each.name == "minio_api_requests_total"}
    )


def run(tasks: int, postgres: Postgres | None = None, minio: Minio | None = None, **settings: str) -> Run:
    """Time one job of distinct kernels, from submission to its end, on a new server, index and store."""
    body = {"kernels": scalings(range(tasks // len(TARGETS))), "targets": TARGETS}
    others = {name: each.process.pid for name, each in (("PostgreSQL", postgres), ("MinIO", minio)) if each}
    settings |= {"FARM_DB": postgres.new_database()} if postgres else {}
    settings |= {"FARM_STORE": minio.new_store(), **minio.environment} if minio else {}
    with (
        tempfile.TemporaryDirectory() as home,
        server(Path(home), stand_in.COMMAND, **settings) as (url, process),
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        used, requests, started = cpu_seconds(process, others), s3_requests(minio), time.perf_counter()
        job = http.post("/v1/jobs", json=body).raise_for_status().headers["location"]
        while (status := http.get(job, params={"limit": 0}).json())["finished_at"] is None:
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        assert status["compiled"] == tasks, status
        memory = status_field(process, "VmHWM") * 1024
        return Run(tasks, seconds, memory, cpu_seconds(process, others) - used, s3_requests(minio) - requests)


def shown(label: str, *runs: Run) -> Run:
    """Print and return the run with the median rate."""
    median = next(each for each in runs if each.rate == statistics.median_low(run.rate for run in runs))
    spread = f" (of {', '.join(f'{each.rate:,.0f}' for each in runs)})" if len(runs) > 1 else ""
    print(f"{label}: {median}{spread}", flush=True)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only one small job, in a folder")
    if parser.parse_args().quick:
        shown("folder, SQLite", run(SMALL_JOB))
        return
    with (
        contextlib.closing(Postgres()) as postgres,
        contextlib.closing(Minio(MINIO_PROMETHEUS_AUTH_TYPE="public")) as minio,
    ):
        print(f"On {CORES} cores, with PostgreSQL {postgres.execute('SHOW server_version')[0][0]}")
        small = shown("folder, SQLite", *(run(SMALL_JOB) for _ in range(ROUNDS)))
        large = shown("folder, SQLite", run(LARGE_JOB))
        shown("folder, PostgreSQL", run(SMALL_JOB, postgres))
        on_s3 = shown("S3, PostgreSQL", *(run(SMALL_JOB, postgres, minio) for _ in range(ROUNDS)))
        pacing = {"FARM_WORKERS": str(PACED_WORKERS), stand_in.SECONDS_VARIABLE: str(PACED_SECONDS)}
        paced = shown("S3, PostgreSQL, paced", run(PACED_JOB, postgres, minio, **pacing))
    slowing, growth = small.rate / large.rate, large.peak_memory / small.peak_memory
    requests = max(on_s3.requests_per_task, paced.requests_per_task)
    print(f"The paced job kept {paced.rate * PACED_SECONDS:.1f} of its {PACED_WORKERS} workers compiling.")
    verdicts = [
        verdict("a folder", f"{small.rate:,.0f} tasks/s", small.rate >= 3000),
        verdict("S3", f"{on_s3.rate:,.0f} tasks/s", on_s3.rate >= 1500),
        verdict("requests to S3", f"at most {requests:.2f} a task", requests <= 1.2),
        verdict("time a task, large job to small", f"{slowing:.2f} times", slowing < 1.5),
        verdict("server's memory, large job to small", f"{growth:.2f} times", growth < 1.5),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
