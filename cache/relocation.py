"""Finds blobs again that have moved to other packs without this index's knowledge.

That happens to an index which is restored from a backup: the packs that it names may have been rewritten since. Their
members are then in packs that it does not know, and must not be taken for lost.
"""

import math
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.errors import CacheError, Outage
from cache.index.bulk import among, batches, starts_with
from cache.index.database import Database
from cache.index.schema import blobs, packs
from cache.places import PACKED_BLOBS, move_members
from cache.removal import removal_times
from cache.stores.packs import Places, is_record, list_packs, read_table, time_of
from cache.stores.store import HEX_DIGITS, ListedObject, Store, blob_name, digest_in

PACKS_AT_ONCE = 64
# A search lists every pack, so readers start one at most this often.
_SEARCH_INTERVAL_SECONDS = 600


@dataclass
class PackDifferences:
    """How a bucket's packs differ from those that the index knows."""

    # The index lacks these. The newest comes first.
    unknown: list[ListedObject] = field(default_factory=list)
    # These are the ids of the packs that the bucket lacks.
    absent: set[str] = field(default_factory=set)
    # This maps the id of each pack that has been cut short to the length that it has left.
    truncated: dict[str, int] = field(default_factory=dict)


def compare_packs(store: Store, database: Database) -> PackDifferences:
    found = PackDifferences()
    for digit in HEX_DIGITS:
        # The index is read before the listing, so each of these packs was in the store when the listing began.
        with database.reading() as connection:
            query = select(packs.c.id, packs.c.length).where(starts_with(packs.c.id, digit))
            lengths = dict(connection.execute(query).all())
        listed = list_packs(store, digit)
        found.unknown += (listed[pack] for pack in listed.keys() - lengths.keys())
        found.absent |= lengths.keys() - listed.keys()
        found.truncated |= {pack: each.size for pack, each in listed.items() if each.size < lengths.get(pack, 0)}
    found.unknown.sort(key=lambda each: time_of(digest_in(each.name)), reverse=True)
    return found


def tables_of(store: Store, listed: Collection[ListedObject]) -> Iterator[dict[ListedObject, Places | None]]:
    """Read the tables of these packs, in order and a batch at a time, since all of them may not fit in memory."""
    for batch in batches(listed, PACKS_AT_ONCE):
        tables = store.in_parallel(lambda each: read_table(store, digest_in(each.name), each.size), batch)
        yield dict(zip(batch, tables, strict=True))


def relocate_blobs(store: Store, database: Database, differences: PackDifferences) -> None:
    """Point each blob whose pack is absent at a copy in an unknown pack, if there is one."""
    with database.reading() as connection:
        if not connection.scalar(select(blobs.c.digest).where(among(blobs.c.pack, differences.absent)).limit(1)):
            return
    for tables in tables_of(store, differences.unknown):
        with database.writing() as connection:
            deleted = removal_times(connection, [listed.name for listed in tables])
            copies = {
                name: place
                for listed, places in tables.items()
                for name, place in (places or {}).items()
                if listed.name not in deleted and not is_record(name) and place.end <= listed.size
            }
            rows = connection.execute(PACKED_BLOBS.where(among(blobs.c.digest, map(digest_in, copies))))
            moved = [blob_name(row.digest) for row in rows if row.pack in differences.absent]
            move_members(connection, {name: copies[name] for name in moved})


class Relocator:
    """Relocates blobs for the readers of one process, when one of them has found a pack absent."""

    def __init__(self, store: Store, database: Database) -> None:
        self._store = store
        self._database = database
        self._searching = threading.Lock()
        self._searched_at = -math.inf

    def search(self) -> None:
        """Search unless that was done lately. Other readers wait for it, or they would drop what it will find."""
        with self._searching:
            if time.monotonic() - self._searched_at < _SEARCH_INTERVAL_SECONDS:
                return
            try:
                relocate_blobs(self._store, self._database, compare_packs(self._store, self._database))
            except CacheError as error:
                # A process that may not list the store must still get a miss, not an error.
                if isinstance(error, Outage):
                    raise
            self._searched_at = time.monotonic()
