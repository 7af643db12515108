"""`Language`: the value of the option `language`, which says that a source is device code for another compiler.

Such a shard is its source's exact bytes, a target, and a `Language` with that compiler's settings and the other files
that it may read. All three are in the key, so the key needs no parser. The result is a device image with no host code.

To add a language:

1. Subclass `Language` in this folder, and list the class in `__init__.py`. Its class variables describe the language,
   and its fields are the settings of one shard. Add its tools to pyproject.toml, as an extra of the same name.
2. Write its `compiler` in a folder of `workers/languages/`. It runs in a guarded compile process: see `unit.py` there.
3. Write its `front_end` in a folder of `farm/frontends/`. It runs on the client, and turns a file and a manifest's keys
   into sources and `Language`s: see `farm/frontends/languages/front_end.py`.

Manifests, commands, REST, keys, `explain`, links, the dashboard and `farm.load` then take it as they are.
"""

import posixpath
from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from cache.keys import DIGEST_PATTERN
from workers.spec.hardware import Target

MAX_FILES = 10_000


def _check_path(path: str) -> str:
    if posixpath.normpath(path) != path or path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise ValueError(f"{path[:200]!a} is not a plain relative path, such as 'include/tile.h'")
    return path


def in_order(table: Mapping[str, str]) -> dict[str, str]:
    """Sort a table by its keys. A key's JSON is sorted, so a compiler must not see the order that the user wrote."""
    return dict(sorted(table.items()))


RelativePath = Annotated[str, Field(max_length=1024), AfterValidator(_check_path)]


class SourceError(BaseModel):
    """A mistake in the user's code. `file` is empty for the source itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    message: str = Field(max_length=10_000)
    hint: str = Field(default="", max_length=1000)
    file: str = Field(default="", max_length=4096)
    line: int | None = Field(default=None, ge=1, le=2**31)
    column: int | None = Field(default=None, ge=1, le=2**31)


class Language(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # Messages call it this.
    title: ClassVar[str]
    # A user's file with one of these suffixes is in this language.
    suffixes: ClassVar[tuple[str, ...]]
    # The source that a front end sends is highlighted, and downloaded, as a file with this suffix.
    source_suffix: ClassVar[str]
    # It builds for the GPUs of these vendors, as a `Backend` names them.
    vendors: ClassVar[tuple[str, ...]]
    # These two are named as MODULE:NAME, since importing them would load the language's tools.
    front_end: ClassVar[str]
    compiler: ClassVar[str]
    # The fork server imports its compiler, once, as soon as a shard needs it. That import must start no thread.
    is_preloaded: ClassVar[bool] = False
    # These go into the toolchain digest of its shards, and of no others. `sources` are files and folders in `workers/`,
    # and `packages` count by their versions.
    sources: ClassVar[tuple[str, ...]]
    packages: ClassVar[tuple[str, ...]]
    # It reads these of the other options, beside `emulate`. The rest are reset to their defaults.
    options: ClassVar[frozenset[str]] = frozenset()
    # A worker is given at most this many shards of one source at a time. They share no stage, so a longer run only
    # helps a compiler that keeps something between them, and it leaves other workers idle at the end of a job.
    batch_size: ClassVar[int] = 1

    # A subclass gives this field its own name as the default.
    name: str
    # The compiler may read these blobs beside the source, by these paths. They may differ from target to target.
    files: Annotated[
        dict[RelativePath, Annotated[str, Field(pattern=DIGEST_PATTERN)]],
        Field(max_length=MAX_FILES),
        AfterValidator(in_order),
    ] = {}
    # The front end has found this error on the client. The shard fails with it, and nothing is queued.
    error: SourceError | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def client_versions(self) -> dict[str, str]:
        """Return the version of each of the `packages` that the front end has used, which a worker's must equal."""
        return {}

    @classmethod
    def refusal_of(cls, target: Target) -> str | None:
        """Say why the language cannot be built for a target, or return None if it can."""
        if target.core and target.backend.vendor in cls.vendors:
            return None
        return f"{cls.title} builds only for {' and '.join(cls.vendors)} GPUs, and {target.name} is not one"
