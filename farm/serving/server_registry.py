"""Keeps the table of live servers, through which those that share an index see each other's workers."""

import logging
import uuid
from collections.abc import Sequence

from sqlalchemy import delete, select

from cache.entries import Cache
from cache.index.bulk import insert_rows
from cache.index.schema import jobs, servers
from farm.coordination.jobs import Jobs
from farm.spec.status import WorkerStatus
from workers.pools.assignments import process_name
from workers.pools.pool import Worker

_log = logging.getLogger(__name__)
# A server that has not reported for this long is taken to be gone.
GONE_SECONDS = 15


class ServerRegistry:
    def __init__(self, cache: Cache, own_jobs: Jobs, scope: str) -> None:
        """`scope` stands for this server's toolchain: servers with the same one work on the same jobs."""
        self._cache = cache
        self._jobs = own_jobs
        self._scope = scope
        self._id = uuid.uuid4().hex
        # This says whether any server with this toolchain had a usable worker, as of the last report.
        self.has_ready_workers = True

    def report(self, workers: Sequence[Worker]) -> None:
        """Renew this server's row, and adopt the unfinished jobs of any toolchain that no server has any more."""
        described = [{**worker.model_dump(), "server": process_name()} for worker in workers]
        with self._cache.database.writing() as connection:
            now = self._cache.clock()
            row = {"id": self._id, "scope": self._scope, "workers": described, "seen_at": now}
            insert_rows(connection, servers, [row], present="replace")
            connection.execute(delete(servers).where(servers.c.seen_at < now - GONE_SECONDS))
            is_stranded = (
                jobs.c.finished_at.is_(None) & ~jobs.c.is_embedded & jobs.c.scope.not_in(select(servers.c.scope))
            )
            for job in connection.scalars(select(jobs.c.id).where(is_stranded)).all():
                self._jobs.adopt(connection, job)
                _log.info("a job is keyed again for this toolchain", extra={"job": job})
            same_scope = connection.scalars(select(servers.c.workers).where(servers.c.scope == self._scope))
            self.has_ready_workers = any(
                worker["state"] in ("idle", "busy") for workers_of_server in same_scope for worker in workers_of_server
            )

    def leave(self) -> None:
        with self._cache.database.writing() as connection:
            connection.execute(delete(servers).where(servers.c.id == self._id))

    def workers(self, own: Sequence[Worker]) -> list[WorkerStatus]:
        """List this server's `own` workers, and then those that the other live servers last reported."""
        is_other = (servers.c.id != self._id) & (servers.c.seen_at >= self._cache.clock() - GONE_SECONDS)
        with self._cache.database.reading() as connection:
            others = connection.scalars(select(servers.c.workers).where(is_other).order_by(servers.c.id)).all()
        return [
            *(WorkerStatus(**worker.model_dump(), server=process_name()) for worker in own),
            *(WorkerStatus(**worker) for each in others for worker in each),
        ]
