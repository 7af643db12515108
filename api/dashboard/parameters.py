"""The types of the path and query parameters that several pages take."""

from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request
from pydantic import AfterValidator

from api.dashboard.visitors import CurrentVisitor
from farm.coordination.job_status import whole_job_id
from farm.spec.kernels import MAX_SHARDS
from farm.spec.reports import printable

NO_JOB = "there is no such job. It may have been pruned for its age"


def _whole_id(request: Request, _: CurrentVisitor, id: str) -> str:
    if not (whole := whole_job_id(request.app.state.database, id)):
        raise HTTPException(404, NO_JOB)
    return whole


# A URL may have only the start of a job's id. This resolves it to the whole id.
JobId = Annotated[str, Depends(_whole_id)]
Position = Annotated[int, Path(ge=0, le=MAX_SHARDS)]
# This is text that somebody typed or pasted into a search box.
SearchText = Annotated[str, Query(max_length=1024), AfterValidator(lambda text: printable(text.strip()))]
