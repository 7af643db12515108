"""`farm.load`: picks a target from a kernel's folder, and makes a `Program` of its files."""

import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import ArtifactError, RunError
from farm.runtime import machine
from farm.runtime.artifact_folder import (
    METADATA,
    Description,
    open_weight,
    read_artifacts,
    read_descriptions,
    weights_among,
)
from farm.runtime.devices.weights import WeightLoader

if TYPE_CHECKING:
    from farm.runtime.program import Program

# Without a named target, the kinds are tried in this order.
_PREFERENCE = ("cubin", "hsaco", "ptx", "cpu", "sim")


def load(path: str | os.PathLike[str], target: str | None = None, *, emulate: bool = False) -> "Program":
    """Load a kernel's folder: the named target, or else the best one that this machine can run.

    The best one is found by loading each in turn. A named target is not loaded yet, so a machine that cannot run it
    finds out at the first call. With `emulate`, a GPU target's code runs on the CPU. Unless it is a JIT kernel, it must
    have been built with that option.
    """
    # Defining a program's classes takes as long as all the other imports together, so it waits for the first load.
    from farm.runtime.program import can_be_emulated

    folder = _kernel_folder(Path(path))
    descriptions, loader = read_descriptions(folder), WeightLoader(functools.partial(open_weight, folder))
    try:
        if target is not None:
            return _program(folder, _named(descriptions, target.strip().lower(), folder), loader, emulate)
        # This maps each reason for a refusal to the targets that were refused for it.
        reasons: dict[str, list[str]] = {}
        emulable = [each for each in descriptions.values() if emulate and can_be_emulated(each)]
        for description in sorted(emulable or descriptions.values(), key=_preference):
            program = _program(folder, description, loader, emulate)
            try:
                program._check_machine()
            except RunError as error:
                reasons.setdefault(str(error), []).append(program.target)
            else:
                return program
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ArtifactError(f"{folder / METADATA} is damaged") from None
    listed = "".join(f"\n  {', '.join(targets)}: {reason}" for reason, targets in reasons.items())
    raise ArtifactError(f"this machine can run none of the targets in {folder}:{listed}")


def _kernel_folder(path: Path) -> Path:
    """Return the kernel's own folder. `path` may also be a build's output folder, if that holds just one kernel."""
    inner = [] if (path / METADATA).exists() else sorted(each.parent for each in path.glob(f"*/{METADATA}"))
    if len(inner) > 1:
        raise ArtifactError(f"{path} holds {len(inner)} kernels: load one of them, such as {inner[0]}")
    return inner[0] if inner else path


def _named(descriptions: dict[str, Description], target: str, folder: Path) -> Description:
    """Return a target's description. `host` is the best CPU target that runs here, or else a JIT kernel for a CPU."""
    for name in machine.cpu_targets() if target == "host" else [target]:
        if name in descriptions:
            return descriptions[name]
    for description in descriptions.values() if target == "host" else ():
        if description["kind"] == "cpu" and "jit" in description:
            return description
    raise ArtifactError(f"{folder} was not built for {target}; it holds {', '.join(descriptions)}")


def _preference(description: Description) -> tuple[int, int, int]:
    """Sort by kind, and then with the newest architecture first. The driver refuses any that does not fit."""
    target = description["target"]
    version = int(re.sub(r"\D", "", target) or 0)
    # Of two names with the same digits, the longer is the more specific, as sm_90a is beside sm_90.
    return _PREFERENCE.index(description["kind"]), -version, -len(target)


def _program(folder: Path, description: Description, loader: WeightLoader, emulate: bool) -> "Program":
    from farm.runtime.program import Program

    artifacts, weights = read_artifacts(folder, description), loader.load(weights_among(description["artifacts"]))
    return Program(description, artifacts, weights, cached=True, emulate=emulate)
