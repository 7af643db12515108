"""Writes the folder that `--link` gives: each kernel's files and weights, libfarm.a and the C runtime (docs/c.md)."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cache.keys import digest_of
from farm.build.delivery import describe, weight_files
from farm.build.farm_protocol import Farm
from farm.errors import UsageError
from farm.files.atomic_folder import Changes, differing, update_folder
from farm.linking.runtime import runtime_files
from farm.linking.static_library import static_library
from farm.runtime.artifact_folder import WEIGHT_PREFIX, Description, code_among, is_digest, weight_file, weights_among
from farm.spec.status import ShardResult
from workers.spec.links import LINK_FILES, Link

FOLDER_FORMAT = 1
CONTENTS, STATIC_LIBRARY = "link.json", "libfarm.a"
# link.json copies these from a link's metadata. A kernel in another language than MLIR has no host code.
_PROGRAM_FIELDS = ("key", "symbol", "targets", "host_triple", "signature")
_DEVICE_CODE_FIELDS = ("key", "language", "targets", "device_functions")


def earlier_files(folder: Path) -> set[str]:
    """Return the names of the files that an earlier link wrote, which are the only ones that may be removed.

    A file that is not among them is still overwritten if a new one has its name.
    """
    path = folder / CONTENTS
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == FOLDER_FORMAT:
            return {_confined(name) for name in document["files"]}
    except FileNotFoundError:
        return set()
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged, or was not written by kernel-farm: link into another folder") from None
    raise UsageError(f"{path} has format {document['format']}, and this kernel-farm reads 1: upgrade it")


def _confined(name: str) -> str:
    """Return a listed name without any folder other than that of the weights."""
    last = Path(name).name
    return name if is_digest(last) and name == weight_file(last) else last


def write_links(
    farm: Farm, results: Sequence[ShardResult], folder: Path, *, is_whole: bool, neighbours: Iterable[Path] = ()
) -> None:
    """Write these links into the folder, and remove an earlier build's files.

    The static library is written only if the build `is_whole`, which means that none of its kernels failed. Otherwise
    an earlier one is removed. A weight that one of the `neighbours` has already becomes a hard link to that file.
    """
    farm.fetch(results)
    contents = runtime_files()
    kernels, objects, weights = {}, {}, dict[str, str]()
    for result in results:
        description = describe(result)
        # A server's answer must not choose where files go.
        identifier = Link.model_validate(description["options"]).identifier
        code = code_among(result.artifacts)
        names = {artifact: LINK_FILES[artifact].format(identifier) for artifact in code}
        contents |= {names[artifact]: farm.blob(digest) for artifact, digest in code.items()}
        if "object" in names:
            objects[names["object"]] = contents[names["object"]]
        fields = _DEVICE_CODE_FIELDS if "language" in description else _PROGRAM_FIELDS
        described = {field: description[field] for field in fields}
        kernels[result.kernel] = described | {"files": names}
        if "weights" in description:
            listed, is_embedded = _weights_with_digests(description), description["embeds_weights"]
            kernels[result.kernel] |= {"weights": listed, "embeds_weights": is_embedded}
            if not is_embedded:
                weights |= {weight_file(digest): digest for digest in weights_among(result.artifacts).values()}
    if is_whole:
        contents[STATIC_LIBRARY] = static_library(objects)

    digests = {name: digest_of(data) for name, data in contents.items()}
    document = {"format": FOLDER_FORMAT, "kernels": kernels, "files": digests | weights}
    contents[CONTENTS] = json.dumps(document, indent=1, sort_keys=True).encode()
    writer = weight_files(farm, neighbours)

    def changes() -> Changes:
        stale = dict.fromkeys(earlier_files(folder) - weights.keys())
        return {**differing(folder, {**stale, **contents}), **writer.changes(folder, weights.values())}

    update_folder(folder, changes)


def _weights_with_digests(description: Description) -> list[dict[str, Any]]:
    digests = description["artifacts"]
    return [each | {"digest": digests.get(WEIGHT_PREFIX + each["name"])} for each in description["weights"]]
