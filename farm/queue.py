"""The queue of keyed tasks. It lives in the index, so builds that share a cache also share work in flight."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, exists, select, update

from cache.database import batches, insert_new
from cache.schema import jobs, shards, task_needs, tasks
from workers.messages import Failure

# A holder renews its leases long before this. One that was killed delays the others by no more.
LEASE_SECONDS = 10
MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Task:
    key: str
    source: str
    target: str
    options: str
    parts: Mapping[str, str]
    kind: str = "compile"
    attempts: int = 0


class TaskQueue:
    """One coordinator's view. It claims only tasks that a job of its scope waits on."""

    def __init__(self, scope: str, clock: Callable[[], float]) -> None:
        self._scope = scope
        self._clock = clock
        self._holder = uuid.uuid4().hex

    def add(self, connection: Connection, new: Sequence[Task], needs: Collection[tuple[str, str]] = ()) -> None:
        """`needs` pairs a task's key with that of an unfinished task that it must wait for."""
        insert_new(connection, tasks, [{**vars(task), "available_at": 0} for task in new])
        insert_new(connection, task_needs, [{"key": key, "needed": needed} for key, needed in needs])

    def claim(self, connection: Connection, count: int) -> list[Task]:
        """The oldest `count` ready tasks, and with them every other one of the same sources."""
        now = self._clock()
        is_ready = (
            (tasks.c.available_at <= now)
            & ~exists().where(task_needs.c.key == tasks.c.key)
            & exists().where(_waits_on(tasks.c.key), jobs.c.id == shards.c.job, jobs.c.scope == self._scope)
        )
        oldest = select(tasks.c.source).where(is_ready).order_by(tasks.c.id).limit(count).correlate(None)
        claiming = (
            update(tasks)
            .where(tasks.c.source.in_(oldest), is_ready)
            .values(leased_by=self._holder, available_at=now + LEASE_SECONDS)
            .returning(tasks.c.id, *(tasks.c[field] for field in Task.__dataclass_fields__))
        )
        return [Task(*row[1:]) for row in sorted(connection.execute(claiming), key=lambda row: row.id)]

    def renew(self, connection: Connection) -> None:
        connection.execute(update(tasks).where(self._is_held).values(available_at=self._clock() + LEASE_SECONDS))

    def succeed(self, connection: Connection, keys: Collection[str]) -> None:
        """Whoever holds the lease by now: equal keys give equal bytes, so a late result is as good as any."""
        for batch in batches(keys):
            connection.execute(
                update(shards).where(shards.c.key.in_(batch), shards.c.state == "queued").values(state="compiled")
            )
            connection.execute(delete(tasks).where(tasks.c.key.in_(batch)))

    def fail(self, connection: Connection, task: Task, failure: Failure, *, this_source_only: bool) -> None:
        """Line numbers fit one source. Shards that spell the same program differently get a run of their own."""
        own = (tasks.c.key == task.key) & self._is_held
        if not connection.scalar(select(exists().where(own))):
            return
        failed = _waits_on(task.key) & (shards.c.source == task.source) if this_source_only else _waits_on(task.key)
        connection.execute(update(shards).where(failed).values(state="failed", failure=failure.model_dump()))
        if other := connection.scalar(select(shards.c.source).where(_waits_on(task.key)).limit(1)):
            connection.execute(update(tasks).where(own).values(source=other, leased_by=None, available_at=0))
        else:
            connection.execute(delete(tasks).where(own))

    def retry(self, connection: Connection, task: Task, reason: str) -> None:
        """After a fault of the farm."""
        if task.attempts + 1 >= MAX_ATTEMPTS:
            failure = Failure(kind="fault", stage="", message=f"{reason}, {MAX_ATTEMPTS} times", hint="Build again.")
            self.fail(connection, task, failure, this_source_only=False)
        else:
            again = update(tasks).where(tasks.c.key == task.key, self._is_held)
            connection.execute(again.values(leased_by=None, available_at=0, attempts=task.attempts + 1))

    def release(self, connection: Connection) -> None:
        connection.execute(update(tasks).where(self._is_held).values(leased_by=None, available_at=0))

    def drop_unwanted(self, connection: Connection) -> None:
        is_needed = exists().where(task_needs.c.needed == tasks.c.key)
        connection.execute(delete(tasks).where(~exists().where(_waits_on(tasks.c.key)), ~is_needed))

    @property
    def _is_held(self) -> ColumnElement[bool]:
        return tasks.c.leased_by == self._holder


def _waits_on(key: str | ColumnElement[str]) -> ColumnElement[bool]:
    return (shards.c.key == key) & (shards.c.state == "queued")
