"""Writes a built shard where `triton.compile` will look for it, so that the user's program compiles nothing.

    CACHE/KEY_IN_BASE32/matmul.cubin            the binary
    CACHE/KEY_IN_BASE32/matmul.json             Triton's metadata
    CACHE/KEY_IN_BASE32/__grp__matmul.json      the paths of those two, without which there is no entry

That is what Triton itself keeps with TRITON_STORE_BINARY_ONLY=1. This does not import Triton, which takes too long.
"""

import base64
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.files.atomic_file import replace_file


@dataclass(frozen=True)
class CacheEntry:
    # This is the folder of Triton's cache, and the name of the entry's files without their suffixes.
    cache: str
    stem: str
    # This is what Triton knows before it compiles, with the entry's key as `hash`.
    metadata: Mapping[str, Any]

    @functools.cached_property
    def _group(self) -> Path:
        key = base64.b32encode(bytes.fromhex(self.metadata["hash"])).decode().rstrip("=")
        return Path(self.cache, key, f"__grp__{self.stem}.json")

    def exists(self) -> bool:
        try:
            return all(Path(each).exists() for each in json.loads(self._group.read_bytes())["child_paths"].values())
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return False

    def write(self, kind: str, image: bytes, found: Mapping[str, Any]) -> None:
        """`kind` is `cubin` or `hsaco`, and `found` is what Triton's stages have added to the metadata."""
        files = {f"{self.stem}.{kind}": image, f"{self.stem}.json": json.dumps({**self.metadata, **found}).encode()}
        for name, data in files.items():
            replace_file(self._group.with_name(name), data)
        paths = {name: str(self._group.with_name(name)) for name in files}
        replace_file(self._group, json.dumps({"child_paths": paths}).encode())
