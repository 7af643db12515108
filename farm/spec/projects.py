"""The names of projects. A project keeps its kernels' last builds apart from those of others, and is in no key."""

import os
from pathlib import Path

from farm.errors import UsageError

# This stands for the project of a build that names none, such as `farm compile`.
NO_PROJECT = ""
_MAX_CHARACTERS = 200


def check_project(name: str) -> str:
    if not name.isprintable() or len(name) > _MAX_CHARACTERS:
        raise UsageError(f"{name[:80]!a} cannot name a project: use up to {_MAX_CHARACTERS} printable characters")
    return name


def default_project(folder: Path) -> str:
    """Name a manifest's project after its folder, so that checkouts on different machines agree.

    Many repositories have a folder with a name such as `kernels`, so within a Git checkout the name is the whole path
    from the checkout's own folder on.
    """
    folder = folder.resolve()
    checkout = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), folder)
    path = folder.relative_to(checkout.parent).as_posix()
    return "".join(filter(str.isprintable, path))[-_MAX_CHARACTERS:]
