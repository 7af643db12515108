"""What this machine's CPU can run."""

import functools
import platform
from pathlib import Path

# These are the flags of /proc/cpuinfo that each level adds to the one before.
_X86_LEVELS = {
    "x86-64": set(),
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}


def host_triple() -> str:
    """Return LLVM's triple for this machine."""
    return f"{platform.machine()}-unknown-linux-gnu"


@functools.cache
def cpu_targets() -> tuple[str, ...]:
    """Return the CPU targets whose code runs here, with the fastest first."""
    if platform.machine() == "aarch64":
        return ("aarch64",)
    with Path("/proc/cpuinfo").open() as lines:
        flags = set(next(line for line in lines if line.startswith("flags")).split())
    return tuple(level for level, needed in reversed(_X86_LEVELS.items()) if needed <= flags)
