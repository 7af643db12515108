"""Caches partitions in files under FARM_HOME, so that a repeated build starts no compiler to find its kernels."""

import contextlib
from pathlib import Path

from cache.keys import digest_of, key_of
from farm.files.atomic_file import replace_file
from workers.spec.messages import Partition, SourceRequest
from workers.spec.toolchain import partitioner_digest

# A file holds this header, a line with the digest of the rest, and then the packed partition.
_HEADER = b"kernel-farm partition 1\n"
_MAX_BYTES = 256 * 2**20


class PartitionCache:
    """A least-recently-used cache. A file that is missing, damaged or cannot be written only costs time."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "partitions"

    def recall(self, request: SourceRequest) -> Partition | None:
        path = self._path(request)
        try:
            digest, _, packed = path.read_bytes().removeprefix(_HEADER).partition(b"\n")
        except OSError:
            return None
        if digest != digest_of(packed).encode():
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return Partition.unpack(packed)

    def remember(self, request: SourceRequest, partition: Partition) -> None:
        packed = partition.pack()
        with contextlib.suppress(OSError):
            replace_file(self._path(request), _HEADER + digest_of(packed).encode() + b"\n" + packed)
            self._forget_least_used()

    def _path(self, request: SourceRequest) -> Path:
        key = key_of({"request": digest_of(request.pack()), "partitioner": partitioner_digest()})
        return self._folder / f"{key}.partition"

    def _forget_least_used(self) -> None:
        files = {path: path.stat() for path in self._folder.glob("*.partition")}
        total = 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime):
            total += files[path].st_size
            if total > _MAX_BYTES:
                path.unlink(missing_ok=True)
