"""GETs and PUTs of 5,000 bytes. Each verdict is for the slowest of the farm's routes."""

import contextlib
import os
import random
import sqlite3
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.library import EXAMPLE
from benchmarks.measuring import BIN, environment, verdict
from benchmarks.serving.loads import BLOB_BYTES, Load, Target, in_turns
from benchmarks.serving.sites import Sites
from cache.index.bulk import batches
from cache.keys import digest_of
from cache.namespaces import Blob, Body, Namespace
from farm.cache_access.connections import open_cache
from farm.spec.locations import Locations

HOT_BLOBS, ALL_BLOBS = 100, 100_000


def fill(home: Path) -> list[str]:
    """Store the blobs as Bazel's files, and return their digests."""
    cache, digests, generator = open_cache(Locations(str(home), home / "index.sqlite")), [], random.Random(0)
    with contextlib.closing(cache.database):
        for contents in batches((generator.randbytes(BLOB_BYTES) for _ in range(ALL_BLOBS)), 2000):
            bodies = [Body(Blob(digest_of(data), len(data)), data) for data in contents]
            Namespace(cache, "bazel").put_many({f"cas/{body.blob.digest}": body for body in bodies})
            digests += [body.blob.digest for body in bodies]
    os.sync()
    return digests


def targets_of(sites: Sites, nginx_folder: str = "blobs") -> dict[str, Target]:
    return {
        "nginx": Target(sites.nginx, sites.token, lambda digest: f"/{nginx_folder}/{digest[:2]}/{digest}"),
        "/v1/blobs": Target(sites.farm, sites.token, "/v1/blobs/{}".format),
        "/bazel/cas": Target(sites.farm, sites.token, "/bazel/cas/{}".format),
    }


def hot_gets(sites: Sites, digests: Sequence[str]) -> bool:
    loads = in_turns("hot", targets_of(sites, nginx_folder="hot"), lambda each: each.get(digests[:HOT_BLOBS]))
    return _beside_nginx("hot GETs", loads, 0.85)


def hot_gets_during_a_build(sites: Sites, digests: Sequence[str], client_home: Path) -> bool:
    targets = {name: each for name, each in targets_of(sites, nginx_folder="hot").items() if name != "/bazel/cas"}
    idle = in_turns("hot, idle", targets, lambda each: each.get(digests[:HOT_BLOBS]))
    with _building(client_home, sites):
        busy = in_turns("hot, building", targets, lambda each: each.get(digests[:HOT_BLOBS]))
    slowing = busy["/v1/blobs"].p99_ms / idle["/v1/blobs"].p99_ms
    return verdict("p99 during a build", f"{slowing:.1f} times its idle value", slowing < 10)


def spread_gets(sites: Sites, digests: Sequence[str], home: Path) -> bool:
    def load(target: Target) -> Load:
        # No entry has been used for an hour, so each of Bazel's GETs also has to mark one as used.
        with contextlib.closing(sqlite3.connect(home / "index.sqlite", timeout=60)) as index, index:
            index.execute("UPDATE entries SET last_used_at = ?", [time.time() - 3600])
        return target.get(digests)

    # Otherwise the first server would read the files from the disk for the others.
    for digest in digests:
        (home / "blobs" / digest[:2] / digest).read_bytes()
    return _beside_nginx(f"GETs over {len(digests):,} blobs", in_turns("spread", targets_of(sites), load), 0.4)


def puts(sites: Sites) -> bool:
    def load(target: Target) -> Load:
        # Otherwise a server would flush what the one before it wrote.
        os.sync()
        return target.put()

    targets = targets_of(sites, nginx_folder="uploaded")
    targets["/ccache"] = Target(sites.farm, sites.token, lambda digest: f"/ccache/{digest[:2]}/{digest[2:40]}")
    return _beside_nginx("PUTs", in_turns("new blobs", targets, load), 0.25)


def _beside_nginx(label: str, loads: dict[str, Load], bound: float) -> bool:
    share = min(load.rate for name, load in loads.items() if name != "nginx") / loads["nginx"].rate
    return verdict(label, f"{share:.2f} of nginx's rate (bound: {bound})", share >= bound)


@contextlib.contextmanager
def _building(home: Path, sites: Sites) -> Iterator[None]:
    """Keep the server busy with a build for the length of the block."""
    targets = "sm_75,sm_80,sm_90,gfx900,gfx90a,gfx1030,gfx1100"
    command = [BIN / "farm", "build", EXAMPLE, "-t", targets, "--server", sites.farm]
    variables = {**environment(home), "FARM_TOKEN": sites.token}
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as build:
        try:
            time.sleep(5)
            yield
            assert build.poll() is None, "the build ended first"
        finally:
            build.terminate()
