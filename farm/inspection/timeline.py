"""When each worker was at work on a job."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Integer, Select, cast, func, select

from cache.index.database import Database
from cache.index.schema import runs, shards
from farm.spec.status import JobSummary

MAX_LANES = 64
# Up to this many runs are told one by one. More are joined wherever no gap could be seen between them.
_SINGLE_RUNS = 160
_SLICES = 300
_SLOWEST = 5


@dataclass
class Stretch:
    # In seconds since the job was accepted.
    start: float
    end: float
    shards: int
    has_failed: bool
    # One of its shards, and the kernel if it is one run.
    position: int
    kernel: str | None = None


@dataclass
class Lane:
    worker: str
    busy_seconds: float = 0
    shards: int = 0
    stretches: list[Stretch] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    seconds: float
    # The busiest workers, and how many more there are.
    lanes: list[Lane]
    left_out: int
    slowest: list[Stretch]
    # Otherwise each stretch is one run.
    is_joined: bool


def read_timeline(database: Database, job: JobSummary) -> Timeline:
    origin = job.created_at.timestamp()
    seconds = max((job.finished_at.timestamp() if job.finished_at else database.clock()) - origin, 1e-3)
    with database.reading() as connection:
        rows = list(map(tuple, connection.execute(_longest(job.id, origin))))
        slowest = [Stretch(*row[2:]) for row in rows[:_SLOWEST]]
        if is_joined := len(rows) > _SINGLE_RUNS:
            rows = list(map(tuple, connection.execute(_sliced(job.id, origin, seconds / _SLICES))))
    lanes: dict[str, Lane] = {}
    # Failures last, so that they are drawn on top.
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


def _longest(job: str, origin: float) -> Select[Any]:
    """A worker, its busy time and the fields of a `Stretch`, for one more run than can be told singly."""
    run = select(runs).where(runs.c.job == job).order_by(runs.c.seconds.desc()).limit(_SINGLE_RUNS + 1).subquery().c
    start = run.started_at - origin
    kernel = select(shards.c.kernel).where(shards.c.job == job, shards.c.position == run.position).scalar_subquery()
    described = (start, start + run.seconds, run.shards, run.has_failed, run.position, kernel)
    return select(run.worker, run.seconds, *described).order_by(run.seconds.desc())


def _sliced(job: str, origin: float, width: float) -> Select[Any]:
    """The same, for all that a worker started within each slice of time."""
    start = runs.c.started_at - origin
    own = select(runs, start.label("start"), cast(start / width, Integer).label("slice")).where(runs.c.job == job)
    run = own.subquery().c
    described = (func.min(run.start), func.max(run.start + run.seconds), func.sum(run.shards), run.has_failed)
    query = select(run.worker, func.sum(run.seconds), *described, func.min(run.position))
    return query.group_by(run.worker, run.slice, run.has_failed)
