"""Gives new shards their keys, and makes each a hit, a known failure, or a queued shard that waits on a task."""

import contextlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, select, update

from cache.entries import Cache
from cache.errors import CacheError
from cache.index.bulk import among, insert_rows, update_rows
from cache.index.schema import job_sources, jobs, shards
from cache.keys import key_of
from farm.coordination.job_counts import JobCounts
from farm.coordination.job_history import JobHistory
from farm.coordination.keying.canonical_forms import Canonical, CanonicalForm, CanonicalForms
from farm.coordination.keying.keyed_shards import (
    KeyedShard,
    classify,
    key_shards,
    keys_of,
    program_keys_of,
    sources_to_parse,
)
from farm.coordination.keying.parts import language_in, member_parts
from farm.coordination.last_builds import record_last_builds
from farm.coordination.queueing.queue import TaskQueue
from farm.coordination.queueing.tasks import Task
from workers.spec.links import LINK, Link

# One round plans at most this many shards, from this many jobs. So a large job starts compiling before it is all keyed,
# and holds up no small one.
_MAX_SHARDS, _MAX_JOBS = 1024, 32
# A source that takes longer than this to parse is left for a later round.
_PARSE_SECONDS = 1


class _NewShard(NamedTuple):
    position: int
    source: str
    target: str
    options: str

    def can_be_keyed(self, forms: Container[str]) -> bool:
        return self.source in forms or bool(language_in(self.options))


def _keyed(new: Iterable[_NewShard], forms: Mapping[str, CanonicalForm]) -> list[KeyedShard]:
    return key_shards(((row.source, row.target, row.options) for row in new), forms)


class Planner:
    def __init__(
        self,
        cache: Cache,
        queue: TaskQueue,
        job_counts: JobCounts,
        forms: CanonicalForms,
        scope: str,
        history: JobHistory | None,
    ) -> None:
        self._cache = cache
        self._queue = queue
        self._job_counts = job_counts
        self._forms = forms
        self._history = history
        self._is_ours = jobs.c.finished_at.is_(None) & (jobs.c.scope == scope)

    def plan(self) -> bool:
        """Plan one round of this scope's new shards, and return False if there were none.

        A shard whose source is still being parsed stays new, so True does not mean that any was planned. If an outage
        kept a source from being read, the other shards are planned first, and then it is raised.
        """
        if not (by_job := self._new_shards()):
            self._forms.abandon()
            return False
        sources = sources_to_parse((row.source, row.options) for rows in by_job.values() for row in rows)
        forms, outage = self._forms.find(sources, _PARSE_SECONDS)
        # `Cache.hits` trusts the index about a remote store, so lost blobs are looked for here, outside the write lock.
        if self._cache.store.is_remote:
            keyed = _keyed((row for rows in by_job.values() for row in rows if row.can_be_keyed(forms)), forms)
            # A store that does not answer proves no loss, and whoever reads a blob still checks it.
            with contextlib.suppress(CacheError):
                self._cache.drop_lost(keys_of(keyed))
        # This is one transaction, so that no task can finish between a shard's miss and its joining the queue.
        with self._cache.database.writing() as connection:
            # Another server may have planned, cancelled or adopted some since they were read.
            for job in connection.scalars(select(jobs.c.id).where(self._is_ours, among(jobs.c.id, by_job))).all():
                self._plan_job(connection, job, by_job[job], forms)
            if outage:
                held_up = [job for job, rows in by_job.items() if not all(row.can_be_keyed(forms) for row in rows)]
                connection.execute(
                    update(jobs).where(self._is_ours, among(jobs.c.id, held_up)).values(delay=str(outage))
                )
        if outage:
            raise outage
        return True

    def _new_shards(self) -> dict[str, list[_NewShard]]:
        """Read the next new shards by job, favouring urgent jobs and those with little left to plan."""
        unplanned = select(jobs.c.id).where(self._is_ours, jobs.c.new > 0).order_by(jobs.c.priority.desc(), jobs.c.new)
        columns = (shards.c.position, shards.c.source, shards.c.target, shards.c.options)
        new = select(*columns).where(shards.c.state == "new").order_by(shards.c.position)
        with self._cache.database.reading() as connection:
            chosen = connection.scalars(unplanned.limit(_MAX_JOBS)).all()
            by_job = {
                job: connection.execute(new.where(shards.c.job == job).limit(_MAX_SHARDS // len(chosen))).all()
                for job in chosen
            }
        return {job: list(map(_NewShard._make, rows)) for job, rows in by_job.items() if rows}

    def _plan_job(
        self, connection: Connection, job: str, rows: Sequence[_NewShard], forms: Mapping[str, CanonicalForm]
    ) -> None:
        in_range = (shards.c.job == job) & shards.c.position.between(rows[0].position, rows[-1].position)
        still_new = set(connection.scalars(select(shards.c.position).where(in_range, shards.c.state == "new")))
        rows = [row for row in rows if row.position in still_new and row.can_be_keyed(forms)]
        keyed = _keyed(rows, forms)
        # A hit counts as a use of its program too, which is then still there when the weights change.
        classify(connection, keyed, self._cache.hits(connection, keys_of(keyed) | program_keys_of(keyed)))
        parsed = sources_to_parse((row.source, row.options) for row in rows)
        sources = {source: form for source in parsed if isinstance(form := forms[source], Canonical) and form.weights}
        weights = {weight.digest for form in sources.values() for weight in form.weights if weight.digest}
        insert_rows(connection, job_sources, [{"job": job, "digest": each} for each in weights], present="keep")
        changes: list[dict[str, Any]] = []
        new_tasks = []
        for (position, source, target, options), shard in zip(rows, keyed, strict=True):
            state = "hit" if shard.is_hit else "failed" if shard.failure else "queued"
            changes.append(
                {"job": job, "position": position, "state": state, "key": shard.key}
                | {"turn": position if state == "queued" else None}
                | {"failure": shard.failure and shard.failure.model_dump()}
            )
            if state == "queued" and shard.key:
                kind = LINK if target == LINK else "compile"
                has_weights = source in sources and not language_in(options)
                details = {"weights": sources[source].weights_as_json} if has_weights else {}
                new_tasks.append(Task(shard.key, source, target, options, shard.parts, kind, details=details))
        self._queue.add(connection, new_tasks, self._needs(connection, new_tasks))
        update_rows(connection, shards, changes)
        hits = [(job, change["position"]) for change in changes if change["state"] == "hit"]
        record_last_builds(connection, hits, self._cache.clock())
        if self._history:
            self._history.note_hits(connection, [each["key"] for each in changes if each["state"] == "hit"])
            if new_tasks:
                self._history.note_misses(connection, job, rows[0].position, rows[-1].position)
        self._job_counts.move(connection, "new", ((job, change["state"]) for change in changes))

    def _needs(self, connection: Connection, new_tasks: Sequence[Task]) -> list[tuple[str, str]]:
        """Pair each link task's key with those of its members that this scope has queued, which it waits for.

        The link's worker builds any other member that is missing.
        """
        pairs = [
            (task.key, key_of({**task.parts, **parts}))
            for task in new_tasks
            if task.kind == LINK
            for parts in member_parts(task.parts["ir"], Link.model_validate_json(task.options)).values()
        ]
        if not pairs:
            return []
        is_member = among(shards.c.key, {member for _, member in pairs}) & (shards.c.state == "queued")
        queued = set(connection.scalars(select(shards.c.key).join(jobs).where(self._is_ours, is_member)))
        return [(link, member) for link, member in pairs if member in queued]
