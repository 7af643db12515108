"""The interface of an object store, and where things go in one."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol

BLOBS, ENTRIES = "blobs", "entries"
PIECE_BYTES = 2**20
# `open` gives pieces of this size. A server holds one for each download, however long its client takes.
READ_BYTES = 2**18


class ListedObject(NamedTuple):
    name: str
    size: int
    modified: float


class Store(Protocol):
    @property
    def url(self) -> str:
        """What `cache.stores.open_store` takes. It holds no secret."""

    @property
    def is_remote(self) -> bool:
        """Other machines can reach it."""

    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        """A reader sees each old object or the whole new one, never a part."""

    def flush(self, names: Collection[str]) -> None:
        """Make these outlast a power cut."""

    def get(self, name: str) -> bytes | None: ...

    def open(self, name: str) -> AbstractContextManager[Iterator[bytes] | None]:
        """The object in pieces."""

    def lacks(self, sizes: Mapping[str, int]) -> set[str]:
        """Those of these objects that are absent or of another size, as far as can be told without a request."""

    def probe(self, sizes: Mapping[str, int]) -> set[str]:
        """Like `lacks`, but makes whatever requests it takes to be sure."""

    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        """A sixteenth of `BLOBS` or `ENTRIES`: what lies under the digests that start with this digit."""

    def delete(self, names: Collection[str]) -> None:
        """Absent ones are no error."""


def blob_name(digest: str) -> str:
    return f"{BLOBS}/{digest[:2]}/{digest}"


def entry_name(key: str) -> str:
    return f"{ENTRIES}/{key[:2]}/{key}.json"


def is_intact(store: Store, digest: str) -> bool:
    hasher = hashlib.sha256()
    with store.open(blob_name(digest)) as pieces:
        for piece in pieces or ():
            hasher.update(piece)
        return pieces is not None and hasher.hexdigest() == digest
