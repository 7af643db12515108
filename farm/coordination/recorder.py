"""Turns workers' reports into entries, failures and retries, in one transaction for a batch of reports."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cache.entries import Cache
from cache.errors import Unwritable
from cache.index.memos import DIAGNOSTICS
from cache.indexing import Provenance, WrittenEntry
from cache.stores.packs import Places
from cache.stores.store import blob_name
from farm.coordination.job_history import FinishedAssignment, JobHistory
from farm.coordination.keying.parts import diagnostic_key
from farm.coordination.observer import Observer
from farm.coordination.queueing.queue import TaskQueue
from farm.coordination.queueing.tasks import PIECE_KINDS, Task
from workers.spec.faults import PoolFault
from workers.spec.messages import PIECE_FETCH, SOURCE_FETCH, Failure, Result, SetbackKind

_log = logging.getLogger(__name__)


def _fault(reason: str) -> Failure:
    return Failure(kind="fault", stage="", message=reason, hint="Build again once that is put right.")


def _provenance(task: Task, result: Result, worker: str) -> Provenance:
    """Say what a result cost. An assembly, or a program that was given weights, adds the cost of its inputs."""
    source = None if task.kind in PIECE_KINDS else task.source
    if not (earlier := task.earlier_cost):
        return Provenance(source, worker, result.stage_seconds, result.peak_memory, result.seconds)
    return dataclasses.replace(
        earlier,
        source=source,
        worker=earlier.worker or worker,
        stage_seconds={**(earlier.stage_seconds or {}), **result.stage_seconds},
        peak_memory=max(earlier.peak_memory or 0, result.peak_memory),
        seconds=(earlier.seconds or 0) + result.seconds,
    )


@dataclass
class _Outcomes:
    """The tasks of some reports, sorted by what is to be done with them."""

    # By each task's key, these are the entries that it wrote: its own, or else its plan, and then any others.
    written: dict[str, tuple[Task, list[WrittenEntry]]] = field(default_factory=dict)
    # These are the members of the packs that were written.
    places: list[Places] = field(default_factory=list)
    # The worker ran out of time before it began these.
    unattempted: list[Task] = field(default_factory=list)
    # These pieces of models have lost their plans.
    unplanned: list[Task] = field(default_factory=list)
    # These are the stage times of each thing that was compiled.
    timings: list[Mapping[str, float]] = field(default_factory=list)
    # These concern one source's exact bytes: diagnostics, and sources that are lost.
    source_failures: list[tuple[Task, Failure]] = field(default_factory=list)
    failures: list[tuple[Task, Failure]] = field(default_factory=list)
    setbacks: dict[tuple[SetbackKind, Failure], list[Task]] = field(default_factory=lambda: defaultdict(list))

    def add(self, finished: FinishedAssignment, places_now: Places) -> None:
        """Sort a report's tasks. `places_now` has the current places of the blobs that workers found missing."""
        tasks, claimed_at, report = finished.tasks, finished.claimed_at, finished.report
        moved = {name for name, place in places_now.items() if place != finished.places.get(name)}
        self.places.append(report.places)
        if report.setback:
            self.setbacks[report.setback, _fault(report.reason)] += tasks
            return
        self.unattempted += tasks[len(report.results) :]
        for task, result in zip(tasks, report.results, strict=False):
            if result.entries:
                provenance, entries = _provenance(task, result, report.worker), result.entries
                written = [
                    WrittenEntry(*each, claimed_at, provenance)
                    for each in zip(entries, result.record_sizes, strict=True)
                ]
                self.written[task.key] = task, written
                self.timings.append(result.stage_seconds)
            elif result.failure and not moved.isdisjoint(map(blob_name, result.lost)):
                # The blob went to another pack after the task was sent.
                self.setbacks["eviction", result.failure].append(task)
            elif result.failure and result.failure.stage == PIECE_FETCH:
                (self.unplanned if task.kind in PIECE_KINDS else self.setbacks["eviction", result.failure]).append(task)
            elif result.failure and result.failure.kind == "crash" and not result.is_over_limit:
                # A time or memory limit is not retried, since another try would only meet it again.
                self.setbacks["crash", result.failure].append(task)
            elif result.failure:
                is_of_source = result.failure.kind == "diagnostic" or result.failure.stage == SOURCE_FETCH
                (self.source_failures if is_of_source else self.failures).append((task, result.failure))


class Recorder:
    def __init__(self, cache: Cache, queue: TaskQueue, observer: Observer, history: JobHistory | None) -> None:
        """Only a server has a `history`. It waits out faults of the farm, where a command raises them to its user."""
        self._cache = cache
        self._queue = queue
        self._observer = observer
        self._history = history
        self._waits_out_faults = history is not None

    def record(self, finished: Sequence[FinishedAssignment]) -> None:
        """Record these reports. Recording one again ends no shard twice, so an interrupted call may be repeated.

        A command raises at a report's setback, and records nothing: `Unwritable` if a folder refused a write, and
        otherwise `PoolFault`. A crash belongs to one task and not to the report, and a command retries it too.
        """
        for each in finished:
            if not self._waits_out_faults and each.report.setback:
                # The dispatcher may have relabelled a full disk as an outage.
                is_refused = each.report.setback == "refusal" or each.report.is_disk_full
                is_unwritable = is_refused and not self._cache.store.is_remote
                raise (Unwritable if is_unwritable else PoolFault)(each.report.reason)
        # A blob that a worker could not read leaves the index, so that it is submitted or built again.
        lost = {digest for each in finished for result in each.report.results for digest in result.lost}
        if lost:
            self._cache.forget(lost)
        outcomes, places_now = _Outcomes(), self._cache.locate(list(map(blob_name, lost)))
        for each in finished:
            outcomes.add(each, places_now)
        diagnostics = {
            diagnostic_key(task.source, task.target, task.options): failure.model_dump()
            for task, failure in outcomes.source_failures
            if failure.kind == "diagnostic" and task.kind not in PIECE_KINDS
        }
        with self._cache.database.writing() as connection:
            if self._history:
                self._history.note_runs(connection, finished)
            written = [each for _, some in outcomes.written.values() for each in some]
            indexed = self._cache.index(connection, written, outcomes.places)
            done, planned = list[Task](), list[Task]()
            for task, (first, *_) in outcomes.written.values():
                if first.entry.key not in indexed:
                    outcomes.setbacks["eviction", _fault("a result was evicted as it was written")].append(task)
                else:
                    (done if first.entry.key == task.key else planned).append(task)
            hits = self._queue.succeed(connection, done)
            if self._history:
                self._history.note_hits(connection, hits)
            self._queue.make_assemblies(connection, planned)
            self._queue.give_back(connection, outcomes.unattempted)
            self._queue.drop(connection, outcomes.unplanned)
            DIAGNOSTICS.remember(connection, diagnostics, self._cache.clock())
            self._queue.fail(connection, outcomes.source_failures, this_source_only=True)
            self._queue.fail(connection, outcomes.failures, this_source_only=False)
            for (kind, failure), tasks in outcomes.setbacks.items():
                self._queue.set_back(connection, tasks, kind, failure)
        self._observer.compiled(outcomes.timings)
        for (kind, failure), tasks in outcomes.setbacks.items():
            self._observer.set_back(kind, len(tasks))
            if self._waits_out_faults:
                _log.warning(
                    "shards were set back", extra={"kind": kind, "shards": len(tasks), "reason": failure.message}
                )
