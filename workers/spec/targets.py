"""What the farm can build for."""

import re
from dataclasses import dataclass
from typing import Literal

from workers.spec.spelling import suggest

Kind = Literal["cubin", "ptx", "hsaco", "cpu", "sim"]
Triple = Literal["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"]
X86_64: Triple = "x86_64-unknown-linux-gnu"
AARCH64: Triple = "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Device:
    """The limits that launches respect."""

    warp_size: int
    shared_memory_per_block: int
    max_blocks: int = 2**31 - 1
    max_threads_per_block: int = 1024
    max_threads_per_grid: int = 2**41
    # An architecture does not fix the core count, so only the `device` option sets it.
    cores: int | None = None


@dataclass(frozen=True)
class Target:
    name: str
    kind: Kind
    processor: str
    device: Device | None = None
    triple: Triple | None = None


class UnknownTarget(ValueError):
    pass


_NVIDIA = Device(warp_size=32, shared_memory_per_block=48 * 1024)
_NVIDIA_VERSIONS = [
    *map(str, (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)),
    "90a",
    *(f"{version}{form}" for version in (100, 101, 103, 120, 121) for form in ("", "a", "f")),
]
_AMD_WAVE64 = ["900", "902", "904", "906", "908", "909", "90a", "90c", "942", "950"]
_AMD_WAVE32 = [*range(1010, 1014), *range(1030, 1037), *range(1100, 1104), *range(1150, 1154), 1200, 1201]


def _amd(wave_size: int) -> Device:
    # An HSA dispatch packet counts work-items in 32 bits.
    return Device(warp_size=wave_size, shared_memory_per_block=64 * 1024, max_threads_per_grid=2**32 - 1)


TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        *(Target(f"sm_{version}", "cubin", f"sm_{version}", _NVIDIA) for version in _NVIDIA_VERSIONS),
        *(Target(f"compute_{version}", "ptx", f"sm_{version}", _NVIDIA) for version in _NVIDIA_VERSIONS),
        *(Target(f"gfx{version}", "hsaco", f"gfx{version}", _amd(64)) for version in _AMD_WAVE64),
        *(Target(f"gfx{version}", "hsaco", f"gfx{version}", _amd(32)) for version in _AMD_WAVE32),
        *(Target(name, "cpu", name, triple=X86_64) for name in ("x86-64", "x86-64-v3", "x86-64-v4")),
        Target("aarch64", "cpu", "generic", triple=AARCH64),
        Target("sim", "sim", "sim", _NVIDIA),
        Target("sim64", "sim", "sim64", _amd(64)),
    )
}


def find_target(name: str) -> Target:
    """The concrete target of this name. `host` is not one: it means something else on each machine."""
    spelling = name.strip().lower()
    if spelling in TARGETS:
        return TARGETS[spelling]
    if spelling == "host":
        raise UnknownTarget("'host' differs between machines: name a concrete target, such as 'x86-64-v3'")
    advice = suggest(spelling, [*TARGETS, "host"], otherwise="`farm targets` lists them.")
    raise UnknownTarget(f"unknown target '{name.strip()[:80]}'. {advice}")


def nearest_target(device: str) -> str:
    """An NVIDIA GPU that has no target of its own runs the newest PTX from before it."""
    if device in TARGETS or not (version := re.fullmatch(r"sm_(\d{1,4})", device)):
        return device
    earlier = (f"compute_{each}" for each in range(int(version[1]), 0, -1))
    return next((name for name in earlier if name in TARGETS), device)
