"""The part of reindexing that concerns packs: drops those that have left the store, and reads those that are new.

A pack that the index already knows is never read again, so its dead members stay dead.
"""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import Connection, select

from cache.entries import Cache, WrittenEntry
from cache.index.bulk import among, batches, insert_rows, starts_with
from cache.index.schema import blobs, entries, packs
from cache.maintenance.repack import drop_packs
from cache.places import index_packs, place_columns
from cache.records import BadRecord, Entry
from cache.removal import Removed, removal_times
from cache.stores.packs import Places, is_record, pack_name, read_table
from cache.stores.store import HEX_DIGITS, PACKS, ListedObject, Store, digest_in, entry_name
from cache.stores.unpacking import read_members

_PACKS_AT_ONCE = 64
# A pack's time is by the store's clock, and a tombstone's by the index's. They may differ by this much.
_SKEW_SECONDS = 300


class _NewPack(NamedTuple):
    listed: ListedObject
    places: Places


class PackReindexing:
    """Call `compare`, then `index_blobs` and, once all other blobs are indexed too, `index_records`."""

    def __init__(self, cache: Cache, readers: ThreadPoolExecutor) -> None:
        self._cache = cache
        self._readers = readers
        self._new: list[ListedObject] = []
        self.added = 0
        self.lost = Removed()
        # These packs have damaged tables.
        self.litter: list[ListedObject] = []
        # These records are damaged or lack a blob. They stay behind as dead members.
        self.unusable = 0

    def compare(self) -> None:
        for digit in HEX_DIGITS:
            # The index is read before the listing, so each of these packs was in the store when the listing began.
            with self._cache.database.reading() as connection:
                indexed = set(connection.scalars(select(packs.c.id).where(starts_with(packs.c.id, digit))))
            listed = {
                digest_in(each.name): each for each in self._cache.store.list(PACKS, digit) if _is_pack(each.name)
            }
            for batch in batches(indexed - listed.keys(), _PACKS_AT_ONCE):
                with self._cache.removing(self.lost) as removal:
                    drop_packs(removal, batch)
            self._new += (listed[pack] for pack in listed.keys() - indexed)
        # Another tool can replace what a name holds, so of two records of one key, the newer must be taken.
        self._new.sort(key=lambda each: -each.modified)

    def index_blobs(self) -> None:
        for batch in self._tables():
            with self._cache.database.writing() as connection:
                for listed, places in batch:
                    rows = [
                        {"digest": digest_in(name), "size": place.size, "last_used_at": listed.modified}
                        | place_columns(place)
                        for name, place in _usable(connection, listed, places).items()
                        if not is_record(name)
                    ]
                    insert_rows(connection, blobs, rows, present="keep")

    def index_records(self) -> None:
        """Each pack becomes known along with its entries, so a run that is cut short leaves none of them for dead."""
        for batch in self._tables():
            parsed = list(self._readers.map(self._read_entries, batch))
            with self._cache.database.writing() as connection:
                for pack, found in zip(batch, parsed, strict=True):
                    self._index_entries(connection, pack, found)

    def _tables(self) -> Iterator[list[_NewPack]]:
        """Read the new packs' tables. Each pass does so again, since all of them together may not fit in memory."""
        readable: list[ListedObject] = []
        for batch in batches(self._new, _PACKS_AT_ONCE):
            tables = self._readers.map(
                lambda each: read_table(self._cache.store, digest_in(each.name), each.size), batch
            )
            pairs = list(zip(batch, tables, strict=True))
            self.litter += (listed for listed, places in pairs if not places)
            readable += (listed for listed, places in pairs if places)
            yield [_NewPack(listed, places) for listed, places in pairs if places]
        self._new = readable

    def _read_entries(self, pack: _NewPack) -> list[Entry]:
        found, places = [], {name: place for name, place in pack.places.items() if is_record(name)}
        for name, record in read_members(self._cache.store, places).items():
            try:
                entry = Entry.from_record(record)
            except BadRecord:
                continue
            if entry_name(entry.key) == name:
                found.append(entry)
        return found

    def _index_entries(self, connection: Connection, pack: _NewPack, found: list[Entry]) -> None:
        # Its writer may have indexed it since it was listed.
        if connection.scalar(select(packs.c.id).where(packs.c.id == digest_in(pack.listed.name))):
            return
        index_packs(connection, [pack.places])
        usable = _usable(connection, pack.listed, pack.places)
        whole, present = whole_and_present(connection, found)
        names = {entry_name(entry.key): entry for entry in whole}
        written = [WrittenEntry(names[name], usable[name].size, math.inf) for name in names.keys() & usable.keys()]
        places = {name: usable[name] for name in names.keys() & usable.keys()}
        added = self._cache.index(connection, written, [places], used_at=pack.listed.modified)
        self.added += len(added)
        self.unusable += sum(map(is_record, pack.places)) - len(whole) - len(present)


def unpack_into_files(store: Store) -> None:
    """Replace the packs of a folder, which only a copy of a bucket has, with a file for each member."""
    listed = (each for digit in HEX_DIGITS for each in store.list(PACKS, digit) if _is_pack(each.name))
    for each in sorted(listed, key=lambda each: each.modified):
        if places := read_table(store, digest_in(each.name), each.size):
            members = read_members(store, places)
            store.put(members)
            store.flush(members)
            store.delete([each.name])


def whole_and_present(connection: Connection, found: list[Entry]) -> tuple[list[Entry], set[str]]:
    """Return the entries that the index lacks though it has all their blobs, and the keys of those that it has.

    It knows more about the latter than their records do.
    """
    needed = among(blobs.c.digest, {digest for entry in found for digest in entry.sizes})
    sizes = dict(connection.execute(select(blobs.c.digest, blobs.c.size).where(needed)).all())
    present = set(connection.scalars(select(entries.c.key).where(among(entries.c.key, (each.key for each in found)))))
    return [entry for entry in found if entry.key not in present and entry.sizes.items() <= sizes.items()], present


def _usable(connection: Connection, listed: ListedObject, places: Places) -> Places:
    """Leave out the members that are cut off, and those that were purged or evicted after the pack was written."""
    removed = removal_times(connection, [listed.name, *places])
    if listed.name in removed:
        return {}
    written = listed.modified - _SKEW_SECONDS
    return {name: at for name, at in places.items() if at.end <= listed.size and removed.get(name, -math.inf) < written}


def _is_pack(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", pack := digest_in(name))) and pack_name(pack) == name
