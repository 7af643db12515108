"""What a language's compiler is given and what it returns. It is a function from a `Unit` to `DeviceCode`.

It does its work inside `Unit.stage`, so that the guard and the dashboard know where it is. The dashboard links to the
stage that the target's backend calls final: `ptx` on NVIDIA, and `device` on AMD. It raises `CodeError` for a mistake
of the user's. Any other exception is reported as a fault of the compiler, and is not cached.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from workers.spec.languages.language import Language, SourceError
from workers.spec.options import Options
from workers.spec.targets import Target

Settings = TypeVar("Settings", bound=Language)
Made = TypeVar("Made")


class CodeError(Exception):
    def __init__(self, error: SourceError) -> None:
        super().__init__(error.message)
        self.error = error


@dataclass
class Unit(Generic[Settings]):
    """One shard to compile. Its bytes must depend on nothing else: no clock, environment variable or folder."""

    source: bytes
    # These are the bytes of `settings.files`, by path.
    files: Mapping[str, bytes]
    settings: Settings
    target: Target
    options: Options
    announce: Callable[[str], None]
    wants_dumps: bool = False
    stage_seconds: dict[str, float] = field(default_factory=dict)
    dumps: dict[str, str] = field(default_factory=dict)

    def stage(self, name: str, suffix: str, run: Callable[[], Made], show: Callable[[Made], str] = str) -> Made:
        """Run and time one stage. If dumps are wanted, `show` gives the text of a file with this suffix."""
        self.announce(name)
        self.stage_seconds[name], started = 0, time.perf_counter()
        made = run()
        self.stage_seconds[name] = round(time.perf_counter() - started, 6)
        if self.wants_dumps:
            self.dumps[f"{len(self.dumps):02}-{name}.{suffix}"] = show(made)
        return made


@dataclass(frozen=True)
class Parameter:
    """One parameter of a device function, as metadata.json lists it."""

    size: int
    # This is NumPy's name for the value's type, or for what a pointer points to. It is None for a struct or `void`.
    dtype: str | None = None
    is_pointer: bool = False
    # The function writes nothing through this pointer.
    is_const: bool = False
    # These two are as the source spells them. Without a `type`, an integer's sign is unknown, and it may be a pointer.
    name: str | None = None
    type: str | None = None
    # The compiler added this parameter. The caller leaves it out, and it is given zeros.
    is_hidden: bool = False


@dataclass(frozen=True)
class DeviceFunction:
    """One kernel in an image, as metadata.json lists it. A figure is None if only the driver will know it."""

    # The first is its symbol, and the second is what the source calls it.
    name: str
    source_name: str
    parameters: tuple[Parameter, ...]
    # A launch must have exactly `block_size` threads in a block, and at most `max_block_size`, where those are given.
    block_size: int | None = None
    max_block_size: int | None = None
    # Every launch asks for this much, beside what its caller adds.
    dynamic_shared_memory: int = 0
    registers: int | None = None
    shared_memory: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None


@dataclass(frozen=True)
class DeviceCode:
    # This is the target's kind of artifact: a cubin, PTX or an hsaco.
    image: bytes
    functions: tuple[DeviceFunction, ...]
    # The option `emulate` translates this: PTX, or AMD's optimized LLVM IR.
    emulated_code: str
    # Threads of this code may store one value at one address in shared memory, which emulation then allows.
    repeats_stores: bool = False
    # These are added to the shard's own. An artifact's name must be in `SUFFIXES`, in farm/runtime/artifact_folder.py.
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
