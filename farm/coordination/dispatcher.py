"""Leases tasks from the queue, sends them to a pool of workers, and hands their reports to the recorder.

Tasks of one source form a `TaskBatch`. One or more batches form an `Assignment`, which is one call to a worker.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from cache.entries import Cache
from cache.index.bulk import batches
from cache.stores.packs import Places
from farm.coordination.batches import assignments_of, group_tasks
from farm.coordination.job_history import FinishedAssignment
from farm.coordination.models import Models
from farm.coordination.pacing import MAX_TASKS_IN_A_ROUND, Pace, pace_for
from farm.coordination.queueing.queue import LEASE_SECONDS, TaskQueue, back_off
from farm.coordination.queueing.tasks import Task
from farm.coordination.recorder import Recorder
from workers.pools.pool import Pool
from workers.spec.messages import Report

_MANY_RESULTS = 100
# During an outage, the pause between claims grows up to this length.
_LONGEST_PAUSE_SECONDS = 4
# A server waits this long for a full store, since eviction or another program may make room. After that, each failed
# write is a refusal, and a few of those fail a task.
FULL_STORE_SECONDS = 30
# A source or a plan of more bytes than this is probably a model's, and is read once for all its targets.
_MAX_DIVIDED_BYTES = 4096


@dataclass(frozen=True)
class _InFlight:
    tasks: Sequence[Task]
    claimed_at: float
    places: Places


class Dispatcher:
    """Keeps a pool busy. Only `wake` may be called from another thread than the one that calls `step`."""

    def __init__(self, cache: Cache, queue: TaskQueue, pool: Pool, recorder: Recorder) -> None:
        self._cache = cache
        self._queue = queue
        self._pool = pool
        self._recorder = recorder
        self._models = Models(cache, queue)
        self._in_flight: dict[Future[Report], _InFlight] = {}
        self._reported_at: WeakKeyDictionary[Future[Report], float] = WeakKeyDictionary()
        # This gets a future when its report arrives, and None when there are new tasks.
        self._wakeups: SimpleQueue[Future[Report] | None] = SimpleQueue()
        self._renewed_at = time.monotonic()
        # This is a moving average of the time that a worker takes.
        self._seconds_per_source = 0.1
        # `_outages` counts the rounds in a row in which every report told of an outage.
        self._outages, self._paused_until = 0, 0.0
        self._full_since: float | None = None

    def wake(self) -> None:
        """Cut the wait in `step` short, because there are new tasks."""
        self._wakeups.put(None)

    def step(self, seconds: float) -> None:
        """Hand out work, wait at most `seconds` for results to collect, and record them."""
        self._renew_leases()
        self._feed(len(self._in_flight))
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            # The wait lasts until the pool is down to its low mark, so that one transaction records many reports.
            awaited_reports = max(len(self._in_flight) - self._pace.low, 1)
            for _ in range(awaited_reports):
                has_new_tasks = self._wakeups.get(timeout=max(deadline - time.monotonic(), 0)) is None
                if has_new_tasks and self._has_room(len(self._in_flight)):
                    break
        # Recording many reports takes long enough for the workers to run dry, so they get their next tasks first.
        reports = [future.result() for future in self._in_flight if future.done()]
        if sum(len(report.results) for report in reports) >= _MANY_RESULTS and len(self._in_flight) <= self._pace.high:
            self._feed(len(self._in_flight) - len(reports))
        self._record()

    def stop(self) -> None:
        """Record what has finished, and release the other leases to whoever else wants those tasks."""
        for future in list(self._in_flight):
            # Only a report with results is kept, since recording a setback would make a command raise as it stops.
            if future.cancel() or not future.done() or future.exception() or future.result().setback:
                del self._in_flight[future]
        try:
            self._record()
        finally:
            with self._cache.database.writing() as connection:
                self._queue.release(connection)

    @property
    def _pace(self) -> Pace:
        return pace_for(self._pool.size, self._seconds_per_source)

    def _has_room(self, busy: int) -> bool:
        return bool(self._pool.size) and busy <= self._pace.low

    def _renew_leases(self) -> None:
        if self._in_flight and time.monotonic() - self._renewed_at > LEASE_SECONDS / 4:
            with self._cache.database.writing() as connection:
                self._queue.renew(connection, [task.key for sent in self._in_flight.values() for task in sent.tasks])
            self._renewed_at = time.monotonic()

    def _feed(self, busy: int) -> None:
        """Send assignments to the pool, which has `busy` of them already."""
        if not self._has_room(busy) or time.monotonic() < self._paused_until:
            return
        if not busy:
            # An idle server asks several times a second, and should not take the write lock only to find nothing.
            with self._cache.database.reading() as connection:
                if not self._queue.has_work(connection):
                    return
        pace = self._pace
        # The pool may have shrunk since it was found to have room.
        room = max(pace.high - busy, 1)
        claimed = self._claim(min(room * pace.tasks_per_assignment, MAX_TASKS_IN_A_ROUND))
        claimed_at = self._cache.clock()
        groups = self._group(claimed, idle_workers=self._pool.size - busy)
        # A small claim is spread over all the room, so that no worker idles while another has a full bundle.
        groups_per_bundle = min(max(math.ceil(len(groups) / room), 1), pace.bundle_size)
        bundles = list(batches(groups, groups_per_bundle))
        for bundle, assignment in zip(bundles, assignments_of(self._cache, bundles, pace.max_seconds), strict=True):
            future = self._pool.assign(assignment)
            self._in_flight[future] = _InFlight(
                [task for group in bundle for task in group], claimed_at, assignment.places
            )
            future.add_done_callback(self._on_report)

    def _claim(self, count: int) -> list[Task]:
        ready: list[Task] = []
        with self._cache.database.writing() as connection:
            # An assembly that goes back to waiting has just queued its pieces, which can be claimed in its place.
            while len(ready) < count:
                claimed = self._queue.claim(connection, count - len(ready))
                ready += (prepared := self._models.prepare(connection, claimed))
                if len(prepared) == len(claimed):
                    break
        return ready

    def _group(self, claimed: Sequence[Task], idle_workers: int) -> list[list[Task]]:
        sources = {task.source for task in claimed}
        sizes = self._cache.blob_sizes(sources) if 0 < len(sources) < idle_workers else {}
        return group_tasks(claimed, idle_workers, {each for each, size in sizes.items() if size > _MAX_DIVIDED_BYTES})

    def _on_report(self, future: Future[Report]) -> None:
        self._reported_at[future] = self._cache.clock()
        self._wakeups.put(future)

    def _record(self) -> None:
        with contextlib.suppress(Empty):
            # The wake-ups for what is recorded now must not end the next wait early.
            while True:
                self._wakeups.get_nowait()
        if not (done := [future for future in self._in_flight if future.done()]):
            return
        now = self._cache.clock()
        finished = []
        for future in done:
            sent, report = self._in_flight[future], self._tolerate_full_store(future.result(), now)
            finished.append(
                FinishedAssignment(sent.tasks, sent.claimed_at, self._reported_at.get(future, now), report, sent.places)
            )
        self._recorder.record(finished)
        # They are forgotten only now, so that if anything above was interrupted, the next call does it again.
        for future in done:
            del self._in_flight[future]
        self._learn_from(finished)

    def _tolerate_full_store(self, report: Report, now: float) -> Report:
        """Count a store that has only just filled up as an outage, which on a server fails no shard."""
        if any(result.entries for result in report.results):
            self._full_since = None
        elif report.is_disk_full:
            self._full_since = self._full_since or now
            if now - self._full_since < FULL_STORE_SECONDS:
                return report.model_copy(update={"setback": "outage"})
        return report

    def _learn_from(self, finished: Sequence[FinishedAssignment]) -> None:
        """Update the average time for a source, and back off if every report tells of an outage."""
        for each in finished:
            if attempted := each.tasks[: len(each.report.results)]:
                seconds = max(each.report.seconds / len({task.source for task in attempted}), 1e-4)
                self._seconds_per_source += (seconds - self._seconds_per_source) / 8
        if all(each.report.setback == "outage" for each in finished):
            # Without a pause, the whole queue would be fed to a store that is down.
            self._outages += 1
            self._paused_until = time.monotonic() + min(back_off(self._outages), _LONGEST_PAUSE_SECONDS)
        else:
            self._outages = 0
