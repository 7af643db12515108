"""Turns a recipe into a kernel to build.

A recipe is what a linked JIT kernel holds in place of code: a JSON document with its IR and its options. farm.c pipes
it to `farm jit`, which builds it for the device that the program found.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from farm.errors import ArtifactError
from farm.spec.kernels import Kernel, Origin, parse_options, resolve_targets
from workers.spec.links import JIT_IDENTIFIER
from workers.spec.targets import TARGETS, nearest_target


class _Recipe(BaseModel):
    format: Literal[1]
    source: str
    # These are the options of each target that the kernel was built for.
    options: dict[str, dict[str, Any]] = Field(min_length=1)


def kernel_for(recipe: bytes, device: str, *, index_64bit: bool) -> Kernel:
    """Return the recipe's kernel, for the target that is nearest to the architecture `device`."""
    try:
        parsed = _Recipe.model_validate_json(recipe)
    except ValidationError:
        raise ArtifactError("the kernel's IR is damaged, or is from a later kernel-farm than this one") from None
    (target,) = resolve_targets(nearest_target(device))
    # The options are those of this target, or else of one of the same vendor, or else the first.
    closest = max(parsed.options, key=lambda name: (name == target, _vendor(name) == _vendor(target)))
    changes = {"jit": False, "specialize": "needed", **({"index_64bit": True} if index_64bit else {})}
    # Without `host_triple`, the host code is for this machine.
    options = {name: value for name, value in parsed.options[closest].items() if name != "host_triple"} | changes
    source = parsed.source.encode()
    return Kernel(JIT_IDENTIFIER, source, {target: parse_options(options)}, Origin("<the kernel's IR>", source))


def _vendor(target: str) -> str:
    return TARGETS[target].backend.vendor if target in TARGETS else ""
