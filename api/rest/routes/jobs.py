"""/v1/jobs and /v1/links: submits, lists, follows and cancels jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Response
from pydantic import BaseModel, Field

from api.rest.access import CurrentCaller
from api.rest.json_bodies import BoundedRoute
from api.rest.request_models import KernelsBody, LinksBody, Project
from api.rest.routes.events import EventStreams
from farm.coordination.job_status import list_jobs
from farm.coordination.jobs import Submission
from farm.serving.service import Service
from farm.serving.tokens import NAME_PATTERN, Caller
from farm.spec.kernels import MAX_SHARDS
from farm.spec.projects import NO_PROJECT
from farm.spec.status import JOB_ID_PATTERN, PAGE_SIZE, JobList, JobState, JobStatus, JobSummary

_EVENT = {"type": "object", "properties": {"data": {"contentSchema": {"$ref": "#/components/schemas/JobSummary"}}}}
_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"itemSchema": _EVENT}}}}
_IdempotencyKey = Annotated[str | None, Header(pattern=r"^[ -~]{1,255}$")]


class Accepted(BaseModel):
    id: str
    priority: int = Field(description="What the job was given: at most 0 without the scope `priority`.")


def router(service: Service, streams: EventStreams) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=BoundedRoute)

    def find(id: str, offset: int = 0, limit: int = 0) -> JobStatus:
        if (found := service.status(id, offset, limit)) is None:
            raise HTTPException(404, f"there is no job {id[:80]!a}")
        return found

    def summarize(id: str) -> JobSummary:
        return JobSummary.model_validate(find(id).model_dump())

    def start(
        body: KernelsBody, response: Response, caller: Caller, idempotency_key: str | None, project: str = NO_PROJECT
    ) -> Accepted:
        specs, sources = body.shards(service.cache)
        body.check_blobs_are_stored(service.cache)
        priority = caller.granted_priority(body.priority)
        job = service.submit(Submission(specs, caller.name, priority, idempotency_key, project), sources)
        response.headers["Location"] = f"/v1/jobs/{job}"
        return Accepted(id=job, priority=priority)

    @routes.post("/jobs", status_code=202)
    def submit(
        body: KernelsBody,
        response: Response,
        caller: CurrentCaller,
        idempotency_key: _IdempotencyKey = None,
        project: Project = NO_PROJECT,
    ) -> Accepted:
        """Start a job: a shard for each kernel and target.

        An identical request with the same submitter and `Idempotency-Key` gives the same job. A different request
        with that submitter and key is refused.
        """
        return start(body, response, caller, idempotency_key, project)

    @routes.post("/links", status_code=202)
    def link(
        body: LinksBody, response: Response, caller: CurrentCaller, idempotency_key: _IdempotencyKey = None
    ) -> Accepted:
        """Start a job that links each kernel's targets into one object. Its results have the target `link`."""
        return start(body, response, caller, idempotency_key)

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
        # A request for the first page may be a mere poll, but a client that reads on is collecting the results.
        # That lengthens the periodic eviction's grace period for the whole cache, and not just for this job.
        if offset:
            service.deliveries.extend_eviction_grace()
        return find(id, offset, limit)

    @routes.get("/jobs/{id}/events", response_class=Response, responses=_EVENTS)
    async def events(job: Annotated[JobSummary, Depends(summarize)]) -> Response:
        """The job's state and counts: now, and each time that they change, until it has finished."""
        return streams.stream(job)

    @routes.delete("/jobs/{id}")
    def cancel(job: Annotated[JobSummary, Depends(summarize)], caller: CurrentCaller) -> JobSummary:
        """Cancel the shards that have not finished. A job that has finished is left as it is."""
        if not caller.may_cancel(job.submitter):
            raise HTTPException(403, f"the job is {job.submitter}'s: cancelling it takes the scope 'admin'")
        service.jobs.cancel(job.id)
        return summarize(job.id)

    return routes
