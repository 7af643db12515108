"""Opens the store and the index at given `Locations`, and turns the lower layers' errors into public ones."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from cache.entries import Cache
from cache.errors import CacheError, MissingBlob
from cache.index.database import LOCK_SECONDS, Database
from cache.index.postgres import PostgresDatabase
from cache.index.sqlite import SqliteDatabase
from cache.pairing import pair
from cache.stores.urls import open_store
from farm.errors import ArtifactError, FarmUnavailable
from farm.spec.locations import Locations
from workers.spec.faults import PoolFault

# A build can do without writing to a local cache, so it waits only this long for a writer that has stopped.
BUILD_PATIENCE_SECONDS = 5


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    """Raise `FarmUnavailable` or `ArtifactError` in place of the errors of the cache and the pools."""
    try:
        yield
    except (CacheError, PoolFault) as error:
        raise FarmUnavailable(str(error)) from None
    except MissingBlob as error:
        raise ArtifactError(str(error)) from None


def open_database(locations: Locations, *, is_durable: bool = False) -> Database:
    """Open the index alone, for work that needs no store, such as managing tokens."""
    with public_errors():
        return _connect_database(locations, is_durable, LOCK_SECONDS)


def open_cache(locations: Locations, *, is_durable: bool = False, pair_anew: bool = False) -> Cache:
    """Open a store and its index, and check that they belong together unless `pair_anew` is set.

    Opening may write: it creates or migrates the index, and marks a new store. With `is_durable`, each commit to SQLite
    waits for the disk.
    """
    with public_errors():
        return connect_cache(locations, is_durable=is_durable, pair_anew=pair_anew)


def connect_cache(
    locations: Locations, *, is_durable: bool = False, pair_anew: bool = False, patience: float = LOCK_SECONDS
) -> Cache:
    """Do what `open_cache` does, but let `CacheError` through, for a caller that tells its kinds apart.

    `patience` is how many seconds to wait for a stalled holder of SQLite's write lock. PostgreSQL ignores it.
    """
    database = _connect_database(locations, is_durable, patience)
    with contextlib.ExitStack() as on_error:
        on_error.callback(database.close)
        pair(store := open_store(locations.store), database, anew=pair_anew)
        on_error.pop_all()
    return Cache(store, database)


def _connect_database(locations: Locations, is_durable: bool, patience: float) -> Database:
    if isinstance(locations.index, Path):
        return SqliteDatabase(locations.index, is_durable=is_durable, patience=patience)
    return PostgresDatabase(locations.index)
