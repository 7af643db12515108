"""The part of reindexing that concerns packs: reads those that are new, and drops what is lost with the others.

A pack that the index already knows is never read again, so its dead members stay dead.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from cache.entries import Cache
from cache.index.bulk import among, batches, insert_rows
from cache.index.schema import blobs, entries, packs
from cache.indexing import WrittenEntry
from cache.places import index_packs, mark_stale, move_members, place_columns
from cache.records import TOOL_NAMESPACES, BadRecord, Entry
from cache.relocation import PACKS_AT_ONCE, PackDifferences, compare_packs, relocate_blobs, tables_of
from cache.removal import Removed, removal_times
from cache.stores.packs import Places, is_record, list_packs, read_table, time_of
from cache.stores.store import HEX_DIGITS, ListedObject, digest_in, entry_name
from cache.stores.unpacking import read_members

# A pack's time is by the store's clock, and a tombstone's by the index's. They may differ by this much.
_SKEW_SECONDS = 300


class _NewPack(NamedTuple):
    listed: ListedObject
    places: Places

    @property
    def id(self) -> str:
        return digest_in(self.listed.name)


class PackReindexing:
    """Call `index_blobs`. Once all other blobs are indexed too, call `index_records` and then `drop_lost`.

    Nothing is dropped before then, because the members of an absent pack may have moved to a new one.
    """

    def __init__(self, cache: Cache, readers: ThreadPoolExecutor) -> None:
        self._cache = cache
        self._readers = readers
        self._differences = PackDifferences()
        self.added = 0
        self.lost = Removed()
        # These packs have damaged tables.
        self.litter: set[ListedObject] = set()
        # These records are damaged or lack a blob. They stay behind as dead members.
        self.unusable = 0

    def index_blobs(self) -> None:
        store, database = self._cache.store, self._cache.database
        if not store.is_remote:
            _unpack_into_files(self._cache)
            return
        self._differences = compare_packs(store, database)
        relocate_blobs(store, database, self._differences)
        for batch in self._new_packs():
            with database.writing() as connection:
                for pack in batch:
                    rows = [
                        {"digest": digest_in(name), "size": place.size, "last_used_at": pack.listed.modified}
                        | place_columns(place)
                        for name, place in _usable(connection, pack).items()
                        if not is_record(name)
                    ]
                    insert_rows(connection, blobs, rows, present="keep")

    def index_records(self) -> None:
        """Each pack becomes known along with its entries, so a run that is cut short leaves none of them for dead."""
        for batch in self._new_packs():
            parsed = list(self._readers.map(self._read_entries, batch))
            with self._cache.database.writing() as connection:
                for pack, found in zip(batch, parsed, strict=True):
                    self._index_entries(connection, pack, found)

    def drop_lost(self) -> None:
        """Remove what still lives in an absent pack, or beyond the end of a truncated one."""
        for batch in batches(self._differences.absent, PACKS_AT_ONCE):
            with self._cache.removing(self.lost) as removal:
                removal.packs(batch)
        for pack, length in self._differences.truncated.items():
            is_cut = (blobs.c.pack == pack) & (blobs.c.pack_offset + blobs.c.size > length)
            with self._cache.removing(self.lost) as removal:
                removal.blobs_and_their_entries(removal.connection.scalars(select(blobs.c.digest).where(is_cut)).all())
                removal.entries((entries.c.pack == pack) & (entries.c.pack_offset + entries.c.record_size > length))

    def _new_packs(self) -> Iterator[list[_NewPack]]:
        """Yield the packs that the index did not know, newest first. Each pass reads their tables again."""
        readable = [listed for listed in self._differences.unknown if listed not in self.litter]
        for tables in tables_of(self._cache.store, readable):
            self.litter.update(listed for listed, places in tables.items() if not places)
            yield [_NewPack(listed, places) for listed, places in tables.items() if places]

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
        # Its writer may have indexed it since it was listed, or another sweep may have deleted it.
        is_known = connection.scalar(select(packs.c.id).where(packs.c.id == pack.id))
        if is_known or not index_packs(connection, [pack.places]):
            return
        usable, whole = _usable(connection, pack), with_all_blobs(connection, found)
        query = select(entries.c.key, entries.c.artifacts, entries.c.pack)
        present = {row.key: row for row in connection.execute(query.where(among(entries.c.key, whole)))}
        new, moved = {}, {}
        for key, entry in whole.items():
            if (name := entry_name(key)) not in usable:
                continue
            if not (row := present.get(key)) or _supersedes(entry, pack.id, row.artifacts, row.pack):
                new[name] = entry
            elif row.pack in self._differences.absent and row.artifacts == entry.artifacts:
                moved[name] = usable[name]
        move_members(connection, moved)
        # The tombstones have been applied already, so no removal counts as later than these.
        written = [WrittenEntry(entry, usable[name].size, since=math.inf) for name, entry in new.items()]
        self._cache.index(connection, written, [{name: usable[name] for name in new}], used_at=pack.listed.modified)
        records = sum(map(is_record, pack.places))
        if len(new) + len(moved) < records:
            mark_stale(connection, [pack.id])
        self.added += len(new)
        self.unusable += records - len(whole)


def with_all_blobs(connection: Connection, found: list[Entry]) -> dict[str, Entry]:
    """Return, by key, those of these entries whose blobs are all in the index."""
    needed = among(blobs.c.digest, {digest for entry in found for digest in entry.sizes})
    sizes = dict(connection.execute(select(blobs.c.digest, blobs.c.size).where(needed)).all())
    return {entry.key: entry for entry in found if entry.sizes.items() <= sizes.items()}


def _supersedes(entry: Entry, pack: str, indexed_artifacts: Mapping[str, str], indexed_pack: str | None) -> bool:
    """Return whether a record gives another tool's name a later value than the one that the index has.

    In a bucket, a record that is not in a pack is from a release before packs, and so is the older.
    """
    is_later = not indexed_pack or time_of(indexed_pack) < time_of(pack)
    return entry.namespace in TOOL_NAMESPACES and entry.artifacts != indexed_artifacts and is_later


def _usable(connection: Connection, pack: _NewPack) -> Places:
    """Leave out the members that are cut off, and those that were purged or evicted after the pack was written."""
    removed = removal_times(connection, [pack.listed.name, *pack.places])
    if pack.listed.name in removed:
        return {}
    written = pack.listed.modified - _SKEW_SECONDS
    whole = {name: place for name, place in pack.places.items() if place.end <= pack.listed.size}
    return {name: place for name, place in whole.items() if removed.get(name, -math.inf) < written}


def _unpack_into_files(cache: Cache) -> None:
    """Replace the packs of a folder, which only a copy of a bucket has, with a file for each member."""
    store = cache.store
    listed = {pack: each for digit in HEX_DIGITS for pack, each in list_packs(store, digit).items()}
    # The oldest comes first, so that a name ends up with its latest value.
    for pack in sorted(listed, key=time_of):
        if places := read_table(store, pack, listed[pack].size):
            members = read_members(store, {name: at for name, at in places.items() if at.end <= listed[pack].size})
            store.put(members)
            store.flush(members)
            store.delete([listed[pack].name])
    with cache.database.reading() as connection:
        has_the_buckets_index = connection.scalar(select(packs.c.id).limit(1))
    if has_the_buckets_index:
        with cache.database.writing() as connection:
            for table in (blobs, entries):
                connection.execute(update(table).where(table.c.pack.is_not(None)).values(place_columns(None)))
            connection.execute(delete(packs))
