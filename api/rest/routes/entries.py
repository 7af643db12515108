"""/v1/cache: looks up entries and explains misses. These routes may parse sources for their keys, but build nothing."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import Discriminator, Field, Tag
from pydantic_core import to_json

from api.rest.json_bodies import BoundedRoute
from api.rest.problems import BY_KERNELS, BY_KEYS
from api.rest.request_models import Body, KernelsBody, Project, at_most
from api.rest.routes.blobs import Sha256
from cache.records import FARM
from farm.coordination.keying.lookup import find_hits
from farm.serving.service import Service
from farm.spec.fields import Digest
from farm.spec.kernels import MAX_SHARDS
from farm.spec.projects import NO_PROJECT
from farm.spec.status import BlobCheck, CacheEntry, Explanation, Lookup, LookupResult

_MISS = LookupResult(state="miss").model_dump()


class KeysBody(Body):
    keys: Annotated[list[Digest], Field(max_length=MAX_SHARDS, fail_fast=True), at_most(MAX_SHARDS)]


def _form_of(body: Any) -> str:
    return BY_KEYS if isinstance(body, KeysBody) or (isinstance(body, dict) and "keys" in body) else BY_KERNELS


LookupBody = Annotated[
    Annotated[KeysBody, Tag(BY_KEYS)] | Annotated[KernelsBody, Tag(BY_KERNELS)], Discriminator(_form_of)
]


def _json(answer: object) -> Response:
    return Response(to_json(answer), media_type="application/json")


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/cache", route_class=BoundedRoute)

    def count(hits: int, asked: int) -> None:
        service.activity.looked_up(FARM, hits, asked - hits)

    @routes.post("/lookup", response_model=Lookup)
    def lookup(body: LookupBody, metadata: bool = False, check_blobs: BlobCheck = "never") -> Response:
        """What a job with this body would find in the cache, or which of these keys are there."""
        if isinstance(body, KernelsBody):
            answer = service.look_up(*body.shards(service.cache), metadata, check_blobs)
            count(answer.hits, answer.shards)
            return _json(answer)
        artifacts = find_hits(service.cache, body.keys, check_blobs)
        hits = sum(key in artifacts for key in body.keys)
        count(hits, len(body.keys))
        described = {entry.key: entry.metadata for entry in service.cache.entries(artifacts)} if metadata else {}
        # The results are plain dicts, since making a model for each would cost more than finding it.
        results = [
            {**_MISS, "key": key, "state": "hit", "artifacts": artifacts[key], "metadata": described.get(key)}
            if key in artifacts
            else {**_MISS, "key": key}
            for key in body.keys
        ]
        return _json({"shards": len(results), "hits": hits, "results": results})

    @routes.post("/explain", response_model=Explanation)
    def explain(body: KernelsBody, project: Project = NO_PROJECT) -> Response:
        """A lookup, and for each miss how its key differs from that of the kernel's last build."""
        return _json(service.explain(*body.shards(service.cache), project))

    @routes.get("/{key}")
    def entry(key: Sha256) -> CacheEntry:
        """An entry: what its key is made of, its artifacts and its metadata."""
        if (found := service.cache.entry(key)) is None:
            raise HTTPException(404, f"the key {key} is not in the cache")
        return CacheEntry(**vars(found))

    @routes.head("/{key}", response_class=Response)
    def probe_entry(key: Sha256) -> None:
        """Whether a key is in the cache."""
        entry(key)

    return routes
