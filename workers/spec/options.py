"""The compile options. Each is checked and brought to one normal form, so that two spellings share a key.

A backend lists the options that it reads, in `backends/`. A new option reaches no backend's stages until that backend
lists it. docs/options.md says what each one does.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from workers.spec.backends.backend import PROGRAM_OPTIONS
from workers.spec.cpu_options import CpuOptions
from workers.spec.languages import LANGUAGES, Language
from workers.spec.per_argument import shapes_in, spelled, values_in
from workers.spec.targets import AARCH64, X86_64, Device, Target, Triple
from workers.spec.tuning import Tuning

MAX_UNROLL_FACTOR = 64
MAX_TILE_SIZE = 1024
# These print what a build makes and change nothing in it, so no key holds them.
UNKEYED = frozenset({"print_ptx", "print_llvmir"})

# An amount is a count of elements, or text such as "16B": that many bytes' worth of them.
Amount = int | str


def _amounts(limit: int) -> BeforeValidator:
    """Make a validator that takes one amount, a list of them, or text with commas, and gives a tuple."""

    def parse_one(value: object) -> Amount:
        match = re.fullmatch(r"([0-9]{1,9}) ?(B?)", str(value).strip().upper())
        if not match or not 1 <= int(match[1]) <= limit:
            raise ValueError(f"{value!r:.80} is not a whole number from 1 to {limit}, or a size in bytes such as '16B'")
        return f"{int(match[1])}B" if match[2] else int(match[1])

    def parse(value: object) -> tuple[Amount, ...]:
        if isinstance(value, str):
            value = value.split(",") if value.strip() else []
        if value is None:
            return ()
        return tuple(map(parse_one, value if isinstance(value, list | tuple) else [value]))

    return BeforeValidator(parse)


def _triple(value: object) -> object:
    """Drop the vendor, which changes no code, so that `x86_64-pc-linux-gnu` and its kin share a key."""
    match = re.fullmatch(r"(x86_64|aarch64)-(\w+-)?linux(-gnu)?", str(value).strip().lower())
    return {"x86_64": X86_64, "aarch64": AARCH64}[match[1]] if match else value


def _language(given: object) -> object:
    """Take a language's name, or a table that has its `name` and its settings."""
    if given is None or isinstance(given, Language):
        return given
    table = given if isinstance(given, dict) else {"name": given}
    if not isinstance(name := table.get("name"), str) or name not in LANGUAGES:
        raise ValueError(f"the languages beside MLIR are {', '.join(LANGUAGES)}")
    return LANGUAGES[name].model_validate(table)


