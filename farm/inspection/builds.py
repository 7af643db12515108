"""Gathers what the dashboard shows of one kernel for one target, reached through a job or through its key."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol, cast

from sqlalchemy import Connection, Text, select, type_coerce, union

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.index.schema import entries, entry_details, entry_names, jobs, last_builds, misses, shards
from cache.keys import canonical_json
from cache.records import FARM
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.last_builds import LastBuild, known_toolchains
from farm.inspection.grid import CellState, cell_state, running_positions
from farm.inspection.miss_causes import BuildComparer, in_project
from farm.spec.shards import ShardSpec
from farm.spec.status import Cause
from workers.spec.languages import Language
from workers.spec.links import LINK, Link, parse_shard_options
from workers.spec.messages import Failure
from workers.spec.options import Options
from workers.spec.targets import TARGETS

# These tables tie kernel names to keys. An entry from an import by an earlier release is only in `last_builds`.
NAME_TABLES = (entry_names, last_builds)
_ENTRY = select(entry_details, entries.c.namespace, entries.c.artifacts, entries.c.sizes, entries.c.last_used_at).join(
    entries
)


class EntryDetails(Protocol):
    """An entry's rows of `entries` and `entry_details`, joined. schema.py describes the columns."""

    key: str
    namespace: str
    parts: dict[str, str]
    artifacts: dict[str, str]
    sizes: dict[str, int]
    metadata: dict[str, Any]
    toolchain: str | None
    source: str | None
    worker: str | None
    stage_seconds: dict[str, float] | None
    seconds: float | None
    peak_memory: int | None
    kernels: list[dict[str, Any]] | None
    created_at: float
    last_used_at: float


@dataclass(frozen=True)
class Build:
    """A shard of a job, or an entry of the cache, in which case it has no `job` and `position`."""

    kernel: str
    target: str
    options: Options | Link
    state: CellState
    key: str | None
    # This is the source's digest. An entry from a download or from a rebuilt index has none.
    source: str | None
    # This is None if the shard was not built, or its entry has left the cache.
    entry: EntryDetails | None
    failure: Failure | None = None
    job: str | None = None
    position: int | None = None

    @property
    def language(self) -> Language | None:
        """This is None for MLIR, and for a link."""
        return self.options.language if isinstance(self.options, Options) else None

    @property
    def functions(self) -> list[dict[str, Any]]:
        """The metadata of each device function, such as its registers."""
        return list(self.entry.metadata.get("device_functions", ())) if self.entry else []


@dataclass(frozen=True)
class Miss:
    causes: list[Cause]
    last_built_at: datetime | None = None


def entry_row(cache: Cache, key: str) -> EntryDetails | None:
    """Return an entry of any namespace, without marking it as used."""
    with cache.database.reading() as connection:
        return _entry(connection, key)


def builds_in_job(cache: Cache, job: str, position: int) -> list[Build]:
    """Return the shard at this position together with its kernel's other targets, or nothing if it is absent."""
    of_job = select(shards).where(shards.c.job == job)
    with cache.database.reading() as connection:
        if not (asked := connection.execute(of_job.where(shards.c.position == position)).first()):
            return []
        # A kernel's shards are taken to be adjacent, so a short range of positions saves reading the whole job.
        is_near = shards.c.position.between(position - len(TARGETS), position + len(TARGETS))
        of_kernel = of_job.where(is_near, shards.c.kernel == asked.kernel)
        rows = connection.execute(of_kernel.order_by(shards.c.position)).all()
        running = running_positions(connection, job, cache.clock())
        return [
            Build(
                row.kernel,
                row.target,
                parse_shard_options(row.target, row.options),
                cell_state(row.state, row.position in running),
                row.key,
                row.source,
                _entry(connection, row.key) if row.state in ("hit", "compiled") else None,
                Failure(**row.failure) if row.failure else None,
                job,
                row.position,
            )
            for row in rows
        ]


