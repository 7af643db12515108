"""`farm build` and `farm compile`."""

import contextlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.farms import open_farm, show_debugging
from api.cli.progress import counts, progress_bar, show_failures
from api.cli.tables import counted
from farm.building import Farm, build_and_deliver, write_outputs
from farm.errors import UsageError
from farm.kernels import Kernel, check_shard_count, kernel_from_file, resolve_targets
from farm.manifest import read_manifest
from farm.status import JobStatus

_INTERRUPTED = 130


def build_manifest(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    output: flags.Output = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    priority: flags.Priority = 0,
    dump_stages: flags.DumpStages = None,
    as_json: flags.Json = False,
) -> None:
    """Build the kernels of a manifest."""
    kernels = read_manifest(manifest, targets or ())
    _build(open_farm(server, store, db, jobs, priority), kernels, output, dump_stages, as_json)


def compile_files(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(help="MLIR sources, a kernel each.")],
    targets: flags.Targets = None,
    output: flags.Output = None,
    dump_stages: flags.DumpStages = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    priority: flags.Priority = 0,
    as_json: flags.Json = False,
    entry: flags.Entry = None,
    tile_sizes: flags.TileSizes = None,
    unroll_factors: flags.UnrollFactors = None,
    max_supported_rank: flags.MaxSupportedRank = None,
    enable_ftz: flags.EnableFtz = False,
    index_64bit: flags.Index64Bit = False,
    device: flags.Device = None,
    host_triple: flags.HostTriple = None,
    embed_memref_prints: flags.EmbedMemrefPrints = False,
    print_ptx: flags.PrintPtx = False,
    print_llvmir: flags.PrintLlvmir = False,
) -> None:
    """Compile source files, for `host` unless -t says otherwise."""
    resolved, options = resolve_targets(targets or "host"), flags.options_from(context)
    if not resolved:
        raise UsageError("-t names no target. `farm targets` lists them.")
    check_shard_count(len(files) * len(resolved))
    kernels = [kernel_from_file(file, resolved, options) for file in dict.fromkeys(files)]
    _build(open_farm(server, store, db, jobs, priority), kernels, output, dump_stages, as_json)


def build_with_progress(farm: Farm, kernels: Sequence[Kernel], output: Path | None) -> JobStatus:
    def deliver(status: JobStatus) -> None:
        if output:
            write_outputs(farm, status, output)

    try:
        with progress_bar() as on_progress:
            status, _ = build_and_deliver(farm, kernels, deliver, on_progress)
    except KeyboardInterrupt:
        print("Interrupted. What had finished is in the cache.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    show_failures(status, kernels)
    return status


def _build(
    opened: contextlib.AbstractContextManager[Farm],
    kernels: Sequence[Kernel],
    output: Path | None,
    dumps: Path | None,
    as_json: bool,
) -> None:
    started = time.monotonic()
    with opened as farm:
        if output:
            output.mkdir(parents=True, exist_ok=True)
        status = build_with_progress(farm, kernels, output)
    show_debugging(kernels, dumps)
    seconds = time.monotonic() - started
    if as_json:
        outcome = status.model_dump(mode="json", exclude={"next_offset": True, "results": {"__all__": {"metadata"}}})
        print(json.dumps({**outcome, "seconds": round(seconds, 3)}))
    else:
        where = f"Files are in {output}." if output else "Give -o DIR to write the files."
        shards = counted(status.shards, "shard")
        print(
            f"{shards} in {seconds:.1f} s: {counts(status)}. {where if status.failed < status.shards else ''}".strip()
        )
    raise typer.Exit(0 if status.state == "succeeded" else 1)
