"""/v1/admin: the routes behind `farm cache … --server`. Each answers only when its work is done."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from api.rest.json_bodies import BoundedRoute
from api.rest.request_models import Body, at_most
from cache.maintenance.garbage_collection import Collected
from cache.maintenance.reindex import Reindexed
from cache.maintenance.statistics import Statistics
from cache.maintenance.verify import Verified
from cache.removal import Removed
from farm.cache_access.maintenance import NAMESPACE_PATTERN, TOOLCHAIN_PATTERN, WORKER_PATTERN, LocalMaintenance
from farm.serving.service import Service
from farm.spec.fields import Digest
from farm.spec.settings import Duration, Size


class CollectBody(Body):
    """Each defaults to the server's own setting."""

    max_size: Annotated[Size | None, at_most(100)] = None
    grace: Annotated[Duration | None, at_most(100)] = None
    keep_jobs: Annotated[Duration | None, at_most(100)] = None


class PurgeBody(Body):
    keys: list[Digest] = Field([], max_length=100_000, fail_fast=True)
    workers: list[Annotated[str, Field(pattern=WORKER_PATTERN)]] = Field([], max_length=100)
    toolchains: list[Annotated[str, Field(pattern=TOOLCHAIN_PATTERN)]] = Field([], max_length=100)
    namespaces: list[Annotated[str, Field(pattern=NAMESPACE_PATTERN)]] = Field([], max_length=100)


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/admin", route_class=BoundedRoute)
    maintenance = LocalMaintenance(service.cache, service.settings)

    @routes.get("/stats")
    def stats() -> Statistics:
        """What the cache holds."""
        return maintenance.stats()

    @routes.post("/gc")
    def gc(body: CollectBody) -> Collected:
        """Prune old jobs, sweep orphans, and evict down to the budget."""
        return maintenance.gc(body.model_dump(exclude_none=True))

    @routes.post("/verify")
    def verify() -> Verified:
        """Read everything, and drop what is damaged."""
        return maintenance.verify()

    @routes.post("/reindex")
    def reindex() -> Reindexed:
        """Bring the index in line with the store."""
        return maintenance.reindex()

    @routes.post("/purge")
    def purge(body: PurgeBody) -> Removed:
        """Remove the entries that match any of these."""
        return maintenance.purge(**body.model_dump())

    return routes
