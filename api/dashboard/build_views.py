"""Finds the build that a URL names.

A build, which is one kernel for one target, has two addresses: as a shard of a job, and as an entry of the cache. Both
lead to the same pages.
"""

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

SHARD_PATH, ENTRY_PATH = "/jobs/{id}/shards/{position}", "/cache/{key}"
NO_ENTRY = "that key is not in the cache. It may have been evicted"


@dataclass(frozen=True)
class BuildView:
    """The build that a page shows, and the others that it links to."""

    build: Build
    # These are the same kernel's builds for every target, including `build` itself.
    all_targets: list[Build]

    def link(self, stage: str = "", build: Build | None = None, **parameters: object) -> str:
        """Return the URL of this build's page or of one of its stages. With `build`, return that one's.

        An entry's URL also has the kernel's name, since kernels of several names may share one entry.
        """
        build, rest = build or self.build, f"/stages/{quote(stage)}" if stage else ""
        if build.job:
            return link(SHARD_PATH.format(id=build.job, position=build.position) + rest, **parameters)
        return link(ENTRY_PATH.format(key=build.key) + rest, kernel=build.kernel, **parameters)


def view_finders(cache: Cache) -> dict[str, Callable[..., BuildView]]:
    """Return, for each of the two paths, a FastAPI dependency that finds its build or raises a 404."""

    def shard(_: CurrentVisitor, job: JobId, position: Position) -> BuildView:
        if not (all_targets := builds_in_job(cache, job, position)):
            raise HTTPException(404, "there is no such shard. Its job may have been pruned for its age")
        return BuildView(next(each for each in all_targets if each.position == position), all_targets)

    def entry(_: CurrentVisitor, key: Sha256, kernel: SearchText = "") -> BuildView:
        all_targets = builds_in_cache(cache, key, kernel)
        if not (build := next((each for each in all_targets if each.key == key), None)):
            raise HTTPException(404, NO_ENTRY)
        return BuildView(build, all_targets)

    return {SHARD_PATH: shard, ENTRY_PATH: entry}
