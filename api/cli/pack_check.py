"""`farm pack-check`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.building import Build
from api.cli.farms import Place
from farm import machine
from farm.manifest import read_manifest


def pack_check(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("gpu-check.pyz"),
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
) -> None:
    """Pack a manifest's kernels, with inputs and expected values, to check on a GPU without the compiler."""
    from farm.check_packing import pack
    from farm.runtime import load

    kernels = read_manifest(manifest, targets or ())
    cpu = machine.cpu_targets()[0]
    on_cpu = [dataclasses.replace(kernel, shards={cpu: next(iter(kernel.shards.values()))}) for kernel in kernels]
    place = Place.of(server, store, db, jobs)
    with tempfile.TemporaryDirectory() as scratch, place.open() as farm:
        built, references = Path(scratch, "built"), Path(scratch, "references")
        if Build(kernels, place, built).on(farm)[0].failed or Build(on_cpu, place, references).on(farm)[0].failed:
            raise typer.Exit(1)
        output.parent.mkdir(parents=True, exist_ok=True)
        left_out = pack(output, built, {kernel.name: load(references / kernel.name) for kernel in kernels})
    if left_out:
        print(f"Left out, since they took none of the shapes tried: {', '.join(left_out)}")
    size = output.stat().st_size / 1e6
    print(f"Packed {len(kernels) - len(left_out):,} kernels into {size:.1f} MB. On the GPU's machine: python {output}")
