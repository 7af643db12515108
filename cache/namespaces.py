"""Name-to-blob caches for other tools: Bazel, ccache, sccache, Triton, JAX and PyTorch's Inductor.

Each name is stored as an entry with one blob, so eviction, purging and archives treat it like a compile result.
"""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

from cache.entries import Cache
from cache.keys import key_of
from cache.maintenance.purge import remove_entries
from cache.records import Entry
from cache.stores.store import blob_name

# This is the name of the one artifact that such an entry has.
BODY = "body"


class Blob(NamedTuple):
    digest: str
    size: int


class Body(NamedTuple):
    """A blob with its contents, which the caller has checked against the digest."""

    blob: Blob
    contents: bytes | BinaryIO


def parts_of_name(namespace: str, name: str) -> dict[str, str]:
    """Return the parts of the key under which a tool's name is stored."""
    return {"namespace": namespace, "name": name}


def key_of_name(namespace: str, name: str) -> str:
    return key_of(parts_of_name(namespace, name))


class Namespace:
    """One tool's cache. Unlike a compile result, what a name holds can be replaced."""

    def __init__(self, cache: Cache, name: str) -> None:
        self.cache = cache
        self.name = name
        self._being_written: set[str] = set()
        self._written = threading.Condition()

    def find(self, names: Iterable[str]) -> dict[str, Blob]:
        """Return the blob of each of these names that exists, and mark it as used."""
        by_key = {key_of_name(self.name, name): name for name in names}
        found = self.cache.use(by_key, self.name)
        return {by_key[row.key]: Blob(row.artifacts[BODY], row.sizes[row.artifacts[BODY]]) for row in found}

    def get(self, name: str) -> Blob | None:
        return self.find([name]).get(name)

    def put_many(self, bodies: Mapping[str, Body]) -> None:
        """Store blobs under names, replacing what the names held. A name that holds its blob already is only used."""
        with self._writing(bodies):
            entries, unchanged = [], self._unchanged(bodies)
            for name, ((digest, size), _) in bodies.items():
                if name not in unchanged:
                    parts = parts_of_name(self.name, name)
                    entries.append(Entry(key_of(parts), parts, {BODY: digest}, {digest: size}, {}))
            self.cache.add_entries(entries, {blob.digest: contents for blob, contents in bodies.values()})

    def delete(self, name: str) -> bool:
        """Remove a name, and return whether it was there."""
        with self._writing([name]):
            return bool(remove_entries(self.cache, [key_of_name(self.name, name)]).entries)

    def _unchanged(self, bodies: Mapping[str, Body]) -> set[str]:
        """Return the names that hold these same small blobs. Each is read, since a PUT is how a tool repairs one."""
        found = self.find(name for name, body in bodies.items() if isinstance(body.contents, bytes))
        same = {name: blob_name(blob.digest) for name, blob in found.items() if blob == bodies[name].blob}
        stored = self.cache.store.get_many(set(same.values())) if same else {}
        return {name for name in same if stored.get(same[name]) == bodies[name].contents}

    @contextlib.contextmanager
    def _writing(self, names: Collection[str]) -> Iterator[None]:
        """Wait for other writers of these same names, or one could leave its record with the rows of another.

        This orders only the writers of this process. If two servers race, `farm cache verify` writes the record again.
        """
        with self._written:
            self._written.wait_for(lambda: self._being_written.isdisjoint(names))
            self._being_written.update(names)
        try:
            yield
        finally:
            with self._written:
                self._being_written.difference_update(names)
                self._written.notify_all()
