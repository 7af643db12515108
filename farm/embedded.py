"""The farm inside one command or program, with compile processes of its own."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from cache.errors import CacheError
from cache.keys import digest_of
from cache.uses import set_hold
from farm.coordination.coordinator import Coordinator
from farm.coordination.explaining import explain
from farm.coordination.jobs import ShardSpec, Submission, link_specs
from farm.coordination.keying import Forms
from farm.coordination.lookup import look_up
from farm.kernels import Kernel
from farm.locations import Locations
from farm.opening import open_cache, public_errors
from farm.projects import NO_PROJECT
from farm.status import Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.links import Interface
from workers.local_pool import LocalPool


class EmbeddedFarm:
    def __init__(self, locations: Locations, pool: LocalPool, project: str = NO_PROJECT) -> None:
        self._project = project
        self.pool = pool
        self.cache = open_cache(locations)

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        return self._run(kernels, specs_of(kernels), on_progress)

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        return self._run(kernels, link_specs(specs_of(kernels), interface), on_progress)

    def look_up(self, kernels: Sequence[Kernel], with_metadata: bool = False) -> Lookup:
        with public_errors(), contextlib.closing(Forms(self.cache, self.pool)) as forms:
            return look_up(self.cache, forms, specs_of(kernels), _sources_of(kernels), with_metadata)

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation:
        with public_errors(), contextlib.closing(Forms(self.cache, self.pool)) as forms:
            return explain(self.cache, forms, specs_of(kernels), _sources_of(kernels), self._project)

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """They are in this farm's own cache already."""

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        with contextlib.suppress(CacheError):
            set_hold(self.cache.database, hold, keys, self.cache.clock())

    def blob(self, digest: str) -> bytes:
        with public_errors():
            return self.cache.read(digest)

    def close(self) -> None:
        self.cache.database.close()

    def _run(
        self, kernels: Sequence[Kernel], specs: Sequence[ShardSpec], on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        with public_errors():
            self.cache.add_blobs(kernel.source for kernel in kernels)
            return Coordinator(self.cache, self.pool, self.pool).run(
                Submission(specs, project=self._project), on_progress
            )


def _sources_of(kernels: Sequence[Kernel]) -> dict[str, bytes]:
    return {digest_of(kernel.source): kernel.source for kernel in kernels}


def specs_of(kernels: Sequence[Kernel]) -> list[ShardSpec]:
    digests = [digest_of(kernel.source) for kernel in kernels]
    return [
        ShardSpec(kernel.name, target, digest, options)
        for kernel, digest in zip(kernels, digests, strict=True)
        for target, options in kernel.shards.items()
    ]
