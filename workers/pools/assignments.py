"""What a worker does with an `Assignment`: fetch its sources, compile them, upload the results and return a `Report`.

A worker writes to the store but not to the index, so a result is a hit only once the coordinator has indexed it.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cache.errors import CacheError, DiskFull, Outage
from cache.keys import key_of
from cache.records import Entry
from cache.stores.packs import write_objects
from cache.stores.store import Store, blob_name, entry_name
from workers.pools.inputs import Lost, check_programs, fetch_packed_sources, request_for, store_of, weights_to_store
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
    TaskBatch,
)
from workers.spec.plans import plan_parts
from workers.spec.weights import Weight, program_parts, weight_artifacts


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
    store = store_of(assignment)
    uploads, results = _Uploads(), []
    try:
        fetched = fetch_packed_sources(store, assignment)
        for batch in assignment.batches:
            try:
                results += _run_batch(store, batch, fetched, send, uploads)
            except Lost as lost:
                results += [Result(failure=lost.failure, lost=lost.digests)] * len(batch.parts)
            if time.perf_counter() - started > assignment.max_seconds:
                break
        places = write_objects(store, uploads.blobs, uploads.records)
    except CacheError as error:
        is_outage, is_disk_full = isinstance(error, Outage), isinstance(error, DiskFull)
        return Report(setback="outage" if is_outage else "refusal", reason=str(error), is_disk_full=is_disk_full)
    except PoolFault as fault:
        return Report(setback="loss", reason=str(fault))
    seconds = time.perf_counter() - started
    return Report(results=tuple(results), places=dict(places), worker=worker or process_name(), seconds=seconds)


def _run_batch(
    store: Store,
    batch: TaskBatch,
    fetched: Mapping[str, bytes],
    send: Callable[[SourceRequest], Reply],
    uploads: "_Uploads",
) -> list[Result]:
    """Build the tasks of one source. `batch.parts` has the parts of each task's key."""
    uploads.blobs |= {blob_name(digest): data for digest, data in weights_to_store(store, batch, send).items()}
    if batch.step == "bind":
        check_programs(store, batch.inputs)
        pairs = zip(batch.parts, batch.inputs, strict=True)
        return [Result(**uploads.add([_with_weights(program, parts, batch.weights)])) for parts, program in pairs]
    request, asked_at = request_for(store, batch, fetched), time.perf_counter()
    reply = link_members(store, batch, request, send) if batch.link else send(request)
    cost: dict[str, Any] = {"peak_memory": reply.peak_memory}
    cost["seconds"] = (time.perf_counter() - asked_at) / len(batch.parts)
    results = []
    for parts, outcome in zip(batch.parts, reply.outcomes, strict=True):
        if outcome.failure and outcome.failure.stage == TOOLCHAIN_CHECK:
            # This worker's compiler is not the one in the key. That is no fault of the source, so the whole assignment
            # is reported as a loss, after which a server tries its tasks again.
            raise PoolFault(outcome.failure.message)
        if outcome.failure:
            results.append(Result(failure=outcome.failure, is_over_limit=outcome.is_over_limit, **cost))
            continue
        entries = _entries(batch, parts, outcome)
        uploads.blobs |= {blob_name(entries[0].artifacts[name]): data for name, data in outcome.artifacts.items()}
        results.append(Result(stage_seconds=outcome.stage_seconds, **uploads.add(entries), **cost))
    return results


def _entries(batch: TaskBatch, parts: Mapping[str, str], outcome: Outcome) -> list[Entry]:
    """Return what a task's outcome adds to the cache, as `Result.entries` lists it."""
    if outcome.is_plan:
        return [Entry.of(plan_parts(batch.source, parts), outcome.artifacts, outcome.metadata)]
    program = Entry.of(program_parts(parts), outcome.artifacts, outcome.metadata)
    if "weights" not in parts:
        return [program]
    bound = _with_weights(program, parts, batch.weights)
    # A linked library names its weights' digests, so it serves no others.
    return [bound] if batch.link else [bound, program]


def _with_weights(program: Entry, parts: Mapping[str, str], weights: Sequence[Weight]) -> Entry:
    sizes = program.sizes | {weight.digest: weight.size for weight in weights if weight.digest}
    return Entry(key_of(parts), dict(parts), program.artifacts | weight_artifacts(weights), sizes, program.metadata)


@dataclass
class _Uploads:
    """Collects an assignment's blobs and entry records, by their names in the store, to upload each kind in bulk."""

    blobs: dict[str, bytes] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)

    def add(self, entries: Sequence[Entry]) -> dict[str, Any]:
        """Queue these entries' records for upload, and return the fields of a `Result` that describe them."""
        records = {entry_name(entry.key): entry.record() for entry in entries}
        self.records |= records
        return {"entries": entries, "record_sizes": list(map(len, records.values()))}
