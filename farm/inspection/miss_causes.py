"""Explains why a shard misses, by how its key differs from that of its kernel's last build."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from cache.entries import Cache
from cache.errors import MissingBlob
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.keying.lookup import key_specs, look_up_keyed
from farm.coordination.last_builds import LastBuild, known_toolchains, last_builds_of
from farm.inspection.differences import ir_diff, option_changes, tool_changes
from farm.spec.shards import ShardSpec
from farm.spec.status import Cause, ExplainedResult, Explanation

_EVICTED = Cause(kind="evicted", message="nothing differs: its entry was evicted, purged or damaged")
_SOURCE_IS_GONE = Cause(kind="ir", message="the program differs, and the earlier source is not here to compare with")


def explain(
    cache: Cache, forms: CanonicalForms, specs: Sequence[ShardSpec], sources: Mapping[str, bytes], project: str
) -> Explanation:
    """Look the shards up, and give each miss its causes, by the last builds of `project`."""
    keyed = key_specs(forms, specs, sources)
    lookup = look_up_keyed(cache, specs, keyed)
    results = [ExplainedResult(**vars(result)) for result in lookup.results]
    missed = [
        (spec, shard, result)
        for spec, shard, result in zip(specs, keyed, results, strict=True)
        if result.state == "miss"
    ]
    with cache.database.reading() as connection:
        earlier = last_builds_of(connection, {spec.kernel for spec, _, _ in missed}, project)
        comparer = BuildComparer(cache, forms, sources, known_toolchains(connection))
    for spec, shard, result in missed:
        if last := earlier.get(spec.kernel, {}).get(spec.target):
            result.last_built_at = datetime.fromtimestamp(last.built_at, UTC)
            result.causes = comparer.causes(last, spec, shard.parts)
        elif targets := sorted(earlier.get(spec.kernel, ())):
            message = f"it has been built for {', '.join(targets)}, but not for {spec.target}"
            result.causes = [Cause(kind="target", message=message, before=targets, after=spec.target)]
        else:
            message = f"no kernel of this name has been built {in_project(project)}"
            result.causes = [Cause(kind="new", message=message)]
    return Explanation(shards=lookup.shards, hits=lookup.hits, results=results)


def in_project(project: str) -> str:
    return f"in the project '{project}'" if project else "outside a project"


class BuildComparer:
    """Compares shards with their last builds. It reads a source from the cache unless it is in `sources`."""

    def __init__(
        self,
        cache: Cache,
        forms: CanonicalForms,
        sources: Mapping[str, bytes],
        toolchains: Mapping[str, Mapping[str, str]],
    ) -> None:
        self._cache = cache
        self._forms = forms
        self._sources = sources
        self._toolchains = toolchains
        # A kernel's targets come one after another, so a small cache saves parsing its sources for each.
        self._program_change = functools.lru_cache(maxsize=16)(self._compare_programs)

    def causes(self, last: LastBuild, spec: ShardSpec, parts: Mapping[str, str]) -> list[Cause]:
        """List what differs between a last build and a shard whose key has these `parts`."""
        if last.parts == parts:
            return [_EVICTED]
        causes = []
        if last.parts["ir"] != parts["ir"]:
            causes += self._program_change(last.source, last.entry_source, spec.source)
        causes += option_changes(json.loads(last.options), json.loads(spec.keyed_options))
        before, after = last.parts["toolchain"], parts["toolchain"]
        if before in self._toolchains and after in self._toolchains:
            return causes + tool_changes(self._toolchains[before], self._toolchains[after])
        # The earlier tools were never recorded, as when a server with other tools finished their job.
        return causes + tool_changes({"toolchain": before}, {"toolchain": after})

    def _compare_programs(self, source: str | None, entry_source: str | None, current: str) -> list[Cause]:
        # The last build's own source may have been evicted. Its entry's has the same canonical IR.
        before, after = self._text(source) or self._text(entry_source), self._text(current)
        if before is None or after is None:
            return [_SOURCE_IS_GONE]
        if before == after:
            # A new parser prints the same program in another way, and shows among the tools.
            return []
        return [Cause(kind="ir", message="the program differs", diff=ir_diff(before, after))]

    def _text(self, source: str | None) -> str | None:
        """Return the canonical IR of the source with this digest, or None if it is unknown, lost or does not parse."""
        with contextlib.suppress(MissingBlob):
            return source and self._forms.text(self._sources.get(source) or self._cache.read(source))
        return None
