"""Finds the tasks that are next in a job's line.

A job's line is its queued shards, in order. A shard stands for its own task if that is ready, and otherwise for the
ready pieces of a model that its task is waiting on.
"""

import itertools
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, bindparam, select

from cache.index.bulk import among_parameter, as_parameter
from cache.index.schema import jobs, shards, task_needs, tasks
from farm.coordination.queueing.tasks import PIECE_KINDS
from workers.sandbox.guard import MAX_COMPILES

# A lease and a back-off both lie in `available_at`, so a task whose holder has died becomes ready by itself.
_IS_AVAILABLE = tasks.c.available_at <= bindparam("now")
_IS_READY_PIECE = _IS_AVAILABLE & tasks.c.kind.in_(PIECE_KINDS)
# These are subqueries and not joins, so that only the head of the line is read, whatever the statistics say.
_NEEDS = select(task_needs.c.needed).where(task_needs.c.key == shards.c.key).correlate(shards).limit(1)
_HAS_NEEDS = _NEEDS.scalar_subquery().is_not(None)
_IS_READY = (select(_IS_AVAILABLE).where(tasks.c.key == shards.c.key).scalar_subquery() & ~_HAS_NEEDS) | (
    _NEEDS.where(select(_IS_READY_PIECE).where(tasks.c.key == task_needs.c.needed).scalar_subquery())
    .scalar_subquery()
    .is_not(None)
)


def _ready_in_line(job: ColumnElement[str], *columns: ColumnElement[Any]) -> Select[Any]:
    """Select from a job's queued shards, in line order, those that stand for a task which may be claimed at `:now`."""
    return select(*columns).where(shards.c.job == job, shards.c.turn.is_not(None), _IS_READY).order_by(shards.c.turn)


# This selects the jobs of `:scope` that have a ready task.
CONTENDERS = (
    select(jobs.c.id, jobs.c.submitter, jobs.c.priority, jobs.c.served_at)
    .where(jobs.c.finished_at.is_(None), jobs.c.scope == bindparam("scope"))
    .where(_ready_in_line(jobs.c.id, shards.c.turn).limit(1).scalar_subquery().is_not(None))
)
_NEXT_IN_LINE = _ready_in_line(bindparam("job"), shards.c.key, shards.c.source, _HAS_NEEDS.label("has_needs")).limit(
    bindparam("count")
)
# Host programs sort before kernels, which suits them since they take longest. A kernel's targets sort together.
_NEXT_PIECES = (
    select(tasks.c.key, tasks.c.source)
    .where(tasks.c.key.in_(select(task_needs.c.needed).where(among_parameter(task_needs.c.key))), _IS_READY_PIECE)
    .order_by(tasks.c.kind, tasks.c.source)
    .limit(bindparam("count"))
)


def head_of_line(connection: Connection, job: str, share: int, now: float) -> tuple[list[str], bool]:
    """Return the keys of about `share` ready tasks, and whether they are the job's last.

    The share is stretched to the end of its last source or kernel, whose targets share their early stages.
    """
    limit = share + MAX_COMPILES
    line = connection.execute(_NEXT_IN_LINE, {"job": job, "now": now, "count": limit}).all()
    keys: dict[str, None] = {}
    for _, of_source in itertools.groupby(line, lambda row: row.source):
        if len(keys) >= share:
            return list(keys), False
        rows = list(of_source)
        keys |= dict.fromkeys(row.key for row in rows if not row.has_needs)
        if waiting := [row.key for row in rows if row.has_needs]:
            pieces = connection.execute(_NEXT_PIECES, {**as_parameter(waiting), "now": now, "count": limit})
            for _, of_piece in itertools.groupby(pieces.all(), lambda row: row.source):
                if len(keys) >= share:
                    return list(keys), False
                keys |= dict.fromkeys(row.key for row in of_piece)
    return list(keys), len(line) < limit and len(keys) < limit
