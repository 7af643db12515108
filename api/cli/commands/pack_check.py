"""`farm pack-check`, which packs built kernels and their CPU results into one file that checks them on a real GPU."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.build_steps import Build
from api.cli.farm_choice import FarmChoice
from farm.project.manifest import manifest_file, read_manifest
from farm.runtime import machine
from farm.spec.kernels import Kernel


def pack_check(
    manifest: flags.Manifest = Path("farm.toml"),
    targets: flags.Targets = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("gpu-check.pyz"),
    timed: Annotated[Path | None, typer.Option(help="A second manifest, whose kernels are timed as well.")] = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
) -> None:
    """Pack a manifest's kernels, with inputs and expected values, to check on a GPU without the compiler."""
    from farm.measuring.check_packing import Built, check_timeable, pack
    from farm.measuring.check_timing import PEERS
    from farm.runtime import load

    kernels, timed_kernels = (read_manifest(each, targets or ()) if each else [] for each in (manifest, timed))
    cpu, farm_choice = machine.cpu_targets()[0], FarmChoice.from_flags(server, store, db, jobs)
    with tempfile.TemporaryDirectory() as scratch, farm_choice.open() as farm:

        def build(kernels: list[Kernel], part: str) -> Built:
            """Build the kernels for their targets and, as references, for this CPU with the first target's options."""
            on_cpu = [dataclasses.replace(each, shards={cpu: next(iter(each.shards.values()))}) for each in kernels]
            built, references = Path(scratch, part), Path(scratch, f"{part}-references")
            for wanted, folder in ((kernels, built), (on_cpu, references)):
                status, _ = Build(wanted, farm_choice, folder).build_on(farm)
                if status.failed:
                    raise typer.Exit(1)
            return Built(built, {kernel.name: load(references / kernel.name) for kernel in kernels})

        to_time = build(timed_kernels, "timed") if timed else None
        for name, reference in to_time.references.items() if to_time else ():
            check_timeable(name, reference)
        checked = build(kernels, "checked")
        output.parent.mkdir(parents=True, exist_ok=True)
        left_out = pack(output, checked, to_time, manifest_file(timed).with_name(PEERS) if timed else None)
    if left_out:
        print(f"Left out, since they took none of the shapes tried: {', '.join(left_out)}")
    count, size = len(kernels) + len(timed_kernels) - len(left_out), output.stat().st_size / 1e6
    print(f"Packed {count:,} kernels into {size:.1f} MB. On the GPU's machine: python {output}")
