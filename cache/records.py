"""An entry, and its record in the store. Workers write these, so nothing here touches the index."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import orjson

from cache.errors import CacheError
from cache.keys import DIGEST_PATTERN, digest_of, key_of

ENTRY_FORMAT = 1
# Compile results, and then the other tools that keep things here.
FARM = "farm"
NAMESPACES = (FARM, "bazel", "ccache", "sccache", "triton")


class BadRecord(ValueError):
    pass


@dataclass(frozen=True)
class Entry:
    """What is the same for a key wherever it was built."""

    key: str
    parts: dict[str, str]
    # Name to digest, and digest to size.
    artifacts: dict[str, str]
    sizes: dict[str, int]
    metadata: dict[str, Any]

    @property
    def namespace(self) -> str:
        """It is among the parts, so no name in one namespace has the key of anything in another."""
        return self.parts.get("namespace", FARM)

    @classmethod
    def of(cls, parts: Mapping[str, str], artifacts: Mapping[str, bytes], metadata: Mapping[str, Any]) -> Self:
        digests = {name: digest_of(data) for name, data in artifacts.items()}
        sizes = {digests[name]: len(data) for name, data in artifacts.items()}
        return cls(key_of(parts), dict(parts), digests, sizes, dict(metadata))

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        try:
            fields = orjson.loads(record)
            if fields["format"] > ENTRY_FORMAT:
                raise CacheError("an entry was written by a later kernel-farm: upgrade")
            entry = cls(*(fields[name] for name in cls.__dataclass_fields__))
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
        return orjson.dumps({"format": ENTRY_FORMAT, **vars(self)}, option=orjson.OPT_SORT_KEYS)
