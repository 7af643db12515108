"""Leases tasks from the queue, sends them to a pool of workers, and hands their reports to the recorder.

Tasks of one source form a `TaskBatch`. One or more batches form an `Assignment`, which is one call to a worker.
"""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

from cache.entries import Cache
from cache.index.bulk import batches
from cache.keys import key_of
from farm.coordination.job_history import FinishedAssignment
from farm.coordination.keying.parts import member_parts
from farm.coordination.queue import LEASE_SECONDS, TASKS_PER_QUANTUM, Task, TaskQueue, back_off
from farm.coordination.recorder import Recorder
from workers.pools.pool import Pool
from workers.sandbox.guard import MAX_COMPILES
from workers.spec.links import LINK, Link
from workers.spec.messages import Assignment, CompileRequest, Report, TaskBatch
from workers.spec.options import Options

# Each worker is handed this many seconds of work ahead, within these numbers of assignments. More makes larger
# transactions, and less lets an urgent job in sooner.
_AHEAD_SECONDS = 0.6
_LEAST_AHEAD, _MOST_AHEAD = 2, 6
# A call through Ray costs a millisecond, so quick batches are bundled into an assignment of about this length.
_BUNDLE_SECONDS, _LARGEST_BUNDLE = 0.08, 24
# During an outage, the pause between claims grows up to this length.
_LONGEST_PAUSE_SECONDS = 4
# A server waits this long for a full store, since eviction or another program may make room. After that, each failed
# write is a refusal, and a few of those fail a task.
FULL_STORE_SECONDS = 30

_parse_options = functools.lru_cache(maxsize=1024)(Options.model_validate_json)


@dataclass(frozen=True)
class _InFlight:
    tasks: Sequence[Task]
    claimed_at: float


@dataclass(frozen=True)
class _WaterMarks:
    """Bounds on the assignments in flight. While their number falls from high to low, reports collect unrecorded."""

    low: int
    high: int


