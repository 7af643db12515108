"""The format of an archive: a ZIP file with a table of contents, and with blobs and records named as in a store."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from farm.spec.fields import Digest
from farm.spec.kernels import check_name
from farm.spec.projects import check_project

# Only an archive with weights has the later format, so that a release from before weights can read any other.
ARCHIVE_FORMAT, FORMAT_WITH_WEIGHTS = 1, 2
CONTENTS = "archive.json"
MAX_CONTENTS_BYTES, MAX_RECORD_BYTES = 256 * 2**20, 16 * 2**20

# A time is in seconds since 1970, and is bounded so that a `datetime` can hold it.
Time = Annotated[float, Field(ge=0, le=1e11)]
KernelName = Annotated[str, AfterValidator(check_name)]
# This maps a kernel's name to the time of its last build.
Builds = dict[KernelName, Time]


class Archived(BaseModel):
    """What `farm explain` and the dashboard need to know about an entry, and its record does not hold."""

    # This is the digest of the source's blob, if the archive holds that.
    source: Digest | None = None
    # The entry is the last build of these kernels. `kernels` has those that were built in no project.
    kernels: Builds = {}
    projects: dict[Annotated[str, AfterValidator(check_project)], Builds] = {}
    # The entry was also built or hit under these names, as a link or as an earlier build of a kernel.
    names: list[KernelName] = []

    @property
    def all_names(self) -> set[str]:
        return set(self.names).union(self.kernels, *self.projects.values())


class Contents(BaseModel):
    """The table of contents, `archive.json`."""

    format: int = ARCHIVE_FORMAT
    entries: dict[Digest, Archived]


@dataclass
class Exported:
    entries: int = 0
    # This is the size of the archive.
    bytes: int = 0
    # These keys were asked for, but are not in the cache or have a damaged blob.
    left_out: list[str] = field(default_factory=list)


@dataclass
class Imported:
    added: int = 0
    # These entries were in the cache already, and stay as they were.
    present: int = 0
