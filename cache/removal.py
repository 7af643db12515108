"""Takes things out of the index and the store while builds go on.

Rows go first, so the index never names what is not there. But a worker may be writing the very object that is being
deleted. So each deletion leaves a note, and whoever indexes an object looks for notes from after it began to write.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, Connection, delete, exists, select

from cache.index.bulk import among, insert_rows
from cache.index.database import Database
from cache.index.schema import blobs, entries, entry_blobs, entry_details, removals
from cache.stores.store import Store, blob_name, entry_name

# How long a note holds if its writer dies before it has finished deleting.
_DELETING_SECONDS = 300


@dataclass
class Removed:
    entries: int = 0
    blobs: int = 0
    bytes: int = 0


@dataclass
class Removal:
    """One transaction's worth."""

    connection: Connection
    total: Removed
    names: list[str] = field(default_factory=list)

    def entries(self, condition: ColumnElement[bool]) -> set[str]:
        """Gives the blobs that they referred to, their sources among them."""
        chosen = select(entries.c.key, entries.c.sizes, entries.c.record_size, entry_details.c.source)
        rows = self.connection.execute(chosen.join(entry_details).where(condition)).all()
        self.connection.execute(delete(entries).where(among(entries.c.key, (row.key for row in rows))))
        self.names += [entry_name(row.key) for row in rows]
        self.total.entries += len(rows)
        self.total.bytes += sum(row.record_size for row in rows)
        return {digest for row in rows for digest in (*row.sizes, row.source) if digest}

    def blobs(self, condition: ColumnElement[bool]) -> None:
        """Those that an entry holds are spared."""
        deleting = delete(blobs).where(condition, ~exists().where(entry_blobs.c.digest == blobs.c.digest))
        rows = self.connection.execute(deleting.returning(blobs.c.digest, blobs.c.size)).all()
        self.names += [blob_name(row.digest) for row in rows]
        self.total.blobs += len(rows)
        self.total.bytes += sum(row.size for row in rows)

    def blobs_and_their_entries(self, digests: Collection[str]) -> None:
        holders = self.connection.scalars(select(entry_blobs.c.key).where(among(entry_blobs.c.digest, digests)))
        self.entries(among(entries.c.key, set(holders)))
        self.blobs(among(blobs.c.digest, digests))


@contextlib.contextmanager
def removing(store: Store, database: Database, clock: Callable[[], float], total: Removed) -> Iterator[Removal]:
    def note(connection: Connection, until: float) -> None:
        insert_rows(connection, removals, [{"name": name, "until": until} for name in removal.names], "replace")

    with database.writing() as connection:
        removal = Removal(connection, total)
        yield removal
        note(connection, clock() + _DELETING_SECONDS)
    if removal.names:
        try:
            store.delete(removal.names)
        finally:
            with database.writing() as connection:
                note(connection, clock())


def removal_times(connection: Connection, names: Collection[str]) -> dict[str, float]:
    """What was written under one of these names up to its time may be gone."""
    return dict(connection.execute(select(removals).where(among(removals.c.name, names))).all())
