"""Gives new shards their keys, and sorts them into hits, known failures and work to do."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.keys import key_of
from cache.memos import CANONICAL_FORMS, DIAGNOSTICS
from cache.schema import jobs, shards
from farm.keys import canonical_form_key, diagnostic_key, parts_of
from farm.queue import Task, TaskQueue
from workers.messages import Failure, Reply, Request
from workers.pool import Pool, PoolFault

# Shards to a transaction, so that a large job starts compiling before it is all keyed.
_ROUND = 4096
# Sources being parsed, so that they are not all in memory at once.
_PARSE_AHEAD_BYTES = 64 * 2**20


class Planner:
    def __init__(self, cache: Cache, queue: TaskQueue, parser: Pool, scope: str) -> None:
        self._cache = cache
        self._queue = queue
        self._parser = parser
        self._scope = scope

    def plan(self) -> bool:
        """Plan some of this scope's new shards. False if there were none."""
        columns = (shards.c.job, shards.c.position, shards.c.source, shards.c.target, shards.c.options)
        query = select(*columns).join(jobs).where(shards.c.state == "new", jobs.c.scope == self._scope).limit(_ROUND)
        with self._cache.database.reading() as connection:
            if not (rows := connection.execute(query).all()):
                return False
            form_keys = {source: canonical_form_key(source) for source in dict.fromkeys(row.source for row in rows)}
            remembered = CANONICAL_FORMS.recall(connection, form_keys.values())
            forms: dict[str, str | Failure] = {
                source: remembered[key] for source, key in form_keys.items() if key in remembered
            }
            unknown = [source for source in form_keys if source not in forms]
            syntax_errors = DIAGNOSTICS.recall(connection, [form_keys[source] for source in unknown])
        forms |= {
            source: Failure(**syntax_errors[form_keys[source]])
            for source in unknown
            if form_keys[source] in syntax_errors
        }
        parsed = self._parse([source for source in unknown if source not in forms])

        # One transaction, so that no task can finish between a shard's miss and its joining the queue.
        with self._cache.database.writing() as connection:
            self._remember(connection, {form_keys[source]: form for source, form in parsed.items()})
            self._sort(connection, rows, forms | parsed)
        return True

    def key_again(self) -> None:
        """Work that an earlier server left was keyed for its toolchain, which may not be this one."""
        own = select(jobs.c.id).where(jobs.c.scope == self._scope)
        with self._cache.database.writing() as connection:
            unfinished = update(shards).where(shards.c.state == "queued", shards.c.job.in_(own))
            connection.execute(unfinished.values(state="new", key=None))
            self._queue.drop_unwanted(connection)

    def _parse(self, sources: Collection[str]) -> dict[str, str | Failure]:
        forms: dict[str, str | Failure] = {}
        pending: dict[str, Future[Reply]] = {}
        pending_bytes = 0
        for source in sources:
            try:
                text = self._cache.read(source)
            except MissingBlob as error:
                forms[source] = lost_source(error)
                continue
            pending[source] = self._parser.submit(Request(source=text))
            if (pending_bytes := pending_bytes + len(text)) > _PARSE_AHEAD_BYTES:
                forms |= {source: _form_of(future) for source, future in pending.items()}
                pending, pending_bytes = {}, 0
        return forms | {source: _form_of(future) for source, future in pending.items()}

    def _remember(self, connection: Connection, forms: dict[str, str | Failure]) -> None:
        digests = {key: form for key, form in forms.items() if isinstance(form, str)}
        failures = {key: form for key, form in forms.items() if isinstance(form, Failure)}
        verdicts = {key: failure.model_dump() for key, failure in failures.items() if failure.kind == "diagnostic"}
        CANONICAL_FORMS.remember(connection, digests, self._cache.clock())
        DIAGNOSTICS.remember(connection, verdicts, self._cache.clock())

    def _sort(self, connection: Connection, rows: Collection[Any], forms: dict[str, str | Failure]) -> None:
        changes: list[dict[str, Any]] = []
        keyed: list[tuple[dict[str, Any], Task]] = []
        for job, position, source, target, options in rows:
            changes.append(change := {"of_job": job, "at": position, "state": "hit", "key": None, "failure": None})
            if isinstance(form := forms[source], Failure):
                change.update(state="failed", failure=form.model_dump())
            else:
                parts = parts_of(form, target, options)
                change["key"] = key_of(parts)
                keyed.append((change, Task(change["key"], source, target, options, parts)))

        hits = self._cache.hits(connection, {task.key for _, task in keyed})
        misses = [
            (change, task, diagnostic_key(task.source, task.target, task.options))
            for change, task in keyed
            if task.key not in hits
        ]
        verdicts = DIAGNOSTICS.recall(connection, {key for _, _, key in misses})
        for change, _, key in misses:
            change.update(state="failed" if key in verdicts else "queued", failure=verdicts.get(key))
        self._queue.add(connection, [task for _, task, key in misses if key not in verdicts])
        is_shard = (shards.c.job == bindparam("of_job")) & (shards.c.position == bindparam("at"))
        connection.execute(update(shards).where(is_shard), changes)


def lost_source(error: MissingBlob) -> Failure:
    return Failure(kind="fault", stage="", message=f"the source was lost: {error}", hint="Submit it again.")


def _form_of(future: Future[Reply]) -> str | Failure:
    try:
        outcome = future.result().outcomes[0]
    except PoolFault as fault:
        return Failure(kind="fault", stage="parse", message=str(fault))
    return outcome.failure or outcome.ir_digest
