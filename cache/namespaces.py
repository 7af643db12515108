"""Other tools' caches. Each name is an entry with one blob, so the budget, upkeep and archives treat all alike."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from cache.entries import Cache
from cache.keys import key_of
from cache.maintenance.purge import purge
from cache.records import Entry
from cache.streams import Spool

BODY = "body"
_LOCKS = 64


class Blob(NamedTuple):
    digest: str
    size: int


def parts_of_name(namespace: str, name: str) -> dict[str, str]:
    return {"namespace": namespace, "name": name}


class Namespace:
    def __init__(self, cache: Cache, name: str) -> None:
        self.cache = cache
        self.name = name
        # Or two writers of one name could leave the record of one with the rows of the other.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def find(self, names: Iterable[str]) -> dict[str, Blob]:
        """Those that are there. It counts as a use."""
        by_key = {key_of(parts_of_name(self.name, name)): name for name in names}
        found = self.cache.use(by_key, self.name)
        return {by_key[row.key]: Blob(row.artifacts[BODY], row.sizes[row.artifacts[BODY]]) for row in found}

    def get(self, name: str) -> Blob | None:
        return self.find([name]).get(name)

    def put(self, name: str, body: Spool) -> None:
        """In place of what the name held."""
        parts = parts_of_name(self.name, name)
        entry = Entry(key_of(parts), parts, {BODY: body.digest}, {body.digest: body.size}, {})
        with self._locks[hash(name) % _LOCKS]:
            self.cache.add_entries([entry], {body.digest: body.contents()})

    def delete(self, name: str) -> bool:
        with self._locks[hash(name) % _LOCKS]:
            return bool(purge(self.cache, keys=[key_of(parts_of_name(self.name, name))]).entries)
