"""An entry, and the JSON record of it that the store holds. Workers write these, so nothing here uses the index."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import orjson

from cache.errors import CacheError
from cache.keys import DIGEST_PATTERN, digest_of, key_of

ENTRY_FORMAT = 1
# Compile results are in the namespace `farm`. The plans, kernels and host code that models are assembled from are in
# `intermediate`. Each other namespace belongs to the tool of that name.
FARM, INTERMEDIATE = "farm", "intermediate"
TOOL_NAMESPACES = ("bazel", "ccache", "inductor", "jax", "sccache", "triton")
NAMESPACES = (FARM, INTERMEDIATE, *TOOL_NAMESPACES)


class BadRecord(ValueError):
    """A record cannot be parsed, or does not agree with its own key."""


@dataclass(frozen=True)
class Entry:
    """One result in the cache. It holds only what is the same wherever and whenever its key was built."""

    key: str
    # The key is the hash of these named parts. They are kept so that a miss can be explained.
    parts: dict[str, str]
    # `artifacts` maps each artifact's name to its digest, and `sizes` maps each digest to its size in bytes.
    artifacts: dict[str, str]
    sizes: dict[str, int]
    metadata: dict[str, Any]

    @property
    def namespace(self) -> str:
        """The namespace is one of the key's parts, so that keys of different namespaces never collide."""
        return self.parts.get("namespace", FARM)

    @classmethod
    def of(cls, parts: Mapping[str, str], artifacts: Mapping[str, bytes], metadata: Mapping[str, Any]) -> Self:
        """Make an entry from the parts of its key and the bytes of its artifacts."""
        digests = {name: digest_of(data) for name, data in artifacts.items()}
        sizes = {digests[name]: len(data) for name, data in artifacts.items()}
        return cls(key_of(parts), dict(parts), digests, sizes, dict(metadata))

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        """Parse and check a stored record. Raise `BadRecord` if it is damaged, or `CacheError` if it is too new."""
        try:
            fields = orjson.loads(record)
            if fields["format"] > ENTRY_FORMAT:
                raise CacheError("an entry was written by a later kernel-farm: upgrade")
            entry = cls(*(fields[field.name] for field in dataclasses.fields(cls)))
            is_sound = (
                entry.key == key_of(entry.parts)
                and entry.sizes.keys() == set(entry.artifacts.values())
                and all(re.fullmatch(DIGEST_PATTERN, digest) for digest in entry.sizes)
                and all(type(size) is int for size in entry.sizes.values())
                and isinstance(entry.metadata, dict)
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            is_sound = False
        if not is_sound:
            raise BadRecord("an entry's record is damaged")
        return entry

    def record(self) -> bytes:
        """Serialize the entry for the store. Equal entries give equal bytes."""
        return orjson.dumps({"format": ENTRY_FORMAT, **vars(self)}, option=orjson.OPT_SORT_KEYS)
