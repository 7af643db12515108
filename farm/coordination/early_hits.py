"""Answers a command's hits before it has a job, so that only its other shards are written to the index as rows.

The shards of a submission go in, and the results of those that hit come out. A hit here has every effect that it has in
the planner. A server cannot take this short cut, since it must be able to show each shard of a job later.
"""

import contextlib
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, null, select

from cache.entries import Cache
from cache.errors import CacheError
from cache.index.bulk import among, insert_rows
from cache.index.schema import entries, entry_details, entry_names, last_builds
from cache.index.uses import USE_RESOLUTION_SECONDS
from farm.coordination.job_status import shard_result
from farm.coordination.jobs import Submission
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.keyed_shards import KeyedShard, key_shards, keys_of, program_keys_of
from farm.coordination.keying.parts import language_in
from farm.coordination.last_builds import record_toolchains
from farm.spec.status import ShardResult
from workers.spec.links import LINK


def find_early_hits(
    cache: Cache, forms: CanonicalForms, submission: Submission, with_metadata: bool
) -> dict[int, ShardResult]:
    """Return the result of each hit by its position. A source that has yet to be parsed is left to the planner."""
    known = forms.recall({spec.source for spec in submission.specs})
    numbered = enumerate(submission.specs)
    specs = {at: spec for at, spec in numbered if spec.source in known or language_in(spec.keyed_options)}
    if not specs:
        return {}
    keyed = key_shards(((spec.source, spec.target, spec.keyed_options) for spec in specs.values()), known)
    if cache.store.is_remote:
        # A store that does not answer proves no loss, and whoever reads a blob still checks it.
        with contextlib.suppress(CacheError):
            cache.drop_lost(keys_of(keyed))
    with cache.database.writing() as connection:
        # A hit counts as a use of its program too, which is then still there when the weights change.
        found = cache.hits(connection, keys_of(keyed) | program_keys_of(keyed))
        hits = {position: shard for position, shard in zip(specs, keyed, strict=True) if shard.key in found}
        named = [(specs[position].kernel, shard) for position, shard in hits.items()]
        _record(connection, submission.project, named, cache.clock())
        return _results(connection, submission, hits, with_metadata)


def _record(connection: Connection, project: str, hits: Sequence[tuple[str, KeyedShard]], now: float) -> None:
    """Record what `last_builds.py` does for a job's shards. Each hit comes with its kernel's name."""
    # Like the mark of an entry's use, a last build that stays the same is renewed only now and then.
    columns = (last_builds.c.kernel, last_builds.c.key, last_builds.c.source)
    is_recent = (last_builds.c.project == project) & (last_builds.c.built_at >= now - USE_RESOLUTION_SECONDS)
    is_named = among(last_builds.c.kernel, {kernel for kernel, _ in hits})
    recorded = set(map(tuple, connection.execute(select(*columns).where(is_named, is_recent)).all()))
    rows = [
        {"kernel": kernel, "target": shard.target, "project": project, "key": shard.key, "parts": shard.parts}
        | {"source": shard.source, "options": shard.options, "built_at": now}
        for kernel, shard in hits
        if shard.target != LINK and (kernel, shard.key, shard.source) not in recorded
    ]
    insert_rows(connection, last_builds, rows, present="replace")
    insert_rows(connection, entry_names, [{"key": shard.key, "kernel": name} for name, shard in hits], present="keep")
    record_toolchains(connection, {shard.target for _, shard in hits})


def _results(
    connection: Connection, submission: Submission, hits: Mapping[int, KeyedShard], with_metadata: bool
) -> dict[int, ShardResult]:
    contents = (entries.c.artifacts, entry_details.c.metadata if with_metadata else null(), entry_details.c.kernels)
    query = select(entries.c.key, entry_details.c.source, *contents).join(entry_details)
    rows = {row[0]: row for row in connection.execute(query.where(among(entries.c.key, keys_of(hits.values())))).all()}
    results = {}
    for position, shard in hits.items():
        key, source, *stored = rows[shard.key]
        kernel = submission.specs[position].kernel
        results[position] = shard_result((kernel, shard.target, "hit", key, None, *stored, source == shard.source))
    return results
