"""The queue of tasks. It lives in the index, so it outlasts any process, and all who share the index share it.

A task is the work for one key, and has no place in line of its own. Each job has a line of shards, and a task runs when
any shard that waits on it reaches the head of its line. So the highest priority among its waiters applies, and
cancelling one of them harms no other. The pieces of a model run when a shard that needs them reaches the head.

A coordinator claims a task by taking a lease on it, which it renews until it has recorded the result.
"""

import itertools
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, select, update

from cache.index.bulk import among, among_parameter, as_parameter, insert_rows, update_rows
from cache.index.schema import jobs, shards, task_needs, tasks
from farm.coordination.job_counts import JobCounts
from farm.coordination.last_builds import record_last_builds
from farm.coordination.queueing.fair_share import Contender, share_out
from farm.coordination.queueing.lines import CONTENDERS, head_of_line
from farm.coordination.queueing.tasks import COLUMNS, PIECE_KINDS, Task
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


# This selects each job's count of live leases.
_LOADS = (
    select(tasks.c.leased_for, func.count())
    .where(tasks.c.leased_by.is_not(None), tasks.c.available_at > bindparam("now"))
    .group_by(tasks.c.leased_for)
)
# Every round of the dispatcher runs these, and building a statement takes longer than running it.
_FIRST_CONTENDER = CONTENDERS.limit(1)
_LEASE = (
    update(tasks)
    .where(among_parameter(tasks.c.key))
    .values(leased_by=bindparam("holder"), leased_for=bindparam("job"), available_at=bindparam("until"))
    .returning(*(tasks.c[name] for name in COLUMNS))
)
_MARK_SERVED = update(jobs).where(among_parameter(jobs.c.id)).values(served_at=bindparam("now"))
_CLEAR_DELAYS = update(jobs).where(among_parameter(jobs.c.id), jobs.c.delay.is_not(None)).values(delay=None)
_WAITERS = select(shards.c.job, shards.c.position, shards.c.key, shards.c.source).where(
    among_parameter(shards.c.key), shards.c.state == "queued"
)
_DELETE = delete(tasks).where(among_parameter(tasks.c.key))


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
        rows = [{**{name: getattr(task, name) for name in COLUMNS}, "available_at": 0} for task in new]
        insert_rows(connection, tasks, rows, present="keep")
        insert_rows(connection, task_needs, [{"key": key, "needed": needed} for key, needed in needs], present="keep")

    def wait_for(self, connection: Connection, task: Task, pieces: Sequence[Task]) -> None:
        """Give a claimed assembly back, with its details as they are now, until these pieces have been built."""
        self.add(connection, pieces, [(task.key, piece.key) for piece in pieces])
        update_rows(connection, tasks, [{"key": task.key, "details": task.details, **_UNLEASED}])

    def make_assemblies(self, connection: Connection, planned: Sequence[Task]) -> None:
        """Queue these tasks again as assemblies, now that their plans are in the cache."""
        held = self._held(connection, planned) if planned else set()
        rows = [
            # An assembly that had to be planned again has used up one of its tries.
            {"details": {**task.details, "rounds": task.details.get("rounds", 0) + (task.kind == "assembly")}}
            | {"key": task.key, "kind": "assembly", **_UNLEASED}
            for task in planned
            if task.key in held
        ]
        update_rows(connection, tasks, rows)

    def drop(self, connection: Connection, pieces: Sequence[Task]) -> None:
        """Delete tasks whose plan is gone. The assemblies that need them then find out what is missing."""
        if pieces:
            connection.execute(delete(tasks).where(self._holds([task.key for task in pieces])))

    def count_pieces(self, connection: Connection) -> int:
        """Count the pieces of models that are waiting or being built, in any scope."""
        return connection.scalar(select(func.count(task_needs.c.needed.distinct()))) or 0

    def has_work(self, connection: Connection) -> bool:
        return bool(connection.execute(_FIRST_CONTENDER, {"scope": self._scope, "now": self._clock()}).first())

    def claim(self, connection: Connection, count: int) -> list[Task]:
        """Lease about `count` tasks, shared fairly among jobs. It may take more, to keep a source's together."""
        now = self._clock()
        waiting = {row.id: row for row in connection.execute(CONTENDERS, {"scope": self._scope, "now": now})}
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
            connection.execute(_MARK_SERVED, {**as_parameter(served), "now": now})
        return claimed

    def renew(self, connection: Connection, keys: Collection[str]) -> None:
        """Extend the leases of these tasks only, since a claim whose answer was lost on the way has to expire."""
        connection.execute(update(tasks).where(self._holds(keys)).values(available_at=self._clock() + LEASE_SECONDS))

    def release(self, connection: Connection) -> None:
        """Give up all of this coordinator's leases."""
        connection.execute(update(tasks).where(tasks.c.leased_by == self._holder).values(_UNLEASED))

    def give_back(self, connection: Connection, unattempted: Sequence[Task]) -> None:
        """Give up the leases of these tasks, which keep their places in line."""
        if unattempted:
            connection.execute(update(tasks).where(self._holds([task.key for task in unattempted])).values(_UNLEASED))

    def succeed(self, connection: Connection, done: Collection[Task]) -> list[str]:
        """End the shards that wait on these tasks. Return a key for each of them that counts as a hit.

        The shards of the job for which a task was leased count as compiled, unless it only gave weights to a cached
        program, and other jobs' count as hits. It does not matter who holds the lease by now: equal keys give equal
        bytes, so a late result is as good as any.
        """
        if not done:
            return []
        owners = {task.key: None if task.step == "bind" else task.leased_for for task in done}
        # A piece ends no shard, but it is progress, so its job is no longer held up.
        if advanced := {task.leased_for for task in done if task.kind in PIECE_KINDS and task.leased_for}:
            connection.execute(_CLEAR_DELAYS, as_parameter(advanced))
        waiters = self._waiters(connection, owners)
        self._end(connection, [_Ending(row, "compiled" if owners[row.key] == row.job else "hit") for row in waiters])
        record_last_builds(connection, [(row.job, row.position) for row in waiters], self._clock())
        connection.execute(_DELETE, as_parameter(owners))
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
        pieces = {task.key for task, _ in failures if task.key in held and task.kind in PIECE_KINDS}
        if pieces:
            self._note_failed_pieces(connection, {key: by_key[key][1] for key in pieces})
        endings, other_sources = [], {}
        for row in self._waiters(connection, by_key):
            source, failure = by_key[row.key]
            if this_source_only and row.source != source:
                other_sources[row.key] = row.source
            else:
                endings.append(_Ending(row, "failed", failure))
        self._end(connection, endings)
        # An assembly then starts again from its new source's plan, and keeps only its weights.
        kept = {task.key: {"weights": task.details.get("weights", [])} for task, _ in failures}
        rows = [{"key": key, "source": each, "details": kept[key], **_UNLEASED} for key, each in other_sources.items()]
        update_rows(connection, tasks, rows)
        connection.execute(_DELETE, as_parameter(by_key.keys() - other_sources.keys()))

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
            needing = connection.scalars(select(task_needs.c.key).where(among(task_needs.c.needed, held)))
            is_waiting = exists().where(
                among(shards.c.key, held.union(needing)), shards.c.state == "queued", shards.c.job == jobs.c.id
            )
            connection.execute(
                update(jobs).where(jobs.c.finished_at.is_(None), is_waiting).values(delay=failure.message)
            )
        self.fail(connection, given_up, this_source_only=False)

    def _claim_for(self, connection: Connection, job: str, share: int, now: float) -> tuple[list[Task], bool]:
        """Lease the tasks at the head of one job's line. Also return whether they were its last ready ones."""
        keys, is_drained = head_of_line(connection, job, share, now)
        lease = {"holder": self._holder, "job": job, "until": now + LEASE_SECONDS}
        rows = connection.execute(_LEASE, {**as_parameter(keys), **lease}).all()
        leased = {task.key: task for task in itertools.starmap(Task, rows)}
        return [leased[key] for key in keys], is_drained

    def _note_failed_pieces(self, connection: Connection, failures: Mapping[str, Mapping[str, Any]]) -> None:
        """Tell the assemblies that need these pieces. Each fails only once its other pieces are done and cached."""
        needing = select(tasks.c.key, tasks.c.details, task_needs.c.needed).join(
            task_needs, task_needs.c.key == tasks.c.key
        )
        details: dict[str, dict[str, Any]] = {}
        for key, stored, piece in connection.execute(needing.where(among(task_needs.c.needed, failures))):
            details.setdefault(key, stored).setdefault("failed", {})[piece] = failures[piece]
        update_rows(connection, tasks, [{"key": key, "details": each} for key, each in details.items()])

    def _waiters(self, connection: Connection, keys: Collection[str]) -> list[_Waiter]:
        return list(map(_Waiter._make, connection.execute(_WAITERS, as_parameter(keys)).all()))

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
