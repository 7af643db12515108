"""File operations that concurrent builds can share."""

import secrets
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Leaves a file that already holds `data` untouched, so that its time stamp starts no rebuild downstream."""
    try:
        if path.read_bytes() == data:
            return
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
