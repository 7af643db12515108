"""Reads every blob and record that the index names. Bad blobs are removed, and bad records are written again.

A record is the JSON copy of an entry that the store holds, from which `reindex.py` can rebuild the index.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.entries import Cache
from cache.index.bulk import among, batches
from cache.index.schema import blobs, entries
from cache.maintenance.reindex import BATCH, HEX_DIGITS, READER_THREADS, starts_with
from cache.removal import Removed
from cache.stores.store import entry_name, is_intact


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
        for check in (_check_blobs, _check_records):
            for digit in HEX_DIGITS:
                check(cache, digit, readers, outcome)
    return outcome


def _check_blobs(cache: Cache, digit: str, readers: ThreadPoolExecutor, outcome: Verified) -> None:
    with cache.database.reading() as connection:
        digests = connection.scalars(select(blobs.c.digest).where(starts_with(blobs.c.digest, digit))).all()
    outcome.blobs += len(digests)
    for batch in batches(digests, BATCH):
        verdicts = readers.map(functools.partial(is_intact, cache.store), batch)
        if suspects := [digest for digest, is_good in zip(batch, verdicts, strict=True) if not is_good]:
            dropped = Removed()
            with cache.removing(dropped) as removal:
                # A blob that has been evicted meanwhile does not count as damage.
                bad = removal.connection.scalars(select(blobs.c.digest).where(among(blobs.c.digest, suspects))).all()
                removal.blobs_and_their_entries(bad)
            outcome.bad_blobs += bad
            outcome.dropped_entries += dropped.entries


def _check_records(cache: Cache, digit: str, readers: ThreadPoolExecutor, outcome: Verified) -> None:
    with cache.database.reading() as connection:
        keys = connection.scalars(select(entries.c.key).where(starts_with(entries.c.key, digit))).all()
    outcome.entries += len(keys)
    for batch in batches(keys, BATCH):
        stored = dict(zip(batch, readers.map(cache.store.get, map(entry_name, batch)), strict=True))
        bad = {entry.key: record for entry in cache.entries(batch) if (record := entry.record()) != stored[entry.key]}
        cache.store.put({entry_name(key): record for key, record in bad.items()})
        outcome.bad_records.extend(bad.keys())
