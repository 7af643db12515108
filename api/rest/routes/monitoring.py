"""/healthz, /metrics and /v1/workers, which say how the farm is doing."""

import asyncio
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from api.metrics import Metrics
from api.rest.access import HEALTH_PATH
from api.rest.problems import problem
from farm.serving.health import Part
from farm.serving.service import Service
from farm.spec.status import WorkerList
from workers.spec.toolchain import installation_digest


class Healthy(BaseModel):
    status: Literal["ok"] = "ok"
    parts: dict[Part, str]


def router(service: Service, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/workers")
    def workers() -> WorkerList:
        """Those of every server that shares this index."""
        return WorkerList(toolchain=installation_digest(), workers=service.registry.workers(service.pool.workers))

    @routes.get(HEALTH_PATH, response_model=Healthy)
    async def health(request: Request, part: Annotated[list[Part] | None, Query()] = None) -> Healthy | Response:
        """503 if a part fails. Anybody may ask, but only a token learns why."""
        asked = list(dict.fromkeys(part or get_args(Part)))
        problems = dict(zip(asked, await asyncio.gather(*map(service.health.problem, asked)), strict=True))
        if not (failing := [name for name in problems if problems[name]]):
            return Healthy(parts=dict.fromkeys(problems, "ok"))
        may_know_why = request.scope["caller"] is not None
        parts: dict[Part, str] = dict.fromkeys(problems, "ok")
        parts |= {name: why if may_know_why else "failing" for name, why in problems.items() if why}
        return problem(503, "; ".join(f"{name}: {parts[name]}" for name in failing), parts=parts)

    @routes.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes
