"""What a build would find in the cache, without compiling anything."""

from collections.abc import Mapping, Sequence

from cache.entries import Cache
from farm.coordination.jobs import ShardSpec
from farm.coordination.keying import Forms, Verdict, judge, key_shards, keys_of
from farm.spec.reports import summary
from farm.spec.status import Lookup, LookupResult


def look_up(
    cache: Cache, forms: Forms, specs: Sequence[ShardSpec], sources: Mapping[str, bytes], with_metadata: bool = False
) -> Lookup:
    """`sources` are not stored."""
    return look_up_keyed(cache, specs, key_specs(forms, specs, sources), with_metadata)


def key_specs(forms: Forms, specs: Sequence[ShardSpec], sources: Mapping[str, bytes]) -> list[Verdict]:
    found, outage = forms.find(dict.fromkeys(spec.source for spec in specs), given=sources)
    if outage:
        raise outage
    return key_shards(((spec.source, spec.target, spec.keyed_options) for spec in specs), found)


def look_up_keyed(
    cache: Cache, specs: Sequence[ShardSpec], verdicts: Sequence[Verdict], with_metadata: bool = False
) -> Lookup:
    artifacts = cache.find(keys_of(verdicts))
    metadata = {entry.key: entry.metadata for entry in cache.entries(artifacts)} if with_metadata else {}
    with cache.database.reading() as connection:
        judge(connection, verdicts, artifacts)
    results = [
        LookupResult(
            kernel=spec.kernel,
            target=spec.target,
            state="hit" if verdict.is_hit else "failed" if verdict.failure else "miss",
            key=verdict.key,
            error=summary(verdict.failure, spec.kernel) if verdict.failure else None,
            failure=verdict.failure,
            artifacts=artifacts.get(verdict.key or "", {}),
            metadata=metadata.get(verdict.key or ""),
        )
        for spec, verdict in zip(specs, verdicts, strict=True)
    ]
    return Lookup(shards=len(results), hits=sum(verdict.is_hit for verdict in verdicts), results=results)
