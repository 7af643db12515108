"""Records what each project's kernels were last built from, and with which tools, so that a miss can be explained."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Protocol, cast

from sqlalchemy import Connection, bindparam, select, text

from cache.index.bulk import among, batches, insert_rows
from cache.index.schema import entry_details, last_builds, toolchains
from farm.spec.projects import NO_PROJECT
from workers.spec.targets import TARGETS
from workers.spec.toolchain import installed_toolchains

# `_RECORD` replaces the shards' last builds, and `_NAME` adds their kernels' names to their entries. Both join the
# entry, so a shard whose entry has already been evicted records nothing.
_BUILT = """
    FROM shards JOIN jobs ON jobs.id = shards.job JOIN entry_details ON entry_details."key" = shards."key"
    WHERE shards.job = :job AND shards.position IN :positions
"""
_RECORD = f"""
    INSERT INTO last_builds (kernel, target, project, "key", parts, source, options, built_at)
    SELECT shards.kernel, shards.target, jobs.project, shards."key", entry_details.parts, shards.source,
        shards.options, :now
    {_BUILT} AND shards.target <> 'link'
    ON CONFLICT (kernel, target, project) DO UPDATE SET "key" = excluded."key", parts = excluded.parts,
        source = excluded.source, options = excluded.options, built_at = excluded.built_at
"""
_NAME = (
    f"""INSERT INTO entry_names ("key", kernel) SELECT shards."key", shards.kernel {_BUILT} ON CONFLICT DO NOTHING"""
)
_STATEMENTS = [text(each).bindparams(bindparam("positions", expanding=True)) for each in (_RECORD, _NAME)]
_POSITIONS_AT_ONCE = 1024


class LastBuild(Protocol):
    """A row of `last_builds`, or the copy of one in `misses`."""

    parts: dict[str, str]
    options: str
    built_at: float
    source: str | None
    # The entry's own source has the same canonical IR as `source`, and is kept for as long as the entry.
    entry_source: str | None


def record_last_builds(connection: Connection, built: Iterable[tuple[str, int]], now: float) -> None:
    """Record shards that have just hit or compiled, each given by its job and position, and name their entries.

    This does not wait for their jobs to end, since another job may miss on the same kernel meanwhile. A shard that
    failed leaves the last good build as it is, since that is the one to compare with.
    """
    by_job = defaultdict(list)
    for job, position in built:
        by_job[job].append(position)
    for job, positions in by_job.items():
        for some, statement in itertools.product(batches(positions, _POSITIONS_AT_ONCE), _STATEMENTS):
            connection.execute(statement, {"job": job, "positions": some, "now": now})


def record_toolchains(connection: Connection, targets: Iterable[str]) -> None:
    """Record this installation's tools, so that after an upgrade `explain` can say which of them changed."""
    known = installed_toolchains(name for name in targets if name in TARGETS)
    tools = [{"digest": digest, "tools": tools} for digest, tools in known.items()]
    insert_rows(connection, toolchains, tools, present="keep")


def last_builds_of(connection: Connection, kernels: Collection[str], project: str) -> dict[str, dict[str, LastBuild]]:
    """Return last builds by kernel and target: the project's own, or failing that, one that named no project."""
    query = (
        select(last_builds, entry_details.c.source.label("entry_source"))
        .outerjoin(entry_details, entry_details.c.key == last_builds.c.key)
        .where(among(last_builds.c.kernel, kernels), last_builds.c.project.in_([project, NO_PROJECT]))
        # The project's own rows sort last, so below they overwrite those of no project.
        .order_by(last_builds.c.project == project)
    )
    by_kernel: dict[str, dict[str, LastBuild]] = {}
    for row in connection.execute(query):
        by_kernel.setdefault(row.kernel, {})[row.target] = cast(LastBuild, row)
    return by_kernel


def known_toolchains(connection: Connection) -> dict[str, dict[str, str]]:
    """Return the tools and their versions for each toolchain digest that is recorded or installed."""
    return dict(connection.execute(select(toolchains)).all()) | installed_toolchains()
