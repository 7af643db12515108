"""Explains why a shard misses, by how its key differs from that of its kernel's last build."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.keys import key_of
from farm.coordination.keying.canonical_forms import Canonical, CanonicalForms
from farm.coordination.keying.keyed_shards import KeyedShard
from farm.coordination.keying.lookup import key_specs, look_up_keyed
from farm.coordination.last_builds import LastBuild, known_toolchains, last_builds_of
from farm.inspection.differences import file_diff, ir_diff, option_changes, tool_changes
from farm.inspection.model_kernels import ModelKernels
from farm.spec.shards import ShardSpec
from farm.spec.status import Cause, ExplainedResult, Explanation
from workers.pools.local import LocalPool

_MAX_NAMED_WEIGHTS = 5
_EVICTED = Cause(kind="evicted", message="nothing differs: its entry was evicted, purged or damaged")
_SOURCE_IS_GONE = Cause(kind="ir", message="the program differs, and the earlier source is not here to compare with")
_PROGRAM_IS_CACHED = Cause(kind="weights", message="it is cached with other weights, so a build will compile nothing")
_Shard = tuple[ShardSpec, KeyedShard, ExplainedResult]


def explain(
    cache: Cache,
    forms: CanonicalForms,
    pool: LocalPool,
    specs: Sequence[ShardSpec],
    sources: Mapping[str, bytes],
    project: str,
) -> Explanation:
    """Look the shards up, give each miss its causes by the last builds of `project`, and list the models' kernels.

    `pool` plans the models that have no plan in the cache.
    """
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
    _note_cached_programs(missed)
    models = ModelKernels(cache, sources)
    hits = [each for each in zip(specs, keyed, results, strict=True) if each[1].is_hit]
    _recall_kernels(models, pool, hits)
    _foresee_kernels(models, pool, missed, earlier)
    return Explanation(shards=lookup.shards, hits=lookup.hits, results=results)


def _note_cached_programs(missed: Sequence[_Shard]) -> None:
    """Say of each miss whose program is cached that a build will only give it its weights."""
    for _, _, result in missed:
        if result.is_program_cached:
            if [cause.kind for cause in result.causes] == ["weights"]:
                (cause,) = result.causes
                result.causes = [Cause(kind="weights", message=f"only {cause.message}. A build will compile nothing")]
            else:
                result.causes.append(_PROGRAM_IS_CACHED)


def _recall_kernels(models: ModelKernels, pool: LocalPool, hits: Sequence[_Shard]) -> None:
    """List the kernels of the models that hit. One that was built from another source is planned, for its lines."""
    built = models.entries([shard.key for _, shard, _ in hits if shard.key])
    unplaced = []
    for spec, shard, result in hits:
        if shard.key in built:
            result.kernels = models.built(built[shard.key], spec.source)
            if not any(kernel.lines for kernel in result.kernels):
                unplaced.append((spec, shard.parts, result))
    shards = [(spec, parts) for spec, parts, _ in unplaced]
    planned = models.foreseen(pool, shards, {spec.source for spec, _ in shards})
    for (_, _, result), kernels in zip(unplaced, planned, strict=True):
        lines = {kernel.name: kernel.lines for kernel in kernels}
        for kernel in result.kernels:
            kernel.lines = lines.get(kernel.name, [])


def _foresee_kernels(
    models: ModelKernels,
    pool: LocalPool,
    missed: Sequence[_Shard],
    earlier: Mapping[str, Mapping[str, LastBuild]],
) -> None:
    """List the kernels of the models that miss. A source with weights, or that last was a model, is always planned."""
    last_keys = [(name, key_of(last.parts)) for name, by_target in earlier.items() for last in by_target.values()]
    built = models.entries([key for _, key in last_keys])
    were_models = {name for name, key in last_keys if key in built}
    likely = {spec.source for spec, shard, _ in missed if "weights" in shard.parts or spec.kernel in were_models}
    foreseen = models.foreseen(pool, [(spec, shard.parts) for spec, shard, _ in missed], likely)
    for (_, _, result), kernels in zip(missed, foreseen, strict=True):
        # A cached program holds its kernels' code, even if their own entries have been evicted.
        result.kernels = (
            [each.model_copy(update={"state": "hit"}) for each in kernels] if result.is_program_cached else kernels
        )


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
        self._file_diff = functools.lru_cache(maxsize=256)(self._compare_files)

    def causes(self, last: LastBuild, spec: ShardSpec, parts: Mapping[str, str]) -> list[Cause]:
        """List what differs between a last build and a shard whose key has these `parts`."""
        if last.parts == parts:
            return [_EVICTED]
        causes = []
        old_options, options = json.loads(last.options), json.loads(spec.keyed_options)
        if "language" in old_options or "language" in options:
            causes += self._file_changes({"": last.parts["ir"]}, {"": parts["ir"]})
            causes += self._file_changes(
                *(each.get("language", {}).pop("files", {}) for each in (old_options, options))
            )
        elif last.parts["ir"] != parts["ir"]:
            causes += self._program_change(last.source, last.entry_source, spec.source)
        if "weights" in last.parts and parts.get("weights", last.parts["weights"]) != last.parts["weights"]:
            causes.append(self._weight_change(key_of(last.parts), spec.source))
        causes += option_changes(old_options, options)
        before, after = last.parts["toolchain"], parts["toolchain"]
        if before in self._toolchains and after in self._toolchains:
            return causes + tool_changes(self._toolchains[before], self._toolchains[after])
        # The earlier tools were never recorded, as when a server with other tools finished their job.
        return causes + tool_changes({"toolchain": before}, {"toolchain": after})

    def _file_changes(self, before: Mapping[str, str], after: Mapping[str, str]) -> list[Cause]:
        """Compare the files of a shard in another language, given as digests by path. The source's path is empty."""
        causes = []
        for path in sorted(before.keys() | after.keys()):
            if (old := before.get(path)) != (new := after.get(path)):
                change = "differs" if old and new else "is read now, and was not" if new else "is no longer read"
                message = f"{f'the file {path}' if path else 'the source'} {change}"
                diff = self._file_diff(old, new) if old and new else None
                causes.append(Cause(kind="ir", message=message, name=path or None, before=old, after=new, diff=diff))
        return causes

    def _compare_files(self, before: str, after: str) -> str | None:
        with contextlib.suppress(MissingBlob):
            return file_diff(*(self._sources.get(each) or self._cache.read(each) for each in (before, after)))
        return None

    def _weight_change(self, last_key: str, source: str) -> Cause:
        """Name the weights whose values differ, if the last build's entry is still there to say what they were."""
        form = self._forms.find([source], given=self._sources)[0].get(source)
        names = [
            weight.name
            for entry in self._cache.entries([last_key])
            for weight in (form.weights if isinstance(form, Canonical) else ())
            if entry.artifacts.get(weight.artifact) != weight.digest
        ]
        others = f" and {len(names) - _MAX_NAMED_WEIGHTS:,} more" * (len(names) > _MAX_NAMED_WEIGHTS)
        listed = f": {', '.join(names[:_MAX_NAMED_WEIGHTS])}{others}" * bool(names)
        return Cause(kind="weights", message=f"the weights differ{listed}")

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
