"""`farm targets`, which lists the targets by the kind of file that each gives."""

import json
import textwrap
from dataclasses import asdict

from api.cli import flags
from farm.runtime import machine
from workers.spec.backends import BACKENDS
from workers.spec.targets import TARGETS

_JSON_FIELDS = ("name", "kind", "processor", "features", "device", "triple")


def list_targets(as_json: flags.Json = False) -> None:
    """List what can be built for."""
    host = machine.cpu_targets()[0]
    if as_json:
        rows = [{field: row[field] for field in _JSON_FIELDS} for row in map(asdict, TARGETS.values())]
        print(json.dumps({"host": host, "targets": rows}))
        return
    for backend in BACKENDS.values():
        names = " ".join(name for name, target in TARGETS.items() if target.backend is backend)
        print(backend.title, textwrap.indent(textwrap.fill(names, 96, break_on_hyphens=False), "  "), sep="\n")
    print(f"On this machine, host means {host}.")
