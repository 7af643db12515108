"""Keeps a pool fed from the queue, and records what comes back."""

import contextlib
import functools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from sqlalchemy import Connection

from cache.entries import Cache, Entry, Provenance
from cache.errors import MissingBlob
from cache.memos import DIAGNOSTICS
from farm.keys import diagnostic_key
from farm.planner import lost_source
from farm.queue import LEASE_SECONDS, Task, TaskQueue
from workers.guard import MAX_ORDERS
from workers.messages import Failure, Order, Reply, Request
from workers.options import Options
from workers.pool import Pool

# Requests in flight for each worker. Between the two marks, results collect and are recorded in one transaction.
_LOW_WATER, _HIGH_WATER = 2, 6
_TASKS_PER_REQUEST = 4

_parse_options = functools.lru_cache(maxsize=1024)(Options.model_validate_json)


class Dispatcher:
    """For one thread, apart from `wake`."""

    def __init__(self, cache: Cache, queue: TaskQueue, pool: Pool) -> None:
        self._cache = cache
        self._queue = queue
        self._pool = pool
        self._in_flight: dict[Future[Reply], Sequence[Task]] = {}
        self._news: SimpleQueue[Future[Reply] | None] = SimpleQueue()
        self._renewed_at = time.monotonic()

    def wake(self) -> None:
        """There are new tasks."""
        self._news.put(None)

    def turn(self, seconds: float) -> None:
        """Hand out work, wait at most `seconds` for results, and record them."""
        self._feed()
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            for _ in range(max(len(self._in_flight) - _LOW_WATER * self._pool.size, 1)):
                if self._news.get(timeout=max(deadline - time.monotonic(), 0)) is None:
                    break
        self._record()

    def stop(self) -> None:
        """Keep what has finished, and leave the rest to whoever else wants it."""
        for future in [
            future for future in self._in_flight if not future.done() or future.cancelled() or future.exception()
        ]:
            future.cancel()
            del self._in_flight[future]
        try:
            self._record()
        finally:
            with self._cache.database.writing() as connection:
                self._queue.release(connection)

    def _feed(self) -> None:
        size, busy = self._pool.size, len(self._in_flight)
        must_renew = busy and time.monotonic() - self._renewed_at > LEASE_SECONDS / 4
        if busy > _LOW_WATER * size and not must_renew:
            return
        with self._cache.database.writing() as connection:
            self._queue.renew(connection)
            self._renewed_at = time.monotonic()
            claimed = self._queue.claim(connection, max(_HIGH_WATER * size - busy, 0) * _TASKS_PER_REQUEST)
        for group in group_tasks(claimed, idle_workers=size - busy):
            future = self._submit(group)
            self._in_flight[future] = group
            future.add_done_callback(self._news.put)

    def _submit(self, group: Sequence[Task]) -> Future[Reply]:
        orders = [
            Order(target=task.target, options=_parse_options(task.options), toolchain=task.parts["toolchain"])
            for task in group
        ]
        try:
            return self._pool.submit(Request(source=self._cache.read(group[0].source), orders=tuple(orders)))
        except Exception as error:
            failed: Future[Reply] = Future()
            failed.set_exception(error)
            return failed

    def _record(self) -> None:
        if not (done := [future for future in self._in_flight if future.done()]):
            return
        written: list[tuple[Entry, Provenance]] = []
        failures: list[tuple[Task, Failure | BaseException]] = []
        for future in done:
            if error := future.exception():
                failures += [(task, error) for task in self._in_flight[future]]
                continue
            reply = future.result()
            for task, outcome in zip(self._in_flight[future], reply.outcomes, strict=True):
                if outcome.failure:
                    failures.append((task, outcome.failure))
                else:
                    entry = self._cache.write(task.parts, outcome.artifacts, outcome.metadata)
                    written.append(
                        (entry, Provenance(task.source, reply.worker, outcome.stage_seconds, reply.peak_memory))
                    )
        with self._cache.database.writing() as connection:
            self._cache.index(connection, written)
            self._queue.succeed(connection, [entry.key for entry, _ in written])
            for task, failure in failures:
                self._record_failure(connection, task, failure)
        # Only now: if anything above was interrupted, the next call does it again.
        for future in done:
            del self._in_flight[future]

    def _record_failure(self, connection: Connection, task: Task, failure: Failure | BaseException) -> None:
        if isinstance(failure, MissingBlob):
            self._queue.fail(connection, task, lost_source(failure), this_source_only=True)
        elif isinstance(failure, BaseException):
            self._queue.retry(connection, task, str(failure))
        else:
            is_verdict = failure.kind == "diagnostic"
            if is_verdict:
                key = diagnostic_key(task.source, task.target, task.options)
                DIAGNOSTICS.remember(connection, {key: failure.model_dump()}, self._cache.clock())
            self._queue.fail(connection, task, failure, this_source_only=is_verdict)


def group_tasks(claimed: Sequence[Task], idle_workers: int) -> list[list[Task]]:
    """A source's tasks travel together and share their early stages, unless that would leave a worker idle."""
    by_source: dict[str, list[Task]] = {}
    for task in claimed:
        by_source.setdefault(task.source, []).append(task)
    groups = []
    for own in by_source.values():
        own.sort(key=lambda task: task.target)
        groups += [own[start : start + MAX_ORDERS] for start in range(0, len(own), MAX_ORDERS)]
    while 0 < len(groups) < idle_workers and len(largest := max(groups, key=len)) > 1:
        groups.remove(largest)
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return groups
