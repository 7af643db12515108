"""Ties an index to its store. Used with another store, an index would report hits whose blobs are not there."""

from sqlalchemy import select

from cache.errors import CacheError
from cache.index.database import Database
from cache.index.facts import read_fact, write_fact
from cache.index.schema import blobs
from cache.stores.marker import mark, read_marker, store_id, upgrade
from cache.stores.store import Store

_FACT = "store"


def pair(store: Store, database: Database, *, anew: bool = False) -> None:
    """Record which store the index describes, or raise if it already describes another.

    An index that names no blob accepts any store. So does `anew`, which is for a caller that is about to reindex.
    """
    marker = read_marker(store)
    with database.reading() as connection:
        is_paired = marker and marker.id == read_fact(connection, _FACT)
    if not is_paired:
        _record(store, database, anew)
    if marker:
        upgrade(store, marker)


def _record(store: Store, database: Database, anew: bool) -> None:
    with database.writing() as connection:
        # Both are read again under the lock, since another process may have marked the store meanwhile.
        actual_id, recorded_id = store_id(store), read_fact(connection, _FACT)
        if actual_id != recorded_id and not anew and connection.scalar(select(blobs.c.digest).limit(1)):
            advice = "check --store and --db, or run `farm cache reindex` to make it this store's"
            raise CacheError(f"the index {database.name} describes another store than {store.url}: {advice}")
        write_fact(connection, _FACT, actual_id or mark(store))
