"""What a build shows while it runs and when it ends."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from farm.kernels import Kernel
from farm.reports import report
from farm.status import JobStatus, ShardResult
from workers.messages import Failure

_MAX_REPORTS = 20


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[JobStatus], None]]:
    """Gives the function to call with each status. The bar appears on a terminal, once there is work to wait for."""
    if not sys.stderr.isatty():
        yield lambda status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    task = bar.add_task("")

    def show(status: JobStatus) -> None:
        done = status.hits + status.compiled + status.failed
        bar.update(task, completed=done, total=status.shards, description=counts(status))
        bar.start()
        bar.refresh()

    try:
        yield show
    finally:
        bar.stop()


def counts(status: JobStatus) -> str:
    return f"{status.hits:,} cached, {status.compiled:,} compiled, {status.failed:,} failed"


def show_failures(status: JobStatus, kernels: Sequence[Kernel]) -> None:
    """One report for the targets of a kernel that failed alike. The results' errors get the user's own places too."""
    origins = {kernel.name: kernel.origin for kernel in kernels}
    alike: dict[tuple[str, Failure], list[ShardResult]] = {}
    for result in status.results:
        if result.failure:
            alike.setdefault((result.kernel, result.failure), []).append(result)
    for number, ((kernel, failure), results) in enumerate(alike.items()):
        text = report(failure, origins[kernel])
        for result in results:
            result.error = text
        if number < _MAX_REPORTS:
            print(f"{text}\n  ({kernel} for {', '.join(result.target for result in results)})\n", file=sys.stderr)
    if len(alike) > _MAX_REPORTS:
        print(f"{len(alike) - _MAX_REPORTS} more failures: --json lists them all.\n", file=sys.stderr)
