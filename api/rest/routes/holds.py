"""/v1/holds: lets a client keep results from being evicted while it downloads them."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from api.rest.json_bodies import BoundedRoute
from api.rest.routes.entries import KeysBody
from cache.entries import Cache
from cache.index.uses import set_hold


def router(cache: Cache) -> APIRouter:
    routes = APIRouter(prefix="/v1/holds", route_class=BoundedRoute)

    @routes.put("/{id}", status_code=204, response_class=Response)
    def hold(id: Annotated[str, Path(pattern="^[0-9a-f]{32}$")], body: KeysBody) -> None:
        """Spare these keys for a minute, under a random id. A repeat renews the hold, and one with no keys ends it."""
        set_hold(cache.database, id, body.keys, cache.clock())

    return routes
