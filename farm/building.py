"""A build, whichever farm does it."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from farm.artifact_folder import Description, write_folder
from farm.errors import ArtifactError
from farm.kernels import Kernel, check_name
from farm.status import JobStatus, ShardResult
from workers.messages import SOURCE_FETCH
from workers.targets import find_target

Delivered = TypeVar("Delivered")


class Farm(Protocol):
    def build(self, kernels: Sequence[Kernel], on_progress: Callable[[JobStatus], None]) -> JobStatus: ...

    def blob(self, digest: str) -> bytes:
        """Raises `ArtifactError` for a damaged blob, after which the entries that hold it are misses."""


def build_and_deliver(
    farm: Farm,
    kernels: Sequence[Kernel],
    deliver: Callable[[JobStatus], Delivered],
    on_progress: Callable[[JobStatus], None] = lambda status: None,
) -> tuple[JobStatus, Delivered]:
    """`deliver` reads the results' blobs. If one turns out damaged, what needs it is compiled again."""
    status = farm.build(kernels, on_progress)
    if any(result.failure and result.failure.stage == SOURCE_FETCH for result in status.results):
        # The farm knows by now that it has lost these sources, so they are sent again.
        status = farm.build(kernels, on_progress)
    try:
        return status, deliver(status)
    except ArtifactError:
        # Find all the damage at once.
        for digest in {digest for result in status.results for digest in result.artifacts.values()}:
            with contextlib.suppress(ArtifactError):
                farm.blob(digest)
    status = farm.build(kernels, on_progress)
    return status, deliver(status)


def describe(result: ShardResult) -> Description:
    """A built shard as `metadata.json` holds it."""
    if result.metadata is None:
        raise ArtifactError(f"the entry for {result.kernel} on {result.target} has left the cache")
    return {**result.metadata, "key": result.key, "artifacts": result.artifacts}


def write_outputs(farm: Farm, status: JobStatus, folder: Path) -> None:
    by_kernel: dict[str, list[ShardResult]] = {}
    for result in status.results:
        # A server's answer must not choose where files go.
        by_kernel.setdefault(check_name(result.kernel), []).append(result)
    for kernel, results in by_kernel.items():
        built = {find_target(each.target).name: describe(each) for each in results if each.state in ("hit", "compiled")}
        write_folder(folder / kernel, built, farm.blob, failed={each.target for each in results} - built.keys())
