"""Answers what a build would find in the cache, without compiling anything.

A lookup still writes to the index: it remembers the sources that it has parsed, and marks its hits as used.
"""

from collections.abc import Collection, Mapping, Sequence

from cache.entries import Cache
from cache.errors import CacheError
from cache.keys import key_of
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.keyed_shards import (
    KeyedShard,
    classify,
    key_shards,
    keys_of,
    program_keys_of,
    sources_to_parse,
)
from farm.spec.reports import summary
from farm.spec.shards import ShardSpec
from farm.spec.status import BlobCheck, Lookup, LookupResult
from workers.spec.weights import program_parts


def look_up(
    cache: Cache,
    forms: CanonicalForms,
    specs: Sequence[ShardSpec],
    sources: Mapping[str, bytes],
    with_metadata: bool = False,
    check_blobs: BlobCheck = "never",
) -> Lookup:
    """Key these shards and look them up. `sources` holds source bytes by digest, and they are not stored."""
    return look_up_keyed(cache, specs, key_specs(forms, specs, sources), with_metadata, check_blobs)


def key_specs(forms: CanonicalForms, specs: Sequence[ShardSpec], sources: Mapping[str, bytes]) -> list[KeyedShard]:
    """Compute each shard's key, waiting for any source that has to be parsed."""
    to_parse = sources_to_parse((spec.source, spec.keyed_options) for spec in specs)
    by_source, outage = forms.find(to_parse, given=sources)
    if outage:
        raise outage
    return key_shards(((spec.source, spec.target, spec.keyed_options) for spec in specs), by_source)


def look_up_keyed(
    cache: Cache,
    specs: Sequence[ShardSpec],
    keyed: Sequence[KeyedShard],
    with_metadata: bool = False,
    check_blobs: BlobCheck = "never",
) -> Lookup:
    """Look up shards that `key_specs` has already keyed."""
    artifacts = find_hits(cache, keys_of(keyed), check_blobs)
    metadata = {entry.key: entry.metadata for entry in cache.entries(artifacts)} if with_metadata else {}
    with cache.database.reading() as connection:
        classify(connection, keyed, artifacts)
    programs = cache.find(program_keys) if (program_keys := program_keys_of(keyed)) else {}
    results = [
        LookupResult(
            kernel=spec.kernel,
            target=spec.target,
            state="hit" if shard.is_hit else "failed" if shard.failure else "miss",
            key=shard.key,
            error=summary(shard.failure, spec.kernel) if shard.failure else None,
            failure=shard.failure,
            artifacts=artifacts.get(shard.key or "", {}),
            metadata=metadata.get(shard.key or ""),
            is_program_cached=bool(programs) and not shard.is_hit and key_of(program_parts(shard.parts)) in programs,
        )
        for spec, shard in zip(specs, keyed, strict=True)
    ]
    return Lookup(shards=len(results), hits=sum(shard.is_hit for shard in keyed), results=results)


def find_hits(cache: Cache, keys: Collection[str], check_blobs: BlobCheck) -> dict[str, dict[str, str]]:
    """Return the artifacts, from name to digest, of each key that is a hit.

    `check_blobs` says whether to ask a remote store that the blobs are still there. If the store does not answer, only
    `always` raises. A folder is checked in any case.
    """
    hits = cache.find(keys)
    if check_blobs != "never" and cache.store.is_remote:
        try:
            for key in cache.drop_lost(hits):
                del hits[key]
        except CacheError:
            if check_blobs == "always":
                raise
    return hits
