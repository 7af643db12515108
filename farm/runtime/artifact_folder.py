"""Reads a kernel's folder: its metadata.json and the built files that this lists.

docs/artifacts.md gives the format, and `farm/files/artifact_folder.py` writes it.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from farm.errors import ArtifactError

FOLDER_FORMAT = 1
METADATA = "metadata.json"
# An artifact's file is named TARGET.SUFFIX. Host code is the exception, since several targets share it.
SUFFIXES = {
    "cubin": "cubin",
    "hsaco": "hsaco",
    "ptx": "ptx",
    "sim": "so",
    "emulation": "emulation.so",
    "library": "so",
    "object": "o",
    "mlir": "mlir",
}
ARTIFACT_NAMES = frozenset({*SUFFIXES, "host"})

# One target's entry in metadata.json. Its `artifacts` map each artifact's name to the SHA-256 of its bytes.
Description = dict[str, Any]


def read_descriptions(folder: Path) -> dict[str, Description]:
    """Return each target's description. Its `files` map each artifact's name to a file in the folder."""
    path = folder / METADATA
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FOLDER_FORMAT:
            raise ArtifactError(f"{path} has format {document['format']}, and this kernel-farm reads 1: upgrade it")
        targets: dict[str, Description] = document["targets"]
        for description in targets.values():
            file_names = (description["files"][artifact] for artifact in description["artifacts"])
            if any(Path(name).name != name for name in file_names):
                raise ArtifactError(f"{path} names a file outside its folder")
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ArtifactError(f"{path} is damaged, or was not written by kernel-farm") from None
    return targets


def read_artifacts(folder: Path, description: Description) -> dict[str, bytes]:
    """Return the bytes of one target's artifacts, by name."""
    return {
        name: read_checked(folder / description["files"][name], digest)
        for name, digest in description["artifacts"].items()
    }


def read_checked(path: Path, digest: str) -> bytes:
    """Return a file's bytes, or raise ArtifactError if they do not have this SHA-256."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
    if hashlib.sha256(data).hexdigest() != digest:
        raise ArtifactError(f"{path} does not match its digest in {METADATA}: build it again")
    return data
