"""Gets a finished job's artifacts to the user, and builds again whatever the cache turns out to have lost."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from cache.stores.store import PIECE_BYTES
from farm.build.eviction_hold import holding
from farm.build.farm_protocol import Farm
from farm.errors import ArtifactError
from farm.files.artifact_folder import write_folder
from farm.files.weight_files import WeightFiles
from farm.runtime.artifact_folder import Description
from farm.spec.kernels import Kernel, check_name
from farm.spec.status import JobStatus, ShardResult
from workers.spec.messages import SOURCE_FETCH
from workers.spec.targets import find_target

Delivered = TypeVar("Delivered")
_log = logging.getLogger(__name__)


def build_and_deliver(
    farm: Farm, build: Callable[[], JobStatus], deliver: Callable[[JobStatus], Delivered]
) -> tuple[JobStatus, Delivered]:
    """Call `build`, and then `deliver`, which reads the results' blobs while they are held against eviction.

    If `deliver` raises `ArtifactError`, as for a damaged or evicted blob, both are called once more, so that what needs
    the blob is compiled again. `build` is also repeated if the farm has lost a source. Failed shards do not raise here.
    """
    status = build()
    if any(result.failure and result.failure.stage == SOURCE_FETCH for result in status.results):
        # The farm knows by now that it has lost these sources, so they are sent again.
        status = build()
    keys = {result.key for result in status.results if result.key}
    try:
        with holding(farm.set_hold, keys, at_once=False):
            return status, deliver(status)
    except ArtifactError:
        # Reading every blob turns all the damaged entries into misses, so that one more build is enough.
        for digest in {digest for result in status.results for digest in result.artifacts.values()}:
            with contextlib.suppress(ArtifactError):
                farm.open_blob(digest).close()
    with holding(farm.set_hold, keys, at_once=True):
        status = build()
        return status, deliver(status)


def describe(result: ShardResult) -> Description:
    """Return a built shard's description, as `metadata.json` holds it."""
    if result.metadata is None:
        raise ArtifactError(f"the entry for {result.kernel} on {result.target} has left the cache")
    return {**result.metadata, "key": result.key, "artifacts": result.artifacts}


def fill_own_caches(farm: Farm, kernels: Sequence[Kernel], status: JobStatus) -> None:
    """Put the results that a language's own cache lacks into it, as for Triton."""
    sides = {kernel.name: kernel.client_side for kernel in kernels if kernel.client_side}
    built = (each for each in status.results if each.is_built and each.kernel in sides)
    if not (wanted := [each for each in built if sides[each.kernel].is_waiting_for(each.target)]):
        return

    def read(result: ShardResult, artifact: str) -> bytes:
        return farm.blob(result.artifacts[artifact])

    farm.fetch(wanted)
    try:
        for result in wanted:
            sides[result.kernel].receive(result.target, describe(result), functools.partial(read, result))
    except OSError as error:
        _log.warning("The language's own cache was not filled: %s: %s", error.filename, error.strerror)


def weight_files(farm: Farm, neighbours: Iterable[Path] = ()) -> WeightFiles:
    """Return a writer of the farm's weights, which shares the copies that are in these folders."""

    def read(digest: str) -> Iterator[bytes]:
        with farm.open_blob(digest) as file:
            while piece := file.read(PIECE_BYTES):
                yield piece

    return WeightFiles(read, neighbours)


def write_outputs(farm: Farm, status: JobStatus, folder: Path) -> None:
    """Write a subfolder for each kernel of a job.

    A target that failed or was cancelled loses its earlier files there. If none of a kernel's targets was built, so do
    the targets that this job did not ask for.
    """
    farm.fetch([result for result in status.results if result.is_built])
    by_kernel: dict[str, list[ShardResult]] = {}
    for result in status.results:
        # The name is checked because a server's answer must not choose where files go.
        by_kernel.setdefault(check_name(result.kernel), []).append(result)
    weights = weight_files(farm, folder.glob("*"))
    for kernel, results in by_kernel.items():
        built = {find_target(each.target).name: describe(each) for each in results if each.is_built}
        write_folder(folder / kernel, built, farm.blob, {each.target for each in results} - built.keys(), weights)
