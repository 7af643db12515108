"""What each project's kernels were last built from."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import Connection, bindparam, select, text

from cache.index.bulk import among, batches, insert_rows
from cache.index.schema import entry_details, last_builds, shards, toolchains
from farm.spec.projects import NO_PROJECT
from workers.spec.targets import TARGETS
from workers.spec.toolchain import installed_toolchains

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


def record_last_builds(connection: Connection, built: Iterable[tuple[str, int]], now: float) -> None:
    """Note shards, each by its job and position, that have just hit or compiled.

    This does not wait for their jobs to end, since another job may miss on the same kernel meanwhile. A shard that
    failed leaves the last good build as it is: that is the one to compare with.
    """
    by_job = defaultdict(list)
    for job, position in built:
        by_job[job].append(position)
    for job, positions in by_job.items():
        for some, statement in itertools.product(batches(positions, _POSITIONS_AT_ONCE), _STATEMENTS):
            connection.execute(statement, {"job": job, "positions": some, "now": now})


def record_toolchains(connection: Connection, job: str) -> None:
    """Note the tools behind the toolchain digests of a job's targets, so that a later miss can name what changed."""
    targets = connection.scalars(select(shards.c.target).where(shards.c.job == job).distinct())
    known = installed_toolchains(name for name in targets if name in TARGETS)
    tools = [{"digest": digest, "tools": tools} for digest, tools in known.items()]
    insert_rows(connection, toolchains, tools, present="keep")


def last_builds_of(connection: Connection, kernels: Collection[str], project: str) -> dict[str, dict[str, Any]]:
    """Gives rows by kernel and target: the project's own, or failing that, one that named no project.

    An `entry_source` has the same canonical IR as `source`, and is kept with the entry.
    """
    query = (
        select(last_builds, entry_details.c.source.label("entry_source"))
        .outerjoin(entry_details, entry_details.c.key == last_builds.c.key)
        .where(among(last_builds.c.kernel, kernels), last_builds.c.project.in_([project, NO_PROJECT]))
        .order_by(last_builds.c.project == project)
    )
    found: dict[str, dict[str, Any]] = {}
    for row in connection.execute(query):
        found.setdefault(row.kernel, {})[row.target] = row
    return found


def known_toolchains(connection: Connection) -> dict[str, dict[str, str]]:
    return dict(connection.execute(select(toolchains)).all()) | installed_toolchains()
