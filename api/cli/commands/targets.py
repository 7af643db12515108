"""`farm targets`."""

import json
import textwrap
from dataclasses import asdict

from api.cli import flags
from farm.runtime import machine
from workers.spec.targets import TARGETS, Kind

_HEADINGS: dict[Kind, str] = {
    "cubin": "NVIDIA, as a cubin",
    "ptx": "NVIDIA, as PTX",
    "hsaco": "AMD, as an hsaco",
    "cpu": "CPUs, as a shared library and an object file",
    "sim": "The GPU kernels, simulated on the CPU with 32 or 64 lanes",
}


def list_targets(as_json: flags.Json = False) -> None:
    """List what can be built for."""
    host = machine.cpu_targets()[0]
    if as_json:
        print(json.dumps({"host": host, "targets": [asdict(target) for target in TARGETS.values()]}))
        return
    for kind, heading in _HEADINGS.items():
        names = " ".join(name for name, target in TARGETS.items() if target.kind == kind)
        print(heading, textwrap.indent(textwrap.fill(names, 96, break_on_hyphens=False), "  "), sep="\n")
    print(f"On this machine, host means {host}.")
