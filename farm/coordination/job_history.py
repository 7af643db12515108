"""Records for the dashboard what cannot be worked out after a job: its runs, its misses and the time it saved."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select, text

from cache.index.bulk import among, insert_rows
from cache.index.schema import entry_details, runs, shards, task_needs
from cache.stores.packs import Places
from farm.coordination.observer import Observer
from farm.coordination.queueing.tasks import PIECE_KINDS, Task
from workers.spec.messages import Report, Result

# This copies each missed shard's last build now, because the job's own builds will replace it. As in `last_builds_of`,
# the project's own build outranks one that named no project, whose empty name sorts first.
_NOTE_MISSES = text("""
    INSERT INTO misses (job, position, new_parts, "key", parts, source, options, built_at)
    SELECT shards.job, shards.position, tasks.parts, last."key", last.parts, last.source, last.options, last.built_at
    FROM shards
    JOIN last_builds AS last ON last.kernel = shards.kernel AND last.target = shards.target AND last.project = (
        SELECT max(own.project) FROM last_builds AS own
        WHERE own.kernel = shards.kernel AND own.target = shards.target
            AND own.project IN ('', (SELECT project FROM jobs WHERE id = :job))
    )
    JOIN tasks ON tasks."key" = shards."key"
    WHERE shards.job = :job AND shards.turn BETWEEN :first AND :last
    ON CONFLICT DO NOTHING
""")


@dataclass(frozen=True)
class FinishedAssignment:
    """A worker's report, with the tasks that it answers, in the order of its results."""

    tasks: Sequence[Task]
    # Both times are by the index's clock, since a worker's own may be anything.
    claimed_at: float
    reported_at: float
    report: Report
    # This is where the worker was told to find its packed inputs.
    places: Places


class JobHistory:
    """Only a server has one. Each method runs in a transaction that the coordinator makes anyway."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def note_misses(self, connection: Connection, job: str, first: int, last: int) -> None:
        """Record the misses of the shards from position `first` to `last`, which have just been queued.

        A kernel's first build for a target has no last build to compare with, and gets no row.
        """
        connection.execute(_NOTE_MISSES, {"job": job, "first": first, "last": last})

    def note_hits(self, connection: Connection, keys: Sequence[str]) -> None:
        """Tell the observer how much compile time these hits saved. `keys` has one item for each shard."""
        if keys:
            query = select(entry_details.c.key, entry_details.c.seconds).where(among(entry_details.c.key, keys))
            costs = dict(connection.execute(query).all())
            self._observer.time_saved(sum(costs.get(key) or 0 for key in keys))

    def note_runs(self, connection: Connection, finished: Sequence[FinishedAssignment]) -> None:
        """Record a run for each source of each assignment, under the first shard that waits on it.

        A piece of a model is filed under a shard that needs it. So this must be called before any task is ended.
        """
        # A run is keyed by the job that it was leased for, and the key of its first task.
        unfiled = {}
        for assignment in finished:
            report = assignment.report
            # A report gives only durations, so its runs are laid end to end from when the worker must have begun.
            started_at = assignment.reported_at - report.seconds
            # A report of a setback has no results, and so no runs.
            pairs = zip(assignment.tasks, report.results, strict=False)
            for (job, _), group in itertools.groupby(pairs, lambda pair: (pair[0].leased_for, pair[0].source)):
                tasks, results = zip(*group, strict=True)
                seconds = sum(result.seconds for result in results)
                ended = sum(map(_ends_shard, tasks, results))
                outcome = {"shards": ended, "has_failed": any(result.failure for result in results)}
                timing = {"started_at": started_at, "seconds": seconds}
                unfiled[job, tasks[0].key] = {**timing, "worker": report.worker, **outcome}
                started_at += seconds
        keys, is_queued = [key for _, key in unfiled], shards.c.state == "queued"
        directly = select(shards.c.job, shards.c.key, shards.c.position).where(among(shards.c.key, keys), is_queued)
        as_pieces = select(shards.c.job, task_needs.c.needed, shards.c.position).where(
            among(task_needs.c.needed, keys), shards.c.key == task_needs.c.key, is_queued
        )
        has_pieces = any(task.kind in PIECE_KINDS for assignment in finished for task in assignment.tasks)
        rows = [
            {"job": job, "position": position, **unfiled.pop((job, key))}
            for waiting in ([directly, as_pieces] if has_pieces else [directly])
            for job, key, position in connection.execute(waiting)
            if (job, key) in unfiled
        ]
        insert_rows(connection, runs, rows, present="keep")


def _ends_shard(task: Task, result: Result) -> bool:
    """Whether the result is a shard's own. A model's plan and its pieces take time, but only its assembly counts."""
    return task.kind not in PIECE_KINDS and (not result.entries or result.entries[0].key == task.key)
