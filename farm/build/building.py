"""A build, whichever farm does it."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from farm.artifact_folder import Description, write_folder
from farm.build.holding import holding
from farm.errors import ArtifactError
from farm.spec.kernels import Kernel, check_name
from farm.spec.status import Explanation, JobStatus, Lookup, LookupResult, ShardResult
from workers.spec.links import Interface
from workers.spec.messages import SOURCE_FETCH
from workers.spec.targets import find_target

Delivered = TypeVar("Delivered")


class Farm(Protocol):
    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus: ...

    def link(
        self, kernels: Sequence[Kernel], interface: Interface, on_progress: Callable[[JobStatus], None]
    ) -> JobStatus:
        """A job with a result for each kernel."""

    def look_up(self, kernels: Sequence[Kernel], with_metadata: bool = False) -> Lookup: ...

    def explain_misses(self, kernels: Sequence[Kernel]) -> Explanation: ...

    def fetch(self, results: Sequence[ShardResult | LookupResult]) -> None:
        """Their blobs are about to be read."""

    def set_hold(self, hold: str, keys: Collection[str]) -> None:
        """Keeps these entries from eviction for a minute, if it can. With no keys, ends the hold of this id."""

    def blob(self, digest: str) -> bytes:
        """Raises `ArtifactError` for a damaged blob, after which the entries that hold it are misses."""


def build_and_deliver(
    farm: Farm, build: Callable[[], JobStatus], deliver: Callable[[JobStatus], Delivered]
) -> tuple[JobStatus, Delivered]:
    """`deliver` reads the results' blobs. If one turns out damaged or evicted, what needs it is compiled again."""
    status = build()
    if any(result.failure and result.failure.stage == SOURCE_FETCH for result in status.results):
        # The farm knows by now that it has lost these sources, so they are sent again.
        status = build()
    keys = {result.key for result in status.results if result.key}
    try:
        with holding(farm.set_hold, keys, at_once=False):
            return status, deliver(status)
    except ArtifactError:
        # Find all the damage at once.
        for digest in {digest for result in status.results for digest in result.artifacts.values()}:
            with contextlib.suppress(ArtifactError):
                farm.blob(digest)
    with holding(farm.set_hold, keys, at_once=True):
        status = build()
        return status, deliver(status)


def describe(result: ShardResult) -> Description:
    """A built shard as `metadata.json` holds it."""
    if result.metadata is None:
        raise ArtifactError(f"the entry for {result.kernel} on {result.target} has left the cache")
    return {**result.metadata, "key": result.key, "artifacts": result.artifacts}


def write_outputs(farm: Farm, status: JobStatus, folder: Path) -> None:
    farm.fetch([result for result in status.results if result.is_built])
    by_kernel: dict[str, list[ShardResult]] = {}
    for result in status.results:
        # A server's answer must not choose where files go.
        by_kernel.setdefault(check_name(result.kernel), []).append(result)
    for kernel, results in by_kernel.items():
        built = {find_target(each.target).name: describe(each) for each in results if each.is_built}
        write_folder(folder / kernel, built, farm.blob, failed={each.target for each in results} - built.keys())
