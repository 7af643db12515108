"""The job routes."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from cache.keys import DIGEST_PATTERN, digest_of
from farm.coordinator import Coordinator
from farm.errors import UsageError
from farm.jobs import ShardSpec
from farm.kernels import MAX_SHARDS, MAX_SOURCE_BYTES, check_name, check_shard_count, split_list
from farm.status import PAGE_SIZE, JobStatus
from workers.options import Options
from workers.spelling import suggest
from workers.targets import find_target


def _concrete(names: list[str]) -> list[str]:
    return list(dict.fromkeys(find_target(name).name for name in split_list(names)))


Targets = Annotated[list[str], AfterValidator(_concrete)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key[:80]!a}. {suggest(key, cls.model_fields)}".strip())
        return given


class KernelBody(_Body):
    name: Annotated[str, AfterValidator(check_name)]
    source: str | None = None
    source_digest: Annotated[str, Field(pattern=DIGEST_PATTERN)] | None = None
    options: Options = Options()
    targets: Targets = Field([], description="In place of the job's.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.source is None) == (self.source_digest is None):
            raise ValueError("give either `source` or `source_digest`")
        return self


class JobBody(_Body):
    kernels: list[KernelBody] = Field(min_length=1, max_length=MAX_SHARDS)
    targets: Targets = []


class Accepted(BaseModel):
    id: str


def router(coordinator: Coordinator) -> APIRouter:
    routes = APIRouter(prefix="/v1/jobs")

    @routes.post("", status_code=202)
    def submit(body: JobBody, response: Response) -> Accepted:
        """Start a job: a shard for each kernel and target."""
        check_shard_count(sum(len(kernel.targets or body.targets) for kernel in body.kernels))
        specs, sources = [], []
        for kernel in body.kernels:
            if not (targets := kernel.targets or body.targets):
                raise UsageError(f"the kernel '{kernel.name}' has no targets")
            if kernel.source is not None:
                sources.append(kernel.source.encode(errors="surrogatepass"))
                if len(sources[-1]) > MAX_SOURCE_BYTES:
                    raise HTTPException(413, f"the source of '{kernel.name}' is larger than the limit of 64 MiB")
            digest = kernel.source_digest or digest_of(sources[-1])
            specs += [ShardSpec(kernel.name, target, digest, kernel.options) for target in targets]
        named = {kernel.source_digest for kernel in body.kernels if kernel.source_digest}
        if unknown := named - coordinator.cache.blob_sizes(named).keys():
            raise UsageError(f"no source has the digest {min(unknown)}: send it to PUT /v1/blobs/{{sha256}} first")
        coordinator.cache.add_blobs(sources)
        job = coordinator.submit(specs)
        response.headers["Location"] = f"/v1/jobs/{job}"
        return Accepted(id=job)

    @routes.get("/{id}")
    def status(
        id: str,
        offset: Annotated[int, Query(ge=0, le=MAX_SHARDS)] = 0,
        limit: Annotated[int, Query(ge=0, le=PAGE_SIZE)] = PAGE_SIZE,
    ) -> JobStatus:
        """A job's state and counts, and a page of its results."""
        if (found := coordinator.jobs.status(id, offset, limit)) is None:
            raise HTTPException(404, f"there is no job {id[:80]!a}")
        return found

    return routes
