"""A kernel's folder of built files. docs/artifacts.md gives the format."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from farm.errors import ArtifactError
from farm.files.atomic_folder import Changes, update_folder

FOLDER_FORMAT = 1
METADATA = "metadata.json"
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
_BINARY_NAME = re.compile(r"(sm_|compute_|gfx|sim|x86-64|aarch64|host)[\w.-]*\.(cubin|hsaco|ptx|so|o)")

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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ArtifactError(f"{path} is damaged, or was not written by kernel-farm") from None
    return targets


def read_artifacts(folder: Path, description: Description) -> dict[str, bytes]:
    return {
        name: _read(folder / description["files"][name], digest) for name, digest in description["artifacts"].items()
    }


def _read(path: Path, digest: str) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
    if hashlib.sha256(data).hexdigest() != digest:
        raise ArtifactError(f"{path} does not match its digest in {METADATA}: build it again")
    return data


def write_folder(
    folder: Path, built: Mapping[str, Description], fetch: Callable[[str], bytes], failed: Collection[str] = ()
) -> None:
    """Write these targets. Others that are there stay only if they are of the same program, so none is ever stale."""
    update_folder(folder, lambda: _changes(folder, built, fetch, failed))


def _changes(
    folder: Path, built: Mapping[str, Description], fetch: Callable[[str], bytes], failed: Collection[str]
) -> Changes:
    earlier: dict[str, Description] = {}
    with contextlib.suppress(ArtifactError):
        earlier = read_descriptions(folder)
    programs = {description["ir"] for description in built.values()}
    intact = functools.cache(functools.partial(_read_if_intact, folder))
    kept = {
        target: description
        for target, description in earlier.items()
        if description.get("ir") in programs
        and target not in {*built, *failed}
        and all(intact(*file) for file in _files_of([description]).items())
    }
    targets = _with_file_names({**kept, **built})
    old_files, files = _files_of(earlier.values()), _files_of(targets.values())
    old_names = {digest: name for name, digest in old_files.items()}

    changes: dict[str, bytes | None] = {
        name: (digest in old_names and intact(old_names[digest], digest)) or fetch(digest)
        for name, digest in files.items()
        if not intact(name, digest)
    }
    if targets and targets != earlier:
        changes[METADATA] = json.dumps({"format": FOLDER_FORMAT, "targets": targets}, indent=1, sort_keys=True).encode()
    if earlier and not targets:
        changes[METADATA] = None
    stale = old_files.keys() - files.keys() if earlier else _unlisted_binaries(folder, files, fetch)
    return changes | dict.fromkeys(stale)


def _unlisted_binaries(folder: Path, wanted: Collection[str], fetch: Callable[[str], bytes]) -> set[str]:
    """In a folder that has lost its metadata, the farm's files are those that have our names and are in the cache."""
    found = set()
    for path in folder.glob("*"):
        if path.name not in wanted and _BINARY_NAME.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(ArtifactError, KeyError, OSError):
                fetch(hashlib.sha256(path.read_bytes()).hexdigest())
                found.add(path.name)
    return found


def _files_of(descriptions: Iterable[Description]) -> dict[str, str]:
    return {each["files"][name]: digest for each in descriptions for name, digest in each["artifacts"].items()}


def _read_if_intact(folder: Path, name: str, digest: str) -> bytes | None:
    with contextlib.suppress(ArtifactError):
        return _read(folder / name, digest)
    return None


def _with_file_names(targets: Mapping[str, Description]) -> dict[str, Description]:
    """All GPU targets share `host.so`, unless their options give them different host code."""
    hosts: dict[str, str] = {}

    def file_name(target: str, artifact: str, digest: str) -> str:
        if artifact == "host":
            return hosts.setdefault(digest, f"host-{digest[:12]}.so" if hosts else "host.so")
        return f"{target}.{SUFFIXES[artifact]}"

    return {
        target: each | {"files": {name: file_name(target, name, digest) for name, digest in each["artifacts"].items()}}
        for target, each in sorted(targets.items())
    }
