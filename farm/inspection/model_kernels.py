"""Lists a model's kernels: those that its entry was built from, or those that a build would hit and compile."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from sqlalchemy import select

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.index.bulk import among, batches
from cache.index.schema import entry_details
from cache.keys import key_of
from cache.records import INTERMEDIATE
from farm.coordination.models import kernel_parts
from farm.spec.shards import ShardSpec
from farm.spec.status import KernelResult
from workers.pools.local import LocalPool
from workers.sandbox.guard import MAX_COMPILES
from workers.spec.messages import CompileRequest, SourceRequest
from workers.spec.options import Options
from workers.spec.plans import PlannedKernel, plan_parts, planned_kernels
from workers.spec.weights import code_of, program_parts

# Only planning tells whether a source is a model, and that costs far more than its key. So sources go by their size in
# bytes: a large one is always planned, a tiny one is not, and of those in between only this many of the largest are.
_LARGE_SOURCE, _TINY_SOURCE, _MAX_MEDIUM_SOURCES = 8192, 512, 8
# A shard is given with the parts of its key.
Shard = tuple[ShardSpec, Mapping[str, str]]


class BuiltEntry(Protocol):
    """These are columns of `entry_details`."""

    key: str
    parts: dict[str, str]
    source: str | None
    kernels: list[dict[str, Any]] | None


class ModelKernels:
    """Serves one request. It reads a source from the cache unless it is in `sources`, by its digest."""

    def __init__(self, cache: Cache, sources: Mapping[str, bytes]) -> None:
        self._cache = cache
        self._sources = dict(sources)

    def entries(self, keys: Sequence[str]) -> dict[str, BuiltEntry]:
        """Return those of these entries that were assembled from kernels."""
        columns = (entry_details.c[name] for name in ("key", "parts", "source", "kernels"))
        query = select(*columns).where(among(entry_details.c.key, keys), entry_details.c.kernels.is_not(None))
        with self._cache.database.reading() as connection:
            return {row.key: row for row in connection.execute(query) if row.kernels}

    def built(self, entry: BuiltEntry, source: str | None) -> list[KernelResult]:
        """Return the kernels as the entry's build found them, with their lines if those hold for this source."""
        kernels = entry.kernels or []
        lines: dict[str, list[str]] = {}
        if any(each["lines"] for each in kernels) and self._has_same_code(entry.source, source):
            lines = {each["name"]: each["lines"] for each in kernels}
        elif kernels and "weights" in entry.parts:
            # An entry that only gave new weights to a program has no lines of its own.
            for program in self.entries([key_of(program_parts(entry.parts))]).values():
                lines = {each.name: each.lines for each in self.built(program, source)}
        return [KernelResult.model_validate(each | {"lines": lines.get(each["name"], [])}) for each in kernels]

    def foreseen(self, pool: LocalPool, shards: Sequence[Shard], models: Container[str]) -> list[list[KernelResult]]:
        """Return each shard's kernels, as hits and misses. A shard that is not a model, or is not planned, has none.

        `models` has the digests of sources that are worth planning whatever their size. No plan is stored.
        """
        plan_keys = [key_of(plan_parts(spec.source, parts)) for spec, parts in shards]
        plans = {key: planned_kernels(each) for key, each in self._intermediate(plan_keys, "metadata").items()}
        unplanned: dict[str, dict[str, CompileRequest]] = {}
        for (spec, _), key in zip(shards, plan_keys, strict=True):
            if key not in plans and isinstance(given := spec.options, Options) and not (given.is_jit or given.language):
                unplanned.setdefault(spec.source, {})[key] = CompileRequest.of(spec.target, given)
        chosen = self._worth_planning(list(unplanned), models)
        # One process stays free, since a server computes its jobs' keys in the same pool.
        with ThreadPoolExecutor(max(pool.size - 1, 1)) as threads:
            for made in threads.map(lambda source: self._plan(pool, source, unplanned[source]), chosen):
                plans |= made
        keyed = [
            [(key_of(kernel_parts(parts, spec.keyed_options, each)), each) for each in plans.get(key, ())]
            for (spec, parts), key in zip(shards, plan_keys, strict=True)
        ]
        seconds = self._intermediate([key for of_shard in keyed for key, _ in of_shard], "seconds")
        return [[_foreseen(key, kernel, seconds) for key, kernel in of_shard] for of_shard in keyed]

    def _intermediate(self, keys: Sequence[str], column: str) -> dict[str, Any]:
        """Return one column of `entry_details` for each of these pieces that is a hit."""
        if not keys or not (hits := [row.key for row in self._cache.use(set(keys), INTERMEDIATE)]):
            return {}
        query = select(entry_details.c.key, entry_details.c[column]).where(among(entry_details.c.key, hits))
        with self._cache.database.reading() as connection:
            return dict(connection.execute(query).all())

    def _worth_planning(self, sources: Sequence[str], models: Container[str]) -> list[str]:
        stored = self._cache.blob_sizes([each for each in sources if each not in self._sources])
        sizes = stored | {each: len(self._sources[each]) for each in sources if each in self._sources}
        certain = {each for each, size in sizes.items() if each in models or size >= _LARGE_SOURCE}
        medium = [each for each, size in sizes.items() if each not in certain and size >= _TINY_SOURCE]
        return [*certain, *sorted(medium, key=lambda each: -sizes[each])[:_MAX_MEDIUM_SOURCES]]

    def _plan(
        self, pool: LocalPool, source: str, compiles: Mapping[str, CompileRequest]
    ) -> dict[str, list[PlannedKernel]]:
        """Return the kernels of those compiles that turn out to be models, by their plans' keys."""
        plans: dict[str, list[PlannedKernel]] = {}
        if text := self._read(source):
            for keys in batches(compiles, MAX_COMPILES):
                request = SourceRequest(source=text, compiles=tuple(compiles[key] for key in keys), step="plan_only")
                outcomes = zip(keys, pool.run(request).outcomes, strict=True)
                plans |= {key: planned_kernels(outcome.metadata) for key, outcome in outcomes if outcome.is_plan}
        return plans

    def _has_same_code(self, one: str | None, other: str | None) -> bool:
        """Whether two sources differ at most in their tables of weights, so that their lines are numbered alike."""
        if not one or not other or one == other:
            return bool(one and other)
        first, second = self._read(one), self._read(other)
        return bool(first and second and code_of(first) == code_of(second))

    def _read(self, source: str) -> bytes | None:
        if source not in self._sources:
            with contextlib.suppress(MissingBlob):
                self._sources[source] = self._cache.read(source)
        return self._sources.get(source)


def _foreseen(key: str, kernel: PlannedKernel, seconds_of_hits: Mapping[str, float | None]) -> KernelResult:
    return KernelResult(
        key=key,
        state="hit" if key in seconds_of_hits else "miss",
        seconds=seconds_of_hits.get(key),
        **kernel.model_dump(include={"name", "launches", "ops", "lines"}),
    )
