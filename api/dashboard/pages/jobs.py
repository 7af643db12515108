"""/jobs: the list of jobs, newest first, with filters by state and submitter."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response

from api.dashboard import shell_commands
from api.dashboard.parameters import SearchText
from api.dashboard.rendering import render
from api.dashboard.visitors import CurrentVisitor, own_url
from farm.coordination.job_status import list_jobs
from farm.inspection.jobs import job_titles
from farm.serving.service import Service
from farm.spec.status import JOB_ID_PATTERN, JobState

_PAGE_JOBS = 50


def router(service: Service) -> APIRouter:
    routes, database = APIRouter(), service.cache.database

    @routes.get("/jobs")
    def jobs(
        request: Request,
        _: CurrentVisitor,
        state: JobState | Literal[""] = "",
        submitter: SearchText = "",
        before: Annotated[str | None, Query(pattern=JOB_ID_PATTERN)] = None,
    ) -> Response:
        found = list_jobs(database, _PAGE_JOBS, state or None, submitter, before)
        is_empty = not (found.jobs or state or submitter or before)
        return render(
            request,
            "jobs.html",
            is_live=True,
            first_job=shell_commands.first_job(own_url(request)) if is_empty else None,
            found=found,
            titles=job_titles(database, [job.id for job in found.jobs]),
            states=get_args(JobState),
            state=state,
            submitter=submitter,
            before=before,
            now=database.clock(),
        )

    return routes
