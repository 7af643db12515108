"""Errors as RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from cache.errors import CacheError
from farm.errors import UsageError
from farm.kernels import describe_option_error

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": "A problem", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status in ("4XX", "5XX")
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    printable = detail[:2000].encode(errors="replace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=printable)
    return JSONResponse(body.model_dump(), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(UsageError)
    def misused(_: Request, error: UsageError) -> JSONResponse:
        return problem(422, str(error))

    @app.exception_handler(CacheError)
    def unavailable(_: Request, error: CacheError) -> JSONResponse:
        return problem(503, str(error))

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return problem(400, f"the body is not JSON: {first['ctx']['error']} at character {first['loc'][-1]}")
        if isinstance(first.get("input"), bytes):
            return problem(415, "send the body with Content-Type: application/json")
        path = [str(part) for part in first["loc"][1:]] or ["the body"]
        if "options" in path[:-1]:
            split = path.index("options")
            described = describe_option_error(tuple(path[split + 1 :]), first["type"], first["msg"])
            return problem(422, f"{'.'.join(path[:split])}: {described}")
        return problem(422, f"{'.'.join(path)}: {first['msg'].removeprefix('Value error, ')}")
