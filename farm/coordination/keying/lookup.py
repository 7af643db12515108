"""What a build would find in the cache, without compiling anything."""

from collections.abc import Mapping, Sequence

from cache.entries import Cache
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.keyed_shards import KeyedShard, classify, key_shards, keys_of
from farm.spec.reports import summary
from farm.spec.shards import ShardSpec
from farm.spec.status import Lookup, LookupResult


def look_up(
    cache: Cache,
    forms: CanonicalForms,
    specs: Sequence[ShardSpec],
    sources: Mapping[str, bytes],
    with_metadata: bool = False,
) -> Lookup:
    """`sources` are not stored."""
    return look_up_keyed(cache, specs, key_specs(forms, specs, sources), with_metadata)


def key_specs(forms: CanonicalForms, specs: Sequence[ShardSpec], sources: Mapping[str, bytes]) -> list[KeyedShard]:
    found, outage = forms.find(dict.fromkeys(spec.source for spec in specs), given=sources)
    if outage:
        raise outage
    return key_shards(((spec.source, spec.target, spec.keyed_options) for spec in specs), found)


def look_up_keyed(
    cache: Cache, specs: Sequence[ShardSpec], keyed: Sequence[KeyedShard], with_metadata: bool = False
) -> Lookup:
    artifacts = cache.find(keys_of(keyed))
    metadata = {entry.key: entry.metadata for entry in cache.entries(artifacts)} if with_metadata else {}
    with cache.database.reading() as connection:
        classify(connection, keyed, artifacts)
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
        )
        for spec, shard in zip(specs, keyed, strict=True)
    ]
    return Lookup(shards=len(results), hits=sum(shard.is_hit for shard in keyed), results=results)
