"""Runs the parts that the arguments name, or all of them: hot, spread, puts, building, large and s3."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import CORES
from benchmarks.serving import large, small
from benchmarks.serving.sites import NGINX, serving
from tests.support.services import Minio

SMALL_PARTS, LARGE_PARTS = {"hot", "spread", "puts", "building"}, {"large", "s3"}


def main(parts: set[str]) -> None:
    if unknown := parts - SMALL_PARTS - LARGE_PARTS:
        sys.exit(f"unknown parts: {', '.join(sorted(unknown))}")
    print(f"On {CORES} cores, with {subprocess.getoutput(f'{NGINX} -v')}")
    verdicts = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if parts & SMALL_PARTS:
            digests = small.fill(home := scratch / "small")
            with serving(scratch, home) as sites:
                if "hot" in parts:
                    verdicts.append(small.hot_gets(sites, digests))
                if "spread" in parts:
                    verdicts.append(small.spread_gets(sites, digests, home))
                if "puts" in parts:
                    verdicts.append(small.puts(sites))
                if "building" in parts:
                    verdicts.append(small.hot_gets_during_a_build(sites, digests, scratch / "client"))
        if parts & LARGE_PARTS:
            file = large.LargeFile(scratch / "blob")
        if "large" in parts:
            with serving(scratch, home := scratch / "large") as sites:
                verdicts += large.beside_nginx(sites, file, home)
        if "s3" in parts:
            with contextlib.closing(Minio()) as minio:
                settings = {"FARM_STORE": minio.new_store(), **minio.environment}
                with serving(scratch, scratch / "s3", **settings) as sites:
                    verdicts.append(large.on_s3(sites, file))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(set(sys.argv[1:]) or SMALL_PARTS | LARGE_PARTS)
