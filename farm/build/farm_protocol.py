"""What a build needs from a farm. `EmbeddedFarm` and `RemoteFarm` provide it."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from farm.spec.kernels import Kernel
from farm.spec.status import BlobCheck, Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.spec.links import Interface


class Farm(Protocol):
    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus: ...

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        """A job with a result for each kernel."""

    def look_up(
        self, kernels: Sequence[Kernel], with_metadata: bool = False, check_blobs: BlobCheck = "never"
    ) -> Lookup: ...

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation: ...

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """Their blobs are about to be read."""

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        """Keeps these entries from eviction for a minute, if it can. With no keys, ends the hold of this id."""

    def blob(self, digest: str) -> bytes:
        """Raises `ArtifactError` for a damaged blob, after which the entries that hold it are misses."""
