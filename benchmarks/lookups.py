"""Batch lookups over REST, from an index of 100,000 entries and from one of 1,000,000."""

import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import orjson
import psycopg

from benchmarks.measuring import CORES, TARGETS, server, verdict
from cache.entries import Cache
from cache.index.bulk import batches, insert_rows
from cache.index.database import Database
from cache.index.schema import entries
from cache.index.uses import apply_uses_in_turns
from cache.keys import digest_of
from cache.records import FARM
from cache.stores.store import BLOBS, blob_name
from farm.cache_access.connections import open_cache, open_database
from farm.spec.locations import Locations
from tests.support.services import Minio, Postgres

SIZES, BATCH, ROUNDS = (100_000, 1_000_000), 10_000, 9
BLOB_BYTES = 5000


class Rates(NamedTuple):
    """Lookup rates, in keys a second."""

    # This is the rate for keys that have not been used for an hour.
    first: float
    again: float


def key_at(number: int) -> str:
    return digest_of(b"key %d" % number)


def fill(cache: Cache, count: int) -> None:
    """Write the rows that a lookup reads. Each entry has its own image, and shares host code with three others."""
    with cache.database.writing() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA cache_size = -1000000")
        for numbers in batches(range(count), 20_000):
            rows = [entry_row(number) for number in numbers]
            insert_rows(connection, entries, rows)
            if not cache.store.is_remote:
                make_holes(cache.store.url, {digest for row in rows for digest in row["sizes"]})


def entry_row(number: int) -> dict[str, Any]:
    artifacts = {"cubin": digest_of(b"%d" % number), "host": digest_of(b"host %d" % (number // len(TARGETS)))}
    contents = {"artifacts": artifacts, "sizes": dict.fromkeys(artifacts.values(), BLOB_BYTES), "record_size": 0}
    return {"key": key_at(number), "namespace": FARM, **contents, "last_used_at": time.time() - 3600}


def make_holes(store: str, digests: set[str]) -> None:
    """Create a sparse file for each blob. A lookup checks only the sizes of a directory store's files."""
    for folder in {digest[:2] for digest in digests}:
        Path(store, BLOBS, folder).mkdir(parents=True, exist_ok=True)
    for digest in sorted(digests):
        descriptor = os.open(f"{store}/{blob_name(digest)}", os.O_WRONLY | os.O_CREAT)
        os.ftruncate(descriptor, BLOB_BYTES)
        os.close(descriptor)


def rate(http: httpx.Client, numbers: list[int]) -> float:
    body = orjson.dumps({"keys": list(map(key_at, numbers))})
    started = time.perf_counter()
    answer = http.post("/v1/cache/lookup", content=body, headers={"Content-Type": "application/json"})
    seconds = time.perf_counter() - started
    assert answer.json()["hits"] == len(numbers)
    return len(numbers) / seconds


def marking_rate(http: httpx.Client, database: Database) -> float:
    apply_uses_in_turns(database, database.clock())
    rate(http, random.Random(1).sample(range(SIZES[-1]), BATCH))
    started = time.perf_counter()
    apply_uses_in_turns(database, database.clock())
    return BATCH / (time.perf_counter() - started)


def measure(
    label: str, locate: Callable[[Path], Locations], without_s3: Callable[[], contextlib.AbstractContextManager[None]]
) -> list[bool]:
    with contextlib.ExitStack() as running:
        clients, databases = {}, {}
        for size in SIZES:
            locations = locate(home := Path(running.enter_context(tempfile.TemporaryDirectory())))
            with contextlib.closing((cache := open_cache(locations)).database):
                fill(cache, size)
            if isinstance(locations.index, str):
                # Autovacuum would do this after such a load, in the middle of the measurement.
                with psycopg.connect(locations.index, autocommit=True) as connection:
                    connection.execute("VACUUM ANALYZE")
            # A sweep would find that the store has no records for these entries, and S3 no blobs.
            settings = {"FARM_STORE": locations.store, "FARM_DB": str(locations.index), "FARM_SWEEP_INTERVAL": "36500d"}
            url, _ = running.enter_context(server(home, FARM_WORKERS="1", **settings))
            clients[size] = running.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
            databases[size] = running.enter_context(contextlib.closing(open_database(locations)))
        os.sync()
        drawn = {size: batches(random.Random(0).sample(range(size), BATCH * ROUNDS), BATCH) for size in SIZES}
        rounds: dict[int, list[Rates]] = {size: [] for size in SIZES}
        with without_s3():
            for size in SIZES * ROUNDS:
                numbers = next(drawn[size])
                rounds[size].append(Rates(rate(clients[size], numbers), rate(clients[size], numbers)))
        marking = marking_rate(clients[SIZES[-1]], databases[SIZES[-1]])
    print(f"{label}, marking them as used, which the server does later: {marking:,.0f} keys/s")
    small, large = (Rates(*map(statistics.median, zip(*rounds[size], strict=True))) for size in SIZES)
    for size, rates in zip(SIZES, (small, large), strict=True):
        print(f"{label}, {size:,} entries: {rates.first:,.0f} keys/s, and {rates.again:,.0f} asked again at once")
    slowing = max(few / many for few, many in zip(small, large, strict=True))
    return [
        verdict(f"{label}, rate", f"{min(large):,.0f} keys/s", min(large) >= 20_000),
        verdict(f"{label}, large index to small", f"{slowing:.2f} times slower", slowing <= 1.5),
    ]


def main() -> None:
    print(f"On {CORES} cores, in batches of {BATCH:,} keys that all hit")
    with contextlib.closing(Postgres()) as postgres, contextlib.closing(Minio()) as minio:
        os.environ.update(minio.environment)
        # MinIO is down during the lookups, so a call to it would fail the run.
        shared = measure(
            "PostgreSQL and S3", lambda _: Locations(minio.new_store(), postgres.new_database()), minio.stopped
        )
    alone = measure(
        "SQLite and a folder", lambda home: Locations(str(home), home / "index.sqlite"), contextlib.nullcontext
    )
    sys.exit(not all(shared + alone))


if __name__ == "__main__":
    main()
