"""The application that `farm serve` runs."""

import importlib.metadata

from fastapi import FastAPI
from starlette.types import ASGIApp

from api.metrics import Metrics
from api.rest import access, admin, blobs, entries, jobs, monitoring, problems
from api.rest.gate import Gate
from farm.serving.service import Service
from farm.serving.tokens import Keyring


def create_app(service: Service, keyring: Keyring, metrics: Metrics) -> ASGIApp:
    # FastAPI's documentation pages load their scripts from another host. /openapi.json remains.
    app = FastAPI(
        title="kernel-farm",
        version=importlib.metadata.version("kernel-farm"),
        docs_url=None,
        redoc_url=None,
        responses=problems.DOCUMENTED,
    )
    problems.install(app)
    app.include_router(jobs.router(service))
    app.include_router(entries.router(service))
    app.include_router(blobs.router(service.cache))
    app.include_router(admin.router(service))
    app.include_router(monitoring.router(service, metrics))
    access.document(app)
    return Gate(app, keyring, metrics)
