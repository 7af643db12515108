"""Builds on Ray, PostgreSQL and MinIO under random faults, and exits with 1 if the farm loses, hangs or misleads."""

import argparse
import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.campaign.faults import KINDS, plan
from tests.campaign.run import Run
from tests.campaign.site import Site
from tests.campaign.workload import Workload
from workers.sandbox import descendants


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shards", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--nodes", type=int, default=3, help="Ray nodes besides the head, with one worker each")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=(), metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--clean-cache", type=Path, help="keeps the clean build, so that other seeds need not redo it")
    arguments = parser.parse_args()

    # A campaign never sees the developer's cache, server, cluster or cloud account.
    for name in [name for name in os.environ if name.startswith(("FARM_", "AWS_", "RAY_", "PG"))]:
        del os.environ[name]
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    descendants.adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix="farm-campaign-"))
    try:
        has_passed = _campaign(arguments, folder)
    finally:
        descendants.end_descendants()
    if has_passed:
        shutil.rmtree(folder)
    else:
        print(f"The servers' logs are in {folder}")
    return int(not has_passed)


def _campaign(arguments, folder):
    faults = plan(arguments.seed, arguments.faults, arguments.nodes, arguments.only)
    workload = Workload(arguments.shards)
    workload.build_cleanly(folder / "clean", arguments.clean_cache or folder / "clean-cache")
    with contextlib.ExitStack() as running:
        site = Site(folder, arguments.nodes, workload.shards, running)
        started_at, run = time.monotonic(), Run(site, workload)
        run.carry_out(faults)
    print(f"Faults: {_listed(Counter(fault.kind.name for fault in run.struck))}")
    print(f"Checked: {_listed(run.witness.readings)}")
    for complaint in run.complaints:
        print(f"WRONG: {complaint}")
    verdict = "FAILED" if run.complaints else "passed"
    counts = f"{len(run.struck)} of {len(faults)} faults in {workload.shards} shards"
    print(f"Seed {arguments.seed} {verdict}: {counts}, {time.monotonic() - started_at:.0f} s")
    return not run.complaints


def _listed(counts):
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
