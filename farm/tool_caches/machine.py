"""Names the kind of machine that this is, for the keys of entries that hold native code or pickles.

JAX and Inductor compile for the CPU that they run on, and their caches were made for one machine's disk. An entry from
another kind of machine could crash or compute wrong values here, so each kind has its own entries.
"""

import functools
import hashlib
import platform
import sysconfig
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
# These fields decide what `-march=native` means, on x86-64 and on AArch64. Others, such as the clock rate, vary.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features"}


def digest_of_parts(*parts: object) -> str:
    """Return the SHA-256 of strings, numbers, and lists or tuples of those."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def machine_kind() -> str:
    """Return a digest of the CPU's model and features, the C library's version and Python's ABI."""
    fields = (line.partition(":") for line in CPU_INFO.read_text().splitlines())
    cpu = sorted({(name.strip(), value.strip()) for name, _, value in fields if name.strip() in _CPU_FIELDS})
    return digest_of_parts(cpu, platform.libc_ver(), sysconfig.get_config_var("SOABI"))[:16]
