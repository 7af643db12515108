"""The step that `--link` adds to a build: links each kernel's targets into one library, and writes the folder."""

from collections.abc import Callable, Sequence
from pathlib import Path

from api.cli.progress import report_failures
from farm.build.delivery import build_and_deliver
from farm.build.farm_protocol import Farm
from farm.linking.folder import earlier_files, write_links
from farm.spec.kernels import Kernel
from farm.spec.shards import links_for
from farm.spec.status import JobStatus


def check_linkable(kernels: Sequence[Kernel], folder: Path) -> None:
    """Raise if the kernels cannot be linked or the folder cannot be used, before anything is built."""
    # Both calls are made only for the errors that they raise. "farm" is the interface that C programs use.
    links_for(((kernel.name, kernel.shards) for kernel in kernels), "farm")
    earlier_files(folder)


def link_built(
    farm: Farm,
    kernels: Sequence[Kernel],
    built: JobStatus,
    folder: Path,
    on_progress: Callable[[JobStatus], None],
    output: Path | None,
) -> JobStatus | None:
    """Link each kernel whose shards were all built. Return the job's status, or None if there is no such kernel.

    `output` holds the kernels' build folders, if any were written. The link's folder shares their weights.
    """
    unbuilt = {result.kernel for result in built.results if not result.is_built}
    if not (linkable := [kernel for kernel in kernels if kernel.name not in unbuilt]):
        # This removes an earlier build's libraries, so that they are not taken for this one's.
        write_links(farm, [], folder, is_whole=False)
        return None

    def deliver(status: JobStatus) -> None:
        linked = [result for result in status.results if result.is_built]
        neighbours = [output / kernel.name for kernel in linkable] if output else []
        write_links(farm, linked, folder, is_whole=len(linked) == len(kernels), neighbours=neighbours)

    status, _ = build_and_deliver(farm, lambda: farm.link(linkable, "farm", on_progress), deliver)
    report_failures(status.results, kernels)
    return status
