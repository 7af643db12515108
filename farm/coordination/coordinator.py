"""`Coordinator`, which serves both embedded commands and the server.

A server's coordinator also records its jobs' history, and waits out faults of the farm that a command's would raise.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable

from cache.entries import Cache
from cache.errors import Unwritable
from cache.maintenance.garbage_collection import delete_job
from farm.coordination.dispatcher import Dispatcher
from farm.coordination.early_hits import find_early_hits
from farm.coordination.job_counts import JobCounts
from farm.coordination.job_history import JobHistory
from farm.coordination.job_status import job_status
from farm.coordination.jobs import Jobs, Submission
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.observer import Observer
from farm.coordination.planner import Planner
from farm.coordination.queueing.queue import TaskQueue
from farm.coordination.recorder import Recorder
from farm.spec.status import JobStatus
from workers.pools.local import LocalPool
from workers.pools.pool import Pool

# One step of the dispatcher waits at most this long for results.
STEP_SECONDS = 0.25


class Coordinator:
    """Wires up the planner and the dispatcher. A command drives them with `run`, and a server with its own threads."""

    def __init__(
        self,
        cache: Cache,
        pool: Pool,
        parser: LocalPool,
        shared_scope: str | None = None,
        max_queued: int | None = None,
        observer: Observer | None = None,
    ) -> None:
        """`pool` compiles, and `parser` only parses sources to find their keys.

        A coordinator works on the jobs of its scope. Servers with one toolchain pass the same `shared_scope`, and so
        share their jobs. A command passes none, and gets a scope of its own. It passes no `max_queued` either, which
        is what marks its jobs as embedded.
        """
        scope, observer = shared_scope or uuid.uuid4().hex, observer or Observer()
        job_counts = JobCounts(cache.clock, observer)
        queue = TaskQueue(scope, cache.clock, job_counts)
        self._cache = cache
        self.queue = queue
        self.forms = CanonicalForms(cache, parser)
        self.jobs = Jobs(cache, job_counts, scope, max_queued)
        history = JobHistory(observer) if shared_scope else None
        self.planner = Planner(cache, queue, job_counts, self.forms, scope, history)
        self.dispatcher = Dispatcher(cache, queue, pool, Recorder(cache, queue, observer, history))

    def run(
        self, submission: Submission, on_progress: Callable[[JobStatus], None], with_metadata: bool = True
    ) -> JobStatus:
        """Build a submission in this thread. Its hits are answered first, and only the other shards become a job.

        Unless `with_metadata` is set, those hits come without their metadata, which is most of the work of reading one.
        """
        hits = find_early_hits(self._cache, self.forms, submission, with_metadata)

        def with_hits(status: JobStatus) -> JobStatus:
            return status.model_copy(update={"shards": status.shards + len(hits), "hits": status.hits + len(hits)})

        others = [spec for position, spec in enumerate(submission.specs) if position not in hits]
        job = self._run_job(
            dataclasses.replace(submission, specs=others), lambda so_far: on_progress(with_hits(so_far))
        )
        status, of_others = with_hits(job), iter(job.results)
        status.results = [hits.get(position) or next(of_others) for position in range(status.shards)]
        return status

    def _run_job(self, submission: Submission, on_progress: Callable[[JobStatus], None]) -> JobStatus:
        """Do one job, and then delete it, since nobody can ask for it later. Its results stay."""
        job = self.jobs.create(submission)
        try:
            while self.planner.plan():
                pass
            while not (status := self._status(job)).is_finished:
                on_progress(status)
                self.dispatcher.step(STEP_SECONDS)
            return self._status(job, limit=len(submission.specs))
        finally:
            self.forms.close()
            # A job that is left behind is pruned later, and its leases expire.
            with contextlib.suppress(Unwritable):
                self.dispatcher.stop()
                with self._cache.database.writing() as connection:
                    delete_job(connection, job)

    def _status(self, job: str, limit: int = 0) -> JobStatus:
        status = job_status(self._cache.database, job, limit=limit)
        assert status
        return status
