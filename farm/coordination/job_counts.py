"""Keeps the counts in each job's row in step with its shards, and marks the job finished when they add up."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from sqlalchemy import Connection, bindparam, case, select, update

from cache.index.schema import jobs, shards
from farm.coordination.last_builds import record_toolchains
from farm.coordination.observer import Observer

_log = logging.getLogger(__name__)
# A shard in one of these states has ended. Each is also a column of `jobs`.
ENDINGS = ("hit", "compiled", "failed", "cancelled")
ENDED = jobs.c.hit + jobs.c.compiled + jobs.c.failed + jobs.c.cancelled
# `queued` has no column: it is what the others leave over. Within an UPDATE, `ENDED` is the sum from before it. The
# CASE has no ELSE, so `finished_at` stays NULL until the last shard ends.
_UPDATE_COUNTS = (
    update(jobs)
    .where(jobs.c.id == bindparam("job"))
    .values(
        {state: jobs.c[state] + bindparam(f"more_{state}") for state in ("new", *ENDINGS)}
        | {
            "finished_at": case(
                (ENDED + bindparam("ended") == jobs.c.shards, bindparam("now", type_=jobs.c.created_at.type))
            )
        }
        | {"delay": None}
    )
    .returning(jobs.c.finished_at, jobs.c.shards, *(jobs.c[state] for state in ENDINGS))
)


class JobCounts:
    def __init__(self, clock: Callable[[], float], observer: Observer) -> None:
        self._clock = clock
        self._observer = observer

    def move(self, connection: Connection, before: str, moves: Iterable[tuple[str, str]]) -> None:
        """Count shards that have left the state `before`. Each move is a job's id and one shard's new state."""
        by_job: dict[str, Counter[str]] = defaultdict(Counter)
        for (job, state), count in Counter(moves).items():
            by_job[job][state] += count
            by_job[job][before] -= count
            if state in ENDINGS:
                self._observer.shards_ended(state, count)
        for job, changes in by_job.items():
            values = {f"more_{state}": changes[state] for state in ("new", *ENDINGS)}
            ended = sum(changes[state] for state in ENDINGS)
            counts = connection.execute(
                _UPDATE_COUNTS, {"job": job, "ended": ended, "now": self._clock(), **values}
            ).one()
            if counts.finished_at is not None:
                targets = connection.scalars(select(shards.c.target).where(shards.c.job == job).distinct())
                record_toolchains(connection, targets)
                _log.info("a job finished", extra={"job": job, **counts._asdict()})
