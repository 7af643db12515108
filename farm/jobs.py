"""Jobs and their shards in the index."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, func, insert, select

from cache.entries import Cache
from cache.keys import canonical_json
from cache.schema import entries, jobs, shards
from farm.errors import UsageError
from farm.kernels import check_shard_count
from farm.reports import summary
from farm.status import JobStatus, ShardResult
from workers.messages import Failure
from workers.options import Options
from workers.targets import TARGETS


class ShardSpec(NamedTuple):
    kernel: str
    target: str
    # The digest of a blob.
    source: str
    options: Options


class Jobs:
    def __init__(self, cache: Cache) -> None:
        self._database = cache.database
        self._clock = cache.clock

    def create(self, specs: Sequence[ShardSpec], scope: str) -> str:
        check_shard_count(len(specs))
        job = uuid.uuid4().hex
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        spelled: dict[tuple[Options, str | None], str] = {}
        for position, (kernel, target, source, options) in enumerate(specs):
            if (kernel, target) in rows:
                raise UsageError(f"two kernels are named '{kernel}': give each its own name")
            if (text := spelled.get((options, TARGETS[target].triple))) is None:
                text = spelled[options, TARGETS[target].triple] = canonical_json(options.keyed(TARGETS[target]))
            identity = {"job": job, "position": position, "kernel": kernel, "target": target}
            rows[kernel, target] = {**identity, "source": source, "options": text, "state": "new"}
        with self._database.writing() as connection:
            connection.execute(insert(jobs).values(id=job, scope=scope, created_at=self._clock()))
            connection.execute(insert(shards), list(rows.values()))
        return job

    def status(self, job: str, offset: int = 0, limit: int = 0) -> JobStatus | None:
        states = ("new", "queued", "hit", "compiled", "failed", "cancelled")
        counting = select(shards.c.state, func.count()).where(shards.c.state.in_(states), shards.c.job == job)
        columns = (shards.c.kernel, shards.c.target, shards.c.state, shards.c.key, shards.c.failure)
        page = (
            select(*columns, entries.c.artifacts, entries.c.metadata)
            .outerjoin(entries, entries.c.key == shards.c.key)
            .where(shards.c.job == job, shards.c.position >= offset, shards.c.position < offset + limit)
            .order_by(shards.c.position)
        )
        with self._database.reading() as connection:
            counts = dict.fromkeys(states, 0) | dict(connection.execute(counting.group_by(shards.c.state)).all())
            rows = connection.execute(page).all() if limit else []
        if not (total := sum(counts.values())):
            return None
        return JobStatus(
            id=job,
            state=_state_of(counts, total),
            shards=total,
            hits=counts["hit"],
            compiled=counts["compiled"],
            failed=counts["failed"],
            results=[_result(*row) for row in rows],
            next_offset=offset + limit if offset + limit < total else None,
        )

    def remove(self, job: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(jobs).where(jobs.c.id == job))


def _state_of(counts: dict[str, int], total: int) -> Any:
    if counts["new"] or counts["queued"]:
        return "queued" if counts["new"] == total else "running"
    return "cancelled" if counts["cancelled"] else "failed" if counts["failed"] else "succeeded"


def _result(kernel: str, target: str, state: Any, key: str, stored: Any, artifacts: Any, metadata: Any) -> ShardResult:
    if state in ("hit", "compiled"):
        return ShardResult(
            kernel=kernel, target=target, state=state, key=key, artifacts=artifacts or {}, metadata=metadata
        )
    failure = Failure.model_validate(stored) if stored else None
    error = summary(failure, kernel) if failure else None
    state = "queued" if state == "new" else state
    return ShardResult(kernel=kernel, target=target, state=state, key=key, failure=failure, error=error)
