"""`farm build` and `farm compile`, which turn a manifest or source files into kernels for `api.cli.build_steps`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.build_steps import Build
from api.cli.farm_choice import FarmChoice
from api.cli.overwrite_checks import LOCK_FILE, clear_report
from farm.ci.lock_file import read_lock, write_lock
from farm.errors import UsageError
from farm.frontends.languages.front_end import SourceFile
from farm.frontends.languages.kernels import kernels_in, language_of
from farm.frontends.source_files import kernel_from_file
from farm.project.manifest import manifest_file, read_project
from farm.project.tuning_file import read_tuning
from farm.spec.kernels import Kernel, check_shard_count, read_source, resolve_targets
from workers.spec.languages.cuda import Cuda


def build_manifest(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    output: flags.Output = None,
    link: flags.Link = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    priority: flags.Priority = 0,
    dump_stages: flags.DumpStages = None,
    as_json: flags.Json = False,
    cached_only: flags.CachedOnly = False,
    check: flags.Check = False,
    read_only: flags.ReadOnly = False,
    fallback: flags.Fallback = None,
    junit: flags.Junit = None,
    emulate: flags.Emulate = False,
    locked: Annotated[bool, typer.Option("--locked", help="Fail unless the bytes are those in the lock file.")] = False,
    writes_lock: Annotated[bool, typer.Option("--write-lock", help="Write the lock file, if all goes well.")] = False,
    lock_file: Annotated[Path | None, typer.Option(dir_okay=False, help="Default: farm.lock for farm.toml.")] = None,
) -> None:
    """Build the kernels of a manifest."""
    clear_report(junit)
    if locked and writes_lock:
        raise UsageError("--locked verifies the lock file and --write-lock replaces it: give one of them")
    if lock_file and not (locked or writes_lock):
        raise UsageError("--lock-file needs --locked or --write-lock")
    project, kernels, graphs, _ = read_project(manifest, targets or ())
    if emulate:
        kernels = list(map(_emulated, kernels))
    lock_file = lock_file or manifest_file(manifest).with_suffix(".lock")
    if writes_lock:
        LOCK_FILE.check_replaceable(lock_file)
    # With -t, this build speaks for only some of the lock file's targets, so --write-lock must keep the others.
    keeps_other_targets = writes_lock and targets and lock_file.exists()
    lock = read_lock(lock_file) if locked or keeps_other_targets else None
    if lock and locked:
        lock.check_for_leftovers(kernels, lock_file, has_all_targets=not targets)
    farm_choice = FarmChoice.from_flags(
        server, store, db, jobs, priority=priority, has_fallback=bool(fallback), is_read_only=read_only, project=project
    )
    build = Build(kernels, farm_choice, output, cached_only, check, lock if locked else None, graphs, link, writes_lock)
    status = build.run(dump_stages, junit, as_json)
    if status.state != "succeeded":
        raise typer.Exit(1)
    if writes_lock:
        write_lock(lock_file, status, lock)
        if not as_json:
            print(f"Wrote {lock_file}.")


def _emulated(kernel: Kernel) -> Kernel:
    shards = {target: options.model_copy(update={"emulate": True}) for target, options in kernel.shards.items()}
    return dataclasses.replace(kernel, shards=shards)


def compile_files(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(help="MLIR, jax.export, .pt2, .onnx or .cu files.")],
    targets: flags.Targets = None,
    output: flags.Output = None,
    weights: flags.Weights = None,
    link: flags.Link = None,
    dump_stages: flags.DumpStages = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    priority: flags.Priority = 0,
    as_json: flags.Json = False,
    cached_only: flags.CachedOnly = False,
    check: flags.Check = False,
    read_only: flags.ReadOnly = False,
    fallback: flags.Fallback = None,
    junit: flags.Junit = None,
    define: flags.Define = None,
    include_dir: flags.IncludeDir = None,
    instantiate: flags.Instantiate = None,
    cuda_flag: flags.CudaFlag = None,
    tuning_file: flags.TuningFile = None,
    entry: flags.Entry = None,
    tile_sizes: flags.TileSizes = None,
    unroll_factors: flags.UnrollFactors = None,
    max_supported_rank: flags.MaxSupportedRank = None,
    enable_ftz: flags.EnableFtz = False,
    index_64bit: flags.Index64Bit = False,
    device: flags.Device = None,
    host_triple: flags.HostTriple = None,
    argument_shapes: flags.ArgumentShapes = None,
    argument_values: flags.ArgumentValues = None,
    jit: flags.Jit = False,
    jit_i64_indexed_for_large_tensors: flags.JitI64 = False,
    specialize: flags.Specialize = None,
    max_variants: flags.MaxVariants = None,
    vectorize: flags.Vectorize = True,
    vector_size: flags.VectorSize = None,
    peel: flags.Peel = None,
    fuse_fill: flags.FuseFill = True,
    reduction_1d_tile_size: flags.Reduction1dTileSize = None,
    reduction_2d_tile_sizes: flags.Reduction2dTileSizes = None,
    codegen_transpose: flags.CodegenTranspose = True,
    approximate_math: flags.ApproximateMath = True,
    multithread: flags.Multithread = True,
    pack_weights: flags.PackWeights = True,
    emulate: flags.Emulate = False,
    embed_memref_prints: flags.EmbedMemrefPrints = False,
    print_ptx: flags.PrintPtx = False,
    print_llvmir: flags.PrintLlvmir = False,
) -> None:
    """Compile source files, for `host` unless -t says otherwise."""
    clear_report(junit)
    # The compile options look unused, but are read from `context`.
    resolved, options = resolve_targets(targets or "host"), flags.options_from(context)
    if not resolved:
        raise UsageError("-t names no target. `farm targets` lists them.")
    check_shard_count(len(files) * len(resolved))
    keys, languages = (
        flags.cuda_keys(define, include_dir, instantiate, cuda_flag),
        {each: language_of(each) for each in files},
    )
    if keys and Cuda not in languages.values():
        raise UsageError("-D, -I, --instantiate and --cuda-flag are for .cu files")
    kernels: list[Kernel] = []
    for file, language in languages.items():
        if language:
            source, own = SourceFile(str(file), read_source(file), file), keys if language is Cuda else {}
            kernels += kernels_in(language, source, dict.fromkeys(resolved, own), dict.fromkeys(resolved, options))
        else:
            kernels.append(kernel_from_file(file, resolved, options, weights or None))
    if tuning_file:
        kernels = list(map(read_tuning(tuning_file).applied_to, kernels))
    farm_choice = FarmChoice.from_flags(
        server, store, db, jobs, priority=priority, has_fallback=bool(fallback), is_read_only=read_only
    )
    build = Build(kernels, farm_choice, output, cached_only, check, link=link)
    if build.run(dump_stages, junit, as_json).state != "succeeded":
        raise typer.Exit(1)
