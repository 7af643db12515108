"""Turns exceptions into error responses, in the JSON form of RFC 9457 (problem details)."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from cache.errors import CacheError, DiskFull
from cache.keys import DIGEST_PATTERN
from farm.coordination.jobs import QueueFull
from farm.errors import UsageError
from farm.spec.kernels import describe_option_error
from workers.spec.faults import PoolFault

MEDIA_TYPE = "application/problem+json"
# These tag the two forms of a lookup's body. pydantic puts them in an error's path, from which they are removed.
UNION_TAGS = BY_KEYS, BY_KERNELS = "by keys", "by kernels"
NOT_A_DIGEST = "a digest is 64 lower-case hexadecimal digits"
RETRY_AFTER = {"Retry-After": "2"}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": "A problem", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status in ("4XX", "5XX")
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any) -> JSONResponse:
    """Make an error response. Any `members` are added to its JSON."""
    printable = detail[:2000].encode(errors="replace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=printable)
    return JSONResponse(body.model_dump() | members, status, headers, MEDIA_TYPE)


def problem_of(fault: Exception) -> JSONResponse:
    """Make the response for a fault of the farm: 507 for a full disk, and otherwise 503."""
    return problem(507, str(fault)) if isinstance(fault, DiskFull) else problem(503, str(fault), RETRY_AFTER)


def busy(reason: str) -> JSONResponse:
    return problem(503, f"{reason}: try again", RETRY_AFTER)


def install(app: FastAPI) -> None:
    """Register the handlers that turn each kind of exception into a problem."""

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(UsageError)
    def misused(_: Request, error: UsageError) -> JSONResponse:
        return problem(422, str(error))

    @app.exception_handler(QueueFull)
    def full(_: Request, error: QueueFull) -> JSONResponse:
        return problem(429, str(error), RETRY_AFTER)

    @app.exception_handler(CacheError)
    @app.exception_handler(PoolFault)
    def unavailable(_: Request, error: Exception) -> JSONResponse:
        return problem_of(error)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        # A location starts with where the value came from, such as `body` or `query`, which is left out.
        path = [str(part)[:100] for part in first["loc"][1:] if part not in UNION_TAGS] or ["the body"]
        if "options" in path[:-1]:
            options_at = path.index("options")
            described = describe_option_error(tuple(path[options_at + 1 :]), first["type"], first["msg"])
            return problem(422, f"{'.'.join(path[:options_at])}: {described}")
        is_digest = first.get("ctx", {}).get("pattern") == DIGEST_PATTERN
        message = NOT_A_DIGEST if is_digest else first["msg"]
        return problem(422, f"{'.'.join(path)}: {message.removeprefix('Value error, ')}")
