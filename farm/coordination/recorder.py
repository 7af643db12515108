"""Turns workers' reports into entries, failures and retries."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from cache.entries import Cache, Provenance, WrittenEntry
from cache.errors import Unwritable
from cache.index.memos import DIAGNOSTICS
from farm.coordination.job_history import FinishedAssignment, JobHistory
from farm.coordination.keying.parts import diagnostic_key
from farm.coordination.observer import Observer
from farm.coordination.queue import Task, TaskQueue
from workers.spec.faults import PoolFault
from workers.spec.messages import SOURCE_FETCH, Failure, Report, SetbackKind

_log = logging.getLogger(__name__)


def _fault(reason: str) -> Failure:
    return Failure(kind="fault", stage="", message=reason, hint="Build again once that is put right.")


@dataclass
class _Sorted:
    written: dict[str, tuple[Task, WrittenEntry]] = field(default_factory=dict)
    # These speak of one source's bytes: diagnostics, and sources that are lost.
    verdicts: list[tuple[Task, Failure]] = field(default_factory=list)
    failures: list[tuple[Task, Failure]] = field(default_factory=list)
    setbacks: dict[tuple[SetbackKind, Failure], list[Task]] = field(default_factory=lambda: defaultdict(list))

    def add(self, tasks: Sequence[Task], claimed_at: float, report: Report) -> None:
        if report.setback:
            self.setbacks[report.setback, _fault(report.reason)] += tasks
        for task, result in zip(tasks, report.results, strict=not report.setback):
            if result.entry:
                costs = result.stage_seconds, result.peak_memory, result.seconds
                provenance = Provenance(task.source, report.worker, *costs)
                self.written[task.key] = task, WrittenEntry(result.entry, result.record_size, claimed_at, provenance)
            elif result.failure and result.failure.kind == "crash" and not result.is_over_limit:
                self.setbacks["crash", result.failure].append(task)
            elif result.failure:
                is_of_source = result.failure.kind == "diagnostic" or result.failure.stage == SOURCE_FETCH
                (self.verdicts if is_of_source else self.failures).append((task, result.failure))


class Recorder:
    def __init__(self, cache: Cache, queue: TaskQueue, observer: Observer, history: JobHistory | None) -> None:
        """A server has a history, and waits out faults of the farm. A command has somebody to tell, and stops."""
        self._cache = cache
        self._queue = queue
        self._observer = observer
        self._history = history
        self._is_patient = history is not None

    def record(self, finished: Sequence[FinishedAssignment]) -> None:
        """Doing it twice is the same as doing it once."""
        news = _Sorted()
        for each in finished:
            if not self._is_patient and each.report.setback:
                is_unwritable = each.report.setback == "refusal" and not self._cache.store.is_remote
                raise (Unwritable if is_unwritable else PoolFault)(each.report.reason)
            news.add(each.tasks, each.claimed_at, each.report)
        if lost := {task.source for task, failure in news.verdicts if failure.stage == SOURCE_FETCH}:
            self._cache.forget(lost)
        diagnostics = {
            diagnostic_key(task.source, task.target, task.options): failure.model_dump()
            for task, failure in news.verdicts
            if failure.kind == "diagnostic"
        }
        with self._cache.database.writing() as connection:
            if self._history:
                self._history.note_runs(connection, finished)
            indexed = self._cache.index(connection, [written for _, written in news.written.values()])
            hits = self._queue.succeed(connection, [news.written[key][0] for key in indexed])
            if self._history:
                self._history.note_hits(connection, hits)
            for key in news.written.keys() - indexed:
                news.setbacks["eviction", _fault("a result was evicted as it was written")].append(news.written[key][0])
            DIAGNOSTICS.remember(connection, diagnostics, self._cache.clock())
            self._queue.fail(connection, news.verdicts, this_source_only=True)
            self._queue.fail(connection, news.failures, this_source_only=False)
            for (kind, failure), tasks in news.setbacks.items():
                self._queue.set_back(connection, tasks, kind, failure)
        for _, written in news.written.values():
            self._observer.compiled(written.provenance.stage_seconds or {})
        for (kind, failure), tasks in news.setbacks.items():
            self._observer.set_back(kind, len(tasks))
            if self._is_patient:
                _log.warning(
                    "shards were set back", extra={"kind": kind, "shards": len(tasks), "reason": failure.message}
                )