class Dispatcher:
    """Keeps a pool busy. Only `wake` may be called from another thread than the one that calls `step`."""

    def __init__(self, cache: Cache, queue: TaskQueue, pool: Pool, recorder: Recorder) -> None:
        self._cache = cache
        self._queue = queue
        self._pool = pool
        self._recorder = recorder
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
        self._feed()
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            # The wait lasts until the pool is down to its low mark, so that one transaction records many reports.
            awaited_reports = max(len(self._in_flight) - self._water_marks().low, 1)
            for _ in range(awaited_reports):
                has_new_tasks = self._wakeups.get(timeout=max(deadline - time.monotonic(), 0)) is None
                if has_new_tasks and self._has_room():
                    break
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

    def _water_marks(self) -> _WaterMarks:
        assignments_ahead = math.ceil(_AHEAD_SECONDS / self._seconds_per_source / self._bundle_size())
        per_worker = min(max(assignments_ahead, _LEAST_AHEAD), _MOST_AHEAD)
        return _WaterMarks(low=math.ceil(per_worker / 3) * self._pool.size, high=per_worker * self._pool.size)

    def _bundle_size(self) -> int:
        """Return the most batches that one assignment should hold, given how long a source has been taking."""
        return min(max(int(_BUNDLE_SECONDS / self._seconds_per_source), 1), _LARGEST_BUNDLE)

    def _has_room(self) -> bool:
        return bool(self._pool.size) and len(self._in_flight) <= self._water_marks().low

    def _renew_leases(self) -> None:
        if self._in_flight and time.monotonic() - self._renewed_at > LEASE_SECONDS / 4:
            with self._cache.database.writing() as connection:
                self._queue.renew(connection, [task.key for sent in self._in_flight.values() for task in sent.tasks])
            self._renewed_at = time.monotonic()

    def _feed(self) -> None:
        if not self._has_room() or time.monotonic() < self._paused_until:
            return
        if not (busy := len(self._in_flight)):
            # An idle server asks several times a second, and should not take the write lock only to find nothing.
            with self._cache.database.reading() as connection:
                if not self._queue.has_work(connection):
                    return
        room = self._water_marks().high - busy
        with self._cache.database.writing() as connection:
            # `room` counts assignments. A batch is guessed to hold a quantum of tasks.
            claimed = self._queue.claim(connection, room * self._bundle_size() * TASKS_PER_QUANTUM)
        claimed_at = self._cache.clock()
        groups = group_tasks(claimed, idle_workers=self._pool.size - busy)
        # A small claim is spread over all the room, so that no worker idles while another has a full bundle.
        groups_per_bundle = min(max(math.ceil(len(groups) / room), 1), self._bundle_size())
        for bundle in batches(groups, groups_per_bundle):
            future = self._pool.assign(Assignment(store=self._cache.store.url, batches=tuple(map(_batch, bundle))))
            self._in_flight[future] = _InFlight([task for group in bundle for task in group], claimed_at)
            future.add_done_callback(self._on_report)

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
            finished.append(FinishedAssignment(sent.tasks, sent.claimed_at, self._reported_at.get(future, now), report))
        self._recorder.record(finished)
        # They are forgotten only now, so that if anything above was interrupted, the next call does it again.
        for future in done:
            del self._in_flight[future]
        self._learn_from(finished)

    def _tolerate_full_store(self, report: Report, now: float) -> Report:
        """Count a store that has only just filled up as an outage, which on a server fails no shard."""
        if any(result.entry for result in report.results):
            self._full_since = None
        elif report.is_disk_full:
            self._full_since = self._full_since or now
            if now - self._full_since < FULL_STORE_SECONDS:
                return report.model_copy(update={"setback": "outage"})
        return report

    def _learn_from(self, finished: Sequence[FinishedAssignment]) -> None:
        """Update the average time for a source, and back off if every report tells of an outage."""
        for each in finished:
            if not each.report.setback:
                seconds = max(each.report.seconds / len({task.source for task in each.tasks}), 1e-4)
                self._seconds_per_source += (seconds - self._seconds_per_source) / 8
        if all(each.report.setback == "outage" for each in finished):
            # Without a pause, the whole queue would be fed to a store that is down.
            self._outages += 1
            self._paused_until = time.monotonic() + min(back_off(self._outages), _LONGEST_PAUSE_SECONDS)
        else:
            self._outages = 0


def _batch(group: Sequence[Task]) -> TaskBatch:
    """Make the message for one group from `group_tasks`: a link, or the compiles of one source."""
    if (first := group[0]).kind == LINK:
        link = Link.model_validate_json(first.options)
        members = member_parts(first.parts["ir"], link)
        return TaskBatch(
            source=first.source,
            compiles=tuple(
                CompileRequest(target=name, options=link.members[name], toolchain=parts["toolchain"])
                for name, parts in members.items()
            ),
            parts=(dict(first.parts),),
            link=link,
            member_keys=tuple(map(key_of, members.values())),
        )
    compiles = tuple(
        CompileRequest(target=task.target, options=_parse_options(task.options), toolchain=task.parts["toolchain"])
        for task in group
    )
    return TaskBatch(source=group[0].source, compiles=compiles, parts=tuple(dict(task.parts) for task in group))


def group_tasks(claimed: Sequence[Task], idle_workers: int) -> list[list[Task]]:
    """Group tasks by source, so that they share their early stages.

    A link is a group of its own. A source is split if it has more tasks than one request may hold, or to occupy idle
    workers.
    """
    by_source: dict[str, list[Task]] = {}
    groups = []
    for task in claimed:
        if task.kind == LINK:
            groups.append([task])
        else:
            by_source.setdefault(task.source, []).append(task)
    for of_source in by_source.values():
        of_source.sort(key=lambda task: task.target)
        groups += [of_source[start : start + MAX_COMPILES] for start in range(0, len(of_source), MAX_COMPILES)]
    while 0 < len(groups) < idle_workers and len(largest := max(groups, key=len)) > 1:
        groups.remove(largest)
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return groups
