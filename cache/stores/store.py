"""The interface of an object store, and the names under which blobs and entry records are stored."""

import abc
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
BLOBS, ENTRIES, PACKS = "blobs", "entries", "packs"
# Keys and digests are scanned in 16 parts, by their first digit, which bounds how many are in memory.
HEX_DIGITS = "0123456789abcdef"
# Large objects are copied and hashed in pieces of this size.
PIECE_BYTES = 2**20
# `open` yields pieces of this size. It is smaller, because a server holds one for each stalled download.
READ_BYTES = 2**18


class ListedObject(NamedTuple):
    name: str
    size: int
    # This is in seconds since 1970, by the store's own clock.
    modified: float


class Store(abc.ABC):
    """A set of named byte strings. Several threads and processes use one store at once.

    A method raises `CacheError` if the store cannot be used, and callers rely on its kind. A server waits out an
    `Outage` however long it lasts, waits a while for `DiskFull` to pass, and fails shards after a few other errors.

    Only an absent object is a miss. Reading from a bucket that does not exist is an error, since a miss would drop the
    entries from the index. A store asks a cloud's metadata server for credentials only if the user has opted in.
    """

    # `urls.open_store` opens this store again from its URL, which holds no secret.
    url: str
    # A remote store is reached over the network, so each access is a request and workers on other machines can use it.
    # Callers take the `url` of any other store for a folder's path.
    is_remote: bool

    @abc.abstractmethod
    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        """Write objects by name. A reader sees each old object or the whole new one, never a part."""

    @abc.abstractmethod
    def flush(self, names: Collection[str]) -> None:
        """Make these objects survive a power cut."""

    def get(self, name: str) -> bytes | None:
        """Read a whole object into memory, or return None if it is absent."""
        with self.open(name) as pieces:
            return None if pieces is None else b"".join(pieces)

    def get_many(self, names: Collection[str]) -> dict[str, bytes]:
        """Read whole objects into memory, and leave out those that are absent."""
        contents = self.in_parallel(self.get, names)
        return {name: data for name, data in zip(names, contents, strict=True) if data is not None}

    def get_range(self, name: str, offset: int, size: int) -> bytes | None:
        """Read at least one byte of a pack, or fewer than `size` if it ends first. Return None if it is absent."""
        data = self.get(name)
        return None if data is None else data[offset : offset + size]

    def in_parallel(self, request: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        """Map a function that makes one request over items, with as many at once as suits this store."""
        return map(request, items)

    @abc.abstractmethod
    def open(self, name: str) -> AbstractContextManager[Iterator[bytes] | None]:
        """Open an object to read it piece by piece. The context yields None if it is absent."""

    def open_file(self, name: str) -> BinaryIO | None:
        """Open an object as a file that stays readable after its deletion. Return None if there is no such file."""
        return None

    @abc.abstractmethod
    def known_missing(self, sizes: Mapping[str, int]) -> set[str]:
        """Return the names whose objects are absent or of another size, as far as is known without a request.

        Every lookup calls this, some under the index's write lock. A bucket therefore reports nothing.
        """

    @abc.abstractmethod
    def find_missing(self, sizes: Mapping[str, int]) -> set[str]:
        """Return the names whose objects are absent or of another size, making whatever requests that takes."""

    @abc.abstractmethod
    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        """List a sixteenth of `BLOBS`, `ENTRIES` or `PACKS`: those whose names start with this hexadecimal digit."""

    @abc.abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Delete these objects. An absent one is not an error."""


def blob_name(digest: str) -> str:
    return f"{BLOBS}/{digest[:2]}/{digest}"


def entry_name(key: str) -> str:
    return f"{ENTRIES}/{key[:2]}/{key}.json"


def digest_in(name: str) -> str:
    """Return a blob's digest, an entry's key or a pack's id, given its object's name."""
    return name.rpartition("/")[2].removesuffix(".json")


def is_intact(store: Store, digest: str) -> bool:
    """Read a whole blob, and return whether it exists and matches its digest."""
    hasher = hashlib.sha256()
    with store.open(blob_name(digest)) as pieces:
        for piece in pieces or ():
            hasher.update(piece)
        return pieces is not None and hasher.hexdigest() == digest
