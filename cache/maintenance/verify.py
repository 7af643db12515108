"""Reads every blob and record that the index names. Bad blobs are removed, and bad records are written again.

A record is the JSON copy of an entry that the store holds, from which `reindex.py` can rebuild the index.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.entries import Cache
from cache.index.bulk import among, batches, starts_with
from cache.index.schema import blobs, entries
from cache.maintenance.reindex import BATCH, READER_THREADS
from cache.maintenance.repack import repack_stale
from cache.places import index_packs, mark_stale, move_members
from cache.removal import Removed
from cache.stores.packs import write_objects
from cache.stores.store import HEX_DIGITS, entry_name


@dataclass
class Verified:
    blobs: int = 0
    entries: int = 0
    # These blobs were missing or damaged. They have been removed, with the entries that held them.
    bad_blobs: list[str] = field(default_factory=list)
    dropped_entries: int = 0
    # These are the keys whose records were written again from the index.
    bad_records: list[str] = field(default_factory=list)


def verify(cache: Cache) -> Verified:
    """Check the store against the index, repair what differs, and return what was found."""
    # Blobs come first, so that no record is written again for an entry that a bad blob then removes.
    outcome = Verified()
    with ThreadPoolExecutor(READER_THREADS) as readers:
        for digit in HEX_DIGITS:
            _check_blobs(cache, digit, readers, outcome)
    for digit in HEX_DIGITS:
        _check_records(cache, digit, outcome)
    if outcome.bad_records:
        repack_stale(cache)
    return outcome


def _check_blobs(cache: Cache, digit: str, readers: ThreadPoolExecutor, outcome: Verified) -> None:
    with cache.database.reading() as connection:
        digests = connection.scalars(select(blobs.c.digest).where(starts_with(blobs.c.digest, digit))).all()
    outcome.blobs += len(digests)
    for batch in batches(digests, BATCH):
        parts = batches(batch, BATCH // READER_THREADS)
        if suspects := [digest for bad in readers.map(cache.damaged, parts) for digest in bad]:
            dropped = Removed()
            with cache.removing(dropped) as removal:
                # A blob that has been evicted meanwhile does not count as damage.
                bad = removal.connection.scalars(select(blobs.c.digest).where(among(blobs.c.digest, suspects))).all()
                removal.blobs_and_their_entries(bad)
            outcome.bad_blobs += bad
            outcome.dropped_entries += dropped.entries


def _check_records(cache: Cache, digit: str, outcome: Verified) -> None:
    with cache.database.reading() as connection:
        keys = connection.scalars(select(entries.c.key).where(starts_with(entries.c.key, digit))).all()
    outcome.entries += len(keys)
    for batch in batches(keys, BATCH):
        records = {entry.key: entry.record() for entry in cache.entries(batch)}
        stored = cache.store.get_many(list(map(entry_name, records)))
        bad = _unchanged(
            cache, {key: record for key, record in records.items() if record != stored.get(entry_name(key))}
        )
        if places := write_objects(cache.store, {}, {entry_name(key): record for key, record in bad.items()}):
            with cache.database.writing() as connection:
                kept = index_packs(connection, [places])
                same = set(map(entry_name, _unchanged(cache, bad)))
                move_members(connection, {name: place for name, place in kept.items() if name in same})
                mark_stale(connection, {place.pack for name, place in kept.items() if name not in same})
        outcome.bad_records += bad


def _unchanged(cache: Cache, records: dict[str, bytes]) -> dict[str, bytes]:
    """Leave out, by key, the records whose entries have been removed or replaced since they were read."""
    current = {entry.key: entry.record() for entry in cache.entries(records)} if records else {}
    return {key: record for key, record in records.items() if current.get(key) == record}
