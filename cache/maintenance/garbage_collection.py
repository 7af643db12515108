"""Garbage collection: removes old jobs, orphaned objects, and the least recently used entries beyond a budget."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, exists, func, select

from cache.entries import Cache
from cache.index.bulk import among, batches, starts_with
from cache.index.schema import (
    blobs,
    canonical_forms,
    diagnostics,
    entries,
    entry_blobs,
    entry_details,
    job_sources,
    jobs,
    last_builds,
    packs,
    removals,
    shards,
    task_needs,
    tasks,
)
from cache.index.uses import apply_uses, apply_uses_in_turns, held_keys
from cache.maintenance.reindex import BATCH, Reindexing
from cache.maintenance.repack import repack, repack_stale
from cache.removal import Removed
from cache.stores.packs import pack_name
from cache.stores.store import HEX_DIGITS, digest_in, entry_name

# Nothing takes this long to be written and indexed, so older tombstones and unfinished embedded jobs can go.
_DAY = 24 * 3600
_CANDIDATES_AT_ONCE = 20_000
# Between sweeps, the dead members of packs may take the store this share over its budget. Without such slack, a full
# cache would rewrite a whole pack for each member that it evicts.
_SLACK = 0.1
_IS_AWAITED = exists().where(shards.c.key == tasks.c.key, shards.c.state == "queued")
_IS_UNWANTED = ~_IS_AWAITED & ~exists().where(task_needs.c.needed == tasks.c.key)


@dataclass(frozen=True)
class Policy:
    """What a collection keeps. The size is in bytes, and the times are in seconds."""

    max_size: int
    # Whatever was written or marked as used within this many seconds stays, even over the budget. A mark may be older
    # than the last hit by `USE_RESOLUTION_SECONDS`.
    grace: float
    keep_jobs: float


@dataclass
class Collected(Removed):
    jobs: int = 0
    # This is the size of the cache afterwards.
    size: int = 0


def collect(cache: Cache, policy: Policy, *, sweep: bool = True) -> Collected:
    """Prune old jobs, and evict entries until the cache is within its budget.

    It stays over the budget if all that is left is within its grace period, is held, or belongs to a live job. A
    `sweep` also reindexes the whole store, and deletes the objects that nothing refers to.
    """
    now, total = cache.clock(), Collected()
    cutoff = now - policy.grace
    total.jobs = _prune_jobs(cache, now - policy.keep_jobs, now - max(policy.keep_jobs, _DAY))
    apply_uses_in_turns(cache.database, now)
    if sweep:
        _sweep(cache, cutoff, total)
        # The tombstones go only now, since they keep the sweep from indexing a purged entry's copy in a stray pack.
        _prune_old_rows(cache, now - max(policy.keep_jobs, _DAY))
    with cache.database.reading() as connection:
        total.size = total_size(connection)
    while total.size > policy.max_size and _evict_some(cache, policy.max_size, cutoff, total):
        pass
    # As a last resort, the sources that `_sweep` spared for a retry go too.
    if sweep and total.size > policy.max_size:
        freed_before = total.bytes
        _remove_blobs(cache, is_orphan(cutoff), total)
        total.size -= total.bytes - freed_before
    slack = 0 if sweep else policy.max_size * _SLACK
    # Counting the dead members of all packs is slow, so it is left out while nothing suggests that there are many.
    if sweep or total.bytes or _size_of_packs(cache) > policy.max_size + slack:
        repack(cache, tolerated_bytes=max(policy.max_size - total.size, 0) + slack)
    else:
        repack_stale(cache)
    return total


def total_size(connection: Connection) -> int:
    """Return the bytes of all blobs and entry records. The index and the dead members of packs do not count."""
    return sum(int(connection.scalar(select(func.sum(size))) or 0) for size in (blobs.c.size, entries.c.record_size))


def _size_of_packs(cache: Cache) -> int:
    with cache.database.reading() as connection:
        return int(connection.scalar(select(func.sum(packs.c.size))) or 0)


def is_orphan(cutoff: float) -> ColumnElement[bool]:
    """Build the condition that a blob was last used before `cutoff`, and that no entry or live job refers to it."""
    return (
        (blobs.c.last_used_at < cutoff)
        & ~exists().where(entry_blobs.c.digest == blobs.c.digest)
        & ~exists().where(entry_details.c.source == blobs.c.digest)
        & ~exists().where(job_sources.c.digest == blobs.c.digest, _is_live(job_sources.c.job, cutoff))
    )


def _is_live(job: ColumnElement[str], cutoff: float) -> ColumnElement[bool]:
    """Build the condition that a job is running or ended after `cutoff`.

    Its client may still fetch its earliest hits.
    """
    # A running job has no `finished_at`, and counts as ending at the cutoff.
    ended = select(func.coalesce(jobs.c.finished_at, cutoff)).where(jobs.c.id == job).correlate_except(jobs)
    return ended.scalar_subquery() >= cutoff


def _prune_jobs(cache: Cache, finished_before: float, abandoned_before: float) -> int:
    """Delete old finished jobs, and those that a killed command left behind. Return how many there were."""
    is_abandoned = jobs.c.is_embedded & (jobs.c.created_at < abandoned_before) & (jobs.c.served_at < abandoned_before)
    with cache.database.reading() as connection:
        old = connection.scalars(select(jobs.c.id).where((jobs.c.finished_at < finished_before) | is_abandoned)).all()
    # Each job gets its own transaction, since it may have 100,000 shards and other writers are waiting.
    for job in old:
        with cache.database.writing() as connection:
            delete_job(connection, job)
    return len(old)


def delete_job(connection: Connection, job: str) -> None:
    """Delete a job with its shards, and the tasks that only it waited on."""
    waited_for = select(shards.c.key).where(shards.c.job == job, shards.c.turn.is_not(None))
    keys = set(connection.scalars(waited_for))
    connection.execute(delete(jobs).where(jobs.c.id == job))
    drop_unwanted_tasks(connection, keys)


def drop_unwanted_tasks(connection: Connection, keys: set[str]) -> None:
    """Delete those of these tasks that no shard or other task waits on any more, and likewise what they needed."""
    while keys:
        needed = set(connection.scalars(select(task_needs.c.needed).where(among(task_needs.c.key, keys))))
        connection.execute(delete(tasks).where(among(tasks.c.key, keys), _IS_UNWANTED))
        keys = needed


def _prune_old_rows(cache: Cache, before: float) -> None:
    """Delete unwanted tasks, old tombstones and memos, and old last builds whose entries have been evicted."""
    with cache.database.writing() as connection:
        # A late result may end a model's shard while tasks for its pieces are still queued.
        connection.execute(delete(tasks).where(_IS_UNWANTED))
        connection.execute(delete(removals).where(removals.c.until < before))
        for memo in (canonical_forms, diagnostics):
            connection.execute(delete(memo).where(memo.c.created_at < before))
        is_evicted = ~exists().where(entries.c.key == last_builds.c.key)
        connection.execute(delete(last_builds).where(last_builds.c.built_at < before, is_evicted))


def _sweep(cache: Cache, cutoff: float, total: Collected) -> None:
    """Delete unusable objects from the store, and the blobs that nothing refers to."""
    # Reindexing comes first, or a new index would take every entry in the store for an orphan.
    reindexing = Reindexing(cache)
    reindexing.run()
    for litter in batches((listed for listed in reindexing.litter if listed.modified < cutoff), BATCH):
        with cache.removing(total) as removal:
            keys = {digest_in(listed.name) for listed in litter}
            # A build may have written and indexed a good record since the bad one was listed.
            rebuilt = removal.connection.scalars(select(entries.c.key).where(among(entries.c.key, keys)))
            # A pack that the index knows by now has members that can be read, whatever its table says.
            known = removal.connection.scalars(select(packs.c.id).where(among(packs.c.id, keys)))
            removal.names += {listed.name for listed in litter} - {*map(entry_name, rebuilt), *map(pack_name, known)}
    # The sources of a job with unbuilt shards stay while there is room, so that it can be shown and retried.
    is_unbuilt = select(jobs.c.failed + jobs.c.cancelled > 0).where(jobs.c.id == job_sources.c.job).scalar_subquery()
    _remove_blobs(cache, is_orphan(cutoff) & ~exists().where(job_sources.c.digest == blobs.c.digest, is_unbuilt), total)


def _remove_blobs(cache: Cache, condition: ColumnElement[bool], total: Collected) -> None:
    for digit in HEX_DIGITS:
        with cache.database.reading() as connection:
            digests = connection.scalars(
                select(blobs.c.digest).where(starts_with(blobs.c.digest, digit), condition)
            ).all()
        for batch in batches(digests, BATCH):
            with cache.removing(total) as removal:
                # The condition is tested again under the write lock, since a build may have used the blob meanwhile.
                removal.blobs(among(blobs.c.digest, batch) & condition)


def _evict_some(cache: Cache, budget: int, cutoff: float, total: Collected) -> bool:
    """Evict from one batch of the least recently used entries. Return False if everything that is left must stay."""
    is_wanted = exists().where(shards.c.key == entries.c.key, _is_live(shards.c.job, cutoff))
    is_evictable = (entries.c.last_used_at < cutoff) & ~is_wanted
    evictable = select(entries.c.key, entries.c.sizes, entries.c.record_size).where(is_evictable)
    with cache.database.reading() as connection:
        held = held_keys(connection, cache.clock())
        coldest = connection.execute(evictable.order_by(entries.c.last_used_at).limit(_CANDIDATES_AT_ONCE + len(held)))
        rows = [row for row in coldest if row.key not in held]
    candidates = iter(rows)
    while total.size > budget:
        # Shared blobs stay, so an entry may free less than this, and the loop goes round again.
        keys, excess = [], total.size - budget
        for row in candidates:
            keys.append(row.key)
            excess -= row.record_size + sum(row.sizes.values())
            if excess <= 0 or len(keys) == BATCH:
                break
        if not keys:
            break
        freed_before = total.bytes
        with cache.removing(total) as removal:
            # The candidates were chosen without the write lock, so uses, holds and jobs are all checked again.
            apply_uses(removal.connection, before=(now := cache.clock()))
            unheld = set(keys) - held_keys(removal.connection, now)
            released = removal.entries(among(entries.c.key, unheld) & is_evictable)
            removal.blobs(among(blobs.c.digest, released) & is_orphan(cutoff))
        total.size -= total.bytes - freed_before
    return bool(rows)
