"""What the device stages hand on."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from workers.compiler.schedules.gpu.stage import Geometry
from workers.compiler.tools import llvm


@dataclass(frozen=True)
class Optimized:
    module: llvm.Module
    functions: tuple[Geometry, ...]

    def __str__(self) -> str:
        return str(self.module)


@dataclass(frozen=True)
class Usage:
    """What one device function takes. None where the target leaves that to a later tool."""

    registers: int | None = None
    shared_memory: int | None = 0
    spill_bytes: int | None = None
    stack_bytes: int | None = None


@dataclass(frozen=True)
class Image:
    artifacts: dict[str, bytes]
    functions: list[dict[str, Any]]
    # The assembly or the assembler's report, made only for a dump.
    listing: Callable[[], str]

    def __str__(self) -> str:
        return self.listing()


def describe(functions: tuple[Geometry, ...], usage: Callable[[str], Usage]) -> list[dict[str, Any]]:
    return [asdict(function) | asdict(usage(function.name)) for function in functions]
