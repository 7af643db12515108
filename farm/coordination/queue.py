"""The queue of tasks. It lives in the index, so it outlasts any process, and all who share the index share it.

A task is the work for one key, and has no place in line of its own. Each job has a line of shards, and a task runs when
any shard that waits on it reaches the head of its line. So the highest priority among its waiters applies, and
cancelling one of them harms no other.

A coordinator claims a task by taking a lease on it, which it renews until it has recorded the result.
"""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, bindparam, delete, exists, func, select, update

from cache.index.bulk import among, insert_rows, update_rows
from cache.index.schema import jobs, shards, task_needs, tasks
from farm.coordination.fair_share import Contender, share_out
from farm.coordination.job_counts import JobCounts
from farm.coordination.last_builds import record_last_builds
from workers.sandbox.guard import MAX_COMPILES
from workers.spec.messages import Failure, SetbackKind

# A holder renews its leases long before they end. One that was killed delays the others by no more than this.
LEASE_SECONDS = 10
# The fair share gives tasks to a job this many at a time.
TASKS_PER_QUANTUM = 4
# A task fails once it has met a kind of setback this often. Outages and evictions have no limit. The loss of a worker
# has one because the kernel might be what kills its workers. Only a server counts refusals and losses: a command's
# `Recorder` raises at the first.
GIVE_UP_AFTER: dict[SetbackKind, int] = {"crash": 3, "refusal": 3, "loss": 10}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15
_UNLEASED = {"leased_by": None, "leased_for": None, "available_at": 0}


@dataclass(frozen=True)
class Task:
    """The work for one key: a row of `tasks`. `source` is a digest, and `options` is JSON."""

    key: str
    source: str
    target: str
    options: str
    parts: Mapping[str, str]
    kind: str = "compile"
    setbacks: Mapping[str, int] = field(default_factory=dict)
    leased_for: str | None = None


class _Waiter(NamedTuple):
    """A queued shard."""

    job: str
    position: int
    key: str
    source: str


class _Ending(NamedTuple):
    shard: _Waiter
    state: str
    failure: Mapping[str, Any] | None = None


def back_off(times: int) -> float:
    """Return the pause, in seconds, after something has failed this many times."""
    return float(min(_FIRST_PAUSE_SECONDS * 2 ** min(times - 1, 10), _LONGEST_PAUSE_SECONDS))


def _ready_in_line(job: ColumnElement[str], *columns: ColumnElement[Any]) -> Select[Any]:
    """Select from a job's queued shards, in line order, those whose task may be claimed at `:now`."""
    # These are subqueries and not joins, so that only the head of the line is read, whatever the statistics say.
    available_at = select(tasks.c.available_at).where(tasks.c.key == shards.c.key).scalar_subquery()
    needed = select(task_needs.c.needed).where(task_needs.c.key == shards.c.key).limit(1).scalar_subquery()
    # A lease and a back-off both lie in `available_at`, so a task whose holder has died becomes ready by itself.
    is_ready = (available_at <= bindparam("now")) & needed.is_(None)
    return select(*columns).where(shards.c.job == job, shards.c.turn.is_not(None), is_ready).order_by(shards.c.turn)


# These select the head of one job's line, the jobs that have a ready task, and each job's count of live leases.
_NEXT_IN_LINE = _ready_in_line(bindparam("job"), shards.c.key, shards.c.source).limit(bindparam("count"))
_CONTENDERS = (
    select(jobs.c.id, jobs.c.submitter, jobs.c.priority, jobs.c.served_at)
    .where(jobs.c.finished_at.is_(None), jobs.c.scope == bindparam("scope"))
    .where(_ready_in_line(jobs.c.id, shards.c.turn).limit(1).scalar_subquery().is_not(None))
)
_LOADS = (
    select(tasks.c.leased_for, func.count())
    .where(tasks.c.leased_by.is_not(None), tasks.c.available_at > bindparam("now"))
    .group_by(tasks.c.leased_for)
)


