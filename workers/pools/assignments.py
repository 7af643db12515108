"""What a worker does with an `Assignment`: fetch its sources, compile them, upload the results and return a `Report`.

A worker writes to the store but not to the index, so a result is a hit only once the coordinator has indexed it.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cache.errors import CacheError, DiskFull, Outage
from cache.keys import digest_of
from cache.records import Entry
from cache.stores.store import blob_name, entry_name
from cache.stores.urls import open_store
from workers.pools.link_inputs import link_members
from workers.spec.faults import PoolFault
from workers.spec.messages import (
    TOOLCHAIN_CHECK,
    Assignment,
    Outcome,
    Reply,
    Report,
    Result,
    SourceRequest,
    lost_source,
)


def process_name() -> str:
    """Return HOST:PID, by which workers and servers are listed."""
    return f"{socket.gethostname()}:{os.getpid()}"


def run_assignment(assignment: Assignment, send: Callable[[SourceRequest], Reply], worker: str = "") -> Report:
    """Build everything in an assignment. A fault of the store or the pool is reported as a setback, not raised.

    `send` passes a request to a compile process. `worker` is the name to report, and defaults to this process's.
    """
    retried_crashes = 0

    def send_and_count(request: SourceRequest) -> Reply:
        nonlocal retried_crashes
        reply = send(request)
        retried_crashes += reply.retried_crashes
        return reply

    report = _compile_and_upload(assignment, send_and_count, worker)
    return report.model_copy(update={"retried_crashes": retried_crashes})


def _compile_and_upload(assignment: Assignment, send: Callable[[SourceRequest], Reply], worker: str) -> Report:
    started = time.perf_counter()
    store = open_store(assignment.store)
    uploads, results = _Uploads(), []
    try:
        # A batch holds the tasks of one source, and `batch.parts` has the parts of each task's key.
        for batch in assignment.batches:
            source = store.get(blob_name(batch.source))
            if source is None or digest_of(source) != batch.source:
                failure = lost_source(f"the source {batch.source} is missing or damaged")
                results += [Result(failure=failure)] * len(batch.parts)
                continue
            asked_at = time.perf_counter()
            request = SourceRequest(source=source, compiles=batch.compiles)
            reply = link_members(store, batch, request, send) if batch.link else send(request)
            seconds_per_task = (time.perf_counter() - asked_at) / len(batch.parts)
            cost = {"peak_memory": reply.peak_memory, "seconds": seconds_per_task}
            for key_parts, outcome in zip(batch.parts, reply.outcomes, strict=True):
                results.append(uploads.add(key_parts, outcome, cost))
        # Blobs go first, so that no record ever names a blob that is not yet there.
        store.put(uploads.blobs)
        store.put(uploads.records)
    except CacheError as error:
        is_outage, is_disk_full = isinstance(error, Outage), isinstance(error, DiskFull)
        return Report(setback="outage" if is_outage else "refusal", reason=str(error), is_disk_full=is_disk_full)
    except PoolFault as fault:
        return Report(setback="loss", reason=str(fault))
    return Report(results=tuple(results), worker=worker or process_name(), seconds=time.perf_counter() - started)


@dataclass
class _Uploads:
    """Collects an assignment's blobs and entry records, by their names in the store, to upload each kind in bulk."""

    blobs: dict[str, bytes] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)

    def add(self, key_parts: Mapping[str, str], outcome: Outcome, cost: Mapping[str, Any]) -> Result:
        """Queue an outcome's files for upload, and return the result that the coordinator gets for it."""
        if outcome.failure and outcome.failure.stage == TOOLCHAIN_CHECK:
            # This worker's compiler is not the one in the key. That is no fault of the source, so the whole assignment
            # is reported as a loss, after which a server tries its tasks again.
            raise PoolFault(outcome.failure.message)
        if outcome.failure:
            return Result(failure=outcome.failure, is_over_limit=outcome.is_over_limit, **cost)
        entry = Entry.of(key_parts, outcome.artifacts, outcome.metadata)
        self.blobs |= {blob_name(entry.artifacts[name]): data for name, data in outcome.artifacts.items()}
        self.records[entry_name(entry.key)] = record = entry.record()
        return Result(entry=entry, record_size=len(record), stage_seconds=outcome.stage_seconds, **cost)
