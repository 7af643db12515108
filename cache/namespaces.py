"""Name-to-blob caches for other tools: Bazel, ccache, sccache, Triton, JAX and PyTorch's Inductor.

Each name is stored as an entry with one blob, so eviction, purging and archives treat it like a compile result.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from cache.entries import Cache
from cache.keys import key_of
from cache.maintenance.purge import remove_entries
from cache.records import Entry
from cache.streams import Spool

# This is the name of the one artifact that such an entry has.
BODY = "body"
# Names share this many locks, by their hash.
_LOCKS = 64


class Blob(NamedTuple):
    digest: str
    size: int


def parts_of_name(namespace: str, name: str) -> dict[str, str]:
    """Return the parts of the key under which a tool's name is stored."""
    return {"namespace": namespace, "name": name}


class Namespace:
    """One tool's cache. Unlike a compile result, what a name holds can be replaced."""

    def __init__(self, cache: Cache, name: str) -> None:
        self.cache = cache
        self.name = name
        # Without these, two writers of one name could leave the record of one with the rows of the other. They order
        # only this process's writers. If two servers race, `farm cache verify` writes the record again.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def find(self, names: Iterable[str]) -> dict[str, Blob]:
        """Return the blob of each of these names that exists, and mark it as used."""
        by_key = {key_of(parts_of_name(self.name, name)): name for name in names}
        found = self.cache.use(by_key, self.name)
        return {by_key[row.key]: Blob(row.artifacts[BODY], row.sizes[row.artifacts[BODY]]) for row in found}

    def get(self, name: str) -> Blob | None:
        return self.find([name]).get(name)

    def put(self, name: str, body: Spool) -> None:
        """Store a blob under a name, replacing what the name held."""
        parts = parts_of_name(self.name, name)
        entry = Entry(key_of(parts), parts, {BODY: body.digest}, {body.digest: body.size}, {})
        with self._locks[hash(name) % _LOCKS]:
            self.cache.add_entries([entry], {body.digest: body.contents()})

    def delete(self, name: str) -> bool:
        """Remove a name, and return whether it was there."""
        with self._locks[hash(name) % _LOCKS]:
            return bool(remove_entries(self.cache, [key_of(parts_of_name(self.name, name))]).entries)