class TaskQueue:
    """One coordinator's view of the queue. It claims only tasks that a job of its scope waits on.

    Every method but `has_work` needs a connection that holds the write lock.
    """

    def __init__(self, scope: str, clock: Callable[[], float], job_counts: JobCounts) -> None:
        self._scope = scope
        self._clock = clock
        self._job_counts = job_counts
        self._holder = uuid.uuid4().hex

    def add(self, connection: Connection, new: Sequence[Task], needs: Collection[tuple[str, str]] = ()) -> None:
        """Queue those tasks that are not queued yet. `needs` pairs a task's key with that of one it must wait for."""
        insert_rows(connection, tasks, [{**vars(task), "available_at": 0} for task in new], present="keep")
        insert_rows(connection, task_needs, [{"key": key, "needed": needed} for key, needed in needs], present="keep")

    def has_work(self, connection: Connection) -> bool:
        return bool(connection.execute(_CONTENDERS.limit(1), {"scope": self._scope, "now": self._clock()}).first())

    def claim(self, connection: Connection, count: int) -> list[Task]:
        """Lease about `count` tasks, shared fairly among jobs. It may take more, to keep a source's together."""
        now = self._clock()
        waiting = {row.id: row for row in connection.execute(_CONTENDERS, {"scope": self._scope, "now": now})}
        loads = dict(connection.execute(_LOADS, {"now": now}).all()) if len(waiting) > 1 else {}
        claimed: list[Task] = []
        while waiting and len(claimed) < count:
            contenders = [
                Contender(job, row.submitter, row.priority, row.served_at, loads.get(job, 0))
                for job, row in waiting.items()
            ]
            for job, share in share_out(contenders, count - len(claimed), TASKS_PER_QUANTUM).items():
                taken, is_drained = self._claim_for(connection, job, share, now)
                claimed += taken
                loads[job] = loads.get(job, 0) + len(taken)
                if is_drained:
                    del waiting[job]
        if served := {task.leased_for for task in claimed if task.leased_for}:
            connection.execute(update(jobs).where(among(jobs.c.id, served)).values(served_at=now))
        return claimed

    def renew(self, connection: Connection, keys: Collection[str]) -> None:
        """Extend the leases of these tasks only, since a claim whose answer was lost on the way has to expire."""
        connection.execute(update(tasks).where(self._holds(keys)).values(available_at=self._clock() + LEASE_SECONDS))

    def release(self, connection: Connection) -> None:
        """Give up all of this coordinator's leases."""
        connection.execute(update(tasks).where(tasks.c.leased_by == self._holder).values(_UNLEASED))

    def succeed(self, connection: Connection, done: Collection[Task]) -> list[str]:
        """End the shards that wait on these tasks. Return a key for each of them that counts as a hit.

        The shards of the job for which a task was leased count as compiled, and other jobs' as hits. It does not matter
        who holds the lease by now: equal keys give equal bytes, so a late result is as good as any.
        """
        if not done:
            return []
        owners = {task.key: task.leased_for for task in done}
        waiters = self._waiters(connection, owners)
        self._end(connection, [_Ending(row, "compiled" if owners[row.key] == row.job else "hit") for row in waiters])
        record_last_builds(connection, [(row.job, row.position) for row in waiters], self._clock())
        connection.execute(delete(tasks).where(among(tasks.c.key, owners)))
        return [row.key for row in waiters if owners[row.key] != row.job]

    def fail(self, connection: Connection, failures: Sequence[tuple[Task, Failure]], *, this_source_only: bool) -> None:
        """Fail the shards that wait on these tasks, if this coordinator still holds the leases.

        `this_source_only` is for failures that concern a source's exact bytes, such as those with line numbers. A task
        is then queued again for any shards that spell the same program differently.
        """
        if not failures:
            return
        held = self._held(connection, [task for task, _ in failures])
        by_key = {task.key: (task.source, failure.model_dump()) for task, failure in failures if task.key in held}
        endings, other_sources = [], {}
        for row in self._waiters(connection, by_key):
            source, failure = by_key[row.key]
            if this_source_only and row.source != source:
                other_sources[row.key] = row.source
            else:
                endings.append(_Ending(row, "failed", failure))
        self._end(connection, endings)
        update_rows(
            connection, tasks, [{"key": key, "source": each, **_UNLEASED} for key, each in other_sources.items()]
        )
        connection.execute(delete(tasks).where(among(tasks.c.key, by_key.keys() - other_sources.keys())))

    def set_back(self, connection: Connection, unlucky: Sequence[Task], kind: SetbackKind, failure: Failure) -> None:
        """Queue these tasks again, after a back-off unless they crashed.

        Those that have met this kind of setback too often end with `failure`.
        """
        held, given_up, rows = self._held(connection, unlucky), [], []
        for task in unlucky:
            times = task.setbacks.get(kind, 0) + 1
            if times == GIVE_UP_AFTER.get(kind):
                given_up.append((task, failure.model_copy(update={"message": f"{failure.message} ({times} times)"})))
            elif task.key in held:
                again = {"available_at": 0 if kind == "crash" else self._clock() + back_off(times)}
                rows.append({"key": task.key, **_UNLEASED, **again, "setbacks": {**task.setbacks, kind: times}})
        update_rows(connection, tasks, rows)
        if kind != "crash":
            # The waiting jobs show the reason as their delay. A crash is retried at once, and delays nothing.
            is_waiting = exists().where(
                among(shards.c.key, held), shards.c.state == "queued", shards.c.job == jobs.c.id
            )
            connection.execute(
                update(jobs).where(jobs.c.finished_at.is_(None), is_waiting).values(delay=failure.message)
            )
        self.fail(connection, given_up, this_source_only=False)

    def _claim_for(self, connection: Connection, job: str, share: int, now: float) -> tuple[list[Task], bool]:
        """Lease the tasks at the head of one job's line. Also return whether they were its last ready ones."""
        limit = share + MAX_COMPILES
        line = connection.execute(_NEXT_IN_LINE, {"job": job, "now": now, "count": limit}).all()
        end = min(share, len(line))
        # The share is stretched to the end of its last source, whose targets share their early stages.
        while end < len(line) and line[end].source == line[end - 1].source:
            end += 1
        keys = dict.fromkeys(row.key for row in line[:end])
        leasing = update(tasks).where(among(tasks.c.key, keys))
        leasing = leasing.values(leased_by=self._holder, leased_for=job, available_at=now + LEASE_SECONDS)
        rows = connection.execute(leasing.returning(*(tasks.c[each.name] for each in fields(Task))))
        leased = {row.key: Task(*row) for row in rows}
        is_drained = end == len(line) and len(line) < limit
        return [leased[key] for key in keys], is_drained

    def _waiters(self, connection: Connection, keys: Collection[str]) -> list[_Waiter]:
        query = select(shards.c.job, shards.c.position, shards.c.key, shards.c.source)
        rows = connection.execute(query.where(among(shards.c.key, keys), shards.c.state == "queued"))
        return list(map(_Waiter._make, rows))

    def _end(self, connection: Connection, endings: Sequence[_Ending]) -> None:
        rows = [
            {"job": row.job, "position": row.position, "state": state, "turn": None, "failure": failure}
            for row, state, failure in endings
        ]
        update_rows(connection, shards, rows)
        self._job_counts.move(connection, "queued", ((row.job, state) for row, state, _ in endings))

    def _held(self, connection: Connection, claimed: Sequence[Task]) -> set[str]:
        """Return the keys of those tasks that are still leased to this coordinator, even if the lease has expired."""
        return set(connection.scalars(select(tasks.c.key).where(self._holds([task.key for task in claimed]))))

    def _holds(self, keys: Collection[str]) -> ColumnElement[bool]:
        return among(tasks.c.key, keys) & (tasks.c.leased_by == self._holder)
