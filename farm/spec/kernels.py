"""A kernel as a client asks for it, and the checks on names, targets and options that every way in shares."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Protocol

from pydantic import ValidationError

from farm.errors import UsageError
from farm.runtime import machine
from workers.spec.options import DeviceOverrides, Options
from workers.spec.spelling import suggest
from workers.spec.targets import UnknownTarget, find_target

MAX_SOURCE_BYTES = 64 * 2**20
MAX_WEIGHTS_BYTES = 2**40
MAX_SHARDS = 100_000
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Origin:
    """The file that the user wrote, to which error messages point. For a template, it is not the compiled source."""

    label: str
    text: bytes
    # This maps a line and column of the compiled source to those of this file.
    locate: Callable[[int, int], tuple[int, int]] = lambda line, column: (line, column)
    # An error may be in one of these files instead, such as a header. Each is under the name that `Failure.file` gives.
    others: Mapping[str, "Origin"] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """A named source, and the targets to build it for."""

    name: str
    source: bytes
    # This maps each target to its options. One kernel for one target is called a shard.
    shards: Mapping[str, Options]
    origin: Origin
    # These are the tensors in the source's table, by digest. A build stores them, or uploads those that a server lacks.
    weights: Mapping[str, "WeightBytes"] = field(default_factory=dict)
    # These are the bytes of its shards' `Language.files`, by digest. They are stored or uploaded as the weights are.
    files: Mapping[str, bytes] = field(default_factory=dict)
    client_side: "ClientSide | None" = None


class ClientSide(Protocol):
    """The part of a kernel's build that only its front end can do, as Triton's must."""

    def with_tuning(self, kernel: Kernel) -> Kernel:
        """Return the kernel with the files and the settings that its shards' option `tuning` selects."""

    def is_waiting_for(self, target: str) -> bool:
        """Return whether the language's own cache on this machine lacks that target's result."""

    def receive(self, target: str, metadata: Mapping[str, Any], read: Callable[[str], bytes]) -> None:
        """Put a result into that cache. `read` returns the artifact of a name."""


class WeightBytes(Protocol):
    """Where the client can read one weight."""

    @property
    def label(self) -> str:
        """What a message calls it."""

    @property
    def size(self) -> int: ...

    def pieces(self) -> Iterator[bytes]:
        """Yield its bytes, a little at a time. Raise `UsageError` if they can no longer be read."""


def checked_pieces(weight: WeightBytes, digest: str) -> Iterator[bytes]:
    """Yield a weight's bytes, and raise if they have changed since they were hashed.

    The last piece is held back until then, so that nobody receives a whole blob that does not match its digest.
    """
    hasher, held = hashlib.sha256(), b""
    for piece in filter(None, weight.pieces()):
        if held:
            yield held
        hasher.update(held := piece)
    if hasher.hexdigest() != digest:
        raise UsageError(f"{weight.label} changed during the build: build again once it has been written")
    yield held


class BadOption(UsageError):
    """An option is wrong. `path` leads to it, so that a manifest can give its line."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


def parse_options(values: Mapping[str, Any]) -> Options:
    """Check a user's options. Host code is for this machine unless `host_triple` says otherwise."""
    try:
        return Options.model_validate({"host_triple": machine.host_triple(), **values})
    except ValidationError as error:
        problem = error.errors()[0]
        path = tuple(part for part in problem["loc"] if isinstance(part, str))
        raise BadOption(describe_option_error(path, problem["type"], problem["msg"]), path) from None


def describe_option_error(path: tuple[str, ...], kind: str, message: str) -> str:
    """Word one of Pydantic's errors for the user, with a suggestion if the option is unknown."""
    name = ".".join(path)[:100]
    if kind != "extra_forbidden":
        return f"option `{name}`: {message.removeprefix('Value error, ')}"
    if path[0] == "language":
        return f"unknown setting '{name}'"
    # `device` is the only other option that has options of its own.
    known = (DeviceOverrides if len(path) > 1 else Options).model_fields
    return f"unknown option '{name}'. {suggest(path[-1], known, 'The options are ' + ', '.join(known) + '.')}"


def split_list(items: str | Iterable[str]) -> list[str]:
    """Split names as people type them: in a list, or with commas or spaces between them."""
    return (items if isinstance(items, str) else " ".join(items)).replace(",", " ").split()


def resolve_targets(names: str | Iterable[str]) -> list[str]:
    """Return the concrete names of these targets without repeats. `host` is resolved for this machine."""
    try:
        resolved = [
            machine.cpu_targets()[0] if name.lower() == "host" else find_target(name).name for name in split_list(names)
        ]
    except UnknownTarget as error:
        raise UsageError(str(error)) from None
    return list(dict.fromkeys(resolved))


def check_name(name: str) -> str:
    """Return a kernel's name if it is valid. It must also be able to name the kernel's folder."""
    if name in ("", ".", "..") or re.search(r"[/\\]", name) or not name.isprintable():
        raise UsageError(f"{name[:80]!r} cannot name a kernel: use printable text without / or \\, other than . and ..")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise UsageError(f"the kernel name '{name[:40]}…' is longer than {_MAX_NAME_BYTES} bytes")
    return name


def over_limit(label: str) -> str:
    return f"{label} is larger than the limit of 64 MiB for a source's code"


def check_source_size(size: int, label: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise UsageError(over_limit(label))


def check_weights_size(size: int, label: str) -> None:
    if size > MAX_WEIGHTS_BYTES:
        raise UsageError(f"{label} has {size / 2**30:,.0f} GiB of weights, and the limit is 1 TiB")


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise UsageError(f"the job has at least {count:,} shards, and the limit is {MAX_SHARDS:,}: split it")


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            check_source_size(path.stat().st_size, str(path))
            # A pipe has no size to ask for.
            source = file.read() if path.is_file() else file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    check_source_size(len(source), str(path))
    return source


def stem_of(path: PurePath) -> str:
    """Return a file's name without its suffix, or without both if it is a template such as `add.mlir.tmpl`."""
    return Path(path.name.removesuffix(".tmpl")).stem
