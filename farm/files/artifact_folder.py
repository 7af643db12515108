"""Writes a kernel's folder of built files, which `farm/runtime/artifact_folder.py` reads."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from farm.errors import ArtifactError
from farm.files.atomic_folder import Change, Changes, update_folder
from farm.files.weight_files import WeightFiles, weights_in
from farm.runtime.artifact_folder import (
    FOLDER_FORMAT,
    FORMAT_WITH_WEIGHTS,
    METADATA,
    SUFFIXES,
    WEIGHT_PREFIX,
    Description,
    code_among,
    read_checked,
    read_descriptions,
    weight_file,
    weights_among,
)

_BINARY_NAME = re.compile(r"(sm_|compute_|gfx|sim|x86-64|aarch64|host)[\w.-]*\.(cubin|hsaco|ptx|so|o)")


def write_folder(
    folder: Path,
    built: Mapping[str, Description],
    fetch: Callable[[str], bytes],
    failed: Collection[str] = (),
    weights: WeightFiles | None = None,
) -> None:
    """Write the `built` targets into the folder, and remove the files of the `failed` ones.

    `fetch` returns the bytes that have a digest, and `weights` streams those of weights. A target of an earlier build
    stays only if its code is intact and its canonical IR and weights are those of a `built` one, so that a folder does
    not mix two versions of a program. With nothing `built`, every earlier target is therefore removed.
    """
    weight_files = weights or WeightFiles(lambda digest: [fetch(digest)])
    update_folder(folder, lambda: _changes(folder, built, fetch, failed, weight_files))


def _changes(
    folder: Path,
    built: Mapping[str, Description],
    fetch: Callable[[str], bytes],
    failed: Collection[str],
    weight_files: WeightFiles,
) -> Changes:
    """Return the files to write or remove. A file that is right already is left out, so it keeps its time stamp."""
    earlier: dict[str, Description] = {}
    with contextlib.suppress(ArtifactError):
        earlier = read_descriptions(folder)
    built_versions = list(map(_version_of, built.values()))
    read_intact = functools.cache(functools.partial(_read_if_intact, folder))
    kept = {
        target: description
        for target, description in earlier.items()
        if _version_of(description) in built_versions
        and all(_has_same_settings(description, each) for each in built.values())
        and target not in {*built, *failed}
        and all(read_intact(*file) for file in _files_of([description]).items())
    }
    targets = _with_file_names({**kept, **built})
    old_files, files = _files_of(earlier.values()), _files_of(targets.values())
    old_names = {digest: name for name, digest in old_files.items()}

    # Bytes that the folder has under another name, as when host code is renamed, are taken from there. The cache may
    # no longer hold those of a kept target.
    changes: dict[str, Change] = {
        name: (digest in old_names and read_intact(old_names[digest], digest)) or fetch(digest)
        for name, digest in files.items()
        if not read_intact(name, digest)
    }
    changes |= weight_files.changes(folder, weights := _weights_of(targets.values()))
    if targets and targets != earlier:
        has_weights = any("weights" in description for description in targets.values())
        document = {"format": FORMAT_WITH_WEIGHTS if has_weights else FOLDER_FORMAT, "targets": targets}
        changes[METADATA] = json.dumps(document, indent=1, sort_keys=True).encode()
    if earlier and not targets:
        changes[METADATA] = None
    stale = old_files.keys() - files.keys() if earlier else _unlisted_binaries(folder, files, fetch)
    # No user names a file by its digest, so these are ours even if the metadata that listed them is gone.
    stale |= set(weights_in(folder)).difference(map(weight_file, weights))
    return changes | dict.fromkeys(stale)


def _version_of(description: Description) -> tuple[str | None, dict[str, str]]:
    return description.get("ir"), weights_among(description["artifacts"])


def _has_same_settings(one: Description, other: Description) -> bool:
    """In another language than MLIR, the defines and the headers that a target reads are part of the program."""
    first, second = ({"files": {}} | each.get("options", {}).get("language", {}) for each in (one, other))
    files, other_files = first.pop("files"), second.pop("files")
    return first == second and all(other_files.get(path, digest) == digest for path, digest in files.items())


def _weights_of(descriptions: Iterable[Description]) -> set[str]:
    return {digest for each in descriptions for digest in weights_among(each["artifacts"]).values()}


def _unlisted_binaries(folder: Path, wanted: Collection[str], fetch: Callable[[str], bytes]) -> set[str]:
    """Return an earlier build's files in a folder without metadata: those that have our names and are in the cache."""
    names = set()
    for path in folder.glob("*"):
        if path.name not in wanted and _BINARY_NAME.fullmatch(path.name) and path.is_file():
            # `fetch` raises for bytes that it does not know, and such a file may be the user's own.
            with contextlib.suppress(ArtifactError, KeyError, OSError):
                fetch(hashlib.sha256(path.read_bytes()).hexdigest())
                names.add(path.name)
    return names


def _files_of(descriptions: Iterable[Description]) -> dict[str, str]:
    """Return the digest of each file that the descriptions name, except the weights."""
    return {
        each["files"][name]: digest for each in descriptions for name, digest in code_among(each["artifacts"]).items()
    }


def _read_if_intact(folder: Path, name: str, digest: str) -> bytes | None:
    with contextlib.suppress(ArtifactError):
        return read_checked(folder / name, digest)
    return None


def _with_file_names(targets: Mapping[str, Description]) -> dict[str, Description]:
    """Add `files` to each description. GPU targets share `host.so`, unless they have different host code."""
    # This maps the digest of each host library to its file. The first gets the plain name.
    hosts: dict[str, str] = {}

    def file_name(target: str, artifact: str, digest: str) -> str:
        if artifact.startswith(WEIGHT_PREFIX):
            return weight_file(digest)
        if artifact == "host":
            return hosts.setdefault(digest, f"host-{digest[:12]}.so" if hosts else "host.so")
        return f"{target}.{SUFFIXES[artifact]}"

    return {
        target: each | {"files": {name: file_name(target, name, digest) for name, digest in each["artifacts"].items()}}
        for target, each in sorted(targets.items())
    }
