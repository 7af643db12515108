"""The shell commands that pages offer for copying."""

import re
import shlex
from typing import Any

from api.rest.request_models import EXAMPLE
from farm.inspection.builds import Build
from farm.inspection.sources import WITH_TABLE
from workers.spec.options import Options
from workers.spec.targets import TARGETS


def first_job(url: str) -> str:
    """Return commands that write a small kernel and build it on this server."""
    return (
        f"cat > tanh.mlir <<'END'\n{EXAMPLE}\nEND\nfarm compile tanh.mlir -t sm_80,gfx942 --server {shlex.quote(url)}"
    )


def reproduction(build: Build, source: str, url: str, *, needs_token: bool, suffix: str = "mlir") -> str:
    """Return commands that download a build's source, whose digest is `source`, and compile it with the same options.

    The file's name has part of the digest in it, so that it overwrites none of the user's files.
    """
    file = f"{re.sub(r'[^A-Za-z0-9_]+', '_', build.kernel)[:40]}-{source[:8]}.{suffix}"
    token = ' -H "Authorization: Bearer $FARM_TOKEN"' * needs_token
    command = ["farm", "compile", file, "-t", build.target, *option_flags(build), "--dump-stages", "stages"]
    if suffix == WITH_TABLE:
        # Only this server has the weights that the source names.
        command += ["--server", url]
    return f"curl -fsS{token} -o {file} {shlex.quote(f'{url}/v1/blobs/{source}')} &&\n{shlex.join(command)}"


def changed_options(build: Build) -> dict[str, Any]:
    """Return those of a build's options that are in its key and are not at their defaults."""
    assert isinstance(build.options, Options)
    defaults = Options().keyed(target := TARGETS[build.target])
    return {name: value for name, value in build.options.keyed(target).items() if value != defaults.get(name, value)}


def option_flags(build: Build) -> list[str]:
    """Return the flags of `farm compile` that give a build's options."""
    flags = []
    for name, value in changed_options(build).items():
        if isinstance(value, dict):
            value = [f"{field}={figure}" for field, figure in value.items() if figure is not None]
        listed = ",".join(map(str, value)) if isinstance(value, list) else value
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        flags.append(flag if isinstance(value, bool) else f"{flag}={listed}")
    return flags
