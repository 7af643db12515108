"""A kernel's folder of built files. docs/artifacts.md gives the format."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from farm.errors import ArtifactError

FOLDER_FORMAT = 1
METADATA = "metadata.json"
_SUFFIXES = {"cubin": "cubin", "hsaco": "hsaco", "ptx": "ptx", "sim": "so", "library": "so", "object": "o"}

# One target's metadata, with its `key` and its `artifacts`: name to SHA-256.
Description = dict[str, Any]


def read_descriptions(folder: Path) -> dict[str, Description]:
    """By target. Each also has `files`: artifact name to file name."""
    path = folder / METADATA
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FOLDER_FORMAT:
            raise ArtifactError(f"{path} has format {document['format']}, and this kernel-farm reads 1: upgrade it")
        targets: dict[str, Description] = document["targets"]
        for description in targets.values():
            if any(
                Path(description["files"][name]).name != description["files"][name] for name in description["artifacts"]
            ):
                raise ArtifactError(f"{path} names a file outside its folder")
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArtifactError(f"{path} is damaged, or was not written by kernel-farm") from None
    return targets


def read_artifacts(folder: Path, description: Description) -> dict[str, bytes]:
    artifacts = {}
    for name, digest in description["artifacts"].items():
        path = folder / description["files"][name]
        try:
            artifacts[name] = path.read_bytes()
        except OSError as error:
            raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
        if hashlib.sha256(artifacts[name]).hexdigest() != digest:
            raise ArtifactError(f"{path} does not match its digest in {METADATA}: build it again")
    return artifacts


def write_folder(
    folder: Path, built: Mapping[str, Description], fetch: Callable[[str], bytes], failed: Collection[str] = ()
) -> None:
    """Write these targets. Others that are there stay only if they are of the same program, so none is ever stale."""
    earlier: dict[str, Description] = {}
    with contextlib.suppress(ArtifactError):
        earlier = read_descriptions(folder)
    programs = {description["ir"] for description in built.values()}
    targets = dict(built)
    contents: dict[str, bytes] = {}
    for target, description in earlier.items():
        if description.get("ir") in programs and target not in failed:
            with contextlib.suppress(ArtifactError):
                found = read_artifacts(folder, description)
                contents.update((description["artifacts"][name], data) for name, data in found.items())
                targets.setdefault(target, description)

    targets = _with_file_names(targets)
    files = {each["files"][name]: digest for each in targets.values() for name, digest in each["artifacts"].items()}
    contents.update({digest: fetch(digest) for digest in set(files.values()) - contents.keys()})
    for name, digest in files.items():
        _write(folder / name, contents[digest])
    if targets:
        document = {"format": FOLDER_FORMAT, "targets": targets}
        _write(folder / METADATA, json.dumps(document, indent=1, sort_keys=True).encode() + b"\n")
    elif earlier:
        (folder / METADATA).unlink()
    for name in {each["files"][artifact] for each in earlier.values() for artifact in each["artifacts"]} - files.keys():
        (folder / name).unlink(missing_ok=True)


def _with_file_names(targets: Mapping[str, Description]) -> dict[str, Description]:
    """All GPU targets share `host.so`, unless their options give them different host code."""
    hosts: dict[str, str] = {}

    def file_name(target: str, artifact: str, digest: str) -> str:
        if artifact == "host":
            return hosts.setdefault(digest, f"host-{digest[:12]}.so" if hosts else "host.so")
        return f"{target}.{_SUFFIXES[artifact]}"

    return {
        target: each | {"files": {name: file_name(target, name, digest) for name, digest in each["artifacts"].items()}}
        for target, each in sorted(targets.items())
    }


def _write(path: Path, data: bytes) -> None:
    """By renaming, since a running program may have the old library mapped. An unchanged file keeps its time."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == data:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    partial.write_bytes(data)
    partial.replace(path)
