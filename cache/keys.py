"""SHA-256 digests of bytes, and the cache keys that are built from named parts."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

KEY_FORMAT = b"kernel-farm key 1"
DIGEST_PATTERN = r"^[0-9a-f]{64}$"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical_json(value: Any) -> str:
    """Serialize a value so that equal values give equal text, for hashing."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def key_of(parts: Mapping[str, str]) -> str:
    """Hash named parts. Each name and value carries its length, so no two sets of parts run together."""
    framed = [KEY_FORMAT]
    for name in sorted(parts):
        label, value = name.encode(), parts[name].encode()
        framed += len(label).to_bytes(8), label, len(value).to_bytes(8), value
    return hashlib.sha256(b"".join(framed)).hexdigest()
