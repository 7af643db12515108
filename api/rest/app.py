"""The application that `farm serve` runs."""

import importlib.metadata

from fastapi import FastAPI

from api.rest import blobs, jobs, problems
from api.rest.gate import Gate
from farm.coordinator import Coordinator


def create_app(coordinator: Coordinator) -> FastAPI:
    # FastAPI's documentation pages load their scripts from another host. /openapi.json remains.
    app = FastAPI(
        title="kernel-farm",
        version=importlib.metadata.version("kernel-farm"),
        docs_url=None,
        redoc_url=None,
        responses=problems.DOCUMENTED,
    )
    problems.install(app)
    app.add_middleware(Gate)
    app.include_router(jobs.router(coordinator))
    app.include_router(blobs.router(coordinator.cache))

    @app.get("/healthz")
    def health() -> dict[str, str]:
        """Answers 200 while the index can be read."""
        coordinator.jobs.status("")
        return {"status": "ok"}

    return app
