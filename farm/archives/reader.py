"""Reads and checks an untrusted archive. No member is extracted to a path that the archive chooses.

The checks show that the archive agrees with itself. They cannot show that its artifacts are what their keys compile to.
"""

import contextlib
import functools
import hashlib
import math
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import orjson
from pydantic import ValidationError

from cache.keys import DIGEST_PATTERN
from cache.namespaces import BODY
from cache.records import FARM, TOOL_NAMESPACES, BadRecord, Entry
from cache.stores.store import PIECE_BYTES, blob_name, entry_name
from farm.archives.contents import CONTENTS, FORMAT_WITH_WEIGHTS, MAX_CONTENTS_BYTES, MAX_RECORD_BYTES, Contents
from farm.coordination.keying.parts import parts_in
from farm.errors import UsageError
from farm.runtime.artifact_folder import ARTIFACT_NAMES, code_among, weights_among
from farm.spec.settings import MaintenanceSettings, format_size
from workers.spec.links import LINK, LINK_FILES
from workers.spec.targets import TARGETS

# `zipfile` raises any of these on a damaged file.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    UnicodeError,
)
# Other compression methods cannot be unpacked a piece at a time, so they are refused.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# This is a bit of a member's flags.
_ENCRYPTED = 1


class Archive:
    """An open archive. The constructor checks all of it, so a bad one is refused before anything is imported."""

    def __init__(self, path: Path, limits: MaintenanceSettings) -> None:
        self._path = path
        if not path.is_file():
            raise UsageError(f"{path} is not a plain file" if path.exists() else f"there is no archive {path}")
        with self._damage("it is not a ZIP file, or was cut short"):
            self._zip = zipfile.ZipFile(path)
        try:
            self._sizes = self._check_members(limits)
            self.contents = self._read_contents()
            self._check_blobs(limits, weights=self._check_entries())
        except BaseException:
            self.close()
            raise

    def entry(self, key: str) -> Entry:
        try:
            entry = Entry.from_record(b"".join(self._pieces(entry_name(key))))
        except BadRecord:
            raise self._refusal(f"the record of {key} is damaged") from None
        if entry.key != key or not _is_consistent(entry):
            raise self._refusal(f"the record of {key} is not of that key")
        return entry

    def size_of(self, digest: str) -> int:
        return self._sizes[blob_name(digest)]

    def blob(self, digest: str) -> Iterator[bytes]:
        """Yield a blob piece by piece. Raise after the last piece if it does not match its digest."""
        hasher, size = hashlib.sha256(), 0
        for piece in self._pieces(blob_name(digest)):
            hasher.update(piece)
            size += len(piece)
            yield piece
        if (hasher.hexdigest(), size) != (digest, self.size_of(digest)):
            raise self._refusal(f"the blob {digest} does not match its digest")

    def close(self) -> None:
        self._zip.close()

    def _check_members(self, limits: MaintenanceSettings) -> dict[str, int]:
        """Check each member's name, type and declared size, and return the sizes. None is unpacked past its size."""
        sizes: dict[str, int] = {}
        for member in self._zip.infolist():
            name, limit = member.orig_filename, _limit_of(member.orig_filename)
            # The high 16 bits hold the Unix mode. A writer that gives no file type, as the exporter does, leaves 0.
            is_plain_file = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG)
            if limit is None or name in sizes or not is_plain_file:
                raise self._refusal(f"it holds {name[:120]!a}, which `farm cache export` did not put there")
            if member.compress_type not in _METHODS or member.flag_bits & _ENCRYPTED:
                raise self._refusal(f"{name} is encrypted, or is packed with another method than deflate")
            self._check_size(name, member.file_size, limit)
            sizes[name] = member.file_size
        if (total := sum(sizes.values())) > limits.max_size:
            budget = f"the cache's budget of {format_size(limits.max_size)} (--max-size)"
            raise self._refusal(f"it unpacks to {format_size(total)}, which is more than {budget}")
        return sizes

    def _check_size(self, name: str, size: int, limit: float) -> None:
        if size > limit:
            raise self._refusal(f"{name} is larger than the limit of {format_size(int(limit))}")

    def _read_contents(self) -> Contents:
        try:
            document = orjson.loads(b"".join(self._pieces(CONTENTS)))
            if document["format"] > FORMAT_WITH_WEIGHTS:
                raise self._refusal("it was written by a later kernel-farm: upgrade")
            return Contents.model_validate(document)
        except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise self._refusal(f"its {CONTENTS} is damaged") from None

    def _check_entries(self) -> set[str]:
        """Check that each entry has its blobs, and return the digests of the weights among them."""
        weights: set[str] = set()
        for key, archived in self.contents.entries.items():
            weights.update(weights_among((entry := self.entry(key)).artifacts).values())
            for digest, size in entry.sizes.items():
                if self._sizes.get(blob_name(digest)) != size:
                    raise self._refusal(f"the blob {digest} is missing, or is not of the size that its entry gives")
            if archived.source and blob_name(archived.source) not in self._sizes:
                raise self._refusal(f"the source {archived.source} is missing")
        return weights

    def _check_blobs(self, limits: MaintenanceSettings, weights: set[str]) -> None:
        """Read every blob to its end, which checks its digest. Only a blob's name ends in a bare digest."""
        for name, size in self._sizes.items():
            if re.fullmatch(DIGEST_PATTERN, digest := name.rpartition("/")[2]):
                # Only the cache's budget limits a weight, since nothing holds one in memory.
                if digest not in weights:
                    self._check_size(name, size, limits.max_blob_size)
                for _ in self.blob(digest):
                    pass

    def _pieces(self, name: str) -> Iterator[bytes]:
        if name not in self._sizes:
            raise self._refusal(f"it lacks {name}")
        with self._damage(f"{name} is damaged"), self._zip.open(name) as member:
            yield from iter(functools.partial(member.read, PIECE_BYTES), b"")

    @contextlib.contextmanager
    def _damage(self, reason: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            # This is an `OSError` too, but it is no sign of damage.
            raise
        except _DAMAGE:
            raise self._refusal(reason) from None

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"the archive {self._path} is refused: {reason}")


def _limit_of(name: str) -> float | None:
    """Return the largest size that a member of this name may have, or None if no archive holds such a name."""
    if digest := re.search(r"[0-9a-f]{64}", name):
        # A blob's limit depends on whether it is a weight, which only the entries tell.
        return {blob_name(digest[0]): math.inf, entry_name(digest[0]): MAX_RECORD_BYTES}.get(name)
    return MAX_CONTENTS_BYTES if name == CONTENTS else None


def _is_consistent(entry: Entry) -> bool:
    """Check that an entry's artifacts and metadata agree with its parts, which are all that its key covers."""
    if entry.namespace != FARM:
        is_named = entry.parts.keys() == {"namespace", "name"}
        return is_named and entry.namespace in TOOL_NAMESPACES and entry.artifacts.keys() == {BODY}
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        target = entry.parts["target"]
        names = LINK_FILES.keys() if target == LINK else ARTIFACT_NAMES if target in TARGETS else ()
        # There must be an artifact besides the weights, and each must have a name that this kind of result has.
        is_known = set() < code_among(entry.artifacts).keys() <= set(names)
        return (
            is_known
            and parts_in(entry.metadata, entry.artifacts) == entry.parts
            and isinstance(entry.metadata["options"], dict)
        )
    return False
