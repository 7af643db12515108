"""Keeps a pool fed from the queue."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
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

# The work that each worker is handed ahead. More makes larger transactions, and less lets an urgent job in sooner.
_AHEAD_SECONDS = 0.6
_LEAST_AHEAD, _MOST_AHEAD = 2, 6
# A call through Ray costs a millisecond, so kernels that take little longer share one.
_BUNDLE_SECONDS, _LARGEST_BUNDLE = 0.08, 24
_LONGEST_PAUSE_SECONDS = 4
# A full store is waited for this long, since eviction or another program may make room. Then its shards fail.
FULL_STORE_SECONDS = 30

_parse_options = functools.lru_cache(maxsize=1024)(Options.model_validate_json)


class Dispatcher:
    """For one thread, apart from `wake`."""

    def __init__(self, cache: Cache, queue: TaskQueue, pool: Pool, recorder: Recorder) -> None:
        self._cache = cache
        self._queue = queue
        self._pool = pool
        self._recorder = recorder
        # Each with its tasks, and the time at which they were claimed.
        self._in_flight: dict[Future[Report], tuple[Sequence[Task], float]] = {}
        self._reported_at: WeakKeyDictionary[Future[Report], float] = WeakKeyDictionary()
        self._news: SimpleQueue[Future[Report] | None] = SimpleQueue()
        self._renewed_at = time.monotonic()
        # For one source.
        self._usual_seconds = 0.1
        self._outages, self._paused_until = 0, 0.0
        self._full_since: float | None = None

    def wake(self) -> None:
        """There are new tasks."""
        self._news.put(None)

    def step(self, seconds: float) -> None:
        """Hand out work, wait at most `seconds` for results to collect, and record them."""
        self._renew()
        self._feed()
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            for _ in range(max(len(self._in_flight) - self._water_marks()[0], 1)):
                if self._news.get(timeout=max(deadline - time.monotonic(), 0)) is None and self._has_room():
                    break
        self._record()

    def stop(self) -> None:
        """Keep what has finished, and leave the rest to whoever else wants it."""
        for future in list(self._in_flight):
            if future.cancel() or not future.done() or future.exception() or future.result().setback:
                del self._in_flight[future]
        try:
            self._record()
        finally:
            with self._cache.database.writing() as connection:
                self._queue.release(connection)

    def _water_marks(self) -> tuple[int, int]:
        """For the assignments in flight. Between the two, results collect and are recorded in one transaction."""
        ahead = min(
            max(math.ceil(_AHEAD_SECONDS / self._usual_seconds / self._bundle_size()), _LEAST_AHEAD), _MOST_AHEAD
        )
        return math.ceil(ahead / 3) * self._pool.size, ahead * self._pool.size

    def _bundle_size(self) -> int:
        return min(max(int(_BUNDLE_SECONDS / self._usual_seconds), 1), _LARGEST_BUNDLE)

    def _has_room(self) -> bool:
        return bool(self._pool.size) and len(self._in_flight) <= self._water_marks()[0]

    def _renew(self) -> None:
        if self._in_flight and time.monotonic() - self._renewed_at > LEASE_SECONDS / 4:
            with self._cache.database.writing() as connection:
                self._queue.renew(connection, [task.key for group, _ in self._in_flight.values() for task in group])
            self._renewed_at = time.monotonic()

    def _feed(self) -> None:
        if not self._has_room() or time.monotonic() < self._paused_until:
            return
        if not (busy := len(self._in_flight)):
            # An idle server asks several times a second, and need not hold up other writers to hear no.
            with self._cache.database.reading() as connection:
                if not self._queue.has_work(connection):
                    return
        room = self._water_marks()[1] - busy
        with self._cache.database.writing() as connection:
            claimed = self._queue.claim(connection, room * self._bundle_size() * TASKS_PER_QUANTUM)
        claimed_at = self._cache.clock()
        groups = group_tasks(claimed, idle_workers=self._pool.size - busy)
        for bundle in batches(groups, min(max(math.ceil(len(groups) / room), 1), self._bundle_size())):
            future = self._pool.assign(Assignment(store=self._cache.store.url, batches=tuple(map(_batch, bundle))))
            self._in_flight[future] = [task for group in bundle for task in group], claimed_at
            future.add_done_callback(self._on_report)

    def _on_report(self, future: Future[Report]) -> None:
        self._reported_at[future] = self._cache.clock()
        self._news.put(future)

    def _record(self) -> None:
        with contextlib.suppress(Empty):
            # News of what is recorded now must not end the next wait early.
            while True:
                self._news.get_nowait()
        if not (done := [future for future in self._in_flight if future.done()]):
            return
        now = self._cache.clock()
        finished = [
            FinishedAssignment(
                *self._in_flight[each], self._reported_at.get(each, now), self._excuse(each.result(), now)
            )
            for each in done
        ]
        self._recorder.record(finished)
        # Only now: if anything above was interrupted, the next call does it again.
        for future in done:
            del self._in_flight[future]
        self._learn_from(finished)

    def _excuse(self, report: Report, now: float) -> Report:
        """Count a store that has only just filled up as an outage, which fails no shard."""
        if any(result.entry for result in report.results):
            self._full_since = None
        elif report.is_disk_full:
            self._full_since = self._full_since or now
            if now - self._full_since < FULL_STORE_SECONDS:
                return report.model_copy(update={"setback": "outage"})
        return report

    def _learn_from(self, finished: Sequence[FinishedAssignment]) -> None:
        for tasks, _, _, report in finished:
            if not report.setback:
                seconds = max(report.seconds / len({task.source for task in tasks}), 1e-4)
                self._usual_seconds += (seconds - self._usual_seconds) / 8
        if all(each.report.setback == "outage" for each in finished):
            # Or the whole queue would be fed to a store that is down.
            self._outages += 1
            self._paused_until = time.monotonic() + min(back_off(self._outages), _LONGEST_PAUSE_SECONDS)
        else:
            self._outages = 0


def _batch(group: Sequence[Task]) -> TaskBatch:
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
    """A source's tasks travel together and share their early stages, unless that would leave a worker idle."""
    by_source: dict[str, list[Task]] = {}
    groups = []
    for task in claimed:
        if task.kind == LINK:
            groups.append([task])
        else:
            by_source.setdefault(task.source, []).append(task)
    for own in by_source.values():
        own.sort(key=lambda task: task.target)
        groups += [own[start : start + MAX_COMPILES] for start in range(0, len(own), MAX_COMPILES)]
    while 0 < len(groups) < idle_workers and len(largest := max(groups, key=len)) > 1:
        groups.remove(largest)
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return groups
