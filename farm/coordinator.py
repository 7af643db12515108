"""The one coordinator of embedded commands and of the server. Only its cache and its pools differ."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from cache.entries import Cache
from farm.dispatcher import Dispatcher
from farm.jobs import Jobs, ShardSpec
from farm.planner import Planner
from farm.queue import TaskQueue
from farm.status import JobStatus
from workers.pool import Pool

SERVER_SCOPE = "server"
_log = logging.getLogger(__name__)
_TURN_SECONDS = 0.25
_PAUSE_AFTER_ERROR_SECONDS = 2


class Coordinator:
    def __init__(self, cache: Cache, pool: Pool, parser: Pool, scope: str) -> None:
        """`parser` computes keys. A server gives it a pool of its own, so that no build delays a lookup."""
        self.cache = cache
        self.jobs = Jobs(cache)
        self._scope = scope
        self._queue = TaskQueue(scope, cache.clock)
        self._planner = Planner(cache, self._queue, parser, scope)
        self._dispatcher = Dispatcher(cache, self._queue, pool)
        self._has_new_shards = threading.Event()

    def submit(self, specs: Sequence[ShardSpec]) -> str:
        job = self.jobs.create(specs, self._scope)
        self._has_new_shards.set()
        return job

    def run(self, specs: Sequence[ShardSpec], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        """Do one job in this thread. Nobody can ask for it later, so it leaves nothing in the index but results."""
        job = self.submit(specs)
        try:
            while self._planner.plan():
                pass
            while not (status := self._status(job)).is_finished:
                on_progress(status)
                self._dispatcher.turn(_TURN_SECONDS)
            return self._status(job, limit=len(specs))
        finally:
            self._dispatcher.stop()
            self.jobs.remove(job)
            with self.cache.database.writing() as connection:
                self._queue.drop_unwanted(connection)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Do submitted jobs in the background, and those that an earlier server left unfinished."""
        self._planner.key_again()
        stopping = threading.Event()

        def plan() -> None:
            self._has_new_shards.clear()
            if self._planner.plan():
                self._dispatcher.wake()
            elif not stopping.is_set():
                self._has_new_shards.wait()

        def repeat(step: Callable[[], None]) -> None:
            while not stopping.is_set():
                try:
                    step()
                except Exception as error:
                    # A full disk or a locked index may pass, and the jobs are still there when it does.
                    if not stopping.is_set():
                        _log.error("%s", error)
                    stopping.wait(_PAUSE_AFTER_ERROR_SECONDS)

        steps = (plan, lambda: self._dispatcher.turn(_TURN_SECONDS))
        planning, dispatching = (threading.Thread(target=repeat, args=(step,), daemon=True) for step in steps)
        planning.start()
        dispatching.start()
        try:
            yield
        finally:
            stopping.set()
            self._has_new_shards.set()
            dispatching.join()
            self._dispatcher.stop()

    def _status(self, job: str, limit: int = 0) -> JobStatus:
        status = self.jobs.status(job, limit=limit)
        assert status
        return status
