"""`farm tune`, which times the configurations of a manifest's kernels on this machine, and writes down the winners."""

import contextlib
import fnmatch
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from api.cli import flags
from api.cli.farm_choice import FarmChoice
from api.cli.output import counted, print_json
from farm.errors import UsageError
from farm.project.manifest import read_project
from farm.spec.locations import anchored
from farm.spec.reports import printable
from workers.spec.per_argument import shapes_in, spelled
from workers.spec.tuning import Config

if TYPE_CHECKING:
    from farm.tuning.journal import Report
    from farm.tuning.tuner import Progress

_MAX_DROPPED = 20
# Where standard error is not a terminal, progress is a line this often.
_LINE_SECONDS = 5


def tune(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Tune only the kernels that match.")] = None,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Stop searching in this time.")] = 300,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", help="FILE.npy, NAME=FILE.npy or FILE.npz. Default: random.")
    ] = None,
    shapes: Annotated[str, typer.Option(help="Of dynamic arguments, as in '0=[8,512],1=[8]'.")] = "",
    size: Annotated[int | None, typer.Option(min=1, help="Of every other dynamic dimension.")] = None,
    patience: Annotated[float, typer.Option(min=0.1, max=1e6, help="Extra seconds before a candidate hangs.")] = 10,
    afresh: Annotated[bool, typer.Option("--afresh", help="Measure again what earlier runs have measured.")] = False,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    priority: flags.Priority = 0,
    as_json: flags.Json = False,
) -> None:
    """Find the fastest configuration of each kernel on this machine, and write farm.tuning.toml."""
    from farm.deploy.array_files import read_inputs
    from farm.tuning.inputs import Inputs
    from farm.tuning.tuner import Tuner

    if math.isnan(budget + patience):
        raise UsageError("--budget and --patience take numbers of seconds")
    try:
        given = Inputs(files=inputs or [], shapes=spelled(shapes_in(shapes)), size=size)
    except ValueError as error:
        raise UsageError(f"--shapes: {error}") from None
    # A file that cannot be read is reported before anything is built.
    read_inputs(given.files)
    project = read_project(manifest, targets or ())
    file, names = project.tuning, [kernel.name for kernel in project.kernels]
    chosen = {name for pattern in only or ["*"] for name in _matching(names, pattern)}
    choice = FarmChoice.from_flags(server, store, db, jobs, priority=priority, project=project.name)
    before, started, reports = dict(file.winners), time.monotonic(), []
    for kernel, target in [shard for shard in before if shard[0] not in names]:
        file.replace(kernel, target, {})
    try:
        with choice.open() as farm, _progress_display() as (show, say):
            tuner = Tuner(farm, file, anchored(choice.settings.home), budget, given, patience, afresh, show)
            for report in tuner.tune([kernel for kernel in project.kernels if kernel.name in chosen]):
                reports.append(report)
                if not as_json and report.state != "skipped":
                    say(printable("\n".join(_lines(report))))
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("What had been measured is kept. Run `farm tune` again to go on.")
        raise
    seconds, is_changed = time.monotonic() - started, file.winners != before
    if as_json:
        print_json({"file": str(file.path), "is_changed": is_changed, "seconds": round(seconds, 3), "results": reports})
    else:
        written = f"Wrote {file.path}: commit it." if is_changed else "The tuning file needs no change."
        more = [] if all(each.is_complete for each in reports) else ["There is more to try: run `farm tune` again."]
        print(*map(printable, _skipped(reports)), " ".join([_counts(reports, seconds), written, *more]), sep="\n")
    if any(each.state == "failed" for each in reports) or all(each.state == "skipped" for each in reports):
        raise typer.Exit(1)


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    if not (matches := [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
        raise UsageError(f"--only {pattern!a} matches none of the manifest's kernels")
    return matches


def _lines(report: "Report") -> Iterator[str]:
    shard, tried = f"{report.kernel} for {report.target}", counted(report.tried, "candidate")
    if report.seconds is None:
        yield f"{shard} cannot be tuned: {report.reason}"
    elif report.winners:
        times = f"from {_time(report.seconds)} to {_time(report.seconds / report.speedup)}"
        yield f"{shard}: {report.speedup:.2f} times as fast, {times}, after {tried}"
    else:
        yield f"{shard}: the default stays, at {_time(report.seconds)}, after {tried}"
    for name, winner in report.winners.items():
        yield f"  {winner.speedup:.2f}  {name}  {winner.shape}  {_settings(winner.config)}"
    for each in report.dropped[:_MAX_DROPPED]:
        yield f"  dropped  {each.name}  {_settings(each.config)}: it {each.reason}"
    if len(report.dropped) > _MAX_DROPPED:
        yield f"  and {len(report.dropped) - _MAX_DROPPED:,} more were dropped: --json lists them all"
    yield from (f"  note: {note}" for note in report.notes)


def _skipped(reports: Sequence["Report"]) -> Iterator[str]:
    """Yield one line for each target and reason, since a library has hundreds of shards for a GPU that is not here."""
    alike: dict[tuple[str, str], list[str]] = {}
    for each in reports:
        if each.state == "skipped":
            alike.setdefault((each.target, each.reason), []).append(each.kernel)
    for (target, reason), names in alike.items():
        yield f"Skipped {names[0] if len(names) == 1 else counted(len(names), 'kernel')} for {target}: {reason}"


def _counts(reports: Sequence["Report"], seconds: float) -> str:
    states = [each.state for each in reports]
    counts = f"{states.count('tuned'):,} tuned, {states.count('default'):,} left at the default"
    others = "".join(f", {states.count(state):,} {state}" for state in ("skipped", "failed") if state in states)
    return f"{counted(len(reports), 'shard')} in {seconds:.1f} s: {counts}{others}."


def _settings(config: Config) -> str:
    return " ".join(str(value) if name == "schedule" else f"{name}={value}" for name, value in config.items())


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


@contextlib.contextmanager
def _progress_display() -> Iterator[tuple[Callable[["Progress"], None], Callable[[str], None]]]:
    """Yield a function that shows progress on standard error, and one that prints a result without garbling that."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    # It is drawn only between measurements, since a thread that redrew it would disturb them.
    live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
    printed_at = time.monotonic()

    def show(progress: "Progress") -> None:
        nonlocal printed_at
        counts = f", {progress.tried:,} of {progress.tried + progress.untried:,} candidates tried" * bool(
            progress.tried
        )
        line = printable(f"{progress.kernel} for {progress.target}: {progress.step}{counts}")
        if sys.stderr.isatty():
            live.start()
            live.update(Text(line), refresh=True)
        elif time.monotonic() - printed_at > _LINE_SECONDS:
            printed_at = time.monotonic()
            print(line, file=sys.stderr)

    def say(text: str) -> None:
        live.stop()
        print(text, flush=True)

    try:
        yield show, say
    finally:
        live.stop()
