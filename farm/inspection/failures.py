"""Lists failed shards for the dashboard, grouping the targets of a kernel that failed with the same message."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, case, func, select, text

from cache.index.database import Database
from cache.index.schema import jobs, shards
from workers.spec.messages import Failure

# Reading this many shards for each group that is wanted fills the list for all but the oddest job.
_SHARDS_PER_FAILURE = 16
# Several jobs are read for each group that is wanted, since one kernel may fail in job after job.
_JOBS_PER_FAILURE = 4


@dataclass(frozen=True)
class FailureGroup:
    """The targets of one kernel that failed alike. `position` is that of the first of those shards."""

    job: str
    position: int
    kernel: str
    failure: Failure
    targets: list[str]


def failures_of(database: Database, job: str, limit: int) -> list[FailureGroup]:
    with database.reading() as connection:
        return _failures_of(connection, job, limit)


def recent_failures(database: Database, limit: int) -> list[tuple[FailureGroup, datetime]]:
    """List the latest failures of the server's jobs, each with the time at which its job was last active.

    So a long job's failures count as recent. A kernel that fails alike in several jobs is listed for the latest.
    """
    last_served = case((jobs.c.served_at > jobs.c.created_at, jobs.c.served_at), else_=jobs.c.created_at)
    active_at = func.coalesce(jobs.c.finished_at, last_served)
    # The condition is literal SQL so that it matches that of a partial index, which a bound parameter would not.
    latest = select(jobs.c.id, active_at).where(text("failed > 0"), ~jobs.c.is_embedded)
    groups: dict[tuple[str, str], tuple[FailureGroup, datetime]] = {}
    with database.reading() as connection:
        for job, at in connection.execute(latest.order_by(active_at.desc()).limit(limit * _JOBS_PER_FAILURE)).all():
            if len(groups) >= limit:
                break
            for each in _failures_of(connection, job, limit):
                groups.setdefault((each.kernel, each.failure.message), (each, datetime.fromtimestamp(at, UTC)))
    return list(groups.values())[:limit]


def _failures_of(connection: Connection, job: str, limit: int) -> list[FailureGroup]:
    query = (
        select(shards.c.position, shards.c.kernel, shards.c.target, shards.c.failure)
        .where(shards.c.job == job, shards.c.failure.is_not(None))
        .order_by(shards.c.position)
        .limit(limit * _SHARDS_PER_FAILURE)
    )
    groups: dict[tuple[str, str], FailureGroup] = {}
    for position, kernel, target, stored in connection.execute(query):
        if (identity := (kernel, stored["message"])) not in groups:
            groups[identity] = FailureGroup(job, position, kernel, Failure(**stored), [])
        groups[identity].targets.append(target)
    return list(groups.values())[:limit]
