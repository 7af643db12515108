"""What a build needs from a farm. `EmbeddedFarm` and `RemoteFarm` provide it."""

from collections.abc import Callable, Collection, Sequence
from typing import BinaryIO, Protocol

from farm.spec.kernels import Kernel
from farm.spec.status import BlobCheck, Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.spec.links import Interface


class Farm(Protocol):
    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus:
        """Run a job with a shard for each target of each kernel, and return it once it has finished."""

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        """Run a job that links each kernel's targets into a library. It has one result for each kernel."""

    def look_up(
        self, kernels: Sequence[Kernel], with_metadata: bool = False, check_blobs: BlobCheck = "never"
    ) -> Lookup:
        """Say what a build would find in the cache, and compile nothing."""

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation:
        """Look the shards up, and say how each miss differs from its kernel's last build."""

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """Download these results' blobs in bulk, if they are elsewhere, before `blob` reads them one by one."""

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        """Keep these entries from eviction for a minute, if possible. With no keys, end the hold with this id."""

    def blob(self, digest: str) -> bytes:
        """Return a blob's bytes. If it is lost or damaged, raise `ArtifactError`, and its entries become misses."""

    def open_blob(self, digest: str) -> BinaryIO:
        """Do what `blob` does in bounded memory, for a weight. The file can be mapped, and the caller closes it."""
