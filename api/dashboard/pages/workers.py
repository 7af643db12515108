"""/workers: Ray's nodes, the workers on each, and the server's toolchain."""

from collections import Counter

from fastapi import APIRouter, Request, Response

from api.dashboard.rendering import render
from api.dashboard.visitors import CurrentVisitor
from farm.inspection.nodes import machines
from farm.serving.service import Service
from workers.spec.toolchain import installation, installation_digest


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/workers")
    def workers(request: Request, _: CurrentVisitor) -> Response:
        everyone = service.registry.workers(service.pool.workers)
        return render(
            request,
            "workers.html",
            is_live=True,
            machines=machines(service.cache.database, service.pool.nodes, everyone),
            states=Counter(worker.state for worker in everyone),
            has_several_servers=len({worker.server for worker in everyone}) > 1,
            problem=service.pool.problem,
            memory_limit=service.settings.compile_memory_mib * 2**20,
            toolchain=installation_digest(),
            tools=installation(),
        )

    return routes
