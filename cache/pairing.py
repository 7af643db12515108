"""Ties an index to its store. With another store, its hits would name blobs that are not there."""

from sqlalchemy import select

from cache.errors import CacheError
from cache.index.database import Database
from cache.index.facts import read_fact, write_fact
from cache.index.schema import blobs
from cache.stores.marker import mark, store_id
from cache.stores.store import Store

_FACT = "store"


def pair(store: Store, database: Database, *, anew: bool = False) -> None:
    """`anew` is for a caller that is about to bring the index in line with this store."""
    found = store_id(store)
    with database.reading() as connection:
        if found and found == read_fact(connection, _FACT):
            return
    with database.writing() as connection:
        found, expected = store_id(store), read_fact(connection, _FACT)
        if found != expected and not anew and connection.scalar(select(blobs.c.digest).limit(1)):
            advice = "check --store and --db, or run `farm cache reindex` to make it this store's"
            raise CacheError(f"the index {database.name} describes another store than {store.url}: {advice}")
        write_fact(connection, _FACT, found or mark(store))
