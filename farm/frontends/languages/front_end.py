"""`FrontEnd`: what a language does on the client. `workers/spec/languages/language.py` says how to add a language."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from farm.spec.kernels import ClientSide, Origin
from workers.spec.languages import Language

# These are a language's own keys of a manifest's table, or its keywords of `farm.compile`, with their values.
Keys: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class SourceFile:
    # Messages call it this.
    label: str
    text: bytes
    # This is None for text that the user passed in memory.
    path: Path | None = None
    # Paths among the keys are relative to this folder. Without a manifest, it is None, and they are to the current one.
    manifest_folder: Path | None = None


@dataclass(frozen=True)
class Variant:
    """What is sent to the farm for one combination of the lists."""

    # This is the same for all its targets. Whatever differs between them goes into each one's `Language.files`.
    source: bytes
    # This has each target's settings. A mistake in the user's code goes into their `error`, so that other shards build.
    shards: Mapping[str, Language]
    origin: Origin
    # These are the bytes of every `Language.files`, by digest.
    files: Mapping[str, bytes] = field(default_factory=dict)
    client_side: ClientSide | None = None


class FrontEnd(abc.ABC):
    """A mistake in the keys is raised as `BadOption`, whose path lets a manifest give its line."""

    # It takes these keys, in a kernel's table and in its `when.TARGET` tables.
    keys: ClassVar[tuple[str, ...]]
    # A list at one of these keys multiplies into variants. `defines.*` stands for every key of the table `defines`.
    multiplied: ClassVar[tuple[str, ...]]
    # The lists under these keys vary slowest, so that variants which share the compiler's work are built together.
    outermost: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def variants(self, file: SourceFile, combinations: Sequence[Mapping[str, Keys]]) -> Iterable[Variant]:
        """Make a variant of each combination. That has the keys for each target, with one item in each list's place."""

    def completed(self, file: SourceFile, keys: Mapping[str, Keys]) -> Mapping[str, Keys]:
        """Return each target's keys, with any lists that the file itself holds. This is called before the rest."""
        return keys

    def stem(self, file_stem: str, keys: Keys) -> str:
        """Return how the variants' names start, if the manifest gives no `name`."""
        return file_stem

    def label(self, key: str, item: Any, keys: Keys) -> str | None:
        """Return what a variant's name says of a list's item, or None for `KEY=ITEM`."""
        return None

    def for_one_kernel(self, keys: Keys) -> Keys:
        """Adapt the keywords of `farm.compile`, which builds a single variant."""
        return keys
