"""Reads `check.toml`, which lies beside a manifest and says how to check and time some of its kernels.

    [attention]
    ranges = [[-2, 2], [-2, 2], [-1, 1]]
    tolerance = 0.01

Only packing reads it. What the check itself needs of it goes into each kernel's cases.
"""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, TypeAdapter, ValidationError

from farm.errors import UsageError

SETTINGS = "check.toml"


class Settings(BaseModel, extra="forbid", frozen=True):
    # Each argument's values are drawn evenly from its range. Such a kernel gets no NaNs or infinities.
    ranges: list[tuple[float, float]] | None = None
    # Each entry is one case, and has a shape for each argument.
    shapes: list[list[list[NonNegativeInt]]] | None = None
    # A float may be off by this share of its own magnitude plus its result's root mean square, which suits sums.
    tolerance: PositiveFloat | None = None
    # These three are for a timed kernel: the operations in one call, and the share of a rate that it should reach.
    flops: PositiveFloat | None = None
    goal: PositiveFloat | None = None
    goal_of: Literal["a copy", "PyTorch"] = "a copy"


def read_settings(manifest: Path, kernels: Collection[str]) -> dict[str, Settings]:
    """Return the settings that lie beside a manifest's file, by the names of its kernels."""
    if not (path := manifest.with_name(SETTINGS)).exists():
        return {}
    try:
        settings = TypeAdapter(dict[str, Settings]).validate_python(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    if unknown := sorted(settings.keys() - kernels):
        raise UsageError(f"{path}: {manifest.name} has no kernel named '{unknown[0]}'")
    return settings
