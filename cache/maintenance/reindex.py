"""Brings the index in line with the store: adds the records that it lacks, and drops entries that lost a blob."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.entries import Cache
from cache.index.bulk import among, batches, insert_rows, starts_with
from cache.index.schema import blobs, entries
from cache.indexing import WrittenEntry
from cache.maintenance.pack_reindexing import PackReindexing, with_all_blobs
from cache.records import BadRecord, Entry
from cache.removal import Removed, removal_times
from cache.stores.directory import PARTIAL
from cache.stores.store import BLOBS, ENTRIES, HEX_DIGITS, ListedObject, blob_name, entry_name

# All maintenance handles this many rows in a transaction, and reads the store with this many threads.
BATCH = 1000
READER_THREADS = 16


@dataclass
class Reindexed:
    added: int = 0
    # These entries were dropped because their blobs have left the store.
    dropped: int = 0
    # These objects are records that are damaged or lack a blob, and files that a killed writer left.
    unusable: int = 0


@dataclass
class Reindexing:
    """One run. Afterwards `litter` lists the unusable objects, which a sweep deletes once they are past their grace.

    A record does not hold an entry's source, worker or timings, so an entry that is added from one has none.
    """

    cache: Cache
    outcome: Reindexed = field(default_factory=Reindexed)
    litter: list[ListedObject] = field(default_factory=list)

    def run(self) -> Reindexed:
        """Work through the store a sixteenth at a time, which bounds the memory.

        All blobs come first, since any record may need any blob. A packed record comes before one that is an object
        of its own, which in a bucket is the older.
        """
        started = self.cache.clock()
        with ThreadPoolExecutor(READER_THREADS) as readers:
            packs = PackReindexing(self.cache, readers)
            packs.index_blobs()
            for digit in HEX_DIGITS:
                self._index_blobs(digit, started)
            packs.index_records()
            packs.drop_lost()
            for digit in HEX_DIGITS:
                self._index_records(digit, started, readers)
        self.litter += packs.litter
        self.outcome.added += packs.added
        self.outcome.dropped += packs.lost.entries
        self.outcome.unusable = len(self.litter) + packs.unusable
        return self.outcome

    def _list(self, folder: str, digit: str) -> dict[str, ListedObject]:
        """List our objects by digest, and count partial files as litter. Other files are somebody else's."""
        name_of = blob_name if folder == BLOBS else entry_name
        by_digest = {}
        for listed in self.cache.store.list(folder, digit):
            if (digest := re.search(r"[0-9a-f]{64}", listed.name)) and name_of(digest[0]) == listed.name:
                by_digest[digest[0]] = listed
            elif f"/{PARTIAL}" in listed.name:
                self.litter.append(listed)
        return by_digest

    def _index_blobs(self, digit: str, started: float) -> None:
        # The index is read before the listing, so each of these blobs was in the store when the listing began.
        with self.cache.database.reading() as connection:
            query = select(blobs.c.digest, blobs.c.size).where(starts_with(blobs.c.digest, digit))
            indexed = dict(connection.execute(query.where(blobs.c.pack.is_(None))).all())
        listed = self._list(BLOBS, digit)
        lost = Removed()
        gone = (digest for digest, size in indexed.items() if digest not in listed or listed[digest].size != size)
        for batch in batches(gone, BATCH):
            with self.cache.removing(lost) as removal:
                removal.blobs_and_their_entries(batch)
        self.outcome.dropped += lost.entries
        for batch in batches(listed.keys() - indexed.keys(), BATCH):
            with self.cache.database.writing() as connection:
                removed = removal_times(connection, [blob_name(digest) for digest in batch])
                rows = [
                    {"digest": digest, "size": listed[digest].size, "last_used_at": listed[digest].modified}
                    for digest in batch
                    if removed.get(blob_name(digest), -math.inf) < started
                ]
                insert_rows(connection, blobs, rows, present="keep")

    def _index_records(self, digit: str, started: float, readers: ThreadPoolExecutor) -> None:
        listed = self._list(ENTRIES, digit)
        with self.cache.database.reading() as connection:
            indexed = set(connection.scalars(select(entries.c.key).where(starts_with(entries.c.key, digit))))
        # Records are sorted by age, because a whole batch counts as last used when its newest record was written.
        for keys in batches(sorted(listed.keys() - indexed, key=lambda key: listed[key].modified), BATCH):
            parsed = [entry for entry in readers.map(self._read, keys) if entry]
            with self.cache.database.writing() as connection:
                # A build may have indexed some since the listing, and the index then knows more than their records.
                newer = set(connection.scalars(select(entries.c.key).where(among(entries.c.key, keys))))
                whole = with_all_blobs(connection, [entry for entry in parsed if entry.key not in newer])
                written = [WrittenEntry(entry, listed[key].size, started) for key, entry in whole.items()]
                added = self.cache.index(connection, written, used_at=listed[keys[-1]].modified)
            self.outcome.added += len(added)
            self.litter += [listed[key] for key in set(keys) - added - newer]

    def _read(self, key: str) -> Entry | None:
        try:
            entry = Entry.from_record(self.cache.store.get(entry_name(key)) or b"")
        except BadRecord:
            return None
        return entry if entry.key == key else None


def reindex(cache: Cache) -> Reindexed:
    return Reindexing(cache).run()
