"""A view of a store in which the members of packs can be read by their names, like any other objects."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import BinaryIO

from cache.stores.packs import Place, Places, pack_name
from cache.stores.store import Item, ListedObject, Outcome, Store

# Reading over a gap of up to this many bytes between two members costs less than another request.
_MAX_GAP_BYTES = 2**18

# This returns the places of those of the given names that are packed.
Locate = Callable[[Collection[str]], Places]


class UnpackingStore(Store):
    """Reads go to where `locate` points. Writing, listing and deleting concern only the store's own objects.

    A member can move to a new pack just after it was located, so one whose pack is gone is located again. If it
    still has the same place, `search` gets a chance to find it another.
    """

    def __init__(self, store: Store, locate: Locate, search: Callable[[], None] = lambda: None) -> None:
        self.url, self.is_remote = store.url, store.is_remote
        self.locate = locate
        self._search = search
        self._store = store

    def get_many(self, names: Collection[str]) -> dict[str, bytes]:
        places = self.locate(names)
        found = self._store.get_many([name for name in names if name not in places])
        while places:
            found |= read_members(self._store, places)
            places = self._moved({name: place for name, place in places.items() if name not in found})
        return found

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Iterator[bytes] | None]:
        if not (places := self.locate([name])):
            with self._store.open(name) as pieces:
                yield pieces
            return
        while not (found := read_members(self._store, places)) and (places := self._moved(places)):
            pass
        yield iter(found.values()) if found else None

    def find_missing(self, sizes: Mapping[str, int]) -> set[str]:
        """Make one request for each pack, however many of its members are asked for."""
        places = self.locate(sizes)
        missing = self._store.find_missing({name: size for name, size in sizes.items() if name not in places})
        missing |= {name for name, place in places.items() if place.size != sizes[name]}
        while places:
            ends = {place.pack: place.end for place in sorted(places.values())}
            last_bytes = self.in_parallel(lambda each: self.get_range(pack_name(each[0]), each[1] - 1, 1), ends.items())
            lost_packs = {pack for pack, last_byte in zip(ends, last_bytes, strict=True) if not last_byte}
            lost = {name: place for name, place in places.items() if place.pack in lost_packs}
            places = self._moved(lost)
            missing |= lost.keys() - places.keys()
        return missing

    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        self._store.put(objects)

    def flush(self, names: Collection[str]) -> None:
        self._store.flush(names)

    def get_range(self, name: str, offset: int, size: int) -> bytes | None:
        return self._store.get_range(name, offset, size)

    def in_parallel(self, request: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        return self._store.in_parallel(request, items)

    def open_file(self, name: str) -> BinaryIO | None:
        return self._store.open_file(name)

    def known_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return self._store.known_missing(sizes)

    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        return self._store.list(folder, digit)

    def delete(self, names: Collection[str]) -> None:
        self._store.delete(names)

    def _moved(self, earlier: Places) -> Places:
        """Return the new places of those members that have one."""
        places = self.locate(earlier) if earlier else {}
        if any(place == earlier[name] for name, place in places.items()):
            self._search()
            places = self.locate(earlier)
        return {name: place for name, place in places.items() if place != earlier[name]}


def read_members(store: Store, places: Places) -> dict[str, bytes]:
    """Read members, with one request for those that lie close together. Leave out those whose packs are gone.

    A member of a truncated pack comes back short.
    """

    def read(run: list[tuple[Place, str]]) -> dict[str, bytes]:
        (first, _), (last, _) = run[0], run[-1]
        # The byte before the first member is read too, since members may be empty and an HTTP range cannot be.
        start = first.offset - 1
        data = store.get_range(pack_name(first.pack), start, last.end - start)
        return {} if data is None else {name: data[place.offset - start : place.end - start] for place, name in run}

    runs: list[list[tuple[Place, str]]] = []
    for place, name in sorted((place, name) for name, place in places.items()):
        previous = runs[-1][-1][0] if runs else None
        if not previous or previous.pack != place.pack or place.offset - previous.end > _MAX_GAP_BYTES:
            runs.append([])
        runs[-1].append((place, name))
    return dict(itertools.chain.from_iterable(each.items() for each in store.in_parallel(read, runs)))
