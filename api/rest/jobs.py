"""The job routes."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Response
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from api.rest.access import Asking
from api.rest.bodies import KernelsBody, LinksBody, Project
from cache.errors import CacheError
from farm.coordination.history import list_jobs
from farm.coordination.jobs import Submission
from farm.kernels import MAX_SHARDS
from farm.projects import NO_PROJECT
from farm.serving.service import Service
from farm.serving.tokens import NAME_PATTERN
from farm.status import JOB_ID_PATTERN, PAGE_SIZE, JobList, JobState, JobStatus, JobSummary

_EVENT_SECONDS = 0.25
_Key = Annotated[str | None, Header(pattern=r"^[ -~]{1,255}$")]


class Accepted(BaseModel):
    id: str


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    def find(id: str, offset: int = 0, limit: int = 0) -> JobStatus:
        if not re.fullmatch(JOB_ID_PATTERN, id) or (found := service.status(id, offset, limit)) is None:
            raise HTTPException(404, f"there is no job {id[:80]!a}")
        return found

    def summarize(id: str) -> JobSummary:
        return JobSummary.model_validate(find(id).model_dump())

    def start(
        body: KernelsBody, response: Response, submitter: str, idempotency_key: str | None, project: str = NO_PROJECT
    ) -> Accepted:
        specs, sources = body.shards(service.cache)
        job = service.submit(Submission(specs, submitter, body.priority, idempotency_key, project), sources)
        response.headers["Location"] = f"/v1/jobs/{job}"
        return Accepted(id=job)

    @routes.post("/jobs", status_code=202)
    def submit(
        body: KernelsBody,
        response: Response,
        caller: Asking,
        idempotency_key: _Key = None,
        project: Project = NO_PROJECT,
    ) -> Accepted:
        """Start a job: a shard for each kernel and target. A repeat with the same key gives the same job."""
        return start(body, response, caller.name, idempotency_key, project)

    @routes.post("/links", status_code=202)
    def link(body: LinksBody, response: Response, caller: Asking, idempotency_key: _Key = None) -> Accepted:
        """Start a job that links each kernel's targets into one object. Its results have the target `link`."""
        return start(body, response, caller.name, idempotency_key)

    @routes.get("/jobs")
    def jobs(
        state: JobState | None = None,
        submitter: Annotated[str | None, Query(pattern=NAME_PATTERN)] = None,
        before: Annotated[str | None, Query(pattern=JOB_ID_PATTERN)] = None,
        limit: Annotated[int, Query(ge=1, le=PAGE_SIZE)] = 100,
    ) -> JobList:
        """Newest first."""
        return list_jobs(service.cache.database, limit, state, submitter, before)

    @routes.get("/jobs/{id}")
    def status(
        id: str,
        offset: Annotated[int, Query(ge=0, le=MAX_SHARDS)] = 0,
        limit: Annotated[int, Query(ge=0, le=PAGE_SIZE)] = PAGE_SIZE,
    ) -> JobStatus:
        """A job's state and counts, and a page of its results."""
        return find(id, offset, limit)

    @routes.get("/jobs/{id}/events", response_class=EventSourceResponse)
    async def events(job: Annotated[JobSummary, Depends(summarize)]) -> AsyncIterator[JobSummary]:
        """The job's state and counts: now, and each time that they change, until it has finished."""
        yield job
        while not job.is_finished and not service.stopping.is_set():
            await asyncio.sleep(_EVENT_SECONDS)
            with contextlib.suppress(CacheError):
                if (latest := await run_in_threadpool(summarize, job.id)) != job:
                    yield (job := latest)

    @routes.delete("/jobs/{id}")
    def cancel(job: Annotated[JobSummary, Depends(summarize)], caller: Asking) -> JobSummary:
        """Cancel the shards that have not finished. A job that has finished is left as it is."""
        if not caller.may_cancel(job.submitter):
            raise HTTPException(403, f"the job is {job.submitter}'s: cancelling it takes the scope 'admin'")
        service.jobs.cancel(job.id)
        return summarize(job.id)

    return routes
