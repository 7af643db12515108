"""Writes the folder that `--link` gives: each kernel's files, libfarm.a and the C runtime. docs/c.md lists them."""

import json
from collections.abc import Sequence
from pathlib import Path

from cache.keys import digest_of
from farm.build.delivery import describe
from farm.build.farm_protocol import Farm
from farm.errors import UsageError
from farm.files.atomic_folder import differing, update_folder
from farm.linking.runtime import runtime_files
from farm.linking.static_library import static_library
from farm.spec.status import ShardResult
from workers.spec.links import LINK_FILES, Link

FOLDER_FORMAT = 1
CONTENTS, STATIC_LIBRARY = "link.json", "libfarm.a"


def earlier_files(folder: Path) -> set[str]:
    """Return the names of the files that an earlier link wrote, which are the only ones that may be removed.

    A file that is not among them is still overwritten if a new one has its name.
    """
    path = folder / CONTENTS
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == FOLDER_FORMAT:
            return {Path(name).name for name in document["files"]}
    except FileNotFoundError:
        return set()
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged, or was not written by kernel-farm: link into another folder") from None
    raise UsageError(f"{path} has format {document['format']}, and this kernel-farm reads 1: upgrade it")


def write_links(farm: Farm, results: Sequence[ShardResult], folder: Path, *, is_whole: bool) -> None:
    """Write these links into the folder, and remove an earlier build's files.

    The static library is written only if the build `is_whole`, which means that none of its kernels failed. Otherwise
    an earlier one is removed.
    """
    farm.fetch(results)
    contents = runtime_files()
    kernels, objects = {}, {}
    for result in results:
        description = describe(result)
        # A server's answer must not choose where files go.
        identifier = Link.model_validate(description["options"]).identifier
        names = {artifact: LINK_FILES[artifact].format(identifier) for artifact in result.artifacts}
        contents |= {names[artifact]: farm.blob(digest) for artifact, digest in result.artifacts.items()}
        objects[names["object"]] = contents[names["object"]]
        described = {field: description[field] for field in ("key", "symbol", "targets", "host_triple", "signature")}
        kernels[result.kernel] = described | {"files": names}
    if is_whole:
        contents[STATIC_LIBRARY] = static_library(objects)

    digests = {name: digest_of(data) for name, data in contents.items()}
    document = {"format": FOLDER_FORMAT, "kernels": kernels, "files": digests}
    contents[CONTENTS] = json.dumps(document, indent=1, sort_keys=True).encode()
    update_folder(folder, lambda: differing(folder, {**dict.fromkeys(earlier_files(folder)), **contents}))
