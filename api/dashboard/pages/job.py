"""/jobs/ID: a job's progress, failures, timeline and grid of shards, and the forms that cancel and retry it."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from api.dashboard.grid_markup import block_markup
from api.dashboard.parameters import NO_JOB, JobId, SearchText
from api.dashboard.rendering import render
from api.dashboard.visitors import CurrentVisitor, read_form
from farm.coordination.job_status import retries_of
from farm.coordination.jobs import Submission
from farm.inspection.failures import failures_of
from farm.inspection.grid import StateFilter, read_grid
from farm.inspection.jobs import Unbuilt, job_titles, project_of, retried_job, unbuilt_shards
from farm.inspection.timeline import read_timeline
from farm.serving.service import Service
from farm.spec.status import JobStatus

_LISTED_FAILURES, _LISTED_RETRIES = 5, 10


def router(service: Service) -> APIRouter:
    routes, database = APIRouter(prefix="/jobs/{id}"), service.cache.database

    def find(id: str) -> JobStatus:
        if not (job := service.status(id)):
            raise HTTPException(404, NO_JOB)
        return job

    @routes.get("")
    def show(
        request: Request,
        _: CurrentVisitor,
        job_id: JobId,
        page: Annotated[int, Query(ge=1)] = 1,
        state: StateFilter | Literal[""] = "",
        kernel: SearchText = "",
    ) -> Response:
        job = find(job_id)
        grid = read_grid(database, job, page, state or None, kernel)
        retried, retries = retried_job(database, job_id), retries_of(database, job_id, _LISTED_RETRIES)
        return render(
            request,
            "job.html",
            is_live=not all(each.is_finished for each in (job, retried, *retries) if each),
            retried=retried,
            retries=retries,
            job=job,
            title=job_titles(database, [job_id]).get(job_id),
            grid=grid,
            blocks=[block_markup(job_id, block) for block in grid.blocks],
            state=state,
            kernel=kernel,
            failures=failures_of(database, job_id, _LISTED_FAILURES) if job.failed else [],
            timeline=read_timeline(database, job),
            now=database.clock(),
        )

    @routes.post("/cancel")
    async def cancel(request: Request, visitor: CurrentVisitor, job_id: JobId) -> Response:
        visitor.require("submit")
        await read_form(request, visitor)
        job = await run_in_threadpool(find, job_id)
        if not visitor.caller.may_cancel(job.submitter):
            raise HTTPException(403, f"the job is {job.submitter}'s: cancelling it takes the scope 'admin'")
        await run_in_threadpool(service.jobs.cancel, job_id)
        return RedirectResponse(f"/jobs/{job_id}", 303)

    @routes.post("/retry/{state}")
    async def retry(request: Request, visitor: CurrentVisitor, job_id: JobId, state: Unbuilt) -> Response:
        def submit() -> str:
            priority, project = visitor.caller.granted_priority(find(job_id).priority), project_of(database, job_id)
            specs = unbuilt_shards(service.cache, job_id, state)
            return service.submit(
                Submission(specs, visitor.caller.name, priority, project=project, retry_of=job_id), {}
            )

        visitor.require("submit")
        await read_form(request, visitor)
        return RedirectResponse(f"/jobs/{await run_in_threadpool(submit)}", 303)

    return routes
