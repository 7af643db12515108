"""`farm pack-check`, which packs built kernels and their CPU results into one file that checks them on a real GPU."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.build_steps import Build
from api.cli.farm_choice import FarmChoice
from farm.errors import UsageError
from farm.project.manifest import manifest_file, read_manifest
from farm.runtime import machine
from farm.spec.kernels import Kernel

# This manifest may lie beside the timed one. Its kernels are smaller versions, which are cheaper to run on the CPU.
_SMALLER = "smaller.toml"


def pack_check(
    manifests: Annotated[
        list[Path] | None, typer.Argument(help="Manifests or their folders. Default: farm.toml.", show_default=False)
    ] = None,
    targets: flags.Targets = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("gpu-check.pyz"),
    timed: Annotated[Path | None, typer.Option(help="Another manifest, whose kernels are timed as well.")] = None,
    jobs: flags.Jobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
) -> None:
    """Pack manifests' kernels, with inputs and expected values, to check on a GPU without the compiler."""
    from farm.measuring.check_packing import Built, check_timeable, pack
    from farm.measuring.check_settings import Settings, read_settings
    from farm.measuring.check_timing import PEERS
    from farm.runtime import load

    def read(*paths: Path) -> tuple[dict[str, Kernel], dict[str, Settings]]:
        kernels: dict[str, Kernel] = {}
        settings: dict[str, Settings] = {}
        for path in paths:
            # A kernel in another language than MLIR has no CPU build to give its expected values.
            listed = read_manifest(path, targets or ())
            found = {each.name: each for each in listed if not any(one.language for one in each.shards.values())}
            if twice := sorted(found.keys() & kernels):
                raise UsageError(f"two manifests have a kernel named '{twice[0]}'")
            kernels |= found
            settings |= read_settings(manifest_file(path), found)
        return kernels, settings

    kernels, settings = read(*(manifests or [Path("farm.toml")]))
    timed_kernels, timed_settings = read(timed) if timed else ({}, {})
    cpu, farm_choice = machine.cpu_targets()[0], FarmChoice.from_flags(server, store, db, jobs)
    smaller_file = manifest_file(timed).with_name(_SMALLER) if timed else None
    smaller = read_manifest(smaller_file, [cpu]) if smaller_file and smaller_file.exists() else []
    with tempfile.TemporaryDirectory() as scratch, farm_choice.open() as farm:

        def build(part: str, kernels: dict[str, Kernel], settings: dict[str, Settings], smaller: list[Kernel]) -> Built:
            """Build the kernels for their targets and, as references, for this CPU with the first target's options."""
            sources = (kernels | {each.name: each for each in smaller}).values()
            on_cpu = [dataclasses.replace(each, shards={cpu: next(iter(each.shards.values()))}) for each in sources]
            built, references = Path(scratch, part), Path(scratch, f"{part}-references")
            for wanted, folder in ((list(kernels.values()), built), (on_cpu, references)):
                status, _ = Build(wanted, farm_choice, folder).build_on(farm)
                if status.failed:
                    raise typer.Exit(1)
            return Built(built, {name: load(references / name) for name in kernels}, settings)

        to_time = build("timed", timed_kernels, timed_settings, smaller) if timed else None
        if to_time:
            check_timeable(to_time)
        checked = build("checked", kernels, settings, [])
        output.parent.mkdir(parents=True, exist_ok=True)
        left_out = pack(output, checked, to_time, manifest_file(timed).with_name(PEERS) if timed else None)
    if left_out:
        print(f"Left out, since they took none of the shapes tried: {', '.join(left_out)}")
    count, size = len(kernels) + len(timed_kernels) - len(left_out), output.stat().st_size / 1e6
    print(f"Packed {count:,} kernels into {size:.1f} MB. On the GPU's machine: python {output}")
