"""Lists the configurations that a tuner may try for a kernel, and finds the one that the option `tuning` asks for.

A configuration is never made from the option's values. It is picked from those that the schedules offer, by comparing
their settings, so no entry of a tuning file can make code that a schedule has not vouched for.
"""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cache.keys import digest_of
from workers.compiler.kernels import descriptions
from workers.compiler.kernels.kernel import Kernel, KernelGroup, LoopNest
from workers.compiler.schedules.schedule import Schedule, ScheduleT
from workers.spec.tuning import MAX_SETTING_LENGTH, Config, Setting, Tunable, Tuning, configs_in, spelled

# An estimate of work takes a dynamic size to be this large.
_TYPICAL_SIZE = 1024


@dataclass(frozen=True)
class Candidates:
    """The result of the stage `candidates`, which only a build with the option `for_tuning` has."""

    kernels: list[Tunable]

    def __str__(self) -> str:
        return "".join(f"{kernel.model_dump_json()}\n" for kernel in self.kernels)


def tuned_name(kernel: Kernel) -> str:
    """Return the name by which `tuning` knows a kernel. For a model's kernel that is its symbol."""
    if descriptions.is_named_by_contents(kernel):
        return kernel.name
    return descriptions.name_of(kernel, descriptions.describe(kernel, has_huge_tensors=False))


def requested_configs(kernels: Iterable[Kernel], tuning: Tuning) -> list[Config | None]:
    """Return what the option asks for each of these kernels."""
    configs = configs_in(tuning)
    return [configs.get(tuned_name(kernel)) if configs else None for kernel in kernels]


def matching(request: Config, offers: Iterable[ScheduleT], kernel: Kernel, target: object) -> Iterator[ScheduleT]:
    """Yield the offered configurations that have every requested setting, once their knobs have been set to suit."""
    for offer in offers:
        config = offer
        for knob in offer.knobs(kernel, target):
            if change := next((each for each in knob if _has_all(request, each)), None):
                config = dataclasses.replace(config, **change)
        if _has_all(settings_of(config), request):
            yield config


def tunable(name: str, kernel: Kernel, default: ScheduleT, offers: Iterable[ScheduleT], target: object) -> Tunable:
    """Describe a kernel for the tuner. `offers` may include the default."""
    own = settings_of(default)
    knobs = [[change for change in knob if not _has_all(own, change)] for knob in default.knobs(kernel, target)]
    others = [settings_of(each) for each in dict.fromkeys(offers) if each != default]
    nests = [each.kernel for each in kernel.members] if isinstance(kernel, KernelGroup) else [kernel]
    shapes = list(map(_shape_of, nests))
    return Tunable(
        name=name,
        shape=", ".join("x".join("?" if size is None else str(size) for size in shape) for shape in shapes),
        work=sum(math.prod(_TYPICAL_SIZE if size is None else size for size in shape) for shape in shapes),
        default=own,
        others=others,
        knobs=[knob for knob in knobs if knob],
    )


def settings_of(config: Schedule[Any, Any, Any]) -> Config:
    return {name: _setting(value) for name, value in config.to_json().items()}


def _setting(value: object) -> Setting:
    """Return a field as a number, a boolean or text. A nested one that is too long to read goes by its digest."""
    if isinstance(value, int | float):
        return value
    text = str(value) if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")
    return text if len(text) <= MAX_SETTING_LENGTH else f"{text[:120]}...{digest_of(text.encode())[:16]}"


def _has_all(settings: Mapping[str, object], some: Mapping[str, object]) -> bool:
    return spelled({name: settings.get(name) for name in some}) == spelled(some)


def _shape_of(kernel: Kernel) -> list[int | None]:
    """Return the extents of a kernel's loops, and then its reduction's length if it has one. None is a dynamic size."""
    if not isinstance(kernel, LoopNest):
        return [kernel.count if isinstance(kernel.count, int) else None]
    sizes = [size if isinstance(size, int) else None for size in kernel.extents or [kernel.count]]
    return [*sizes, kernel.body.max_terms] if kernel.body.reductions else sizes