def builds_in_cache(cache: Cache, key: str, name: str) -> list[Build]:
    """Return the compile result with this key together with its program's other targets, or nothing.

    The others are those that were built under one of its kernel names: `name`, if it has that one.
    """
    with cache.database.reading() as connection:
        if not (asked := _entry(connection, key)) or asked.namespace != FARM:
            return []
        names = union(*(select(each.c.kernel).where(each.c.key == key) for each in NAME_TABLES)).subquery().c
        # False sorts first, so `name` wins if the entry has it, and otherwise the first name in order.
        kernel = connection.scalar(select(names.kernel).order_by(names.kernel != name, names.kernel).limit(1))
        shown = _siblings(connection, asked, kernel) if kernel and asked.parts["target"] != LINK else [asked]
    return [
        Build(
            kernel or asked.metadata.get("symbol") or key[:12],
            each.parts["target"],
            parse_shard_options(each.parts["target"], canonical_json(each.metadata["options"])),
            "hit",
            each.key,
            each.source,
            each,
        )
        for each in shown
    ]


def source_of(cache: Cache, build: Build) -> tuple[str, bytes] | None:
    """Return the digest and the bytes of a build's source, if it is still in the cache.

    If the shard's own source has gone, the entry's serves. It is the same program, perhaps spelled differently.
    """
    for digest in filter(None, (build.source, build.entry.source if build.entry else None)):
        with contextlib.suppress(MissingBlob):
            return digest, cache.read(digest)
    return None


def why_it_missed(cache: Cache, forms: CanonicalForms, build: Build) -> Miss | None:
    """Compare a shard with its kernel's last build before this job. Return None if that was not recorded."""
    assert build.source
    noted = (
        select(misses, entry_details.c.source.label("entry_source"))
        .outerjoin(entry_details, entry_details.c.key == misses.c.key)
        .where(misses.c.job == build.job, misses.c.position == build.position)
    )
    with cache.database.reading() as connection:
        last, toolchains = connection.execute(noted).first(), known_toolchains(connection)
        job = connection.execute(select(jobs.c.has_history, jobs.c.project).where(jobs.c.id == build.job)).first()
    if last:
        spec = ShardSpec(build.kernel, build.target, build.source, build.options)
        causes = BuildComparer(cache, forms, {}, toolchains).causes(cast(LastBuild, last), spec, last.new_parts)
        return Miss(causes, datetime.fromtimestamp(last.built_at, UTC))
    # No row means a first build, but only if misses were recorded for this job and the shard really was compiled.
    if not job or not job.has_history or build.state != "compiled":
        return None
    message = f"no kernel of this name had been built for {build.target} {in_project(job.project)}"
    return Miss([Cause(kind="new", message=message)])


def _siblings(connection: Connection, asked: EntryDetails, kernel: str) -> list[EntryDetails]:
    """Return one entry of the same program for each target: the one that was cached nearest in time to `asked`."""
    named = union(*(select(each.c.key).where(each.c.kernel == kernel) for each in NAME_TABLES))
    # `parts` is JSON text, in which the digest of the IR can be found as a substring.
    is_alike = type_coerce(entry_details.c.parts, Text).contains(asked.parts["ir"])
    rows = cast(list[EntryDetails], connection.execute(_ENTRY.where(entries.c.key.in_(named), is_alike)).all())
    # The program's entries with other weights, or with none, are other builds.
    rows = [row for row in rows if row.parts.get("weights") == asked.parts.get("weights")]
    farthest_first = sorted(rows, key=lambda row: -abs(row.created_at - asked.created_at))
    # A later row replaces an earlier one, so the nearest wins, and `asked` wins its own target.
    by_target = {row.parts["target"]: row for row in (*farthest_first, asked)}
    return [by_target[target] for target in sorted(by_target) if target != LINK]


def _entry(connection: Connection, key: str) -> EntryDetails | None:
    return cast(EntryDetails | None, connection.execute(_ENTRY.where(entries.c.key == key)).first())
