"""Queries about whole jobs for the dashboard: their titles, their projects, and the shards that a retry would build."""

import functools
from collections.abc import Collection
from typing import Literal

from sqlalchemy import select

from cache.entries import Cache
from cache.index.bulk import among
from cache.index.database import Database
from cache.index.schema import jobs, shards
from farm.coordination.job_status import job_status, last_finished_jobs, unfinished_jobs
from farm.errors import UsageError
from farm.spec.projects import NO_PROJECT
from farm.spec.shards import ShardSpec
from farm.spec.status import JobSummary
from workers.spec.links import parse_shard_options

Unbuilt = Literal["failed", "cancelled"]


def job_titles(database: Database, ids: Collection[str]) -> dict[str, str]:
    """Return a title for each job. A job has no name, so it goes by its first kernel."""
    first = select(shards.c.kernel).where(shards.c.job == jobs.c.id, shards.c.position == 0).scalar_subquery()
    with database.reading() as connection:
        rows = connection.execute(select(jobs.c.id, first, jobs.c.kernels - 1).where(among(jobs.c.id, ids)))
        return {job: f"{kernel} and {others:,} more" if others else kernel for job, kernel, others in rows}


def project_of(database: Database, job: str) -> str:
    with database.reading() as connection:
        return connection.scalar(select(jobs.c.project).where(jobs.c.id == job)) or NO_PROJECT


def retried_job(database: Database, job: str) -> JobSummary | None:
    """Return the job that this one is a retry of, if that is still kept."""
    with database.reading() as connection:
        earlier = connection.scalar(select(jobs.c.retry_of).where(jobs.c.id == job))
    return job_status(database, earlier) if earlier else None


def unbuilt_shards(cache: Cache, job: str, state: Unbuilt) -> list[ShardSpec]:
    """Return a job's failed or cancelled shards, to be submitted again.

    A retry is a new job, since the clients of a finished one have already acted on its outcome.
    """
    query = select(shards.c.kernel, shards.c.target, shards.c.source, shards.c.options)
    parse = functools.cache(parse_shard_options)
    with cache.database.reading() as connection:
        rows = connection.execute(query.where(shards.c.job == job, shards.c.state == state).order_by(shards.c.position))
        specs = [ShardSpec(kernel, target, source, parse(target, options)) for kernel, target, source, options in rows]
    if not specs:
        raise UsageError(f"the job has no {state} shards")
    kept = cache.blob_sizes({spec.source for spec in specs})
    if lost := next((spec.kernel for spec in specs if spec.source not in kept), None):
        raise UsageError(f"the source of '{lost}' is no longer in the cache: submit it again")
    return specs


def running_and_finished(database: Database, limit: int) -> tuple[list[JobSummary], list[JobSummary]]:
    """Return the unfinished jobs and the last finished ones. One that ends meanwhile is only in the second."""
    running, finished = unfinished_jobs(database), last_finished_jobs(database, limit)
    ended = {job.id for job in finished}
    return [job for job in running if job.id not in ended], finished
