"""The dashboard's application. It is apart from REST's: its errors are pages, and its cookie is good nowhere else."""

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
    """Pages name each file with a digest of it, so a browser need never ask twice."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "max-age=31536000, immutable"
        return response


def create_dashboard(service: Service, keyring: Keyring) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.database = service.cache.database
    for page in (overview, workers, jobs, job, build, cache):
        app.include_router(page.router(service))
    printer = IrPrinter(service.parser)
    app.include_router(stages.router(service, printer))
    app.include_router(submit.router(service, printer))
    app.include_router(sign_in.router(service.cache.database, keyring))
    app.mount("/static", _VersionedFiles(directory=STATIC))

    @app.get("/pulse", status_code=204)
    async def pulse(_: CurrentVisitor) -> None:
        """For a page that has nothing to update, but would show a lost connection."""

    _install_error_pages(app)
    return app


def _install_error_pages(app: FastAPI) -> None:
    def error_page(request: Request, status: int, message: str) -> Response:
        title = HTTPStatus(status).phrase.capitalize()
        message = "there is no such page" if message == HTTPStatus.NOT_FOUND.phrase else message
        # Whatever is down may come back, and the page that was wanted with it.
        is_live = status == 503 and request.method == "GET"
        return render(request, "error.html", status=status, is_live=is_live, title=title, message=message)

    @app.exception_handler(NotSignedIn)
    def unknown(request: Request, _: NotSignedIn) -> Response:
        if "text/html" in request.headers.get("accept", "") and request.method == "GET":
            wanted = f"{request.scope['raw_path'].decode()}?{request.url.query}".rstrip("?")
            return RedirectResponse(link("/sign-in", next=None if wanted == "/" else wanted), 303)
        if request.url.path == "/sign-out":
            return RedirectResponse("/sign-in", 303)
        response = error_page(request, 401, "you are not signed in. Sign in, in another tab if need be, and try again")
        # Not Basic, for which a browser would open a dialog of its own.
        response.headers["WWW-Authenticate"] = 'Bearer realm="kernel-farm"'
        return response

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        if error.status_code == 404 and (path := request.scope["raw_path"].decode()).endswith("/") and path[1] != "/":
            return RedirectResponse(path.rstrip("/"), 303)
        return error_page(request, error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        (where, name, *_), message = error.errors()[0]["loc"], error.errors()[0]["msg"]
        if where == "path":
            return error_page(request, 404, "there is no such page")
        return error_page(request, 400, f"the address has a bad value for '{name}': {message}")

    @app.exception_handler(AmbiguousJob)
    def ambiguous(request: Request, error: AmbiguousJob) -> Response:
        return render(request, "ambiguous.html", status=409, candidates=error.candidates)

    @app.exception_handler(UsageError)
    @app.exception_handler(QueueFull)
    def cannot(request: Request, error: Exception) -> Response:
        return error_page(request, 429 if isinstance(error, QueueFull) else 409, str(error))

    @app.exception_handler(CacheError)
    @app.exception_handler(PoolFault)
    def unavailable(request: Request, error: Exception) -> Response:
        # A stranger learns nothing of where the index lies.
        return error_page(request, 503, str(error) if "visitor" in request.scope else "the index cannot be used")
