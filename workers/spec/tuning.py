"""The option `tuning`, which picks a configuration for some of a program's kernels, and the list of what it may pick.

    {"farm_contraction_3f9c0a12e47b58d6": {"schedule": "BlockedMatmul", "tile_rows": 96}}

A kernel's name ends in a digest of what it computes and of its static shape, so an entry cannot reach another kernel.
A configuration only selects among those that the compiler offers. One that selects nothing is stale and ignored.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema

Setting = bool | int | float | str
Config = dict[str, Setting]

# With the option `for_tuning`, a CPU's library has this function. It returns the address of a 64-bit integer for each
# of the metadata's `candidates`: the nanoseconds that this kernel has run for.
TIMERS = "farm_kernel_timers"
MAX_SETTING_LENGTH = 256
_MAX_KERNELS, _MAX_SETTINGS = 65_536, 64
_NAME = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)


class Tunable(BaseModel):
    """One kernel of a program, and the configurations that are offered for it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    # This has the extents of its loops, such as "4x?x256", for a person to read.
    shape: str
    # This estimates its share of the time, where that cannot be measured.
    work: int = 1
    default: Config
    others: list[Config] = []
    # A knob lists changes to the default that exclude each other. Any mix of one change from each knob is offered too.
    knobs: list[list[Config]] = []


def spelled(config: Mapping[str, object]) -> str:
    """Return text that is equal only for equal configurations. Python's own comparison takes True for 1."""
    return json.dumps(config, sort_keys=True)


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{name!a:.120} is not a name of at most 100 letters, digits and underscores")
    return name


def check_config(given: object) -> Config:
    """Return a configuration if it has the right form. Only the compiler knows whether it is offered."""
    if not isinstance(given, Mapping) or not 0 < len(given) <= _MAX_SETTINGS:
        raise ValueError(f"a configuration is a table of 1 to {_MAX_SETTINGS} settings")
    for name, value in given.items():
        check_name(name)
        is_text = (
            isinstance(value, str) and len(value) <= MAX_SETTING_LENGTH and value.isascii() and value.isprintable()
        )
        if not (is_text or (isinstance(value, int | float) and abs(value) < 2**63)):
            raise ValueError(f"the setting `{name}` is not a number of 64 bits, a boolean or a short text in ASCII")
    return dict(given)


def normal_form(given: object) -> tuple[tuple[str, str], ...]:
    """Turn a table of configurations into sorted pairs of a name and JSON, which can be hashed as options must be."""
    if given in (None, (), []):
        return ()
    if not isinstance(given, Mapping) or len(given) > _MAX_KERNELS:
        raise ValueError(f"give a table from the names of at most {_MAX_KERNELS:,} kernels to their configurations")
    return tuple(sorted((check_name(name), spelled(check_config(config))) for name, config in given.items()))


def configs_in(tuning: tuple[tuple[str, str], ...]) -> dict[str, Config]:
    return {name: json.loads(config) for name, config in tuning}


Tuning = Annotated[
    tuple[tuple[str, str], ...],
    BeforeValidator(normal_form),
    PlainSerializer(configs_in),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": "object"}}),
]