class DeviceOverrides(BaseModel):
    """The `device` option. A field that is set replaces that of the target's `Device`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_threads_per_block: int | None = Field(default=None, ge=1, le=MAX_TILE_SIZE)
    warp_size: Literal[32, 64] | None = None
    shared_memory_per_block: int | None = Field(default=None, ge=0, le=2**30)
    cores: int | None = Field(default=None, ge=1, le=2**16)
    max_blocks: int | None = Field(default=None, ge=1, le=2**31 - 1)


class Options(CpuOptions):
    model_config = ConfigDict(frozen=True, extra="forbid")

    entry: str | None = Field(default=None, min_length=1, max_length=1024)
    # Each of these two takes a list, but the GPU schedules read only its first entry.
    tile_sizes: Annotated[tuple[Amount, ...], _amounts(MAX_TILE_SIZE), Field(max_length=8)] = ()
    unroll_factors: Annotated[tuple[Amount, ...], _amounts(MAX_UNROLL_FACTOR), Field(max_length=8)] = ()
    # At 12, a three-operand broadcast still fits a kernel's 64 arguments.
    max_supported_rank: int = Field(default=5, ge=1, le=12)
    enable_ftz: bool = False
    index_64bit: bool = False
    plain_launches: bool = False
    device: DeviceOverrides = DeviceOverrides()
    host_triple: Annotated[Triple, BeforeValidator(_triple)] = X86_64
    argument_shapes: Annotated[str, BeforeValidator(lambda given: spelled(shapes_in(given)))] = ""
    argument_values: Annotated[str, BeforeValidator(lambda given: spelled(values_in(given)))] = ""
    jit: bool = False
    jit_i64_indexed_for_large_tensors: bool = False
    specialize: Literal["needed", "shapes", "values"] = "needed"
    max_variants: int = Field(default=16, ge=1, le=4096)
    tuning: Tuning = ()
    for_tuning: bool = False
    emulate: bool = False
    embed_memref_prints: bool = False
    print_ptx: bool = False
    print_llvmir: bool = False
    # A source in MLIR has none.
    language: Annotated[SerializeAsAny[Language] | None, BeforeValidator(_language)] = None

    @property
    def is_jit(self) -> bool:
        """Whether the program is compiled at its calls. Only such a program can be specialized to them."""
        return not self.language and (self.jit or self.specialize != "needed")

    @property
    def language_name(self) -> str:
        """This is empty for MLIR."""
        return self.language.name if self.language else ""

    def widens_on(self, target: Target) -> bool:
        """Whether 32-bit code gives way to a 64-bit variant for large tensors. CPU code always has 64-bit indices."""
        is_read = "jit_i64_indexed_for_large_tensors" in target.backend.options
        return is_read and self.jit_i64_indexed_for_large_tensors and not self.index_64bit

    def emulates(self, target: Target) -> bool:
        """Whether the build also makes a library that runs a real GPU's code on the CPU."""
        return self.emulate and "emulate" in target.backend.options

    def for_target(self, target: Target) -> Self:
        """Return these options with all that the target's backend does not read reset to their defaults.

        The key is made of the result, and the stages are shown nothing else. A JIT kernel keeps the options of other
        backends too, since it records them for whichever device, or whichever runtime, compiles it later.
        """
        fields = type(self).model_fields
        read = self.language.options | {"language"} if self.language else target.backend.options
        unread = UNKEYED if self.is_jit else fields.keys() - read
        changes = {name: fields[name].default for name in unread}
        # A CPU target is its own host.
        changes |= {"host_triple": target.triple or self.host_triple, "emulate": self.emulates(target)}
        if self.language and not self.emulate:
            # Another language has no host code, so only its emulation is for some CPU.
            changes["host_triple"] = X86_64
        return self.model_copy(update=changes)

    def for_kernels(self) -> Self:
        """Return these options with all that only the front end and the host code read reset to their defaults."""
        return self.model_copy(update={name: type(self).model_fields[name].default for name in PROGRAM_OPTIONS})

    def with_tuning_of(self, kernel: str | None) -> Self:
        """Return these options with no entry of `tuning` but that kernel's, which is all that a piece's key holds."""
        return self.model_copy(update={"tuning": tuple(each for each in self.tuning if each[0] == kernel)})

    def keyed(self, target: Target) -> dict[str, Any]:
        """Return the options part of a key, which is also what an artifact's metadata records."""
        left_out = UNKEYED if self.language else UNKEYED | {"language"}
        return self.for_target(target).model_dump(mode="json", exclude=set(left_out))

    def device_of(self, target: Target) -> Device:
        """Return the target's limits, with the overrides of the `device` option."""
        assert target.device
        overrides = self.device.model_dump(exclude_none=True)
        # The option limits all of a block's shared memory, whether it is static or dynamic. It describes the one GPU
        # that will run the code, so later ones no longer matter.
        if self.device.shared_memory_per_block is not None:
            overrides["max_dynamic_shared_memory"] = self.device.shared_memory_per_block
            overrides["portable_shared_memory"] = None
        return dataclasses.replace(target.device, **overrides)

    def hardware_of(self, target: Target) -> Device:
        """Return the limits of what will run the code. The `device` option changes those only on the simulator."""
        assert target.device
        return self.device_of(target) if target.backend.has_configurable_hardware else target.device
