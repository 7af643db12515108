"""Records uses of entries in bulk, and holds entries against eviction.

Marking an entry as used dirties a page of the index, which costs more than finding it. So a large lookup writes its
keys into one row of `uses`, a note, before it reads. Eviction applies all notes while it has the write lock, and so
spares whatever that lookup finds.

A hold is a note whose time lies ahead. Its keys are spared until then, and after that it is a use like any other.
"""

import uuid
from collections.abc import Collection

from sqlalchemy import Connection, delete, select, update

from cache.index.bulk import among, batches, insert_rows
from cache.index.database import Database
from cache.index.schema import entries, uses

# An entry is marked at most this often. Eviction needs no finer order, and most hits then write nothing.
USE_RESOLUTION_SECONDS = 60
# A lookup of this many keys is large.
MIN_KEYS_TO_NOTE = 1000
_KEYS_IN_A_NOTE = 10_000
# Each garbage collection applies the notes. In case none runs, a large lookup applies those that are this old.
_OVERDUE_SECONDS = 600
_HOLD_SECONDS = 60


def note_uses(database: Database, keys: Collection[str], now: float) -> None:
    """Note that these keys were used, without touching their entries."""
    rows = [{"id": uuid.uuid4().hex, "keys": batch, "used_at": now} for batch in batches(keys, _KEYS_IN_A_NOTE)]
    with database.writing() as connection:
        insert_rows(connection, uses, rows)
        apply_uses(connection, before=now - _OVERDUE_SECONDS)


def set_hold(database: Database, hold: str, keys: Collection[str], now: float) -> None:
    """Start or renew the hold with this id, or with no keys, end it. Unless renewed, it lapses in `_HOLD_SECONDS`."""
    with database.writing() as connection:
        connection.execute(delete(uses).where(uses.c.id == hold))
        insert_rows(
            connection, uses, [{"id": hold, "keys": list(keys), "used_at": now + _HOLD_SECONDS}] if keys else []
        )


def held_keys(connection: Connection, now: float) -> set[str]:
    return {key for keys in connection.scalars(select(uses.c["keys"]).where(uses.c.used_at >= now)) for key in keys}


def apply_uses(connection: Connection, before: float) -> None:
    """Mark the entries of all notes that are older than `before`, and delete those notes."""
    for note in _notes(connection, before):
        _apply(connection, note)


def apply_uses_in_turns(database: Database, now: float) -> None:
    """Do what `apply_uses` does with a transaction for each note, so that other writers get in between."""
    with database.reading() as connection:
        notes = _notes(connection, now)
    for note in notes:
        with database.writing() as connection:
            _apply(connection, note)


def _notes(connection: Connection, before: float) -> list[str]:
    """Return the ids of notes, newest first, so that a key which is in several is marked only once."""
    return list(connection.scalars(select(uses.c.id).where(uses.c.used_at < before).order_by(uses.c.used_at.desc())))


def _apply(connection: Connection, note: str) -> None:
    taking = delete(uses).where(uses.c.id == note).returning(uses.c["keys"], uses.c.used_at)
    for keys, used_at in connection.execute(taking).all():
        is_stale = entries.c.last_used_at < used_at - USE_RESOLUTION_SECONDS
        connection.execute(update(entries).where(among(entries.c.key, keys), is_stale).values(last_used_at=used_at))
