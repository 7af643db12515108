"""Counts what a cache holds, for `farm cache stats` and the dashboard."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import func, select

from cache.entries import Cache
from cache.index.schema import blobs, entries, entry_details, jobs
from cache.maintenance.garbage_collection import total_size


@dataclass
class Statistics:
    entries: int
    blobs: int
    # This is the size of the blobs and the entries' records, in bytes.
    size: int
    jobs: int
    # These count the entries of each namespace, toolchain and host, under the names that `purge` takes.
    namespaces: dict[str, int]
    toolchains: dict[str, int]
    workers: dict[str, int]


@dataclass
class Usage:
    size: int
    namespaces: dict[str, int]


def usage(cache: Cache) -> Usage:
    """Return the total size, and each namespace's count of entries. Unlike `statistics`, this reads no details."""
    counting = select(entries.c.namespace, func.count()).group_by(entries.c.namespace)
    with cache.database.reading() as connection:
        return Usage(total_size(connection), dict(connection.execute(counting).all()))


def statistics(cache: Cache) -> Statistics:
    with cache.database.reading() as connection:
        counts = {
            table.name: connection.scalar(select(func.count()).select_from(table)) or 0
            for table in (entries, blobs, jobs)
        }
        toolchains, workers = (
            Counter(dict(connection.execute(select(by, func.count()).where(by.is_not(None)).group_by(by)).all()))
            for by in (entry_details.c.toolchain, entry_details.c.worker)
        )
    used = usage(cache)
    hosts: Counter[str] = Counter()
    for worker, count in workers.items():
        # A worker's name is HOST:PID.
        hosts[worker.rpartition(":")[0]] += count
    largest_first = [dict(each.most_common()) for each in (Counter(used.namespaces), toolchains, hosts)]
    return Statistics(counts["entries"], counts["blobs"], used.size, counts["jobs"], *largest_first)
