"""The result of a GPU backend's device stage: an image or one kernel's `object`, and the metadata of its functions."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from workers.compiler.schedules.gpu.stage import DeviceFunction


@dataclass(frozen=True)
class Usage:
    """The resources of one device function. A figure is None if a later tool, such as the driver, decides it."""

    registers: int | None = None
    shared_memory: int | None = 0
    spill_bytes: int | None = None
    stack_bytes: int | None = None


@dataclass(frozen=True)
class Image:
    artifacts: dict[str, bytes]
    functions: list[dict[str, Any]]
    # This makes the assembly or the assembler's report. It is called only for a dump.
    listing: Callable[[], str]

    def __str__(self) -> str:
        return self.listing()


def describe(functions: tuple[DeviceFunction, ...], usage: Callable[[str], Usage]) -> list[dict[str, Any]]:
    """Return the `device_functions` of metadata.json. `usage` takes a function's name."""
    return [asdict(function) | asdict(usage(function.name)) for function in functions]
