"""Reads a job's timeline: a lane for each worker, with the stretches of time in which it worked on the job.

A run is a worker's time on one source, as `coordination/job_history.py` records it. A run that only made a
model's plan or pieces has no shards.
"""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Integer, Select, cast, func, select

from cache.index.database import Database
from cache.index.schema import runs, shards
from farm.spec.status import JobSummary

MAX_LANES = 64
# Up to this many runs are shown one by one. With more, runs less than a slice of the timeline apart are joined.
_SINGLE_RUNS = 160
_SLICES = 300
_SLOWEST = 5


@dataclass
class Stretch:
    """One run, or several that were joined."""

    # Both times are in seconds since the job was accepted.
    start: float
    end: float
    shards: int
    has_failed: bool
    # `position` is that of one of its shards. Only a single run has a `kernel`.
    position: int
    kernel: str | None = None


@dataclass
class Slow:
    """A kernel that took long. `position` is that of one of its shards."""

    kernel: str
    position: int
    seconds: float


@dataclass
class Lane:
    worker: str
    busy_seconds: float = 0
    shards: int = 0
    stretches: list[Stretch] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    seconds: float
    # Only the busiest workers have lanes, and `left_out` counts the others.
    lanes: list[Lane]
    left_out: int
    slowest: list[Slow]
    # If this is false, each stretch is one run.
    is_joined: bool


def read_timeline(database: Database, job: JobSummary) -> Timeline:
    origin = job.created_at.timestamp()
    seconds = max((job.finished_at.timestamp() if job.finished_at else database.clock()) - origin, 1e-3)
    with database.reading() as connection:
        rows = list(map(tuple, connection.execute(_longest(job.id, origin))))
        # A row is a worker, its busy time, and then the fields of a `Stretch` in order.
        slowest = [Slow(kernel, position, busy) for _, busy, *_, position, kernel in rows[:_SLOWEST]]
        if any(not shard_count for _, _, _, _, shard_count, *_ in rows):
            slowest = _slowest_in_all(connection, job.id)
        if is_joined := len(rows) > _SINGLE_RUNS:
            rows = list(map(tuple, connection.execute(_sliced(job.id, origin, seconds / _SLICES))))
    lanes: dict[str, Lane] = {}
    # Rows are sorted by `has_failed` and then `start`, so that failures come last and are drawn on top.
    for worker, busy_seconds, *described in sorted(rows, key=lambda row: (row[5], row[2])):
        lane, new = lanes.setdefault(worker, Lane(worker)), Stretch(*described)
        lane.busy_seconds += busy_seconds
        lane.shards += new.shards
        last = lane.stretches[-1] if is_joined and lane.stretches else None
        if last and last.has_failed == new.has_failed and new.start - last.end < seconds / _SLICES:
            last.end, last.shards = max(last.end, new.end), last.shards + new.shards
        else:
            lane.stretches.append(new)
    busiest = sorted(lanes.values(), key=lambda lane: -lane.busy_seconds)[:MAX_LANES]
    return Timeline(
        seconds, sorted(busiest, key=lambda lane: lane.worker), len(lanes) - len(busiest), slowest, is_joined
    )


def _slowest_in_all(connection: Connection, job: str) -> list[Slow]:
    """Rank the kernels by the sum of their runs, since a model has many short ones."""
    seconds = func.sum(runs.c.seconds)
    summed = (
        select(shards.c.kernel, func.min(runs.c.position), seconds)
        .where(runs.c.job == job, shards.c.job == job, shards.c.position == runs.c.position)
        .group_by(shards.c.kernel)
    )
    return [Slow(*row) for row in connection.execute(summed.order_by(seconds.desc()).limit(_SLOWEST))]


def _longest(job: str, origin: float) -> Select[Any]:
    """Select the longest runs, one more than can be shown singly: a worker, its busy time and a `Stretch`'s fields."""
    run = select(runs).where(runs.c.job == job).order_by(runs.c.seconds.desc()).limit(_SINGLE_RUNS + 1).subquery().c
    start = run.started_at - origin
    kernel = select(shards.c.kernel).where(shards.c.job == job, shards.c.position == run.position).scalar_subquery()
    described = (start, start + run.seconds, run.shards, run.has_failed, run.position, kernel)
    return select(run.worker, run.seconds, *described).order_by(run.seconds.desc())


def _sliced(job: str, origin: float, width: float) -> Select[Any]:
    """Select what `_longest` does, less the kernel, summed over the runs that a worker started in each time slice."""
    start = runs.c.started_at - origin
    of_job = select(runs, start.label("start"), cast(start / width, Integer).label("slice")).where(runs.c.job == job)
    run = of_job.subquery().c
    described = (func.min(run.start), func.max(run.start + run.seconds), func.sum(run.shards), run.has_failed)
    query = select(run.worker, func.sum(run.seconds), *described, func.min(run.position))
    return query.group_by(run.worker, run.slice, run.has_failed)
