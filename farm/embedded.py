"""The farm inside one command or program, with compile processes of its own."""

from collections.abc import Callable, Sequence

from cache.keys import digest_of
from farm.coordination.coordinator import Coordinator
from farm.coordination.jobs import ShardSpec
from farm.kernels import Kernel
from farm.locations import Locations
from farm.opening import open_cache, public_errors
from farm.status import JobStatus
from workers.local_pool import LocalPool


class EmbeddedFarm:
    def __init__(self, locations: Locations, pool: LocalPool) -> None:
        self.pool = pool
        self.cache = open_cache(locations)

    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        with public_errors():
            self.cache.add_blobs(kernel.source for kernel in kernels)
            return Coordinator(self.cache, self.pool, self.pool).run(specs_of(kernels), on_progress)

    def blob(self, digest: str) -> bytes:
        with public_errors():
            return self.cache.read(digest)

    def close(self) -> None:
        self.cache.database.close()


def specs_of(kernels: Sequence[Kernel]) -> list[ShardSpec]:
    digests = [digest_of(kernel.source) for kernel in kernels]
    return [
        ShardSpec(kernel.name, target, digest, options)
        for kernel, digest in zip(kernels, digests, strict=True)
        for target, options in kernel.shards.items()
    ]
