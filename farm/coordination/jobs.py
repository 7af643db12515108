"""Creates, cancels and adopts jobs. A new job is only rows in the index, which the planner then picks up."""

import functools
import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, select, update

from cache.entries import Cache
from cache.index.bulk import batches, insert_rows
from cache.index.schema import job_sources, jobs, misses, shards
from cache.maintenance.garbage_collection import drop_unwanted_tasks
from farm.coordination.job_counts import ENDED, ENDINGS, JobCounts
from farm.errors import FarmUnavailable, UsageError
from farm.spec.kernels import check_shard_count
from farm.spec.projects import NO_PROJECT
from farm.spec.shards import ShardSpec
from workers.spec.links import files_of

_ROWS_AT_ONCE = 2000


@dataclass(frozen=True)
class Submission:
    """A request for a job. Making one checks its size, and that no shard is in it twice."""

    specs: Sequence[ShardSpec]
    submitter: str = "anonymous"
    priority: int = 0
    idempotency_key: str | None = None
    project: str = NO_PROJECT
    retry_of: str | None = None

    def __post_init__(self) -> None:
        check_shard_count(len(self.specs))
        targets: dict[str, tuple[str, ...]] = {}
        for spec in self.specs:
            if spec.target in (earlier := targets.get(spec.kernel, ())):
                raise UsageError(f"two kernels are named '{spec.kernel}': give each its own name")
            targets[spec.kernel] = (*earlier, spec.target)

    @functools.cached_property
    def digest(self) -> str | None:
        """A digest of the priority, project and shards, which a repeat with the same idempotency key must match."""
        if not self.idempotency_key:
            return None
        hasher = hashlib.sha256(f"{self.priority} {self.project}".encode())
        for spec in self.specs:
            hasher.update(f"\n{spec.kernel}/{spec.target}/{spec.source}/{spec.keyed_options}".encode())
        return hasher.hexdigest()


class QueueFull(FarmUnavailable):
    """The server has as many unfinished shards as `--max-queued` allows."""


class Jobs:
    def __init__(self, cache: Cache, job_counts: JobCounts, scope: str, max_queued: int | None) -> None:
        """`max_queued` is None for an embedded command, whose queue has no limit and whose jobs are not listed."""
        self._database = cache.database
        self._clock = cache.clock
        self._job_counts = job_counts
        self._scope = scope
        self._max_queued = max_queued

    def admit(self, connection: Connection, submission: Submission) -> str | None:
        """Return the id of the job that this submission repeats, if any.

        Raise `UsageError` if its idempotency key was used for another request, and `QueueFull` if there is no room.
        """
        if submission.idempotency_key:
            is_same = (jobs.c.submitter == submission.submitter) & (
                jobs.c.idempotency_key == submission.idempotency_key
            )
            for job, digest in connection.execute(select(jobs.c.id, jobs.c.request_digest).where(is_same)):
                if digest != submission.digest:
                    raise UsageError(f"this Idempotency-Key already started another job, {job}: use a new key")
                return str(job)
        # An empty queue takes any job, or one that is over the limit could wait for ever.
        if (
            self._max_queued
            and (queued := self.backlog(connection))
            and queued + len(submission.specs) > self._max_queued
        ):
            raise QueueFull(f"the queue is full: it has {queued:,} shards, and its limit is {self._max_queued:,}")
        return None

    def create(self, submission: Submission) -> str:
        """Insert a job and its shards, and return its id. A repeated submission returns the earlier job's."""
        job, count = uuid.uuid4().hex, len(submission.specs)
        kernels = len({spec.kernel for spec in submission.specs})
        with self._database.writing() as connection:
            if earlier := self.admit(connection, submission):
                return earlier
            is_embedded = self._max_queued is None
            identity = {"id": job, "scope": self._scope, "is_embedded": is_embedded, "has_history": not is_embedded}
            copied = ("submitter", "priority", "idempotency_key", "project", "retry_of")
            request = {name: getattr(submission, name) for name in copied}
            counts = {"kernels": kernels, "shards": count, "new": count, **dict.fromkeys(ENDINGS, 0)}
            # A job with no shards is finished from the start.
            times = {"created_at": self._clock(), "served_at": 0, "finished_at": None if count else self._clock()}
            connection.execute(
                insert(jobs), identity | request | counts | times | {"request_digest": submission.digest}
            )
            for batch in batches(enumerate(submission.specs), _ROWS_AT_ONCE):
                rows = [
                    {"job": job, "position": position, "kernel": spec.kernel, "target": spec.target}
                    | {"source": spec.source, "options": spec.keyed_options, "state": "new"}
                    for position, spec in batch
                ]
                insert_rows(connection, shards, rows)
                inputs = {spec.source for _, spec in batch}.union(*(files_of(spec.options) for _, spec in batch))
                sources = [{"job": job, "digest": digest} for digest in inputs]
                insert_rows(connection, job_sources, sources, present="keep")
        return job

    def cancel(self, job: str) -> None:
        """Cancel a job's unfinished shards. A task that another job waits on goes on."""
        with self._database.writing() as connection:
            for state in ("new", "queued"):
                ending = update(shards).where(shards.c.job == job, shards.c.state == state)
                keys = connection.scalars(ending.values(state="cancelled", turn=None).returning(shards.c.key)).all()
                self._job_counts.move(connection, state, [(job, "cancelled")] * len(keys))
                # A `new` shard has no key yet.
                drop_unwanted_tasks(connection, set(filter(None, keys)))

    def adopt(self, connection: Connection, job: str) -> None:
        """Take over a job that was keyed for another toolchain. It starts again, so that no results are mixed."""
        keys = set(connection.scalars(select(shards.c.key).where(shards.c.job == job, shards.c.turn.is_not(None))))
        connection.execute(
            update(shards).where(shards.c.job == job).values(state="new", turn=None, key=None, failure=None)
        )
        connection.execute(delete(misses).where(misses.c.job == job))
        counts = {"new": jobs.c.shards, **dict.fromkeys(ENDINGS, 0)}
        connection.execute(update(jobs).where(jobs.c.id == job).values(scope=self._scope, **counts))
        drop_unwanted_tasks(connection, keys)

    def backlog(self, connection: Connection) -> int:
        """Count the unfinished shards of this scope."""
        counting = select(func.sum(jobs.c.shards - ENDED)).where(
            jobs.c.finished_at.is_(None), jobs.c.scope == self._scope
        )
        return int(connection.scalar(counting) or 0)
