"""Seals, which let a large blob's file be checked several times faster than by its SHA-256.

Whoever has just computed a file's SHA-256 may leave a seal in its extended attributes. That holds the digest, the size,
the time of the last write, and an XXH3 checksum of the same bytes. A later write voids the seal, and damage that leaves
the time alone fails the checksum. A seal is only ever a short cut: a file without one is checked by its digest.
"""

import contextlib
import os

import xxhash

_ATTRIBUTE = "user.kernel-farm.seal"
Checksum = xxhash.xxh3_128


def describe(descriptor: int, digest: str) -> bytes:
    """Return what a seal says of the file itself. Take this before hashing a file that somebody else might write."""
    status = os.fstat(descriptor)
    return f"{digest} {status.st_size} {status.st_mtime_ns} xxh3-128 ".encode()


def seal(descriptor: int, description: bytes, checksum: str) -> None:
    """Seal a file, unless it is somebody else's or its file system has no extended attributes."""
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, _ATTRIBUTE, description + checksum.encode())


def unseal(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.removexattr(descriptor, _ATTRIBUTE)


def sealed_checksum(descriptor: int, digest: str) -> str | None:
    """Return the checksum that this blob's file must have, or None if it has no valid seal."""
    with contextlib.suppress(OSError, ValueError):
        found, description = os.getxattr(descriptor, _ATTRIBUTE), describe(descriptor, digest)
        if found.startswith(description):
            return found.removeprefix(description).decode()
    return None
