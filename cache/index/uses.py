"""Uses of entries that their rows do not show yet.

Marking an entry dirties a page of the index, which costs more than finding it. So a large lookup notes its keys in one
row before it reads. Eviction applies all notes in its own turn as a writer, and so spares whatever that lookup finds.

A hold is such a row whose time lies ahead. Its keys are spared until then, and after that it is a use like any other.
"""

import uuid
from collections.abc import Collection

from sqlalchemy import Connection, delete, select, update

from cache.index.bulk import among, batches, insert_rows
from cache.index.database import Database
from cache.index.schema import entries, uses

# Eviction needs no finer order than this, and most hits then write nothing.
USE_RESOLUTION_SECONDS = 60
MIN_KEYS_TO_NOTE = 1000
_KEYS_IN_A_NOTE = 10_000
# A server applies notes each minute. Without one, the next lookup does.
_OVERDUE_SECONDS = 600
_HOLD_SECONDS = 60


def note_uses(database: Database, keys: Collection[str], now: float) -> None:
    rows = [{"id": uuid.uuid4().hex, "keys": batch, "used_at": now} for batch in batches(keys, _KEYS_IN_A_NOTE)]
    with database.writing() as connection:
        insert_rows(connection, uses, rows)
        apply_uses(connection, before=now - _OVERDUE_SECONDS)


def set_hold(database: Database, hold: str, keys: Collection[str], now: float) -> None:
    """Starts or renews a hold, or with no keys, ends it."""
    with database.writing() as connection:
        connection.execute(delete(uses).where(uses.c.id == hold))
        insert_rows(
            connection, uses, [{"id": hold, "keys": list(keys), "used_at": now + _HOLD_SECONDS}] if keys else []
        )


def held_keys(connection: Connection, now: float) -> set[str]:
    return {key for keys in connection.scalars(select(uses.c["keys"]).where(uses.c.used_at >= now)) for key in keys}


def apply_uses(connection: Connection, before: float) -> None:
    for note in _notes(connection, before):
        _apply(connection, note)


def apply_uses_in_turns(database: Database, now: float) -> None:
    """Other writers get theirs in between."""
    with database.reading() as connection:
        notes = _notes(connection, now)
    for note in notes:
        with database.writing() as connection:
            _apply(connection, note)


def _notes(connection: Connection, before: float) -> list[str]:
    """Newest first, so that a key which is in several is marked once."""
    return list(connection.scalars(select(uses.c.id).where(uses.c.used_at < before).order_by(uses.c.used_at.desc())))


def _apply(connection: Connection, note: str) -> None:
    taking = delete(uses).where(uses.c.id == note).returning(uses.c["keys"], uses.c.used_at)
    for keys, used_at in connection.execute(taking).all():
        is_stale = entries.c.last_used_at < used_at - USE_RESOLUTION_SECONDS
        connection.execute(update(entries).where(among(entries.c.key, keys), is_stale).values(last_used_at=used_at))
