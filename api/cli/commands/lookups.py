"""`farm lookup` and `farm explain`, which report a manifest's hits and misses without compiling."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import typer

from api.cli import flags
from api.cli.farm_choice import FarmChoice
from api.cli.model_lines import explained_models
from api.cli.output import counted, print_json
from api.cli.progress import report_failures
from api.cli.tuning_lines import stale_lines, tuned_lines
from farm.project.manifest import read_manifest, read_project
from farm.spec.reports import printable
from farm.spec.status import Cause, ExplainedResult, Explanation, Lookup, LookupResult

_MAX_LISTED, _MAX_LISTED_ALIKE = 50, 10
# Asking a bucket for the blobs of this many shards takes about as long as starting the command.
_MAX_CHECKED_SHARDS = 100


def lookup(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Say what a build would find in the cache, and compile nothing. Exits with 1 unless all is there."""
    kernels = read_manifest(manifest, targets or ())
    with FarmChoice.from_flags(server, store, db).open() as farm:
        is_small = sum(len(kernel.shards) for kernel in kernels) <= _MAX_CHECKED_SHARDS
        found = farm.look_up(kernels, check_blobs="try" if is_small else "never")
    report_failures(found.results, kernels)
    if as_json:
        print_json(found)
    else:
        for line in _kernel_lines([result for result in found.results if result.state == "miss"], _MAX_LISTED):
            print(f"miss: {line}")
        print(_summary(found))
    raise typer.Exit(0 if found.hits == found.shards else 1)


def explain(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """For each miss, say how it differs from that kernel's last build. List each model's kernels."""
    project, kernels, *_ = read_project(manifest, targets or ())
    with FarmChoice.from_flags(server, store, db, project=project).open() as farm:
        found = farm.explain_misses(kernels)
        tuned = [kernel for kernel in kernels if any(options.tuning for options in kernel.shards.values())]
        described = farm.look_up(tuned, with_metadata=True).results if tuned and not as_json else []
    report_failures(found.results, kernels)
    if as_json:
        print_json(found)
        return
    # Misses are grouped by their causes, since after an upgrade thousands of shards have the same ones.
    alike: dict[str, list[ExplainedResult]] = {}
    for result in found.results:
        if result.state == "miss":
            alike.setdefault("\n".join(map(_describe, result.causes)), []).append(result)
    for causes, results in alike.items():
        print(*_kernel_lines(results, _MAX_LISTED_ALIKE), printable(textwrap.indent(causes, "  ")), "", sep="\n")
    for paragraph in explained_models(found.results):
        print(paragraph)
    for line in (*tuned_lines(described), *stale_lines(described)):
        print(line)
    print(_summary(found))


def _describe(cause: Cause) -> str:
    return f"{cause.message}:\n{textwrap.indent(cause.diff, '  ')}" if cause.diff else cause.message


def _kernel_lines(results: Iterable[LookupResult], limit: int) -> list[str]:
    """Return a line for each kernel with its targets, up to `limit` of them."""
    targets: dict[str | None, list[str]] = {}
    for result in results:
        targets.setdefault(result.kernel, []).append(result.target or "")
    lines = [printable(f"{kernel} for {', '.join(names)}") for kernel, names in targets.items()]
    if len(lines) > limit:
        return [*lines[:limit], f"and {counted(len(lines) - limit, 'more kernel')}: --json lists them all"]
    return lines


def _summary(found: Lookup | Explanation) -> str:
    failing = sum(result.state == "failed" for result in found.results)
    to_bind = sum(result.is_program_cached for result in found.results)
    to_compile = found.shards - found.hits - failing - to_bind
    weights = f", {to_bind:,} with new weights only" if to_bind else ""
    known = f", {failing:,} known to fail" if failing else ""
    return f"{counted(found.shards, 'shard')}: {found.hits:,} cached{weights}, {to_compile:,} to compile{known}."
