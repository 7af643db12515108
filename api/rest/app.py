"""Assembles the ASGI application, with the REST routes and the dashboard, and the server of all paths for blobs."""

import importlib.metadata

from fastapi import FastAPI

from api.dashboard.app import create_dashboard
from api.metrics import Metrics
from api.protocols import bazel, key_value, webdav
from api.protocols.bazel_cache import BazelCache
from api.rest import access, problems
from api.rest.blob_server import BlobServer
from api.rest.blob_transfer import BlobTransfers
from api.rest.hot_blobs import HotBlobs
from api.rest.json_bodies import BodyBudget
from api.rest.middleware import AccessMiddleware
from api.rest.routes import admin, blobs, entries, holds, jobs, monitoring
from api.rest.routes.events import EventStreams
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
    cache = service.cache
    app.include_router(jobs.router(service, EventStreams(service, max_streams)))
    app.include_router(entries.router(service))
    app.include_router(blobs.router(cache, service.settings.max_blob_size))
    app.include_router(holds.router(cache))
    app.include_router(admin.router(service))
    app.include_router(monitoring.router(service, metrics))
    blobs.document(app)
    access.document_security(app)
    dashboard = create_dashboard(service, keyring)
    app.state.body_budget = BodyBudget()
    return AccessMiddleware(app, dashboard, keyring, metrics, service.deliveries)


def create_blob_server(service: Service, keyring: Keyring, metrics: Metrics) -> BlobServer:
    transfers = BlobTransfers(service.blobs, hot := HotBlobs(service.cache))
    routes = {
        blobs.PREFIX: blobs.route(transfers),
        "/bazel/": bazel.route(BazelCache(service.blobs), transfers, metrics),
        "/sccache/": webdav.route("sccache", transfers, metrics),
        **{f"/{tool}/": key_value.route(tool, transfers, metrics) for tool in ("ccache", "inductor", "jax", "triton")},
    }
    return BlobServer(routes, keyring, metrics, hot, service.deliveries, service.settings.max_blob_size)
