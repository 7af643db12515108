"""The two ways to a build's pages: as a shard of a job, and as an entry of the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import HTTPException

from api.dashboard.parameters import JobId, Position, SearchText
from api.dashboard.rendering import link
from api.dashboard.visitors import CurrentVisitor
from api.rest.routes.blobs import Sha256
from cache.entries import Cache
from farm.inspection.builds import Build, builds_in_cache, builds_in_job

SHARD, ENTRY = "/jobs/{id}/shards/{position}", "/cache/{key}"
NO_ENTRY = "that key is not in the cache. It may have been evicted"


@dataclass(frozen=True)
class BuildView:
    build: Build
    # Its kernel for each target, with itself among them.
    all_targets: list[Build]

    def link(self, stage: str = "", build: Build | None = None, **parameters: object) -> str:
        """To its page or a stage's, or to those of another of its family. Several names may share an entry."""
        build, rest = build or self.build, f"/stages/{quote(stage)}" if stage else ""
        if build.job:
            return link(SHARD.format(id=build.job, position=build.position) + rest, **parameters)
        return link(ENTRY.format(key=build.key) + rest, kernel=build.kernel, **parameters)


def finders(cache: Cache) -> dict[str, Callable[..., BuildView]]:
    """A dependency for each path."""

    def shard(_: CurrentVisitor, job: JobId, position: Position) -> BuildView:
        if not (family := builds_in_job(cache, job, position)):
            raise HTTPException(404, "there is no such shard. Its job may have been pruned for its age")
        return BuildView(next(each for each in family if each.position == position), family)

    def entry(_: CurrentVisitor, key: Sha256, kernel: SearchText = "") -> BuildView:
        family = builds_in_cache(cache, key, kernel)
        if not (build := next((each for each in family if each.key == key), None)):
            raise HTTPException(404, NO_ENTRY)
        return BuildView(build, family)

    return {SHARD: shard, ENTRY: entry}
