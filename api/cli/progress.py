"""A build's progress bar, and the report of its failures. Both go to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from api.cli.output import counted
from farm.spec.kernels import Kernel
from farm.spec.reports import printable, report
from farm.spec.status import JobStatus, JobSummary, LookupResult, ShardResult
from workers.spec.messages import Failure

_MAX_REPORTS = 20


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[JobStatus], None]]:
    """Yield the function to call with each status. The bar appears only on a terminal, at the first call."""
    if not sys.stderr.isatty():
        yield _delay_notices(lambda notice: print(notice, file=sys.stderr))
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

    # A model is one shard, so the bar may stand still for long. The spinner and the count of kernels move meanwhile.
    columns = (
        SpinnerColumn(),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    task = bar.add_task("")
    show_delay = _delay_notices(lambda notice: bar.console.print(notice, markup=False, highlight=False))

    def show(status: JobStatus) -> None:
        done = status.hits + status.compiled + status.failed
        kernels = f"; {counted(status.kernels_left, 'kernel')} to go" if status.kernels_left else ""
        bar.update(task, completed=done, total=status.shards, description=counts(status) + kernels)
        show_delay(status)
        bar.start()
        bar.refresh()

    try:
        yield show
    finally:
        bar.stop()


def _delay_notices(say: Callable[[str], None]) -> Callable[[JobStatus], None]:
    """Return a function that says why the farm is held up, once for each reason."""
    said: set[str] = set()

    def show(status: JobStatus) -> None:
        if status.delay and status.delay not in said:
            said.add(status.delay)
            say(f"The farm is held up, and will try again: {printable(status.delay)}")

    return show


def counts(job: JobSummary, made: str = "compiled") -> str:
    """Return a job's counts, such as `3 cached, 1 compiled, 0 failed`."""
    cancelled = f", {job.cancelled:,} cancelled" if job.cancelled else ""
    return f"{job.hits:,} cached, {job.compiled:,} {made}, {job.failed:,} failed{cancelled}"


def report_failures(all_results: Sequence[ShardResult | LookupResult], kernels: Sequence[Kernel]) -> None:
    """Print each failure once for all the targets of a kernel that share it, up to `_MAX_REPORTS` failures.

    Each result's `error` is replaced too, so that JSON and JUnit output name the user's own file and line.
    """
    origins = {kernel.name: kernel.origin for kernel in kernels}
    alike: dict[tuple[str, Failure], list[ShardResult | LookupResult]] = {}
    for result in all_results:
        if result.failure and result.kernel:
            alike.setdefault((result.kernel, result.failure), []).append(result)
    for number, ((kernel, failure), results) in enumerate(alike.items()):
        text = report(failure, origins[kernel])
        for result in results:
            result.error = text
        if number < _MAX_REPORTS:
            print(f"{text}\n  ({kernel} for {', '.join(str(result.target) for result in results)})\n", file=sys.stderr)
    if len(alike) > _MAX_REPORTS:
        print(f"{len(alike) - _MAX_REPORTS} more failures: --json lists them all.\n", file=sys.stderr)
