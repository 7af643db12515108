"""One kernel for one target, reached through a job or through its key."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Text, select, type_coerce, union

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.index.schema import entries, entry_details, entry_names, jobs, last_builds, misses, shards
from cache.keys import canonical_json
from cache.records import FARM
from farm.coordination.keying.canonical_forms import CanonicalForms
from farm.coordination.last_builds import known_toolchains
from farm.inspection.grid import CellState, cell_state, running_positions
from farm.inspection.miss_causes import BuildComparer, in_project
from farm.spec.shards import ShardSpec
from farm.spec.status import Cause
from workers.spec.links import LINK, Link, read_settings
from workers.spec.messages import Failure
from workers.spec.options import Options
from workers.spec.targets import TARGETS

# An entry that came from an archive has a last build and no other record of its name.
NAME_TABLES = (entry_names, last_builds)
_ENTRY = select(entry_details, entries.c.namespace, entries.c.artifacts, entries.c.sizes, entries.c.last_used_at).join(
    entries
)


@dataclass(frozen=True)
class Build:
    kernel: str
    target: str
    options: Options | Link
    state: CellState
    key: str | None
    # A digest. An entry from a download or from a rebuilt index has none.
    source: str | None
    # Its row of `entries` and `entry_details`, for as long as it is in the cache.
    entry: Any
    failure: Failure | None = None
    job: str | None = None
    position: int | None = None

    @property
    def functions(self) -> list[dict[str, Any]]:
        return list(self.entry.metadata.get("device_functions", ())) if self.entry else []


@dataclass(frozen=True)
class Miss:
    causes: list[Cause]
    last_built_at: datetime | None = None


def entry_row(cache: Cache, key: str) -> Any:
    """Looking does not count as a use."""
    with cache.database.reading() as connection:
        return _entry(connection, key)


def builds_in_job(cache: Cache, job: str, position: int) -> list[Build]:
    """The shard at this position, if there is one, among the other targets of its kernel."""
    own = select(shards).where(shards.c.job == job)
    with cache.database.reading() as connection:
        if not (asked := connection.execute(own.where(shards.c.position == position)).first()):
            return []
        is_near = shards.c.position.between(position - len(TARGETS), position + len(TARGETS))
        rows = connection.execute(own.where(is_near, shards.c.kernel == asked.kernel).order_by(shards.c.position)).all()
        running = running_positions(connection, job, cache.clock())
        return [
            Build(
                row.kernel,
                row.target,
                read_settings(row.target, row.options),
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
    """The compile result with this key, if there is one, among the other targets of its program.

    Those are the ones that were built under one of its names: `name`, if it has that one.
    """
    with cache.database.reading() as connection:
        if not (asked := _entry(connection, key)) or asked.namespace != FARM:
            return []
        names = union(*(select(each.c.kernel).where(each.c.key == key) for each in NAME_TABLES)).subquery().c
        kernel = connection.scalar(select(names.kernel).order_by(names.kernel != name, names.kernel).limit(1))
        found = _siblings(connection, asked, kernel) if kernel and asked.parts["target"] != LINK else [asked]
    return [
        Build(
            kernel or asked.metadata.get("symbol") or key[:12],
            each.parts["target"],
            read_settings(each.parts["target"], canonical_json(each.metadata["options"])),
            "hit",
            each.key,
            each.source,
            each,
        )
        for each in found
    ]


def source_of(cache: Cache, build: Build) -> tuple[str, bytes] | None:
    """With its digest. If the shard's own has gone, the entry's is the same program, perhaps spelled otherwise."""
    for digest in filter(None, (build.source, build.entry and build.entry.source)):
        with contextlib.suppress(MissingBlob):
            return digest, cache.read(digest)
    return None


def why_it_missed(cache: Cache, forms: CanonicalForms, build: Build) -> Miss | None:
    """Against the kernel's last build before this job. None if that was not noted."""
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
        causes = BuildComparer(cache, forms, {}, toolchains).causes(last, spec, last.new_parts)
        return Miss(causes, datetime.fromtimestamp(last.built_at, UTC))
    if not job or not job.has_history or build.state != "compiled":
        return None
    message = f"no kernel of this name had been built for {build.target} {in_project(job.project)}"
    return Miss([Cause(kind="new", message=message)])


def _siblings(connection: Connection, asked: Any, kernel: str) -> list[Any]:
    """Where a target has several builds of the program, give the one that was cached nearest in time to `asked`."""
    named = union(*(select(each.c.key).where(each.c.kernel == kernel) for each in NAME_TABLES))
    is_alike = type_coerce(entry_details.c.parts, Text).contains(asked.parts["ir"])
    rows = connection.execute(_ENTRY.where(entries.c.key.in_(named), is_alike)).all()
    farthest_first = sorted(rows, key=lambda row: -abs(row.created_at - asked.created_at))
    by_target = {row.parts["target"]: row for row in (*farthest_first, asked)}
    return [by_target[target] for target in sorted(by_target) if target != LINK]


def _entry(connection: Connection, key: str) -> Any:
    return connection.execute(_ENTRY.where(entries.c.key == key)).first()
