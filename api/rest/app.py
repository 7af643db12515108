"""Assembles the ASGI application: the REST routes, other tools' protocols and the dashboard, behind the middleware."""

import importlib.metadata

from fastapi import FastAPI

from api.dashboard.app import create_dashboard
from api.metrics import Metrics
from api.protocols import bazel, key_value, webdav
from api.protocols.bazel_cache import BazelCache
from api.rest import access, problems
from api.rest.downloads import Downloads
from api.rest.hot_blobs import HotBlobs
from api.rest.json_bodies import BodyBudget
from api.rest.middleware import AccessMiddleware
from api.rest.routes import admin, blobs, entries, holds, jobs, monitoring
from api.rest.routes.events import EventStreams
from cache.namespaces import Namespace
from farm.serving.service import Service
from farm.serving.tokens import Keyring


def create_app(service: Service, keyring: Keyring, metrics: Metrics, max_streams: int) -> AccessMiddleware:
    # FastAPI's documentation pages load their scripts from another host, so only /openapi.json is served.
    app = FastAPI(
        title="kernel-farm",
        version=importlib.metadata.version("kernel-farm"),
        docs_url=None,
        redoc_url=None,
        responses=problems.DOCUMENTED,
    )
    problems.install(app)
    cache, hot = service.cache, HotBlobs(service.cache)
    app.include_router(jobs.router(service, EventStreams(service, max_streams)))
    app.include_router(entries.router(service))
    app.include_router(blobs.router(cache, hot, service.settings.max_blob_size))
    app.include_router(holds.router(cache))
    app.include_router(admin.router(service))
    app.include_router(monitoring.router(service, metrics))
    app.include_router(bazel.router(Namespace(cache, "bazel"), BazelCache(service.blobs), hot, metrics))
    app.include_router(webdav.router(Namespace(cache, "sccache"), metrics))
    for tool in ("ccache", "inductor", "jax", "triton"):
        app.include_router(key_value.router(Namespace(cache, tool), metrics))
    access.document_security(app)
    dashboard = create_dashboard(service, keyring)
    app.state.body_budget = BodyBudget()
    app.state.downloads = dashboard.state.downloads = Downloads(cache)
    return AccessMiddleware(app, dashboard, keyring, metrics, hot, service.deliveries, service.settings.max_blob_size)
