"""What an archive holds: a ZIP file with a table of contents, and blobs and records named as in a store."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from farm.spec.fields import Digest
from farm.spec.kernels import check_name
from farm.spec.projects import check_project

ARCHIVE_FORMAT = 1
CONTENTS = "archive.json"
MAX_CONTENTS_BYTES, MAX_RECORD_BYTES = 256 * 2**20, 16 * 2**20

# Seconds since 1970, up to a year that a date can still hold.
Time = Annotated[float, Field(ge=0, le=1e11)]
KernelName = Annotated[str, AfterValidator(check_name)]
Builds = dict[KernelName, Time]


class Archived(BaseModel):
    """What `farm explain` needs of an entry, and its record does not hold."""

    source: Digest | None = None
    # The kernels whose last build it is: those of no project, and those of each project.
    kernels: Builds = {}
    projects: dict[Annotated[str, AfterValidator(check_project)], Builds] = {}
    # The entry was also built or hit under these names, as a link or as an earlier build of a kernel.
    names: list[KernelName] = []

    @property
    def all_names(self) -> set[str]:
        return set(self.names).union(self.kernels, *self.projects.values())


class Contents(BaseModel):
    format: int = ARCHIVE_FORMAT
    entries: dict[Digest, Archived]


@dataclass
class Exported:
    entries: int = 0
    # Of the archive.
    bytes: int = 0
    # Keys that were asked for, but are not in the cache or have a damaged blob.
    left_out: list[str] = field(default_factory=list)


@dataclass
class Imported:
    added: int = 0
    # They were in the cache already, and stay as they were.
    present: int = 0
