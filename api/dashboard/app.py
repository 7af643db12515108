"""Assembles the dashboard's pages into a FastAPI application.

It is separate from REST's, since its errors are HTML pages, and its session cookie must open no REST route.
"""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from api.dashboard.ir_printer import IrPrinter
from api.dashboard.pages import build, cache, job, jobs, overview, sign_in, stages, submit, workers
from api.dashboard.rendering import STATIC, link, render
from api.dashboard.visitors import CurrentVisitor, NotSignedIn
from cache.errors import CacheError
from farm.coordination.job_status import AmbiguousJob
from farm.coordination.jobs import QueueFull
from farm.errors import UsageError
from farm.serving.service import Service
from farm.serving.tokens import Keyring
from workers.spec.faults import PoolFault


class _VersionedFiles(StaticFiles):
    """Static files that browsers may cache for ever, since pages put a digest of each file in its URL."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "max-age=31536000, immutable"
        return response


def create_dashboard(service: Service, keyring: Keyring) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.database = service.cache.database
    for page in (overview, workers, jobs, job, build, cache):
        app.include_router(page.router(service))
    printer = IrPrinter(service.parser, service.cache)
    app.include_router(stages.router(service, printer))
    app.include_router(submit.router(service, printer))
    app.include_router(sign_in.router(service.cache.database, keyring))
    app.mount("/static", _VersionedFiles(directory=STATIC))

    @app.get("/pulse", status_code=204)
    async def pulse(_: CurrentVisitor) -> None:
        """Let a page that has nothing to update find out that the connection or the session is lost."""

    _install_error_pages(app)
    return app


def _install_error_pages(app: FastAPI) -> None:
    def error_page(request: Request, status: int, message: str) -> Response:
        title = HTTPStatus(status).phrase.capitalize()
        message = "there is no such page" if message == HTTPStatus.NOT_FOUND.phrase else message
        # After a 503 the page keeps polling, and turns into the one that was wanted when the farm is back.
        is_live = status == 503 and request.method == "GET"
        return render(request, "error.html", status=status, is_live=is_live, title=title, message=message)

    @app.exception_handler(NotSignedIn)
    def not_signed_in(request: Request, _: NotSignedIn) -> Response:
        if "text/html" in request.headers.get("accept", "") and request.method == "GET":
            wanted = f"{request.scope['raw_path'].decode()}?{request.url.query}".rstrip("?")
            return RedirectResponse(link("/sign-in", next=None if wanted == "/" else wanted), 303)
        if request.url.path == "/sign-out":
            return RedirectResponse("/sign-in", 303)
        response = error_page(request, 401, "you are not signed in. Sign in, in another tab if need be, and try again")
        # The challenge is not Basic, for which a browser would open a password dialog of its own.
        response.headers["WWW-Authenticate"] = 'Bearer realm="kernel-farm"'
        return response

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        # A final slash is redirected away, unless the path starts with //, which a browser would read as another host.
        if error.status_code == 404 and (path := request.scope["raw_path"].decode()).endswith("/") and path[1] != "/":
            return RedirectResponse(path.rstrip("/"), 303)
        return error_page(request, error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        where, name, *_ = first["loc"]
        if where == "path":
            return error_page(request, 404, "there is no such page")
        return error_page(request, 400, f"the address has a bad value for '{name}': {first['msg']}")

    @app.exception_handler(AmbiguousJob)
    def ambiguous(request: Request, error: AmbiguousJob) -> Response:
        return render(request, "ambiguous.html", status=409, candidates=error.candidates)

    @app.exception_handler(UsageError)
    @app.exception_handler(QueueFull)
    def rejected(request: Request, error: Exception) -> Response:
        return error_page(request, 429 if isinstance(error, QueueFull) else 409, str(error))

    @app.exception_handler(CacheError)
    @app.exception_handler(PoolFault)
    def unavailable(request: Request, error: Exception) -> Response:
        # A visitor who has not signed in must not learn where the index is.
        return error_page(request, 503, str(error) if "visitor" in request.scope else "the index cannot be used")
