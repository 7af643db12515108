"""Removes entries and blobs from the index and the store while builds go on.

Rows are deleted before their objects, so a crash leaves no row without its object. But a worker may be writing the very
object that is being deleted. So each deletion leaves a tombstone in the table `removals`, and whoever indexes an object
first looks for a tombstone that is later than the start of its write. A member of a pack has no object to delete, and
stays in its pack until `maintenance/repack.py` rewrites that.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, Connection, delete, exists, select, update

from cache.index.bulk import among, among_parameter, as_parameter, insert_rows
from cache.index.database import Database
from cache.index.schema import blobs, entries, entry_blobs, entry_details, packs, removals
from cache.stores.packs import pack_name
from cache.stores.store import Store, blob_name, entry_name

# A tombstone is first dated this far ahead, which covers every write while its object is being deleted. Afterwards it
# is dated back to the present, unless its process has died.
_DELETING_SECONDS = 300
_TOMBSTONES = select(removals).where(among_parameter(removals.c.name))


@dataclass
class Removed:
    """Running totals of what has been removed."""

    entries: int = 0
    blobs: int = 0
    bytes: int = 0


@dataclass
class Removal:
    """Deletes rows in one transaction, and collects the `names` of the objects to delete once that commits."""

    connection: Connection
    total: Removed
    names: list[str] = field(default_factory=list)
    pack_ids: list[str] = field(default_factory=list)

    def entries(self, condition: ColumnElement[bool]) -> set[str]:
        """Delete the matching entries but not their blobs. Return those blobs' digests, sources included."""
        chosen = select(entries.c.key, entries.c.sizes, entries.c.record_size, entry_details.c.source)
        rows = self.connection.execute(chosen.join(entry_details).where(condition)).all()
        self.connection.execute(delete(entries).where(among(entries.c.key, (row.key for row in rows))))
        self.names += [entry_name(row.key) for row in rows]
        self.total.entries += len(rows)
        self.total.bytes += sum(row.record_size for row in rows)
        return {digest for row in rows for digest in (*row.sizes, row.source) if digest}

    def blobs(self, condition: ColumnElement[bool]) -> None:
        """Delete the matching blobs, except those that an entry holds as an artifact. A source has no such guard."""
        deleting = delete(blobs).where(condition, ~exists().where(entry_blobs.c.digest == blobs.c.digest))
        rows = self.connection.execute(deleting.returning(blobs.c.digest, blobs.c.size)).all()
        self.names += [blob_name(row.digest) for row in rows]
        self.total.blobs += len(rows)
        self.total.bytes += sum(row.size for row in rows)

    def blobs_and_their_entries(self, digests: Collection[str]) -> None:
        """Delete these blobs, and every entry that holds one of them."""
        holders = self.connection.scalars(select(entry_blobs.c.key).where(among(entry_blobs.c.digest, digests)))
        self.entries(among(entries.c.key, set(holders)))
        self.blobs(among(blobs.c.digest, digests))

    def packs(self, ids: Collection[str]) -> None:
        """Delete these packs, and whatever still lives in them.

        A pack's own row outlasts its object. If the deletion fails, the next collection then tries it again, and no
        sweep takes the pack for a new one and revives its members.
        """
        digests = self.connection.scalars(select(blobs.c.digest).where(among(blobs.c.pack, ids))).all()
        self.blobs_and_their_entries(digests)
        self.entries(among(entries.c.pack, ids))
        self.connection.execute(update(packs).where(among(packs.c.id, ids)).values(is_stale=True))
        self.pack_ids += ids
        self.names += map(pack_name, ids)


@contextlib.contextmanager
def removing(store: Store, database: Database, clock: Callable[[], float], total: Removed) -> Iterator[Removal]:
    """Yield a `Removal` in a write transaction. After the commit, delete its objects from the store."""

    def write_tombstones(connection: Connection, until: float) -> None:
        insert_rows(connection, removals, [{"name": name, "until": until} for name in removal.names], "replace")

    with database.writing() as connection:
        removal = Removal(connection, total)
        yield removal
        write_tombstones(connection, clock() + _DELETING_SECONDS)
    if removal.names:
        deleted_packs: list[str] = []
        try:
            store.delete(removal.names)
            deleted_packs = removal.pack_ids
        finally:
            with database.writing() as connection:
                write_tombstones(connection, clock())
                if deleted_packs:
                    connection.execute(delete(packs).where(among(packs.c.id, deleted_packs)))


def removal_times(connection: Connection, names: Collection[str]) -> dict[str, float]:
    """Return the time of each name's tombstone. An object that was written up to that time may be gone."""
    return dict(connection.execute(_TOMBSTONES, as_parameter(names)).all())
